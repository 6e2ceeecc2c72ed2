"""The containers that checkpoints come in: JSON, safetensors and GGUF.

A file is mapped, not read, and nothing that it claims is trusted. The parsers are our own because
`safetensors` copies each tensor, and `gguf.GGUFReader` spends ten seconds on the vocabulary.
"""

import json
import math
import mmap
import reprlib
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import NDArray

from la_jax.errors import CheckpointError
from la_jax.formats import FLOAT_TYPES, Format, Tensor

MAX_TEXT_BYTES = 100_000_000  # of a header or a JSON file; safetensors' own limit
MAX_TENSORS = MAX_KEYS = 2**16
MAX_ITEMS = 2**22  # in all of a GGUF header's arrays together
MAX_AXES = 4
MAX_SIZE = 2**31 - 1  # of a setting

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 100

# The types of a value in a GGUF header.
_SCALARS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))  # as struct codes
_STRING, _ARRAY = 8, 9
_GGUF_TYPES = {kind.gguf_id: kind for kind in Format}

# Words of packed codes are cut out like floats, under a name that no reader takes for floats.
CODES = " (U32)"
_SAFETENSORS_TYPES = {kind.name: kind for kind in FLOAT_TYPES} | {"U32": Format.F32}


def damaged(source: object, problem: str) -> CheckpointError:
    return CheckpointError(f"{source} {problem}: download or convert the checkpoint again.")


def cannot_read(path: object, error: OSError) -> CheckpointError:
    cause = error.strerror or error
    return CheckpointError(f"Cannot read {path} ({cause}): check the path and its permissions.")


def quoted(value: object) -> str:
    """Something that a file said, made short and safe for one line of a terminal."""
    return _SHORT.repr(value)


@dataclass(frozen=True)
class Fields:
    """Typed access to a header or a JSON object. A bad value is refused under its own key."""

    source: object
    values: Mapping[str, Any]
    prefix: str = ""

    @classmethod
    def from_json(cls, path: Path) -> "Fields":
        return cls(path, _parse_object(path, read_text(path)))

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def section(self, key: str, default: dict[str, Any] | None = None) -> "Fields":
        value = self.get(key, default)
        self._require(key, isinstance(value, dict), "an object")
        return Fields(self.source, value, f"{self.prefix}{key}.")

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        holds = type(value) is int and least <= value <= MAX_SIZE
        self._require(key, holds, f"a whole number from {least} to {MAX_SIZE}")
        return int(value)

    def counts(self, keys: Mapping[str, str]) -> dict[str, Any]:
        """Several counts, from a table of our names to the file's."""
        return {ours: self.count(theirs) for ours, theirs in keys.items()}

    def number(self, key: str) -> float:
        value = self.get(key)
        self._require(key, _is_number(value) and value > 0, "a number above 0")
        return float(value)

    def items(self, key: str, kind: type, default: list[Any] | None = None) -> list[Any]:
        value = self.get(key, default)
        holds = isinstance(value, list) and set(map(type, value)) <= {kind}
        self._require(key, holds, f"a list of {kind.__name__}")
        return list(value)

    def per_channel(self, key: str) -> tuple[float, ...]:
        value = self.get(key, [0.5] * 3)
        holds = isinstance(value, list) and len(value) == 3 and all(map(_is_number, value))
        self._require(key, holds, "three numbers")
        return tuple(map(float, value))

    def square(self, key: str) -> int:
        sides = self.items(key, int)
        holds = len(sides) == 2 and 0 < sides[0] == sides[1] <= MAX_SIZE
        self._require(key, holds, "two equal sizes")
        return int(sides[0])

    def expect(self, key: str, wanted: Any) -> None:
        """Refuse a setting that would make this another model than the one we compute."""
        if (value := self.get(key, wanted)) != wanted:
            raise CheckpointError(
                f"{self.source} has {self.prefix}{key} = {quoted(value)}, not {wanted!r}: "
                "use a LocateAnything checkpoint with the published architecture."
            )

    def _require(self, key: str, holds: bool, wanted: str) -> None:
        if not holds:
            found = f"{quoted(self.get(key))} as" if self.get(key) is not None else "no"
            raise damaged(self.source, f"has {found} {self.prefix}{key}, which must be {wanted}")


