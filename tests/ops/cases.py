"""Seeded problems with odd sizes and tails, which every back end must solve alike."""

from functools import reduce

import gguf
import ml_dtypes
import numpy as np

from la_jax.formats import FLOAT_TYPES, MLX_TYPES, Format, Tensor

# Where each format keeps its scales.
SCALES_AT = {
    Format.Q4_0: [0],
    Format.Q5_0: [0],
    Format.Q8_0: [0],
    Format.Q2_K: [80, 82],
    Format.Q3_K: [108],
    Format.Q4_K: [0, 2],
    Format.Q5_K: [0, 2],
    Format.Q6_K: [208],
    Format.MLX4: [0, 4],
    Format.MLX8: [0, 4],
}
# Those whose codes 8-bit products take as they are stored.
GROUPED = [Format.Q8_0, Format.Q5_0, Format.Q4_0, Format.Q5_K, Format.Q4_K, Format.MLX4]

# Rows, outputs and depth: each path of the kernels, more than one slab, and more than one band.
MATMUL_SHAPES = [(1, 53, 2321), (2, 7, 33), (12, 101, 4369), (37, 53, 4369), (1030, 5, 70)]

# Rows, slots, heads, key heads and head size. The last has several sets of queries in a task.
ATTENTION_SHAPES = [
    (1, 131, 16, 2, 128),
    (12, 77, 8, 2, 32),
    (101, 101, 3, 3, 72),
    (5, 9, 2, 1, 7),
    (1031, 53, 8, 2, 8),
]


def random_tensor(format, outputs, depth, seed=0):
    """Any bytes make valid weights, as long as the scales are finite."""
    rng = np.random.default_rng(seed)
    depth = -(-depth // format.block_weights) * format.block_weights
    if format in FLOAT_TYPES:
        values = rng.normal(size=outputs * depth).astype(FLOAT_TYPES[format])
        return Tensor(format, (outputs, depth), values.view(np.uint8))
    blocks = rng.integers(0, 256, (outputs * depth // format.block_weights, format.block_bytes))
    blocks = blocks.astype(np.uint8)
    for at in SCALES_AT[format]:
        scales = rng.uniform(0.002, 0.01, len(blocks)) * rng.choice([1, 1, 1, -1], len(blocks))
        put_scales(format, blocks, at, scales)
    return Tensor(format, (outputs, depth), blocks.ravel())


def uniform_tensor(format, byte):
    """One chunk of weights, all of whose bytes but the scales are alike."""
    blocks = np.full((256 // format.block_weights, format.block_bytes), byte, np.uint8)
    for at in SCALES_AT[format]:
        put_scales(format, blocks, at, np.array([0.01]))
    return Tensor(format, (1, 256), blocks.ravel())


def put_scales(format, blocks, at, scales):
    scales = scales.astype(np.float16)
    if format in MLX_TYPES.values():
        scales = scales.astype(np.float32)
    blocks[:, at : at + scales.itemsize] = scales[:, None].view(np.uint8)


def matmul_case(format, shape):
    """Inputs, weights, and their product in float64."""
    rows, outputs, depth = shape
    tensor = random_tensor(format, outputs, depth)
    x = np.random.default_rng(1).normal(size=(rows, tensor.shape[1])).astype(np.float32)
    return x, tensor, x.astype(np.float64) @ tensor.values().T


def attention_case(shape, seen_by_all=None):
    """Queries, keys, values, a mask with both of its parts, and the result in float64."""
    rows, slots, heads, kv_heads, size = shape
    rng = np.random.default_rng(2)
    q = rng.normal(size=(rows, heads, size)).astype(np.float32)
    k, v = rng.normal(size=(2, slots, kv_heads, size)).astype(np.float32)
    prefix, start = rng.integers(1, slots + 1, (2, rows))
    visible = np.stack([prefix, start, start + rng.integers(0, 7, rows)], axis=1).astype(np.int32)
    if seen_by_all is not None:
        visible[:] = seen_by_all, 0, 0

    slot = np.arange(slots)
    seen = (slot < visible[:, :1]) | ((visible[:, 1:2] <= slot) & (slot < visible[:, 2:]))
    keys, values = (np.repeat(x.astype(np.float64), heads // kv_heads, axis=1) for x in (k, v))
    weights = np.exp(np.einsum("rhd,shd->hrs", q, keys) / np.sqrt(size)) * seen
    weights /= weights.sum(axis=-1, keepdims=True)
    return q, k, v, visible, np.einsum("hrs,shd->rhd", weights, values)


def spread(matrix):
    """Each 32 values of a row in Hadamard's basis."""
    basis = reduce(np.kron, [np.array([[1, 1], [1, -1]]) / 2**0.5] * 5)
    basis *= 1 - 2 * (0xFE6E1CEA >> np.arange(32)[:, None] & 1)
    padded = np.pad(matrix.astype(np.float64), [(0, 0), (0, -matrix.shape[1] % 32)])
    return (padded.reshape(len(matrix), -1, 32) @ basis).reshape(padded.shape)


def in_int8_groups(matrix):
    """With each 32 values of a row rounded against their largest."""
    groups = matrix.astype(np.float64).reshape(len(matrix), -1, 32)
    units = np.abs(groups).max(axis=-1, keepdims=True) / 127
    return (np.round(groups / np.maximum(units, 1e-30)) * units).reshape(matrix.shape)


def in_scaled_runs(matrix, code_bits):
    """As AVX2 rounds: 16 or 8 values against their largest or, for codes of 8 bits, four values so
    that those of one sign add up to about 126 at most."""
    padded = np.pad(matrix.astype(np.float64), [(0, 0), (0, -matrix.shape[1] % 256)])
    steps, within = {4: 8, 5: 4, 8: 2}[code_bits], {"axis": (2, 4), "keepdims": True}
    chunks = padded.reshape(-1, 64 // steps, steps, 2, 2)
    units = np.abs(chunks).max(axis=(1, 2, 3, 4), keepdims=True) / 126.4 / 8190
    reaches = np.abs(chunks).max(**within)
    if code_bits == 8:
        units, reaches = (
            4 * units,
            (np.abs(chunks).sum(**within) + np.abs(chunks.sum(**within))) / 2,
        )
    sizes = np.round(reaches / 126.4 / units + 0.501) * units
    return (np.round(chunks / sizes) * sizes).reshape(padded.shape)[:, : matrix.shape[1]]


def customary_error(x, tensor):
    """The product's error with its inputs rounded as others round them: to bfloat16 for float
    weights, as the official model does, and to blocks of 32 int8 for the rest, as ggml does."""
    if tensor.format in FLOAT_TYPES:
        rounded = x.astype(ml_dtypes.bfloat16).astype(np.float64)
    else:
        rounded = gguf.dequantize(
            gguf.quantize(x, gguf.GGMLQuantizationType.Q8_0), gguf.GGMLQuantizationType.Q8_0
        )
    weights = tensor.values().T.astype(np.float64)
    return np.linalg.norm((rounded - x) @ weights) / np.linalg.norm(x @ weights)
