"""`matmul` and `attention` on any back end, under every transformation of JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from la_jax import edits
from la_jax.config import Backend
from la_jax.formats import FLOAT_TYPES
from la_jax.ops import cudnn, hook_points, native, reference
from la_jax.ops.derivatives import differentiated_as, linear_map
from la_jax.ops.masks import Gaps, Mask, per_token, without_gaps
from la_jax.ops.pins import kernels_match
from la_jax.ops.weights import Adapted, Packed, Repacked, Weight

_FEW_TOKENS = 64  # with more, the sums of a matrix's parts cost more than widening it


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
    if isinstance(weight, Repacked):  # a gradient widens it again, rather than keep it
        return jax.checkpoint(partial(_repacked_matmul, backend))(x, weight)
    if not isinstance(weight, Packed):
        return reference.contract("...i,oi->...o", x, weight, operand_type(backend))
    if x.shape[-1] != weight.shape[1]:
        raise ValueError(f"cannot multiply {x.shape} by the transpose of {weight.shape}")
    tokens = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    y = _traced_once(_packed_matmul)(backend, tokens, weight)
    return y.reshape(*x.shape[:-1], weight.shape[0])


def attention(
    queries: Float[Array, "tokens heads size"],
    keys: Float[Array, "slots kv_heads size"],
    values: Float[Array, "slots kv_heads size"],
    mask: Mask,
    backend: Backend,
    gaps: Gaps | None = None,
) -> Float[Array, "tokens heads size"]:
    """Scaled dot-product attention, by a fused kernel where one computes the reference's result."""

    def attend() -> Array:
        if gaps is None:
            return _traced_once(_attention)(backend, queries, keys, values, mask)
        order, spans = without_gaps(per_token(mask, len(queries)), gaps)
        return _traced_once(_attention)(backend, queries, keys[order], values[order], spans)

    if hooks := hook_points.listener.get():
        return hooks.attention(attend, queries, keys, values, mask, gaps, operand_type(backend))
    return attend()


def skip_padding(
    x: Float[Array, "tokens ..."], is_used: Bool[Array, " tokens"], backend: Backend
) -> Float[Array, "tokens ..."]:
    """`x` as a matmul's input or as queries, where the results of unused tokens do not matter."""
    # The native kernels leave out tokens that are all zeros. Others would only pay for the copy.
    return (
        jnp.where(jnp.expand_dims(is_used, range(1, x.ndim)), x, 0) if backend in native.BITS else x
    )


def cos_and_sin(angles: Array) -> tuple[Array, Array]:
    """Computed once, however many layers read them."""
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    one = cos**2 + sin**2  # XLA would recompute a bare sine in every layer, but not a quotient
    return cos / one, sin / one


def _traced_once(operation: Callable[..., Array]) -> Callable[..., Array]:
    """Calls with equal shapes share a trace, unless the code is patched."""
    return operation if edits.patches() else jax.jit(operation, static_argnums=0)


def _repacked_matmul(backend: Backend, x: Array, weight: Repacked) -> Array:
    if weight.codes.ndim == 2 or x.size > _FEW_TOKENS * x.shape[-1]:
        return matmul(x, weight.widened().reshape(weight.shape), backend)
    # Its own x, or XLA joins it with the matrices that share one, and widens them first.
    x += 0 * weight.codes[0, 0, 0].astype(x.dtype)
    parts = x.reshape(*x.shape[:-1], *weight.codes.shape[1:])
    sums = reference.contract("...pi,opi->p...o", parts, weight.widened(), operand_type(backend))
    return sums.sum(axis=0)


def _has_kernel(backend: Backend, weight: Packed) -> bool:
    return backend in native.BITS and weight.format in native.FORMATS and kernels_match("matmul")


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _packed_matmul(backend: Backend, x: Array, weight: Packed) -> Array:
    if _has_kernel(backend, weight):
        stays_wide = weight.format in FLOAT_TYPES and not weight.may_round
        return native.matmul(x, weight, native.BITS["native" if stays_wide else backend])
    return reference.matmul(x, weight, operand_type(backend))


@_packed_matmul.defjvp
def _packed_matmul_jvp(backend: Backend, inputs: Any, tangents: Any) -> tuple[Array, Array]:
    """Derivatives decode the weight again. Plain `grad` would keep every decoded tile."""
    dtype = operand_type(backend)

    def backward(weight: Packed, y: Array) -> Array:
        plain = partial(reference.matmul_transposed, dtype=dtype)
        if _has_kernel(backend, weight) and kernels_match("matmul_transposed"):
            return differentiated_as(plain, native.matmul_transposed)(y, weight)
        return plain(y, weight)

    tangent = linear_map(
        lambda weight, x: reference.matmul(x, weight, dtype), backward, inputs[1], tangents[0]
    )
    return _packed_matmul(backend, *inputs), tangent


def _attention(backend: Backend, q: Array, k: Array, v: Array, mask: Array) -> Array:
    fits_native = backend in native.BITS and q.shape[-1] <= native.MAX_HEAD_SIZE
    fits_cudnn = backend == "cudnn" and len(q) >= cudnn.MIN_TOKENS
    fused = (fits_native or fits_cudnn) and kernels_match("attention")
    return (_fused_attention if fused else _reference_attention)(backend, q, k, v, mask)


def _reference_attention(backend: Backend, q: Array, k: Array, v: Array, mask: Array) -> Array:
    return reference.attention(q, k, v, per_token(mask, len(q)), operand_type(backend))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fused_attention(backend: Backend, q: Array, k: Array, v: Array, mask: Array) -> Array:
    if backend == "cudnn":
        return cudnn.attention(q, k, v, mask)
    return native.attention(q, k, v, mask, native.BITS[backend])


@_fused_attention.defjvp
def _fused_attention_jvp(backend: Backend, inputs: Any, tangents: Any) -> tuple[Array, Array]:
    """The reference's derivative, for whose backward pass the CPU has a kernel."""

    def plain(mask: Array) -> Callable[..., Array]:
        return jax.checkpoint(lambda q, k, v: _reference_attention(backend, q, k, v, mask))

    def forward(inputs: Any, tangents: Any) -> Array:
        return jax.jvp(plain(inputs[3]), list(inputs[:3]), tangents)[1]

    def gradients(q: Array, k: Array, v: Array, mask: Array, of_out: Array) -> list[Array]:
        return list(jax.vjp(plain(mask), q, k, v)[1](of_out))

    def backward(inputs: Any, of_out: Array) -> list[Array]:
        return differentiated_as(gradients, native.attention_gradients)(*inputs, of_out)

    out, varied = _fused_attention(backend, *inputs), list(tangents[:3])
    if backend in native.BITS:
        return out, linear_map(forward, backward, inputs, varied)
    return out, forward(inputs, varied)
