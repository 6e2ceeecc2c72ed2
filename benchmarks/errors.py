"""How arrays are compared, here and in the tests."""

import numpy as np
from numpy.typing import ArrayLike


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """The length of the difference, over the length of what was expected."""
    ours, theirs = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if ours.shape != theirs.shape:
        raise ValueError(f"the shapes {ours.shape} and {theirs.shape} differ")
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
