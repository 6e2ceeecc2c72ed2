"""Two models' activations, layer by layer: where does a port begin to differ?"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from la_jax.errors import OptionError


class LayerMatch(NamedTuple):
    name: str
    cosine: float  # of the whole arrays
    worst_row: float  # the lowest cosine of any one patch or token
    error: float  # ‖other − reference‖ / ‖reference‖, which also sees a wrong scale

    def __str__(self) -> str:
        return (
            f"{self.name:24} cosine {self.cosine:9.6f}   worst row {self.worst_row:9.6f}   "
            f"error {self.error:.1e}"
        )


def compare_layers(reference: Mapping[str, Any], other: Mapping[str, Any]) -> list[LayerMatch]:
    """Compare the arrays that have the same name in both, in the order of `reference`.

    Each side is `Explanation.activations()`, an open .npz file, or any mapping to arrays whose
    first axis is the patches or tokens. A leading batch axis of 1 is ignored.
    """
    names = [name for name in reference if name in other]
    if not names:
        examples = " and ".join(repr(next(iter(side), "nothing")) for side in (reference, other))
        raise OptionError(f"The two share no name (they begin with {examples}): rename one side.")
    return [
        _match(name, _flattened(name, reference[name]), _flattened(name, other[name]))
        for name in names
    ]


def _flattened(name: str, values: Any) -> np.ndarray:
    try:
        array = np.atleast_2d(np.asarray(values, np.float64))
    except (TypeError, ValueError) as error:
        raise OptionError(f"{name} is no array of numbers: leave it out.") from error
    array = array[0] if array.ndim > 2 and len(array) == 1 else array
    return array.reshape(len(array), -1)


def _match(name: str, reference: np.ndarray, other: np.ndarray) -> LayerMatch:
    if reference.shape != other.shape:
        raise OptionError(
            f"{name} has the shapes {reference.shape} and {other.shape}: "
            "give both the same image and prompt, and cut off any padding."
        )
    with np.errstate(all="ignore"):  # a NaN or an infinity in a dump shows in the result
        distance = np.linalg.norm(other - reference)
        error = distance / np.linalg.norm(reference) if distance else 0
        whole = _cosines(reference.reshape(1, -1), other.reshape(1, -1))[0]
        return LayerMatch(name, float(whole), float(_cosines(reference, other).min()), float(error))


def _cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return np.where(lengths == 0, (a == b).all(axis=1), (a * b).sum(axis=1) / lengths)
