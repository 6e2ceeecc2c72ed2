"""The safetensors container. The `safetensors` package copies each tensor; we want views."""

from pathlib import Path
from typing import Any, TypeGuard

from la_jax.checkpoints.reading import (
    MAX_TENSORS,
    MAX_TEXT_BYTES,
    Extent,
    cut_tensors,
    damaged,
    map_file,
    parse_object,
    quoted,
)
from la_jax.errors import CheckpointError
from la_jax.formats import FLOAT_TYPES, Format, Tensor

# Words of packed codes are cut out like floats, under a name that no reader takes for floats.
CODES = " (U32)"
_FORMATS = {kind.name: kind for kind in FLOAT_TYPES} | {"U32": Format.F32}


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """The tensors, and the metadata if there is any."""
    mapped = map_file(path)
    length = int.from_bytes(mapped[:8], "little")
    if length > MAX_TEXT_BYTES or mapped[8:9] != b"{":
        raise damaged(path, "is not a safetensors file")
    if 8 + length > len(mapped):
        raise damaged(path, "is cut short inside its header")
    header = parse_object(path, mapped[8 : 8 + length])
    metadata = header.pop("__metadata__", None)
    if len(header) > MAX_TENSORS:
        raise damaged(path, f"claims {len(header):,} tensors, past the limit of {MAX_TENSORS:,}")
    extents = [_extent(path, name, entry, 8 + length) for name, entry in header.items()]
    tensors = cut_tensors(path, mapped, extents)
    if 8 + length + sum(extent.size for extent in extents) != len(mapped):
        raise damaged(path, "holds bytes that belong to no tensor")
    return tensors, metadata


def _extent(path: Path, name: str, entry: Any, data_start: int) -> Extent:
    keys = ("dtype", "shape", "data_offsets")
    dtype, shape, offsets = map(entry.get, keys) if isinstance(entry, dict) else [None] * 3
    if not (isinstance(dtype, str) and _are_sizes(shape) and _are_sizes(offsets) and offsets):
        raise damaged(path, f"gives {quoted(name)} no usable type, shape and offsets")
    if dtype not in _FORMATS:
        raise CheckpointError(
            f"{path} stores {quoted(name)} as {quoted(dtype)}: "
            "use a BF16, F16 or F32 checkpoint, or one quantized by GGUF's or MLX's tools."
        )
    key = name + CODES if dtype == "U32" else name
    extent = Extent(key, _FORMATS[dtype], tuple(shape), data_start + offsets[0])
    if offsets != [offsets[0], offsets[0] + extent.size]:
        raise damaged(path, f"gives {quoted(name)} offsets that do not fit its shape")
    return extent


def _are_sizes(value: Any) -> TypeGuard[list[int]]:
    is_short_list = isinstance(value, list) and len(value) <= 8
    return is_short_list and all(type(size) is int and 0 <= size < 2**63 for size in value)
