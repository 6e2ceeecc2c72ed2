"""Trying repacked weights on the card that will run them.

Whether XLA widens them inside the product depends on the card and on the version of JAX.
"""

import logging
import math
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from la_jax.formats import Format
from la_jax.ops import api
from la_jax.ops.weights import Packed, Repacked

log = logging.getLogger(__name__)

_TOKENS = 12  # a block step
_MLP = 11008, 2048
_MATRICES = (Format.Q4_K, _MLP), (Format.Q4_K, _MLP[::-1]), (Format.Q8_0, _MLP)
_MOST_ERROR = 0.02  # of bfloat16, which XLA may round to fewer times than we ask


@cache
def repacking_works(device: jax.Device) -> bool:
    try:
        obstacle = "XLA does not fuse them" if not is_fused(device) else None
        if not (obstacle or all(_is_right(device, *each) for each in _MATRICES)):
            obstacle = "their products are wrong"
    except (RuntimeError, NotImplementedError, ValueError) as error:
        obstacle = str(error).partition("\n")[0]
    if obstacle:
        log.info("The weights are not repacked: %s.", obstacle)
    return not obstacle


def is_fused(device: jax.Device) -> bool:
    """Whether no widened matrix is written to memory. The device need not be there."""
    return all(
        _compiled(device, format, shape).memory_analysis().temp_size_in_bytes < math.prod(shape)
        for format, shape in _MATRICES
    )


@cache
def _compiled(device: jax.Device, format: Format, shape: tuple[int, int]) -> Any:
    data: Any = jax.ShapeDtypeStruct((format.byte_count(math.prod(shape)),), jnp.uint8)
    x = jax.ShapeDtypeStruct((_TOKENS, shape[1]), jnp.float32)
    home = jax.sharding.NamedSharding(jax.sharding.Mesh([device], ("card",)), jax.P())
    product = jax.jit(partial(api.matmul, backend="bfloat16"), in_shardings=home)
    return product.lower(x, jax.eval_shape(Repacked.of, Packed(data, format, shape))).compile()


def _is_right(device: jax.Device, format: Format, shape: tuple[int, int]) -> bool:
    compiled, rng = _compiled(device, format, shape), np.random.default_rng(0)

    def seeded(like: Any) -> np.ndarray:
        if jnp.issubdtype(like.dtype, jnp.floating):
            return rng.standard_normal(like.shape, np.float32).astype(like.dtype)
        return rng.integers(-128, 128, like.shape, np.int8).astype(like.dtype)

    x, weight = jax.tree.map(seeded, compiled.args_info[0])
    found = np.asarray(compiled(x, weight))
    values = weight.codes.reshape(*weight.scales.shape, -1).astype(np.float32)
    values *= weight.scales[..., None].astype(np.float32)
    if weight.offsets is not None:
        values += weight.offsets[..., None].astype(np.float32)
    wanted = x @ values.reshape(shape).T
    return bool(np.abs(found - wanted).max() <= _MOST_ERROR * np.abs(wanted).max())
