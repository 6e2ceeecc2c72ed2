"""llama.cpp's layout: a plain qwen2 GGUF file, and the vision tower in an "mmproj" file."""

from pathlib import Path

import numpy as np
from einops import rearrange

from la_jax.checkpoints.checkpoint import (
    PUBLISHED_MAX_PATCHES,
    Checkpoint,
    gguf_tokenizer,
    make_config,
    match_tensors,
    tensor_of,
)
from la_jax.checkpoints.containers import Fields, GgufFile, damaged, quoted, read_gguf
from la_jax.checkpoints.names import tensor_table
from la_jax.config import LanguageConfig, VisionConfig
from la_jax.errors import CheckpointError
from la_jax.formats import Format, Tensor

ARCHITECTURE, MMPROJ_ARCHITECTURE = "qwen2", "clip"

_VISION_KEYS = {
    "layers": "clip.vision.block_count",
    "width": "clip.vision.embedding_length",
    "mlp_width": "clip.vision.feed_forward_length",
    "heads": "clip.vision.attention.head_count",
    "patch_size": "clip.vision.patch_size",
    "merge_size": "clip.vision.projector.scale_factor",
}
_LANGUAGE_KEYS = {
    "layers": "qwen2.block_count",
    "width": "qwen2.embedding_length",
    "mlp_width": "qwen2.feed_forward_length",
    "heads": "qwen2.attention.head_count",
    "kv_heads": "qwen2.attention.head_count_kv",
    "max_positions": "qwen2.context_length",
}


def read(file: GgufFile, mmproj: Path | None) -> Checkpoint:
    tower = read_gguf(mmproj or _mmproj_beside(file.path))
    if tower.architecture != MMPROJ_ARCHITECTURE:
        raise CheckpointError(
            f"{tower.path} is no mmproj file (its architecture is {quoted(tower.architecture)}): "
            "give the mmproj-*.gguf that was published with the model."
        )
    tower.fields.expect("clip.projector_type", "locateanything")
    file.fields.expect("qwen2.rope.scaling.type", "none")
    tokenizer = gguf_tokenizer(file.fields, "tokenizer.ggml.", "token_type")
    pair = f"{file.path} with {tower.path.name}"
    language = _language_config(file.fields, len(tokenizer.tokens))
    config = make_config(Fields(pair, {}), _vision_config(tower), language, tokenizer)
    if both := file.tensors.keys() & tower.tensors.keys():
        raise damaged(pair, f"holds {quoted(min(both))} in both files")
    stored = file.tensors | tower.tensors
    fused = [entry for entry in tensor_table(config) if "/wqkv/" in entry.path]
    for entry in fused:
        _fuse(tower.path, stored, entry.names["llama_cpp"], entry.shape)
    tensors = match_tensors(pair, config, stored, "llama_cpp")
    for entry in fused:
        tensors[entry.path] = _restore_rotary_order(tensors[entry.path], config.vision.heads)
    return Checkpoint(config, tensors, tokenizer, "llama.cpp", (file.path, tower.path))


def is_mmproj(name: str) -> bool:
    return "mmproj" in Path(name).name.lower() and name.lower().endswith(".gguf")


def _mmproj_beside(path: Path) -> Path:
    found = sorted(file for file in path.parent.glob("[!.]*") if is_mmproj(file.name))
    if len(found) == 1:
        return found[0]
    beside = ", ".join(file.name for file in found) or "none"
    raise CheckpointError(
        f"{path} is only the language model and needs one mmproj file (beside it: {beside}): "
        "name the one published with it in --mmproj."
    )


def _language_config(fields: Fields, vocab_size: int) -> LanguageConfig:
    sizes = fields.counts(_LANGUAGE_KEYS)
    return LanguageConfig(
        **sizes,
        head_size=fields.count("qwen2.attention.key_length", sizes["width"] // sizes["heads"]),
        vocab_size=vocab_size,
        rope_base=fields.number("qwen2.rope.freq_base"),
        norm_eps=fields.number("qwen2.attention.layer_norm_rms_epsilon"),
    )


def _vision_config(tower: GgufFile) -> VisionConfig:
    fields, table = tower.fields, tower.tensors.get("v.position_embd.weight")
    if table is None or len(table.shape) != 3:
        raise damaged(tower.path, "lacks a tensor v.position_embd.weight of three axes")
    sizes = fields.counts(_VISION_KEYS)
    patch_pixels = sizes["patch_size"] ** 2
    max_pixels = fields.count("clip.vision.image_max_pixels", PUBLISHED_MAX_PATCHES * patch_pixels)
    return VisionConfig(
        **sizes,
        table_size=(table.shape[0], table.shape[1]),
        max_patches=max_pixels // patch_pixels,
        mean=fields.per_channel("clip.vision.image_mean"),
        std=fields.per_channel("clip.vision.image_std"),
    )


def _fuse(source: Path, stored: dict[str, Tensor], name: str, shape: tuple[int, ...]) -> None:
    """One converter stores q, k and v apart: replace them with the other's attn_qkv."""
    names = [name.replace("qkv", letter) for letter in "qkv"]
    if name in stored or not any(part in stored for part in names):
        return
    third = (shape[0] // 3, *shape[1:])
    parts = [tensor_of(source, stored, part, third) for part in names]
    for part in names:
        del stored[part]
    if len({part.format for part in parts}) > 1:
        parts = [Tensor(Format.F32, third, part.values().ravel().view(np.uint8)) for part in parts]
    stored[name] = Tensor(parts[0].format, shape, np.concatenate([part.data for part in parts]))


def _restore_rotary_order(qkv: Tensor, heads: int) -> Tensor:
    """llama.cpp groups each q and k head's rows by axis; the model interleaves the two axes."""
    rows = qkv.data.reshape(qkv.shape[0], -1)
    turned, values = np.split(rows, [len(rows) // 3 * 2])
    turned = rearrange(
        turned,
        "(head direction frequency component) byte -> (head frequency direction component) byte",
        head=2 * heads,
        direction=2,
        component=2,
    )
    return Tensor(qkv.format, qkv.shape, np.concatenate([turned, values]).ravel())
