"""Reaching the figures and the explorer, whose packages are optional and slow to import."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from la_jax.errors import LaJaxError, OptionError, install_extra
from la_jax.explain.activations import LayerMatch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from la_jax.explain import figures as figures
else:

    class _Figures:
        """Stands for the `figures` module, which imports matplotlib, until it is used."""

        def __getattr__(self, name: str) -> object:
            return getattr(view("figures", "matplotlib"), name)

    figures = _Figures()

_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg", ".html")


def saved_suffix(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in _SUFFIXES:
        raise OptionError(f"{path} names no figure or explorer: use {', '.join(_SUFFIXES)}.")
    return suffix


def view(module: str, *packages: str) -> ModuleType:
    if missing := [package for package in packages if find_spec(package) is None]:
        remedy = install_extra("notebooks")
        raise LaJaxError(f"This view needs {' and '.join(missing)}: {remedy}.")
    return import_module(f"la_jax.explain.{module}")


def plot_comparison(comparisons: Mapping[str, Sequence[LayerMatch]]) -> "Figure":
    """Cosine and error along the model: a line for each named result of `compare_layers`."""
    return figures.comparisons(comparisons)
