"""The GGUF container. `gguf.GGUFReader` spends ten seconds on the vocabulary, so we parse it."""

import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from la_jax.checkpoints.reading import (
    MAX_TENSORS,
    MAX_TEXT_BYTES,
    Extent,
    cut_tensors,
    damaged,
    map_file,
    quoted,
)
from la_jax.checkpoints.settings import Fields
from la_jax.errors import CheckpointError
from la_jax.formats import Format, Tensor

MAX_KEYS = 2**16
MAX_ITEMS = 2**22  # in all arrays together
MAX_AXES = 4

_SCALARS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))  # as struct codes
_STRING, _ARRAY = 8, 9
_FORMATS = {kind.gguf_id: kind for kind in Format}


class GgufFile(NamedTuple):
    path: Path
    fields: Fields
    tensors: dict[str, Tensor]

    @property
    def architecture(self) -> Any:
        return self.fields.get("general.architecture")


def read_gguf(path: Path) -> GgufFile:
    mapped = map_file(path)
    if mapped[:4] != b"GGUF":
        raise CheckpointError(
            f"{path} is not a GGUF file: give a .gguf file, or the folder of a checkpoint."
        )
    header = _Header(path, mapped)
    version = header.number("I")
    if version not in (2, 3):
        kind = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version}"
        raise CheckpointError(f"{path} is {kind} GGUF: use a little-endian file of version 2 or 3.")
    tensor_count, key_count = header.count("tensors", MAX_TENSORS), header.count("keys", MAX_KEYS)
    values: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := header.string()) in values:
            raise damaged(path, f"lists the key {quoted(key)} twice")
        values[key] = header.value(header.number("I"))
    fields = Fields(path, values)
    if fields.count("split.count", 1, least=0) > 1:
        raise CheckpointError(
            f"{path} is one part of a split GGUF: join the parts with `llama-gguf-split --merge`."
        )
    extents = [header.extent() for _ in range(tensor_count)]
    alignment = fields.count("general.alignment", 32)
    if alignment % 8 or any(extent.start % alignment for extent in extents):
        raise damaged(path, f"breaks GGUF's alignment rules (general.alignment is {alignment})")
    data = header.position + -header.position % alignment
    placed = (extent._replace(start=data + extent.start) for extent in extents)
    return GgufFile(path, fields, cut_tensors(path, mapped, placed))


class _Header:
    """A cursor that checks every length against the file before it allocates anything."""

    def __init__(self, path: Path, mapped: mmap.mmap) -> None:
        self.path, self.mapped = path, mapped
        self.position, self.end = 4, min(len(mapped), MAX_TEXT_BYTES)
        self.items_left = MAX_ITEMS

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > self.end:
            raise self.overrun()
        return self.mapped[start : self.position]

    def overrun(self) -> CheckpointError:
        return damaged(self.path, "is cut short, or its header claims an impossible length")

    def number(self, code: str) -> int:
        return int(struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0])

    def count(self, what: str, most: int, code: str = "Q") -> int:
        if (count := self.number(code)) > most:
            raise damaged(self.path, f"claims {count:,} {what}, past the limit of {most:,}")
        return count

    def string(self) -> str:
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        # Written for speed: the vocabulary and its merges are 300,000 strings.
        mapped, end, limit = self.mapped, self.position, self.end
        length_at, found = struct.Struct("<Q").unpack_from, []
        for _ in range(count):
            start = end + 8
            if start > limit or (end := start + length_at(mapped, end)[0]) > limit:
                raise self.overrun()
            found.append(mapped[start:end].decode("utf-8", "replace"))
        self.position = end
        return found

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == _ARRAY and depth < 8:
            kind, count = self.number("I"), self.count("array items", self.items_left)
            self.items_left -= count
            if kind == _ARRAY:
                return [self.value(kind, depth + 1) for _ in range(count)]
            return self.values(kind, count)
        return self.values(kind, 1)[0]

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self.strings(count)
        if kind not in _SCALARS:
            raise damaged(self.path, f"has a header value of the unknown type {kind}")
        dtype = np.dtype(f"<{_SCALARS[kind]}")
        array = np.frombuffer(self.take(count * dtype.itemsize), dtype)
        if dtype == np.float32 and count <= 3:
            # A setting written as 1e-6 is read as 1e-6, so all layouts give equal configs.
            return [float(str(value)) for value in array]
        return list(array.tolist())

    def extent(self) -> Extent:
        name = self.string()
        sizes = [self.number("Q") for _ in range(self.count("axes in a tensor", MAX_AXES, "I"))]
        kind, start = self.number("I"), self.number("Q")
        if kind not in _FORMATS:
            raise CheckpointError(
                f"{self.path} stores {quoted(name)} as {_type_name(kind)}: "
                f"use a file whose types are among {', '.join(Format.__members__)}."
            )
        return Extent(name, _FORMATS[kind], tuple(reversed(sizes)), start)


def _type_name(gguf_id: int) -> str:
    import gguf

    names = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
    return names.get(gguf_id, f"the unknown type {gguf_id}")
