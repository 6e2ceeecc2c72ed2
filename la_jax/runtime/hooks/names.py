"""The names of activations, such as `language/layer_3/mlp`."""

import math
import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from la_jax.errors import OptionError

SCORES, WEIGHTS = "scores", "weights"  # below each `heads`: before the softmax, and after
LOGITS = "language/logits"

_LAYER = re.compile(r"(?<=^vision/block_)\d+|(?<=^language/layer_)\d+")
_TOWERS = ("vision", "projector", "language")
_ENDS = {"patch_embed": -2, "embedded": -1}


def layer_of(name: str) -> int | None:
    return int(found[0]) if (found := _LAYER.search(name)) else None


def in_every_layer(name: str) -> str:
    return _LAYER.sub("*", name)


def matches(name: str, pattern: object) -> bool:
    """As with file names, `*` stops at a slash."""
    parts, wanted = name.split("/"), str(pattern).split("/")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))


def matching(known: Sequence[str], patterns: Iterable[object]) -> list[str]:
    """The known names that any pattern matches. Each pattern must match one."""
    found = set()
    for pattern in patterns:
        if not (names := [name for name in known if matches(name, pattern)]):
            choices = {*known, *map(in_every_layer, known)}
            nearest = ", ".join(get_close_matches(str(pattern), choices, cutoff=0))
            raise OptionError(
                f"No activation is called {pattern!r}, and the nearest are {nearest}: "
                "see `activation_names()`."
            )
        found.update(names)
    return [name for name in known if name in found]


def in_order(names: Iterable[str]) -> list[str]:
    """Stage by stage, with a module's output after those of its parts."""

    def place(name: str) -> tuple[Any, ...]:
        tower, *below = name.split("/")
        layer = layer_of(name)
        depth = _ENDS.get("".join(below[:1]), math.inf) if layer is None else layer
        return _TOWERS.index(tower) if tower in _TOWERS else len(_TOWERS), depth, [*below, "~"]

    return sorted(set(names), key=place)
