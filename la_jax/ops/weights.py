"""What a weight matrix can be: a plain array, packed bytes, repacked codes, or any of these with a
low-rank update."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int, UInt8

from la_jax.errors import CheckpointError
from la_jax.formats import Format, Tensor
from la_jax.ops.dequantize import code_bits, codes_of, dequantize

Params = dict[str, Any]

_PARTS = 8
_ALIGNMENT = 64  # JAX shares a NumPy array's memory only from such a boundary


@struct.dataclass
class Packed:
    """An (outputs, inputs) matrix as its file stores it, starting `skip` bytes into `data`."""

    data: UInt8[Array, " bytes"]
    format: Format = struct.field(pytree_node=False)
    shape: tuple[int, int] = struct.field(pytree_node=False)
    skip: int = struct.field(pytree_node=False, default=0)
    # Whether `int8` may round floats to 8 bits. Only the tower's blocks bear that.
    may_round: bool = struct.field(pytree_node=False, default=False)

    @classmethod
    def of(cls, tensor: Tensor, device: jax.Device, may_round: bool = False) -> "Packed":
        """On the CPU this shares the tensor's memory, so a mapped file is not read."""
        data, (outputs, inputs) = tensor.data, tensor.shape
        if len(data) + _ALIGNMENT >= 2**31:  # offsets are int32 on the device
            raise CheckpointError(f"A {tensor.shape} matrix takes over 2 GB: use a smaller type.")
        skip = data.ctypes.data % _ALIGNMENT if device.platform == "cpu" else 0
        if skip:  # reach back to the boundary, which lies in the same page of memory
            boundary = np.lib.stride_tricks.as_strided(data, (skip + 1,), (-1,))[skip:]
            data = np.lib.stride_tricks.as_strided(boundary, (skip + len(data),), (1,))
        return cls(jax.device_put(data, device), tensor.format, (outputs, inputs), skip, may_round)

    def rows(self, first: Int[Array, ""] | int, count: int) -> Float[Array, "count inputs"]:
        row_bytes = self.format.byte_count(self.shape[1])
        data = lax.dynamic_slice(self.data, (self.skip + first * row_bytes,), (count * row_bytes,))
        return dequantize(data.reshape(count, row_bytes), self.format)


@struct.dataclass
class Repacked:
    """A quantized matrix in a form that XLA widens inside the product, on NVIDIA's cards.

    A weight is scale * code + offset. XLA fuses that only if both are in bfloat16, are arguments
    of the program itself and not of a loop in it, and need no reshaping. It would cut the inputs
    of a matrix with few outputs into parts, to occupy the card, so such a matrix is stored cut.
    """

    codes: Int[Array, "outputs *parts inputs"]  # of 4 or 8 bits, with a sign
    scales: Float[Array, "outputs *parts groups"]
    offsets: Float[Array, "outputs *parts groups"] | None

    @staticmethod
    @jax.jit
    def of(packed: Packed) -> "Repacked":
        blocks = packed.data[packed.skip :].reshape(-1, packed.format.block_bytes)
        (codes, scales, minimums), bits = codes_of(blocks, packed.format), code_bits(packed.format)
        outputs, inputs = packed.shape
        parts = [_PARTS] * (outputs <= inputs and scales.size // outputs % _PARTS == 0)

        def by_row(values: Array, dtype: Any = jnp.bfloat16) -> Array:
            return values.reshape(outputs, *parts, -1).astype(dtype)

        offsets, middle = None, 2 ** (bits - 1)
        if minimums is not None:
            codes, offsets = codes - middle, by_row(middle * scales - minimums)
        return Repacked(by_row(codes, jnp.int4 if bits <= 4 else jnp.int8), by_row(scales), offsets)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape[0], math.prod(self.codes.shape[1:])

    def widened(self) -> Float[Array, "outputs *parts inputs"]:
        """In bfloat16. With these operations in another order, XLA does not fuse them."""
        groups = self.codes.astype(jnp.bfloat16).reshape(*self.scales.shape, -1)
        groups *= self.scales[..., None]
        if self.offsets is not None:
            groups += self.offsets[..., None]
        return groups.reshape(self.codes.shape)


@struct.dataclass
class Adapted:
    """`base + b @ a`, kept apart so that the base stays packed: LoRA."""

    base: "Weight"
    a: Float[Array, "rank inputs"]
    b: Float[Array, "outputs rank"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape


Weight = Array | Packed | Repacked | Adapted


def take_rows(weight: Weight, ids: Int[Array, " tokens"]) -> Float[Array, "tokens inputs"]:
    """`weight[ids]`, decoding no other row."""
    if isinstance(weight, Adapted):
        return take_rows(weight.base, ids) + _update(weight.b[ids], weight.a)
    if isinstance(weight, Packed):
        return jax.vmap(lambda row: weight.rows(row, 1)[0])(ids)
    if isinstance(weight, Repacked):
        return unpack(jax.tree.map(lambda field: field[ids], weight))
    return jnp.asarray(weight)[ids].astype(jnp.float32)


def unpack(params: Any, dtype: Any = jnp.float32) -> Any:
    """`params`, or any part of it, with each packed or adapted matrix as a plain array.

    Use it to look at weights, edit them, or differentiate with respect to them.
    """
    return jax.tree.map(
        lambda leaf: _widen(leaf, dtype) if _is_wrapped(leaf) else leaf, params, is_leaf=_is_wrapped
    )


def is_finite(weight: Weight) -> bool:
    return bool(jnp.isfinite(unpack(weight, jnp.bfloat16)).all())


def has_repacked(params: Params) -> bool:
    leaves = jax.tree.leaves(params, is_leaf=lambda leaf: isinstance(leaf, Repacked))
    return any(isinstance(leaf, Repacked) for leaf in leaves)


def _is_wrapped(leaf: Any) -> bool:
    return isinstance(leaf, Packed | Repacked | Adapted)


@jax.jit(static_argnames="dtype")
def _widen(weight: Weight, dtype: Any) -> Array:
    if isinstance(weight, Adapted):
        return (_widen(weight.base, jnp.float32) + _update(weight.b, weight.a)).astype(dtype)
    if isinstance(weight, Packed):
        return weight.rows(0, weight.shape[0]).astype(dtype)
    if isinstance(weight, Repacked):
        return weight.widened().reshape(weight.shape).astype(dtype)
    return weight.astype(dtype)


def _update(b: Array, a: Array) -> Array:
    return jnp.matmul(b, a, precision="highest")
