"""Ranking attention heads by where they look, and switching them off."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from la_jax.config import Config
from la_jax.errors import OptionError
from la_jax.explain.indices import checked_index
from la_jax.runtime.hooks.wiring import Hook

Heads = Iterable[Sequence[Any]]  # each begins with a layer and a head, as a `HeadScore` does
Shares = Float[np.ndarray, "layers heads"]


class HeadScore(NamedTuple):
    """Shares of a head's whole attention, averaged over the boxes."""

    layer: int
    head: int
    inside: float  # in the predicted box
    image: float  # anywhere in the image

    def __str__(self) -> str:
        return (
            f"layer {self.layer:2} head {self.head:2}: "
            f"{self.inside:4.0%} in the box, {self.image:4.0%} in the image"
        )


def ranked(inside: Shares, in_image: Shares) -> list[HeadScore]:
    """Every head, beginning with the one that gives the box the most."""
    scores = [
        HeadScore(layer, head, float(inside[layer, head]), float(in_image[layer, head]))
        for layer, head in np.ndindex(inside.shape)
    ]
    return sorted(scores, key=lambda score: -score.inside)


class _Hookable(Protocol):
    """What is needed of `Locator`, which imports this package."""

    @property
    def config(self) -> Config: ...
    def with_hooks(self, hooks: Mapping[str, Hook]) -> Self: ...


Locator = TypeVar("Locator", bound=_Hookable)


def without_heads(locator: Locator, heads: Heads = (), *, vision: Heads = ()) -> Locator:
    """A Locator in which these (layer, head) pairs of the language model, and of the vision
    tower, add nothing. It hooks their outputs, and `locator` stays as it is."""
    off: dict[str, np.ndarray] = {}
    for name, pairs, tower in (
        ("language/layer_{}/attention/heads", heads, locator.config.language),
        ("vision/block_{}/heads", vision, locator.config.vision),
    ):
        for pair in pairs:
            if np.ndim(pair) != 1 or len(pair) < 2:
                raise OptionError(f"{pair!r} is no head: give a list of (layer, head) pairs.")
            layer = checked_index("layer", pair[0], tower.layers)
            head = checked_index("head", pair[1], tower.heads)
            off.setdefault(name.format(layer), np.zeros(tower.heads, bool))[head] = True
    return locator.with_hooks({name: _zeroing(mask) for name, mask in off.items()})


def _zeroing(off: Bool[np.ndarray, " heads"]) -> Hook:
    """A mask has one shape for any choice of heads, so all choices share one compilation."""
    return lambda x, at: jnp.where(off[:, None], 0, x)
