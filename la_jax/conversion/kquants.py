"""Encoders for GGUF's Q4_K, Q5_K and Q6_K, which the `gguf` package can only decode.

A block holds 256 weights in groups. Each group has its own evenly spaced grid, whose step is a
small integer times the block's float16 unit. We fit each group's grid by least squares, round
the grids to what a block can hold, and then give each weight the nearest level.

Arrays are (weight in its group, group), so that NumPy's sums run along many groups at once.
"""

from typing import Any

import numpy as np
from einops import rearrange
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Bytes = NDArray[np.uint8]

# A first grid spans a group's range in this many more steps than the type has. Clipping the
# extremes a little, or leaving a level unused, often lets the rest fall nearer to their levels.
_OFFSET_STRETCHES = (-0.5, 0.1, 0.7)
_SYMMETRIC_STRETCHES = (-1.5, -1.0, -0.6, -0.3, 0.0, 0.3, 0.6)


def encode_q4_k(values: Floats) -> Bytes:
    head, levels = _offset_blocks(values, top=15)
    return np.hstack([head, _pack(levels, bits=4, stride=32)]).ravel()


def encode_q5_k(values: Floats) -> Bytes:
    head, levels = _offset_blocks(values, top=31)
    high, low = _pack(levels >> 4, bits=1, stride=32), _pack(levels & 15, bits=4, stride=32)
    return np.hstack([head, high, low]).ravel()


def encode_q6_k(values: Floats) -> Bytes:
    """weight = unit * scale * (level - 32), with an int8 scale for each 16 weights."""
    groups = _groups(values, 16)
    least, most = groups.min(axis=0), groups.max(axis=0)
    peak = np.where(most > -least, most, least)
    best_step, best_gain = np.zeros_like(peak), np.zeros_like(peak)
    for stretch in _SYMMETRIC_STRETCHES:
        # There is a level -32 but no +32, so the peak goes to the negative end.
        levels = _nearest(groups, peak / -(32 + stretch), -32, 31)
        overlap = _dot(levels, groups)
        step = _ratio(overlap, _dot(levels, levels))
        gain = step * overlap  # how much of the group's squared length the grid explains
        best_step = np.where(gain > best_gain, step, best_step)
        best_gain = np.maximum(gain, best_gain)
    unit, scales, step = _share_unit(best_step, per_block=16, top=127)
    codes = _blocks(_nearest(groups, step, -32, 31) + 32)
    low, high = _pack(codes & 15, bits=4, stride=64), _pack(codes >> 4, bits=2, stride=32)
    return np.hstack([low, high, scales, unit]).ravel()


def _offset_blocks(values: Floats, top: int) -> tuple[Bytes, Bytes]:
    """weight = unit * scale * level - drop_unit * drop, with 6-bit numbers for each 32 weights.

    Gives each block's first 16 bytes, and its levels.
    """
    groups = _groups(values, 32)
    step, drop = _fit_offset_grids(groups, top)
    unit, scales, rounded_step = _share_unit(step, per_block=8, top=63)
    # Keep the grid's middle in place, now that its step has changed.
    drop = np.maximum(drop + (rounded_step - step) * (top / 2), 0)
    drop_unit, drops, drop = _share_unit(drop, per_block=8, top=63)
    # The first four scales and drops have a byte each, and lend its top bits to the last four.
    sixes = [part[:, :4] | (part[:, 4:] >> 4 << 6) for part in (scales, drops)]
    nibbles = (scales[:, 4:] & 15) | (drops[:, 4:] << 4)
    levels = _blocks(_nearest(groups + drop, rounded_step, 0, top))
    return np.hstack([unit, drop_unit, *sixes, nibbles]), levels


def _fit_offset_grids(groups: Floats, top: int) -> tuple[Floats, Floats]:
    """Each group's step, and how far its level 0 lies below zero (it cannot lie above)."""
    size = len(groups)
    least, most, mean = np.minimum(groups.min(axis=0), 0), groups.max(axis=0), groups.mean(axis=0)
    centred = groups - mean
    best_step, best_drop, best_gain = (most - least) / top, -least, np.zeros_like(mean)
    for stretch in (*_OFFSET_STRETCHES, None):
        if stretch is None:  # a last round from the best grid so far
            step, drop = best_step, best_drop
        else:
            step = (most - least) / (top + stretch)
            drop = -least - step * (stretch / 2)
        levels = _nearest(groups + drop, step, 0, top)
        mean_level = levels.sum(axis=0) / size
        overlap = _dot(levels, centred)
        step = _ratio(overlap, _dot(levels, levels) - size * mean_level**2)
        drop, gain = step * mean_level - mean, step * overlap
        better = (gain > best_gain) & (drop >= 0)
        best_step, best_drop = np.where(better, step, best_step), np.where(better, drop, best_drop)
        best_gain = np.where(better, gain, best_gain)
    return best_step, best_drop


def _share_unit(wanted: Floats, per_block: int, top: int) -> tuple[Bytes, Bytes, Floats]:
    """A float16 unit a block, each group's multiple of it, and the values that those make."""
    wanted = wanted.reshape(-1, per_block)
    exact = np.abs(wanted).max(axis=1, keepdims=True) / top
    unit = exact.astype(np.float16)
    # Tiny units are coarse in float16, and one that was rounded down would clip.
    unit = np.where(unit < exact, np.nextafter(unit, np.float16(np.inf)), unit)
    multiples = _nearest(wanted, unit.astype(np.float32), -top, top)
    return unit.view(np.uint8), multiples.astype(np.int8).view(np.uint8), (multiples * unit).ravel()


def _nearest(values: Floats, step: Floats, least: int, most: int) -> Floats:
    levels = values * _ratio(np.ones_like(step), step)
    return np.clip(np.rint(levels, out=levels), least, most, out=levels)


def _ratio(top: Floats, bottom: Floats) -> Floats:
    """Zero where `bottom` is zero, or so near it that the ratio would overflow."""
    return np.divide(top, bottom, out=np.zeros_like(top), where=np.abs(bottom) > 1e-30)


def _dot(left: Floats, right: Floats) -> Floats:
    return np.einsum("wg,wg->g", left, right)


def _groups(values: Floats, size: int) -> Floats:
    return np.ascontiguousarray(values.reshape(-1, size).T)


def _blocks(levels: Floats) -> Bytes:
    return levels.astype(np.uint8).T.reshape(-1, 256)


def _pack(levels: NDArray[np.integer], bits: int, stride: int) -> Bytes:
    """Levels that lie `stride` apart share a byte, the first in its lowest bits."""
    pattern = "block (run slot byte) -> slot block (run byte)"
    slots = rearrange(levels, pattern, slot=8 // bits, byte=stride)
    return np.bitwise_or.reduce([part << (bits * n) for n, part in enumerate(slots)])
