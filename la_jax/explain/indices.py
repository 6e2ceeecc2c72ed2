"""Choosing boxes, tokens, layers and heads by the numbers that users give."""

from collections.abc import Iterable
from numbers import Integral

import numpy as np

from la_jax.errors import OptionError


def checked_index(name: str, index: object, count: int) -> int:
    """`index` as a place among `count` things. A negative one counts from the end."""
    if not count:
        raise OptionError(f"The answer has no {name}: see `result.answer`, or use `token(i)`.")
    if not isinstance(index, Integral) or not -count <= int(index) < count:
        raise OptionError(f"{name} is {index!r}: use a whole number from 0 to {count - 1}.")
    return int(index) % count


def checked_layers(layers: Iterable[int] | None, count: int) -> list[int]:
    """In order. None is all, and a negative one counts from the end."""
    if layers is None:
        return list(range(count))
    if not isinstance(layers, Iterable) or not (chosen := list(layers)):
        raise OptionError(f"layers is {layers!r}: give a list of at least one layer.")
    return sorted({checked_index("layer", layer, count) for layer in chosen})


def of_heads(array: np.ndarray, layer: int | None, head: int | None) -> np.ndarray:
    """From (layers, heads, ...) to (chosen, ...). None chooses every layer, or every head."""
    if layer is not None:
        array = array[[checked_index("layer", layer, array.shape[0])]]
    if head is not None:
        array = array[:, [checked_index("head", head, array.shape[1])]]
    return array.reshape(-1, *array.shape[2:])
