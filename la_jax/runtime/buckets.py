"""The sizes that programs are compiled for: few enough to compile rarely, near enough to waste
little on padding."""

import numpy as np

JOINED_QUERY = 32  # tokens of a query that the image's forward pass has room for
OPENING = 32  # slots for the template's tokens before the image
_ANSWER_SLOTS = 128  # most answers fit; the cache grows for the rest


def patches(count: int, group: int) -> int:
    """Whole groups of patches, in four sizes to each doubling."""
    return group * _round_up(count // group, sizes_per_doubling=4, least=32)


def further_patches(count: int, group: int) -> int:
    """For training, where each size multiplies the programs that the other buckets make."""
    return group * _round_up(count // group, sizes_per_doubling=1, least=32)


def query_tokens(tokens: int) -> int:
    return _round_up(tokens, sizes_per_doubling=2, least=24)


def further_tokens(tokens: int) -> int:
    """For a query that has images in it."""
    return _round_up(tokens, sizes_per_doubling=2, least=64)


def answer_tokens(tokens: int) -> int:
    return _round_up(tokens, sizes_per_doubling=2, least=32)


def answers(count: int) -> int:
    """In a batch, on one device."""
    return count if count < 2 else _round_up(count, sizes_per_doubling=2, least=2)


def blocks(count: int) -> int:
    return count and _round_up(count, sizes_per_doubling=2, least=8)


def sequence_tokens(tokens: int) -> int:
    """For a whole training sequence, whose program is slow to compile and then runs for long."""
    return _round_up(tokens, sizes_per_doubling=4, least=160)


def cache_slots(length: int) -> int:
    """Room for a sequence of this length to go on."""
    return _round_up(length + _ANSWER_SLOTS, sizes_per_doubling=1, least=256)


def padded(array: np.ndarray, count: int) -> np.ndarray:
    return np.pad(array, [(0, count - len(array))] + [(0, 0)] * (array.ndim - 1))


def _round_up(count: int, sizes_per_doubling: int, least: int) -> int:
    count = max(count, least)
    step = 2 ** (count.bit_length() - 1) // sizes_per_doubling
    return -(-count // step) * step
