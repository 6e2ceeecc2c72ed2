"""COCO's run-length masks, as the targets of pointing.

pycocotools would paint a whole bitmap to test one pixel, and trusts the lengths that a file states.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

_MOST_DIGITS = 8  # of five bits each: more than any image has pixels


@dataclass(frozen=True, eq=False)
class Mask:
    """Runs go down the columns, and alternate between unset and set pixels, unset first."""

    height: int
    run_ends: Int[np.ndarray, " runs"]

    @classmethod
    def decode(cls, height: int, width: int, counts: str | list[int]) -> "Mask":
        """Raises ValueError unless the runs cover the image, and some pixel is set."""
        runs = _decompress(counts) if isinstance(counts, str) else np.array(counts, np.int64)
        pixels = height * width
        if runs.ndim != 1 or ((runs < 0) | (runs > pixels)).any() or runs.sum() != pixels:
            raise ValueError("the runs do not cover the image")
        if not runs[1::2].any():
            raise ValueError("the mask is empty")
        return cls(height, runs.cumsum())

    def contains(self, x: float, y: float) -> bool:
        column, row = int(x), int(y)
        pixel = column * self.height + row
        if not (0 <= row < self.height and 0 <= pixel < self.run_ends[-1]):
            return False
        return bool(np.searchsorted(self.run_ends, pixel, side="right") % 2)

    def box(self) -> tuple[float, float, float, float]:
        first, last = self._set_runs()
        (left, top), (right, bottom) = np.divmod(first, self.height), np.divmod(last, self.height)
        wraps = (left != right).any()
        y1, y2 = (0, self.height) if wraps else (top.min(), bottom.max() + 1)
        return float(left.min()), float(y1), float(right.max() + 1), float(y2)

    def inner_point(self) -> tuple[float, float]:
        """The middle of the longest run. The box's centre would miss a ring."""
        first, last = self._set_runs()
        longest = np.flatnonzero(last - first == (last - first).max())
        run = longest[len(longest) // 2]
        column, row = divmod(int(first[run] + last[run]) // 2, self.height)
        return column + 0.5, row + 0.5

    def _set_runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last pixel of each."""
        ends = self.run_ends[1::2]
        starts = self.run_ends[::2][: len(ends)]
        return starts[ends > starts], ends[ends > starts] - 1


def _decompress(counts: str) -> Int[np.ndarray, " runs"]:
    """Each character holds five bits of a signed number, and a sixth that says "more follow"."""
    codes = np.frombuffer(counts.encode("ascii"), np.uint8).astype(np.int64) - ord("0")
    if not len(codes) or ((codes < 0) | (codes >= 64)).any() or codes[-1] & 32:
        raise ValueError("not a compressed mask")
    last = np.flatnonzero(codes < 32)
    digits = np.diff(last, prepend=-1)
    if digits.max() > _MOST_DIGITS:
        raise ValueError("a run is too long")
    first = last - digits + 1
    place = np.arange(len(codes)) - np.repeat(first, digits)
    runs = np.add.reduceat((codes & 31) << (5 * place), first)
    runs -= (codes[last] >> 4) << (5 * digits)
    # From the fourth on, a run is stored as its difference from the last of its colour.
    runs[1::2] = runs[1::2].cumsum()
    runs[2::2] = runs[2::2].cumsum()
    return runs
