"""Qwen2, the language model. Positions and masks are inputs, because block decoding bends both."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float, Int

from la_jax.config import LanguageConfig
from la_jax.model.layers import Linear, RMSNorm, Turn, matrix
from la_jax.model.repeating import call_repeated
from la_jax.ops.api import attention, operand_type
from la_jax.ops.masks import SpanMask, causal, for_rows, zero_padding
from la_jax.ops.weights import take_rows

Hidden = Float[Array, "rows width"]


class LayerCache(NamedTuple):
    keys: Float[Array, "slots kv_heads size"]
    values: Float[Array, "slots kv_heads size"]


Cache = tuple[LayerCache, ...]  # one for each layer


class Placement(NamedTuple):
    """Where the rows stand: the same for every layer."""

    turn: Turn
    visible: SpanMask
    first_slot: Int[Array, ""] | int


def empty_cache(config: LanguageConfig, slots: int) -> Cache:
    shape, dtype = (slots, config.kv_heads, config.head_size), operand_type(config.backend)
    return tuple(
        LayerCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(config.layers)
    )


class Qwen2(nn.Module):
    config: LanguageConfig

    def setup(self) -> None:
        config = self.config
        self.embedding = matrix(self, "embedding", (config.vocab_size, config.width))
        self.layer = [Layer(config) for _ in range(config.layers)]
        self.final_norm = RMSNorm(config.norm_eps)
        self.head = Linear(config.vocab_size, config.backend, use_bias=False)

    def embed(self, token_ids: Int[Array, " rows"]) -> Hidden:
        return take_rows(self.embedding, token_ids)

    def __call__(
        self,
        x: Hidden,
        cache: Cache | None = None,
        first_slot: Int[Array, ""] | int = 0,
        positions: Int[Array, " rows"] | None = None,
        visible: SpanMask | None = None,
    ) -> tuple[Hidden, Cache]:
        """Run embedded rows, writing their keys and values to the cache from `first_slot` on.

        By default the cache holds just these rows, a row's position is its slot, and attention
        is causal. Rows that see nothing are padding, and their results mean nothing.
        """
        config, slots = self.config, first_slot + jnp.arange(len(x))
        frequencies = config.rope_base ** -(jnp.arange(0, config.head_size, 2) / config.head_size)
        angles = jnp.outer(slots if positions is None else positions, frequencies)[:, None]
        visible = causal(slots) if visible is None else visible
        placement = Placement(Turn.by(angles), visible, first_slot)
        x = zero_padding(x, for_rows(visible, len(x)))  # no bias reaches x, so they stay zeros

        updated = []
        for layer, past in zip(self.layer, cache or empty_cache(config, len(x)), strict=True):
            x, past = call_repeated(layer, x, past, placement)
            updated.append(past)
        return self.final_norm(x), tuple(updated)

    def logits(self, hidden: Float[Array, "... width"]) -> Float[Array, "... vocabulary"]:
        return self.head(hidden)


class Layer(nn.Module):
    config: LanguageConfig

    @nn.compact
    def __call__(self, x: Hidden, past: LayerCache, at: Placement) -> tuple[Hidden, LayerCache]:
        config = self.config
        normed = RMSNorm(config.norm_eps, name="attention_norm")(x)
        mixed, past = Attention(config, name="attention")(normed, past, at)
        x += mixed
        return x + MLP(config, name="mlp")(RMSNorm(config.norm_eps, name="mlp_norm")(x)), past


class Attention(nn.Module):
    config: LanguageConfig

    @nn.compact
    def __call__(self, x: Hidden, past: LayerCache, at: Placement) -> tuple[Hidden, LayerCache]:
        config = self.config

        def project(name: str, heads: int) -> Array:
            linear = Linear(heads * config.head_size, config.backend, config.qkv_bias, name=name)
            return rearrange(linear(x), "rows (heads size) -> rows heads size", heads=heads)

        def write(old: Array, new: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), at.first_slot, 0)

        q = rotate_halves(project("q", config.heads), at)
        keys = write(past.keys, rotate_halves(project("k", config.kv_heads), at))
        values = write(past.values, project("v", config.kv_heads))
        self.sow("intermediates", "queries", q)
        mixed = attention(q, keys, values, at.visible, config.backend)
        mixed = rearrange(mixed, "rows heads size -> rows (heads size)")
        out = Linear(config.width, config.backend, use_bias=False, name="o")(mixed)
        return out, LayerCache(keys, values)


class MLP(nn.Module):
    config: LanguageConfig

    @nn.compact
    def __call__(self, x: Hidden) -> Hidden:
        config = self.config

        def linear(name: str, outputs: int) -> Linear:
            return Linear(outputs, config.backend, use_bias=False, name=name)

        gate, up = linear("gate", config.mlp_width)(x), linear("up", config.mlp_width)(x)
        return linear("down", config.width)(jax.nn.silu(gate) * up)


def rotate_halves(
    x: Float[Array, "rows heads size"], at: Placement
) -> Float[Array, "rows heads size"]:
    """The rotary embedding: channel c of the first half pairs with channel c of the second."""
    halves = rearrange(x, "rows heads (two half) -> rows heads two half", two=2)
    return at.turn.rotate(halves, axis=-2).reshape(x.shape)
