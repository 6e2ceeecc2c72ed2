"""`matmul` and `attention` on any back end, under `jit`, `vmap` and `grad`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from la_jax.config import Backend
from la_jax.ops import cudnn, native, reference
from la_jax.ops.masks import SpanMask, for_rows
from la_jax.ops.weights import Adapted, Packed, Weight


def operand_type(backend: Backend) -> Any:
    """What plain JAX rounds operands to on this back end. Sums and results are float32."""
    return jnp.bfloat16 if backend in ("bfloat16", "cudnn") else jnp.float32


def matmul(
    x: Float[Array, "... inputs"], weight: Weight, backend: Backend
) -> Float[Array, "... outputs"]:
    """`x @ weight.T`."""
    if isinstance(weight, Adapted):
        update = matmul(matmul(x, weight.a, backend), weight.b, backend)
        return matmul(x, weight.base, backend) + update
    if not isinstance(weight, Packed):
        return reference.contract("...i,oi->...o", x, weight, operand_type(backend))
    if x.shape[-1] != weight.shape[1]:
        raise ValueError(f"cannot multiply {x.shape} by the transpose of {weight.shape}")
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    return _packed_matmul(backend, rows, weight).reshape(*x.shape[:-1], weight.shape[0])


def attention(
    queries: Float[Array, "rows heads size"],
    keys: Float[Array, "slots kv_heads size"],
    values: Float[Array, "slots kv_heads size"],
    visible: SpanMask | Int[Array, ""],
    backend: Backend,
) -> Float[Array, "rows heads size"]:
    """Scaled dot-product attention. A scalar `visible` shows every row that many keys."""
    fused = {
        "native": queries.shape[-1] <= native.MAX_HEAD_SIZE,
        "cudnn": len(queries) >= cudnn.MIN_ROWS,
    }
    run = _fused_attention if fused.get(backend) else _portable_attention
    return run(backend, queries, keys, values, visible)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _packed_matmul(backend: Backend, x: Array, weight: Packed) -> Array:
    if backend == "native" and weight.format in native.FORMATS:
        return native.matmul(x, weight)
    return reference.matmul(x, weight, operand_type(backend))


# The backward pass decodes the weight again. Plain `grad` would keep every widened tile.
_packed_matmul.defvjp(
    lambda backend, x, weight: (_packed_matmul(backend, x, weight), weight),
    lambda backend, weight, y: (
        reference.matmul_transposed(y, weight, operand_type(backend)),
        None,
    ),
)


def _portable_attention(backend: Backend, q: Array, k: Array, v: Array, visible: Array) -> Array:
    return reference.attention(q, k, v, for_rows(visible, len(q)), operand_type(backend))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused_attention(backend: Backend, q: Array, k: Array, v: Array, visible: Array) -> Array:
    if backend == "cudnn":
        return cudnn.attention(q, k, v, visible)
    return native.attention(q, k, v, for_rows(visible, len(q)))


def _attention_backward(backend: Backend, inputs: tuple[Array, ...], y: Array) -> tuple[Any, ...]:
    """Fused kernels have no derivative, so take the reference path's."""
    *qkv, visible = inputs
    _, pull_back = jax.vjp(partial(_portable_attention, backend, visible=visible), *qkv)
    return (*pull_back(y), None)


_fused_attention.defvjp(
    lambda backend, *inputs: (_fused_attention(backend, *inputs), inputs), _attention_backward
)
