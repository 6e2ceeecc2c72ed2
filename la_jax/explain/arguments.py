"""Checking what users pass in, and that the optional packages are there."""

from importlib import import_module
from importlib.util import find_spec
from numbers import Integral
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from la_jax.errors import LaJaxError, OptionError, install_extra

if TYPE_CHECKING:
    from la_jax.explain import figures as figures
else:

    class _Figures:
        """Stands for the `figures` module, which imports matplotlib, until it is used."""

        def __getattr__(self, name: str) -> object:
            return getattr(view("figures", "matplotlib"), name)

    figures = _Figures()


def view(module: str, *packages: str) -> ModuleType:
    if missing := [package for package in packages if find_spec(package) is None]:
        remedy = install_extra("notebooks")
        raise LaJaxError(f"This view needs {' and '.join(missing)}: {remedy}.")
    return import_module(f"la_jax.explain.{module}")


def checked_index(name: str, index: object, count: int) -> int:
    """`index` as a place among `count` things. A negative one counts from the end."""
    if not count:
        raise OptionError(f"The answer has no {name}: see `result.answer`, or use `token(i)`.")
    if not isinstance(index, Integral) or not -count <= int(index) < count:
        raise OptionError(f"{name} is {index!r}: use a whole number from 0 to {count - 1}.")
    return int(index) % count


def of_heads(array: np.ndarray, layer: int | None, head: int | None) -> np.ndarray:
    """From (layers, heads, ...) to (chosen, ...). None chooses every layer, or every head."""
    if layer is not None:
        array = array[[checked_index("layer", layer, array.shape[0])]]
    if head is not None:
        array = array[:, [checked_index("head", head, array.shape[1])]]
    return array.reshape(-1, *array.shape[2:])
