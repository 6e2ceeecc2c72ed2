"""Switching attention heads off, by zeroing the columns that read their output."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol, Self, TypeVar

import jax
import numpy as np

from la_jax.config import Config
from la_jax.errors import OptionError
from la_jax.explain.arguments import checked_index
from la_jax.ops.weights import Adapted, Packed, Params, Weight, unpack

Heads = Iterable[Sequence[Any]]  # each begins with a layer and a head, as a `HeadScore` does


class _Editable(Protocol):
    """What is needed of `Locator`, which imports this package."""

    @property
    def config(self) -> Config: ...
    @property
    def params(self) -> Params: ...
    def with_params(self, params: Params) -> Self: ...


Locator = TypeVar("Locator", bound=_Editable)


def without_heads(locator: Locator, heads: Heads = (), *, vision: Heads = ()) -> Locator:
    """A Locator in which these (layer, head) pairs of the language model, and of the vision
    tower, add nothing. It shares all other weights with `locator`, which stays as it is."""
    config = locator.config
    params = jax.tree.map(lambda leaf: leaf, locator.params)  # new dictionaries, the same arrays
    for layer, off in _by_layer(heads, config.language.layers, config.language.heads).items():
        linear = params["language"][f"layer_{layer}"]["attention"]["o"]
        linear["weight"] = _silenced(linear["weight"], off, config.language.head_size)
    for layer, off in _by_layer(vision, config.vision.layers, config.vision.heads).items():
        linear = params["vision"][f"block_{layer}"]["wo"]
        linear["weight"] = _silenced(linear["weight"], off, config.vision.head_size)
    return locator.with_params(params)


def _by_layer(pairs: Heads, layers: int, heads: int) -> dict[int, list[int]]:
    found = defaultdict(list)
    for pair in pairs:
        if np.ndim(pair) != 1 or len(pair) < 2:
            raise OptionError(f"{pair!r} is no head: give a list of (layer, head) pairs.")
        found[checked_index("layer", pair[0], layers)].append(checked_index("head", pair[1], heads))
    return found


def _silenced(weight: Weight, heads: list[int], size: int) -> Any:
    if isinstance(weight, Adapted):
        base, a = (_silenced(part, heads, size) for part in (weight.base, weight.a))
        return replace(weight, base=base, a=a)
    if isinstance(weight, Packed) and size % weight.format.block_weights == 0:
        # Zero bytes decode to zeros in every format. Staying packed, it needs no new compilation.
        data: Any = np.array(weight.data)
        data[weight.skip :].reshape(weight.shape[0], -1, weight.format.byte_count(size))[
            :, heads
        ] = 0
        return replace(weight, data=data)
    plain = np.array(unpack(weight))
    plain.reshape(len(plain), -1, size)[:, heads] = 0
    return plain
