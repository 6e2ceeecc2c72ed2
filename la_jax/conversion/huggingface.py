"""Writing the Hugging Face layout: safetensors, and all that the official code looks for."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from la_jax.checkpoints import Checkpoint
from la_jax.checkpoints import huggingface as layout
from la_jax.checkpoints.checkpoint import own_settings
from la_jax.checkpoints.names import EMBEDDING, Shape
from la_jax.config import VisionConfig
from la_jax.conversion.stream import Stream
from la_jax.errors import CheckpointError
from la_jax.formats import FLOAT_TYPES

SHARD_BYTES = 5 * 10**9  # as transformers cuts them
_DATA_ALIGNMENT = 64  # JAX maps an array without a copy only at this alignment

# We never fetch or copy the official Python files. This prefix has transformers take them from
# the official repository, for a user who passes trust_remote_code=True.
_CODE = "nvidia/LocateAnything-3B--"
_PROCESSOR = {"AutoProcessor": f"{_CODE}processing_locateanything.LocateAnythingProcessor"}

# The official processor replaces <image-N> with the Nth image's tokens.
_CHAT_TEMPLATE = (
    "{% set pictures = namespace(seen=0) %}"
    "{% if messages[0].role != 'system' %}"
    "{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' }}"
    "{% endif %}"
    "{% for turn in messages %}"
    "{{ '<|im_start|>' ~ turn.role ~ '\\n' }}"
    "{% for part in ([{'text': turn.content}] if turn.content is string else turn.content) %}"
    "{% if 'text' in part %}{{ part.text }}{% else %}"
    "{% set pictures.seen = pictures.seen + 1 %}<image-{{ pictures.seen }}>"
    "{% endif %}"
    "{% endfor %}"
    "{{ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def write(stream: Stream, folder: Path) -> None:
    from huggingface_hub import split_state_dict_into_shards_factory  # slow to import

    write_description(stream, folder)
    entries = {entry.names["huggingface"]: entry for entry in stream.checkpoint.table()}
    split = split_state_dict_into_shards_factory(
        entries,
        get_storage_size=lambda entry: stream.size(entry.path),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        contents = {name: (entries[name].path, entries[name].file_shape) for name in names}
        write_safetensors(stream, contents, folder / file)
    write_json(
        folder / layout.INDEX, {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    )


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


def write_description(stream: Stream, folder: Path) -> None:
    """Make `folder`, with everything but the weights."""
    checkpoint = stream.checkpoint
    dtype = np.dtype(FLOAT_TYPES[stream.formats[EMBEDDING]]).name
    folder.mkdir()
    write_json(folder / layout.CONFIG, _model_settings(checkpoint, dtype))
    write_json(folder / layout.PREPROCESSOR, _image_settings(checkpoint.config.vision))
    processor = {"auto_map": _PROCESSOR, "processor_class": "LocateAnythingProcessor"}
    write_json(folder / layout.PROCESSOR, processor)
    write_json(folder / "chat_template.json", {"chat_template": _CHAT_TEMPLATE})
    _write_tokenizer(checkpoint, folder)


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _model_settings(checkpoint: Checkpoint, dtype: str) -> dict[str, Any]:
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    vision, language, tokens = config.vision, config.language, config.tokens
    if vision.rope_base != VisionConfig.rope_base:
        raise CheckpointError(
            f"config.json cannot hold a vision rotary base of {vision.rope_base}: convert to GGUF."
        )
    architecture = "LocateAnythingForConditionalGeneration"
    tied = checkpoint.is_tied()  # transformers discards the stored head of a tied model
    return {
        "model_type": "locateanything",
        "architectures": [architecture],
        "auto_map": {
            "AutoConfig": f"{_CODE}configuration_locateanything.LocateAnythingConfig",
            "AutoModel": f"{_CODE}modeling_locateanything.{architecture}",
        },
        "torch_dtype": dtype,
        "tie_word_embeddings": tied,
        "mlp_connector_layers": 2,
        **own_settings(checkpoint),
        **{key: getattr(tokens, ours) for ours, key in layout.TOP_TOKEN_KEYS.items()},
        "vision_config": {
            "model_type": "moonvit",
            **{key: getattr(vision, ours) for ours, key in layout.VISION_KEYS.items()},
            "merge_kernel_size": [vision.merge_size] * 2,
            "init_pos_emb_height": vision.table_size[0],
            "init_pos_emb_width": vision.table_size[1],
        },
        "text_config": {
            "model_type": "qwen2",
            "architectures": ["Qwen2ForCausalLM"],
            **{key: getattr(language, ours) for ours, key in layout.LANGUAGE_KEYS.items()},
            "head_dim": language.head_size,
            "hidden_act": "silu",
            "rms_norm_eps": language.norm_eps,
            "rope_theta": language.rope_base,
            "use_sliding_window": False,
            "sliding_window": language.max_positions,
            "tie_word_embeddings": tied,
            "block_size": config.block_size,
            "causal_attn": False,
            **{key: getattr(tokens, ours) for ours, key in layout.TEXT_TOKEN_KEYS.items()},
            "bos_token_id": tokenizer.token_id("<|endoftext|>"),
            "eos_token_id": tokens.end,
            "switch_token_id": tokenizer.token_id("<switch>"),
        },
    }


def _image_settings(vision: VisionConfig) -> dict[str, Any]:
    name = "LocateAnythingImageProcessor"
    return {
        "auto_map": {"AutoImageProcessor": f"{_CODE}image_processing_locateanything.{name}"}
        | _PROCESSOR,
        "image_processor_type": name,
        "processor_class": "LocateAnythingProcessor",
        "image_mean": vision.mean,
        "image_std": vision.std,
        "in_token_limit": vision.max_patches,
        "merge_kernel_size": [vision.merge_size] * 2,
        "patch_size": vision.patch_size,
    }


def _write_tokenizer(checkpoint: Checkpoint, folder: Path) -> None:
    tokenizer = checkpoint.tokenizer
    added = {tokenizer.tokens[index]: index for index in sorted(tokenizer.added)}
    plain = {token: n for n, token in enumerate(tokenizer.tokens) if n not in tokenizer.added}
    write_json(folder / layout.VOCAB, plain)
    write_json(folder / layout.ADDED, added)
    merges = "\n".join(["#version: 0.2", *tokenizer.merges, ""])
    (folder / layout.MERGES).write_text(merges, encoding="utf-8", newline="\n")
    flags = {"special": True} | dict.fromkeys(
        ("lstrip", "rstrip", "normalized", "single_word"), False
    )
    settings = {
        "tokenizer_class": "Qwen2Tokenizer",
        "processor_class": "LocateAnythingProcessor",
        "auto_map": _PROCESSOR,
        "add_prefix_space": False,
        "clean_up_tokenization_spaces": False,
        "bos_token": None,
        "unk_token": None,
        "eos_token": tokenizer.tokens[checkpoint.config.tokens.end],
        "pad_token": "<|endoftext|>",
        "model_max_length": checkpoint.config.language.max_positions,
        "added_tokens_decoder": {n: {"content": token} | flags for token, n in added.items()},
    }
    write_json(folder / layout.TOKENIZER_CONFIG, settings)
