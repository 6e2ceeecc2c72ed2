"""Writing the Hugging Face layout: safetensors shards and their index."""

import json
from pathlib import Path
from typing import Any

from la_jax.checkpoints.huggingface import INDEX
from la_jax.checkpoints.names import Entry, Shape, tensor_table
from la_jax.conversion.huggingface_settings import write_description, write_json
from la_jax.conversion.stream import Stream

SHARD_BYTES = 5 * 10**9  # as transformers cuts them
_DATA_ALIGNMENT = 64  # JAX maps an array without a copy only at this alignment


def write(stream: Stream, folder: Path) -> None:
    write_description(stream, folder)
    shards = _cut_into_shards(stream)
    shard_of: dict[str, str] = {}
    for number, entries in enumerate(shards, start=1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        contents = {e.names["huggingface"]: (e.path, e.file_shape) for e in entries}
        write_safetensors(stream, contents, folder / name)
        shard_of |= {entry.names["huggingface"]: name for entry in entries}
    size = sum(map(stream.size, stream.formats))
    write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": shard_of})


def _cut_into_shards(stream: Stream) -> list[list[Entry]]:
    shards: list[list[Entry]] = []
    room = 0
    for entry in tensor_table(stream.checkpoint.config):
        if stream.size(entry.path) > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(entry)
        room -= stream.size(entry.path)
    return shards


def write_safetensors(
    stream: Stream, contents: dict[str, tuple[str, Shape]], path: Path, **metadata: str
) -> None:
    """`contents` has, by its name in the file, each tensor's key in the stream and its shape.

    The `safetensors` package wants a whole shard in memory, so we write the header ourselves.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name, (key, shape) in contents.items():
        start, end = end, end + stream.size(key)
        header[name] = {
            "dtype": stream.formats[key].name,
            "shape": shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % _DATA_ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key, _ in contents.values():
            file.writelines(piece.data for piece in stream.pieces(key))
