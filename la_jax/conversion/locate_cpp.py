"""Writing locate-anything.cpp's single GGUF file."""

import logging
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from la_jax.checkpoints import Checkpoint
from la_jax.checkpoints.checkpoint import NORMAL, USER_DEFINED, own_settings
from la_jax.checkpoints.locate_cpp import ARCHITECTURE, LANGUAGE_KEYS, TOKEN_KEYS, VISION_KEYS
from la_jax.checkpoints.names import EMBEDDING
from la_jax.conversion.stream import Stream
from la_jax.errors import CheckpointError
from la_jax.formats import Format

log = logging.getLogger(__name__)

TYPES = ("f32", "f16", "q8_0", "q6_k", "q5_k", "q4_k")


def formats(checkpoint: Checkpoint, wanted: Format) -> dict[str, Format]:
    """The language model's matmuls get the type; that program reads the rest as float32."""
    chosen = dict.fromkeys(checkpoint.tensors, Format.F32)
    narrow = 0
    for path, tensor in checkpoint.tensors.items():
        if path.startswith("language/") and len(tensor.shape) == 2 and path != EMBEDDING:
            chosen[path] = next(
                kind
                for kind in (wanted, Format.Q8_0, Format.F32)
                if tensor.shape[1] % kind.block_weights == 0
            )
            narrow += chosen[path] is not wanted
    if narrow:
        log.warning(
            "%d tensors do not divide into %s blocks and get a wider type.", narrow, wanted.name
        )
    return chosen


def write(stream: Stream, path: Path) -> None:
    table = [entry for entry in stream.checkpoint.table() if entry.path in stream.formats]
    header = gguf.GGUFWriter(path, ARCHITECTURE)
    add: dict[type, Any] = {
        int: header.add_uint32,
        float: header.add_float32,
        str: header.add_string,
        list: header.add_array,
    }
    for key, value in _settings(stream.checkpoint).items():
        add[type(value)](f"{ARCHITECTURE}.{key}", value)
    for entry in table:
        kind = gguf.GGMLQuantizationType(stream.formats[entry.path].gguf_id)
        size = stream.size(entry.path)
        header.add_tensor_info(
            entry.names["locate_cpp"], entry.file_shape, np.dtype("f4"), size, kind
        )
    try:
        header.write_header_to_file()
        header.write_kv_data_to_file()
        header.write_ti_data_to_file()
    finally:
        header.close()
    # GGUFWriter takes only whole tensors, and the embedding alone is 1.25 GB.
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % header.data_alignment))
        for entry in table:
            file.writelines(piece.data for piece in stream.pieces(entry.path))
            file.write(bytes(-file.tell() % header.data_alignment))


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    vision, language = config.vision, config.language
    height, width = vision.table_size
    if height != width:
        raise CheckpointError(
            f"locate-anything.cpp's layout cannot hold a position table of {height}x{width}: "
            "convert to another layout."
        )
    ids = range(len(tokenizer.tokens))
    return {
        **{key: getattr(language, ours) for ours, key in LANGUAGE_KEYS.items()},
        "lm.rope_theta": float(language.rope_base),
        "lm.rms_norm_eps": language.norm_eps,
        "lm.block_size": config.block_size,
        **{key: getattr(vision, ours) for ours, key in VISION_KEYS.items()},
        "vit.head_dim": vision.head_size,
        "vit.merge_kernel_size": [vision.merge_size] * 2,
        "vit.init_pos_emb_hw": height,
        "vit.rope_theta": float(vision.rope_base),
        **{key: getattr(config.tokens, ours) for ours, key in TOKEN_KEYS.items()},
        "token.switch": tokenizer.token_id("<switch>"),
        "token.bos": tokenizer.token_id("<|endoftext|>"),
        **own_settings(checkpoint),
        "image.mean": list(vision.mean),
        "image.std": list(vision.std),
        "tokenizer.model": "gpt2",
        "tokenizer.tokens": list(tokenizer.tokens),
        "tokenizer.token_types": [USER_DEFINED if n in tokenizer.added else NORMAL for n in ids],
        "tokenizer.merges": list(tokenizer.merges),
    }
