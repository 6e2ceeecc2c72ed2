"""A checkpoint's tensors in a new type, a few rows at a time, with adapters merged."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from la_jax.checkpoints import Checkpoint
from la_jax.checkpoints.containers import release
from la_jax.conversion import kquants
from la_jax.errors import CheckpointError
from la_jax.formats import FLOAT_TYPES, Format, Tensor

Bytes = NDArray[np.uint8]

_PIECE_WEIGHTS = 2**18  # a megabyte of float32, which stays in a core's cache
_PIECES_AT_ONCE = 64
_LARGEST = 65504  # of float16, in which the quantized types keep their scales too

_QUANTIZERS: dict[Format, Callable[[NDArray[np.float32]], Bytes]] = {
    Format.Q8_0: lambda values: gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0).ravel(),
    Format.Q6_K: kquants.encode_q6_k,
    Format.Q5_K: kquants.encode_q5_k,
    Format.Q4_K: kquants.encode_q4_k,
}


@dataclass(frozen=True)
class Stream:
    """What a writer is given: the checkpoint, the type of each tensor, and their bytes."""

    checkpoint: Checkpoint
    formats: dict[str, Format]
    target: Path  # where the draft that a writer makes will be moved to
    pool: Executor
    advance: Callable[[int], object]  # told of the bytes that a writer has taken

    def size(self, path: str) -> int:
        return self.formats[path].byte_count(math.prod(self.checkpoint.tensors[path].shape))

    def pieces(self, path: str) -> Iterator[Bytes]:
        shape = self.checkpoint.tensors[path].shape or (1,)
        rows_at_once = max(1, _PIECE_WEIGHTS // math.prod(shape[1:]))
        spans = [slice(row, row + rows_at_once) for row in range(0, shape[0], rows_at_once)]
        for first in range(0, len(spans), _PIECES_AT_ONCE):
            batch = spans[first : first + _PIECES_AT_ONCE]
            for piece in self.pool.map(partial(self._encode, path), batch):
                yield piece
                self.advance(piece.size)
            release(self.checkpoint.tensors[path].data)

    def _encode(self, path: str, rows: slice) -> Bytes:
        source, kind = self.checkpoint.tensors[path], self.formats[path]
        stored = source.data.reshape(*source.shape[:1] or (1,), -1)[rows]
        adapter = self.checkpoint.adapters.get(path)
        with np.errstate(all="ignore"):  # whatever is not finite is refused just below
            values = Tensor(
                source.format, (len(stored), *source.shape[1:]), stored.ravel()
            ).values()
            if adapter is not None:
                a, b = adapter
                values = values + b[rows] @ a
        largest = np.abs(values).max()
        if not np.isfinite(largest):
            raise CheckpointError(f"{path} holds NaN or infinity: convert an undamaged checkpoint.")
        if source.format is kind and adapter is None:
            return stored.ravel()
        if largest > _LARGEST and kind not in (Format.F32, Format.BF16):
            raise CheckpointError(
                f"{path} holds {largest:.3g}, too large for {kind.name}: use the type f32."
            )
        return encode(values, kind)


def encode(values: NDArray[np.float32], kind: Format) -> Bytes:
    if kind in FLOAT_TYPES:
        return values.astype(FLOAT_TYPES[kind], copy=False).ravel().view(np.uint8)
    return _QUANTIZERS[kind](values)
