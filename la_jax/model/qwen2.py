"""Qwen2, the language model. Positions and masks are inputs, because block decoding sets both."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from la_jax.config import Backend, LanguageConfig
from la_jax.model.layers import DotProductAttention, Linear, RMSNorm, RoPE, matrix
from la_jax.ops import api as ops
from la_jax.ops.hook_points import named
from la_jax.ops.masks import SpanMask, causal, is_padding
from la_jax.ops.recomputing import call_layer
from la_jax.ops.weights import Weight, take_rows

Hidden = Float[Array, "tokens width"]


class LayerCache(NamedTuple):
    keys: Float[Array, "slots kv_heads size"]
    values: Float[Array, "slots kv_heads size"]


KVCache = tuple[LayerCache, ...]


class Placement(NamedTuple):
    """Where the tokens stand and what they see. It is the same for every layer."""

    rope: RoPE
    mask: SpanMask
    first_slot: Int[Array, ""]
    is_padding: Bool[Array, " tokens"]
    has_gaps: bool = False  # whether tokens were dropped, which leaves their slots empty


def empty_cache(config: LanguageConfig, slots: int) -> KVCache:
    shape, dtype = (slots, config.kv_heads, config.head_size), ops.operand_type(config.backend)
    return tuple(
        LayerCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(config.layers)
    )


class Qwen2(nn.Module):
    config: LanguageConfig

    def setup(self) -> None:
        config = self.config
        self.embedding = matrix(self, "embedding", (config.vocab_size, config.width))
        self.layer = [self.make_layer(index, f"layer_{index}") for index in range(config.layers)]
        self.final_norm = RMSNorm(config.norm_eps)
        if self.is_initializing() or self.has_variable("params", "head"):
            self.head: nn.Module = Linear(config.vocab_size, config.backend, use_bias=False)
        else:
            self.head = TiedHead(lambda: self.embedding, config.backend)

    @nn.nowrap
    def make_layer(self, index: int, name: str) -> nn.Module:
        """Override this to put another class at some index."""
        return Layer(self.config, name=name)

    @nn.nowrap
    def before_layer(self, index: int, x: Hidden, at: Placement) -> tuple[Hidden, Placement]:
        """Where `dropping.py` takes tokens out."""
        return x, at

    def embed(self, token_ids: Int[Array, " tokens"]) -> Hidden:
        return take_rows(self.embedding, token_ids)

    def __call__(
        self,
        x: Hidden,
        cache: KVCache | None = None,
        first_slot: ArrayLike = 0,
        positions: Int[Array, " tokens"] | None = None,
        visible: SpanMask | None = None,
    ) -> tuple[Hidden, KVCache]:
        """Run embedded tokens, writing their keys and values to the cache from `first_slot` on.

        By default the cache holds just these tokens, a token's position is its slot, and the mask
        `visible` is causal. Tokens that see nothing are padding, and their results mean nothing.
        """
        config, slots = self.config, jnp.arange(len(x)) + first_slot
        frequencies = config.rope_base ** -(jnp.arange(0, config.head_size, 2) / config.head_size)
        rope = RoPE.of(jnp.outer(slots if positions is None else positions, frequencies))
        mask = causal(slots) if visible is None else visible
        at = Placement(rope, mask, jnp.asarray(first_slot), is_padding(mask, len(x)))
        x = named(self, "embedded", jnp.where(at.is_padding[:, None], 0, x))

        updated: list[LayerCache] = []
        for layer, past in zip(self.layer, cache or empty_cache(config, len(x)), strict=True):
            x, at = self.before_layer(len(updated), x, at)
            x, past = call_layer(layer, x, past, at)
            updated.append(past)
        return self.final_norm(x), tuple(updated)

    def logits(self, hidden: Float[Array, "... width"]) -> Float[Array, "... vocabulary"]:
        return self.head(hidden)


class TiedHead(nn.Module):
    """The output matrix of a checkpoint that has none but its embedding."""

    embedding: Callable[[], Weight]
    backend: Backend

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... vocabulary"]:
        return ops.matmul(x, self.embedding(), self.backend)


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
            return rearrange(linear(x), "tokens (heads size) -> tokens heads size", heads=heads)

        def write(old: Array, new: Array) -> Array:
            # Padding sees no key. If its softmax gives NaN, the cache must not spread that.
            new = jnp.where(at.is_padding[:, None, None], 0, new).astype(old.dtype)
            return jax.lax.dynamic_update_slice_in_dim(old, new, at.first_slot, 0)

        q = named(self, "queries", rotate_halves(project("q", config.heads), at.rope))
        k = named(self, "keys", rotate_halves(project("k", config.kv_heads), at.rope))
        keys, values = write(past.keys, k), write(past.values, project("v", config.kv_heads))
        gaps = [((keys == 0) & (values == 0)).all(axis=(1, 2))] if at.has_gaps else []
        mixed = DotProductAttention(config.backend, name="heads")(q, keys, values, at.mask, *gaps)
        mixed = rearrange(mixed, "tokens heads size -> tokens (heads size)")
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
        return linear("down", config.width)(named(self, "gated", jax.nn.silu(gate) * up))


def rotate_halves(
    x: Float[Array, "tokens heads size"], rope: RoPE
) -> Float[Array, "tokens heads size"]:
    """Rotate channel c of the first half together with channel c of the second."""
    halves = rearrange(x, "tokens heads (two half) -> tokens heads two half", two=2)
    return rope.rotate(halves, axis=-2).reshape(x.shape)
