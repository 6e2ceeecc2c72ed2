"""The block formats in plain JAX: bytes in, float32 out."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt8

from la_jax.formats import FLOAT_TYPES, Format

Blocks = UInt8[Array, "blocks bytes"]
Shares = Float[Array, "blocks shares"]  # each serves an equal share of its block
# A weight is scale * code - minimum. Codes have a sign only if there are no minimums.
Codes = tuple[Int[Array, "blocks weights"], Shares, Shares | None]


def dequantize(data: UInt8[Array, "... bytes"], format: Format) -> Float[Array, "... weights"]:
    blocks = data.reshape(-1, format.block_bytes)
    if format in FLOAT_TYPES:
        values = lax.bitcast_convert_type(blocks, FLOAT_TYPES[format]).astype(jnp.float32)
    else:
        values = _scaled(*codes_of(blocks, format))
    return values.reshape(*data.shape[:-1], -1)


def codes_of(blocks: Blocks, format: Format) -> Codes:
    return _DECODERS[format](blocks)


def code_bits(format: Format) -> int:
    """Of a quantized format, whose name has them as its first digit."""
    return int(next(filter(str.isdigit, format.name)))


def _stored(values: Array) -> Array:
    """`values`, written to memory on the CPU, which makes the k-quants several times faster.

    Fused with the reshape that follows, their loop would not be vectorised. XLA drops barriers
    before it fuses, but it never fuses across a conditional.
    """

    def apart(values: Array) -> Array:
        return lax.cond(lax.optimization_barrier(True), lambda same: same, jnp.zeros_like, values)

    return lax.platform_dependent(values, cpu=apart, default=lambda same: same)


def _fields(blocks: Blocks, *sizes: int) -> list[Blocks]:
    return lax.split(blocks, sizes, axis=1)  # type: ignore[return-value]


def _half(two_bytes: Blocks) -> Array:
    return lax.bitcast_convert_type(two_bytes, jnp.float16).astype(jnp.float32)[:, None]


def _signed(data: Blocks) -> Array:
    return lax.bitcast_convert_type(data, jnp.int8)


def _unpack(data: Blocks, bits: int, run: int) -> Array:
    """Small integers, stored as the lowest `bits` of `run` bytes, then their next, and so on."""
    shifts = jnp.arange(0, 8, bits, dtype=jnp.uint8)[:, None]
    runs = data.reshape(len(data), -1, 1, run)
    return _stored((runs >> shifts) & (2**bits - 1)).reshape(len(data), -1).astype(jnp.int32)


def _scaled(q: Array, scales: Array, minimums: Array | None) -> Array:
    if scales.shape[1] == 1:
        return scales * q if minimums is None else scales * q - minimums
    values = scales[..., None] * q.reshape(*scales.shape, -1)
    return _stored(values if minimums is None else values - minimums[..., None])


def _q4_0(blocks: Blocks) -> Codes:
    d, low = _fields(blocks, 2, 16)
    return _unpack(low, 4, 16) - 8, _half(d), None


def _q5_0(blocks: Blocks) -> Codes:
    d, high, low = _fields(blocks, 2, 4, 16)
    return _unpack(low, 4, 16) + 16 * _unpack(high, 1, 1) - 16, _half(d), None


def _q8_0(blocks: Blocks) -> Codes:
    d, q = _fields(blocks, 2, 32)
    return _signed(q), _half(d), None


def _q2_k(blocks: Blocks) -> Codes:
    scales, q, d, dmin = _fields(blocks, 16, 64, 2, 2)
    return _unpack(q, 2, 32), _half(d) * (scales & 15), _half(dmin) * (scales >> 4)


def _q3_k(blocks: Blocks) -> Codes:
    high, low, scales_low, scales_high, d = _fields(blocks, 32, 64, 8, 4, 2)
    scales = _unpack(scales_low, 4, 8) + 16 * _unpack(scales_high, 2, 4) - 32
    return _unpack(low, 2, 32) + 4 * _unpack(high, 1, 32) - 4, _half(d) * scales, None


def _q4_or_q5_k(blocks: Blocks, high_bytes: int) -> Codes:
    d, dmin, a, b, c, high, low = _fields(blocks, 2, 2, 4, 4, 4, high_bytes, 128)
    scales = jnp.concatenate([a & 63, (c & 15) | (a >> 6 << 4)], axis=1)
    minimums = jnp.concatenate([b & 63, (c >> 4) | (b >> 6 << 4)], axis=1)
    q = _unpack(low, 4, 32) + (16 * _unpack(high, 1, 32) if high_bytes else 0)
    return q, _half(d) * scales, _half(dmin) * minimums


def _q6_k(blocks: Blocks) -> Codes:
    low, high, scales, d = _fields(blocks, 128, 64, 16, 2)
    return _unpack(low, 4, 64) + 16 * _unpack(high, 2, 32) - 32, _half(d) * _signed(scales), None


def _mlx(blocks: Blocks, bits: int) -> Codes:
    *header, q = _fields(blocks, 4, 4, 8 * bits)
    scale, bias = (lax.bitcast_convert_type(each, jnp.float32)[:, None] for each in header)
    return _unpack(q, bits, 1), scale, -bias


_DECODERS: dict[Format, Callable[[Blocks], Codes]] = {
    Format.Q4_0: _q4_0,
    Format.Q5_0: _q5_0,
    Format.Q8_0: _q8_0,
    Format.Q2_K: _q2_k,
    Format.Q3_K: _q3_k,
    Format.Q4_K: partial(_q4_or_q5_k, high_bytes=0),
    Format.Q5_K: partial(_q4_or_q5_k, high_bytes=32),
    Format.Q6_K: _q6_k,
    Format.MLX4: partial(_mlx, bits=4),
    Format.MLX8: partial(_mlx, bits=8),
}
