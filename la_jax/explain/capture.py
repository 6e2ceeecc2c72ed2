"""The model a layer at a time, with what happens inside it by name.

Capturing from the whole model would compile every layer apart and hold all their activations at
once. Here one compiled layer serves them all, and the caller keeps what it wants.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float, Int
from PIL import Image

from la_jax.config import Config, LanguageConfig, VisionConfig
from la_jax.model.layers import LayerNorm
from la_jax.model.moonvit import Block, Grid, MoonViT, rotary_2d
from la_jax.model.projector import Projector
from la_jax.model.qwen2 import Cache, Hidden, LayerCache, Qwen2
from la_jax.ops.masks import SpanMask
from la_jax.ops.weights import Params, take_rows
from la_jax.runtime.engine import Engine

Named = dict[str, Array]  # by path below the module; "" is the module's own output


class Rows(NamedTuple):
    """Embedded rows, and where they stand."""

    x: Hidden
    first_slot: int
    positions: Int[Array, " rows"]
    visible: SpanMask


def language_layers(
    config: LanguageConfig, params: Params, rows: Rows, cache: Cache
) -> Iterator[tuple[Named, LayerCache, Hidden]]:
    """Each layer's activations, its cache with the rows written, and its output normalised."""
    for index, past in enumerate(cache):
        alone = {name: params[name] for name in ("embedding", "final_norm")}
        alone["layer_0"] = params[f"layer_{index}"]
        named, past, normalised = _language_layer(config, alone, rows, past)
        yield named, past, normalised
        rows = rows._replace(x=named[""])


@jax.jit(static_argnums=0)
def _language_layer(
    config: LanguageConfig, params: Params, rows: Rows, past: LayerCache
) -> tuple[Named, LayerCache, Hidden]:
    x, *placement = rows
    model = Qwen2(replace(config, layers=1))
    (normalised, (past,)), sown = _run(model, params, x, (past,), *placement)
    return _named(sown["layer_0"]), past, normalised


embed_tokens = jax.jit(take_rows)


class Tower:
    """The vision tower, on one picture."""

    def __init__(
        self, engine: Engine, params: Params, image: Image.Image, grid: tuple[int, int]
    ) -> None:
        self.config, self.image, self.grid = engine.config.vision, image, np.array(grid)
        self._engine, self._params = engine, params

    @cached_property
    def stem(self) -> Named:
        """What comes before the first block."""
        patches = self._engine.cut(self.image, None).patches
        return _vision_stem(self.config, self._params, patches, self.grid)

    def blocks(self, first: int, x: Array, keep: tuple[str, ...] = ()) -> Iterator[Named]:
        """Each block's activations from `first` on, given that block's input."""
        for index in range(first, self.config.layers):
            named = vision_block(self.config, keep, self._params[f"block_{index}"], x, self.grid)
            x = named[""].block_until_ready()  # or queued layers would all hold their memory
            yield named


@jax.jit(static_argnums=0)
def _vision_stem(config: VisionConfig, params: Params, patches: Array, grid: Grid) -> Named:
    named = _named(_run(MoonViT(replace(config, layers=0)), params, patches, grid)[1])
    return {name: named[name] for name in ("patch_embed", "embedded")}


@jax.jit(static_argnums=(0, 1))
def vision_block(
    config: VisionConfig,
    keep: tuple[str, ...] | None,
    params: Params,
    x: Float[Array, "rows width"],
    grid: Grid,
) -> Named:
    """The block's output, queries and keys, and the activations in `keep` (None is all)."""
    turn = rotary_2d(*jnp.divmod(jnp.arange(len(x)), grid[1]), config)
    named = _named(_run(Block(config), params, x, turn, grid[0] * grid[1])[1])
    return named if keep is None else {name: named[name] for name in ("", "queries", "keys", *keep)}


@jax.jit(static_argnums=0)
def vision_end(
    config: Config, norm: Params, projector: Params, x: Array, grid: Grid
) -> tuple[Array, Named]:
    """The tower's normalised output, and the projector's activations."""
    features = _run(LayerNorm(config.vision.norm_eps), norm, x)[0]
    return features, _named(_run(Projector(config), projector, features, grid)[1])


def on_host(array: Any) -> np.ndarray:
    return np.asarray(array, np.float32)


def _run(module: nn.Module, params: Params, *inputs: Any) -> tuple[Any, Any]:
    output, state = module.apply(
        {"params": params}, *inputs, capture_intermediates=True, mutable="intermediates"
    )
    return output, state["intermediates"]


def _named(sown: Any) -> Named:
    # Modules that also give back their cache give their output first.
    return {
        "/".join(part for part in path if part != "__call__"): jax.tree.leaves(values)[0]
        for path, values in flatten_dict(sown).items()
    }