def _is_number(value: object) -> bool:
    """Also finite in float32. NaN fails the comparison."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e38


def read_text(path: Path) -> str:
    with _map_file(path) as mapped:
        if len(mapped) > MAX_TEXT_BYTES:
            raise damaged(path, f"is over {MAX_TEXT_BYTES // 10**6} MB long")
        try:
            return mapped[:].decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise damaged(path, "is not UTF-8 text") from error


def _parse_object(source: object, text: str | bytes) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(source, f"holds broken JSON ({str(error)[:100]})") from error
    if not isinstance(parsed, dict):
        raise damaged(source, "holds no JSON object")
    return parsed


class _Extent(NamedTuple):
    """Where a header says that a tensor lies in its file."""

    name: str
    format: Format
    shape: tuple[int, ...]
    start: int

    @property
    def size(self) -> int:
        return self.format.byte_count(math.prod(self.shape))


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """The tensors, and the metadata if there is any."""
    mapped = _map_file(path)
    length = int.from_bytes(mapped[:8], "little")
    if length > MAX_TEXT_BYTES or mapped[8:9] != b"{":
        raise damaged(path, "is not a safetensors file")
    if 8 + length > len(mapped):
        raise damaged(path, "is cut short inside its header")
    header = _parse_object(path, mapped[8 : 8 + length])
    metadata = header.pop("__metadata__", None)
    if len(header) > MAX_TENSORS:
        raise damaged(path, f"claims {len(header):,} tensors, past the limit of {MAX_TENSORS:,}")
    extents = [_safetensors_extent(path, name, entry, 8 + length) for name, entry in header.items()]
    tensors = _cut_tensors(path, mapped, extents)
    if 8 + length + sum(extent.size for extent in extents) != len(mapped):
        raise damaged(path, "holds bytes that belong to no tensor")
    return tensors, metadata


def _safetensors_extent(path: Path, name: str, entry: Any, data_start: int) -> _Extent:
    keys = ("dtype", "shape", "data_offsets")
    dtype, shape, offsets = map(entry.get, keys) if isinstance(entry, dict) else [None] * 3
    if not (isinstance(dtype, str) and _are_sizes(shape) and _are_sizes(offsets) and offsets):
        raise damaged(path, f"gives {quoted(name)} no usable type, shape and offsets")
    if dtype not in _SAFETENSORS_TYPES:
        raise CheckpointError(
            f"{path} stores {quoted(name)} as {quoted(dtype)}: "
            "use a BF16, F16 or F32 checkpoint, or one quantized by GGUF's or MLX's tools."
        )
    key = name + CODES if dtype == "U32" else name
    extent = _Extent(key, _SAFETENSORS_TYPES[dtype], tuple(shape), data_start + offsets[0])
    if offsets != [offsets[0], offsets[0] + extent.size]:
        raise damaged(path, f"gives {quoted(name)} offsets that do not fit its shape")
    return extent


def _are_sizes(value: Any) -> TypeGuard[list[int]]:
    is_short_list = isinstance(value, list) and len(value) <= 8
    return is_short_list and all(type(size) is int and 0 <= size < 2**63 for size in value)


class GgufFile(NamedTuple):
    path: Path
    fields: Fields
    tensors: dict[str, Tensor]

    @property
    def architecture(self) -> Any:
        return self.fields.get("general.architecture")


def read_gguf(path: Path) -> GgufFile:
    mapped = _map_file(path)
    if mapped[:4] != b"GGUF":
        raise CheckpointError(
            f"{path} is not a GGUF file: give a .gguf file, or the folder of a checkpoint."
        )
    header = _GgufHeader(path, mapped)
    version = header.number("I")
    if version not in (2, 3):
        kind = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version}"
        raise CheckpointError(f"{path} is {kind} GGUF: use a little-endian file of version 2 or 3.")
    tensor_count, key_count = header.count("tensors", MAX_TENSORS), header.count("keys", MAX_KEYS)
    values: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := header.value(_STRING)) in values:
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
    return GgufFile(path, fields, _cut_tensors(path, mapped, placed))


class _GgufHeader:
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

    def extent(self) -> _Extent:
        name = self.value(_STRING)
        sizes = [self.number("Q") for _ in range(self.count("axes in a tensor", MAX_AXES, "I"))]
        kind, start = self.number("I"), self.number("Q")
        if kind not in _GGUF_TYPES:
            raise CheckpointError(
                f"{self.path} stores {quoted(name)} as {_type_name(kind)}: "
                f"use a file whose types are among {', '.join(Format.__members__)}."
            )
        return _Extent(name, _GGUF_TYPES[kind], tuple(reversed(sizes)), start)


def _type_name(gguf_id: int) -> str:
    import gguf

    names = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
    return names.get(gguf_id, f"the unknown type {gguf_id}")


def _cut_tensors(path: Path, mapped: mmap.mmap, extents: Iterable[_Extent]) -> dict[str, Tensor]:
    """Views of the mapped file, once each is known to lie inside it and clear of the others."""
    whole = np.ndarray(len(mapped), np.uint8, buffer=mapped)
    tensors: dict[str, Tensor] = {}
    end = 0
    for extent in sorted(extents, key=lambda extent: extent.start):
        name, kind, shape, start = extent
        if name in tensors:
            raise damaged(path, f"lists the tensor {quoted(name)} twice")
        if not shape or min(shape) < 1 or shape[-1] % kind.block_weights:
            raise damaged(path, f"gives {quoted(name)} the impossible {kind.name} shape {shape}")
        if start < end:
            raise damaged(path, f"lays {quoted(name)} over another tensor")
        end = start + extent.size
        if end > len(whole):
            raise damaged(path, f"is cut short ({len(whole):,} bytes; {quoted(name)} ends later)")
        tensors[name] = Tensor(kind, shape, whole[start:end])
    return tensors


def _map_file(path: Path) -> mmap.mmap:
    """The whole file, read-only. No page is read until it is used."""
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise damaged(path, "is missing" if not path.exists() else "is not an ordinary file")
        if not path.stat().st_size:
            raise damaged(path, "is empty")
        with path.open("rb") as file:
            start = file.read(64)
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise cannot_read(path, error) from error
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder."
        )
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise CheckpointError(
            f"{path} is a web page: download the file itself (/resolve/ in a Hub link, not /blob/)."
        )
    return mapped


def release(view: NDArray[Any]) -> None:
    """Let go of the pages of the mapped file under `view`. They are read again when used.

    All of them, because touching one page also maps its neighbours.
    """
    owner: Any = view
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED") and not view.flags.writeable:
        owner.madvise(mmap.MADV_DONTNEED)
