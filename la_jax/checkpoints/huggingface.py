"""The Hugging Face layout: config.json, safetensors, sharded or not, and the tokenizer's files.

The tokenizer is vocab.json with merges.txt, as published, or a tokenizer.json.
"""

import logging
import re
from functools import partial
from pathlib import Path
from typing import Any

from la_jax.checkpoints import mlx, peft
from la_jax.checkpoints.checkpoint import (
    PUBLISHED_MAX_PATCHES,
    Checkpoint,
    Edits,
    make_config,
    match_tensors,
    with_stated_ids,
)
from la_jax.checkpoints.containers import Fields, damaged, quoted, read_safetensors, read_text
from la_jax.config import Config, LanguageConfig, VisionConfig
from la_jax.errors import CheckpointError
from la_jax.formats import Tensor
from la_jax.processing.tokenizer import Tokenizer

log = logging.getLogger(__name__)

CONFIG, PREPROCESSOR, PROCESSOR = "config.json", "preprocessor_config.json", "processor_config.json"
INDEX, WEIGHTS = "model.safetensors.index.json", "model.safetensors"
WHOLE_MODEL = {INDEX, WEIGHTS}  # a folder with either holds one
VOCAB, MERGES, ADDED = "vocab.json", "merges.txt", "added_tokens.json"
TOKENIZER_CONFIG, TOKENIZER = "tokenizer_config.json", "tokenizer.json"
MAX_GAP = 2**16  # ids that no token has

# Our names for the settings, and theirs.
_SIZES = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "heads": "num_attention_heads",
}
VISION_KEYS = _SIZES | {"patch_size": "patch_size"}
LANGUAGE_KEYS = _SIZES | {
    "kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
    "max_positions": "max_position_embeddings",
}
TOP_TOKEN_KEYS = {"image": "image_token_index"} | {
    name: f"{name}_token_id"
    for name in ("box_start", "box_end", "ref_start", "ref_end", "coord_start", "coord_end", "none")
}
TEXT_TOKEN_KEYS = {"null": "null_token_id", "text_mask": "text_mask_token_id"}

# NVIDIA's trainer leaves LoRA unmerged, with a rank for each half and an alpha of twice that.
_RANK_KEYS = {"language_model": "use_llm_lora", "vision_model": "use_backbone_lora"}
_LORA_SCALE = 2.0


def read(folder: Path) -> Checkpoint:
    present = {path.name for path in folder.iterdir()}
    settings = read_settings(folder / CONFIG)
    if not present & WHOLE_MODEL:
        raise CheckpointError(
            f"{folder} has neither {WEIGHTS} nor {INDEX}: "
            "download the weights too (as safetensors; pickled .bin files are never read)."
        )
    config, tokenizer = read_description(folder)
    shards = weight_files(folder, present)
    # A stored head is used even where the config says tied, as the published one does.
    may_tie = bool(settings.section("text_config").get("tie_word_embeddings", True))
    stored, halves = peft.split_adapters(_read_shards(folder, shards))
    if mlx.has_its_names(stored):
        layout, tensors = "MLX", mlx.match(folder, config, settings, stored, may_tie)
    else:
        layout = "Hugging Face"
        tensors = match_tensors(folder, config, stored, "huggingface", may_tie=may_tie)
    entries = peft.entries_by_name(config)
    adapters = peft.match_adapters(folder, entries, halves, partial(_rank_and_scale, settings))
    if not _nested_image_settings(folder):  # the files identify the model, so none that is idle
        present.discard(PROCESSOR)
    files = tuple(folder / name for name in (*shards, *small_files(present)))
    return Checkpoint(
        config, tensors, tokenizer, layout, files, adapters, edits=Edits.among(settings)
    )


def read_description(folder: Path) -> tuple[Config, Tokenizer]:
    """Everything but the weights."""
    present = {path.name for path in folder.iterdir()}
    tokenizer = read_tokenizer([folder / name for name in _tokenizer_files(present)])
    images = _image_settings(folder)
    return _config(read_settings(folder / CONFIG), images, tokenizer), tokenizer


def read_settings(path: Path) -> Fields:
    settings = Fields.from_json(path)
    settings.expect("model_type", "locateanything")
    mlx.check_quantization(settings)
    return settings


def small_files(present: set[str]) -> list[str]:
    """All that `read` opens of the files `present`, but the weights."""
    index = [] if WEIGHTS in present else [INDEX]
    wanted = (CONFIG, PREPROCESSOR, PROCESSOR, *index, *_tokenizer_files(present))
    return [name for name in wanted if name in present]


def weight_files(folder: Path, present: set[str]) -> list[str]:
    """Plain file names only. Links are followed, since the Hub's cache is made of them."""
    if WEIGHTS in present:
        return [WEIGHTS]
    names = Fields.from_json(index := folder / INDEX).section("weight_map").values.values()
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"[\w .+()-]{1,200}\.safetensors", name):
            raise damaged(index, f"names {quoted(name)}, which is no shard in its own folder")
    return sorted(set(names))


def _read_shards(folder: Path, shards: list[str]) -> dict[str, Tensor]:
    stored: dict[str, Tensor] = {}
    for shard in shards:
        tensors, _ = read_safetensors(folder / shard)
        if twice := stored.keys() & tensors.keys():
            raise damaged(folder, f"holds {quoted(min(twice))} in two shards")
        stored |= tensors
    return stored


def _rank_and_scale(settings: Fields, module: str) -> tuple[int, float]:
    if (key := _RANK_KEYS.get(module.partition(".")[0])) is None:
        raise damaged(settings.source, f"gives no rank for the adapter of {module}")
    return settings.count(key), _LORA_SCALE


def _config(settings: Fields, images: Fields, tokenizer: Tokenizer) -> Config:
    tower, text = settings.section("vision_config"), settings.section("text_config")
    rope = text.section("rope_parameters", {})  # where transformers 5 keeps the base
    tower.expect("model_type", "moonvit")
    text.expect("model_type", "qwen2")
    text.expect("hidden_act", "silu")
    text.expect("use_sliding_window", False)
    text.expect("block_size", Config.block_size)
    rope.expect("rope_type", "default")
    for key in ("rope_type", "type"):
        text.section("rope_scaling", {}).expect(key, "default")
    vision = VisionConfig(
        **tower.counts(VISION_KEYS),
        merge_size=tower.square("merge_kernel_size"),
        table_size=(tower.count("init_pos_emb_height"), tower.count("init_pos_emb_width")),
        max_patches=images.count("in_token_limit", PUBLISHED_MAX_PATCHES),
        mean=images.per_channel("image_mean"),
        std=images.per_channel("image_std"),
    )
    sizes = text.counts(LANGUAGE_KEYS)
    language = LanguageConfig(
        **sizes,
        head_size=text.count("head_dim", sizes["width"] // sizes["heads"]),
        rope_base=(rope if rope.get("rope_theta") else text).number("rope_theta"),
        norm_eps=text.number("rms_norm_eps"),
    )
    config = make_config(settings, vision, language, tokenizer)
    config = with_stated_ids(settings, TOP_TOKEN_KEYS, config)
    return with_stated_ids(text, TEXT_TOKEN_KEYS, config)


def _image_settings(folder: Path) -> Fields:
    if nested := _nested_image_settings(folder):
        return nested
    if (path := folder / PREPROCESSOR).exists():
        return Fields.from_json(path)
    log.warning("%s is missing: using the published image settings.", path)
    return Fields(path, {})


def _nested_image_settings(folder: Path) -> Fields | None:
    """Where newer transformers saves them, and looks first."""
    if not (path := folder / PROCESSOR).exists():
        return None
    nested = Fields.from_json(path).section("image_processor", {})
    return nested if nested.values else None


def _tokenizer_files(present: set[str]) -> list[str]:
    """Which of a folder's or a repository's files make the tokenizer."""
    if TOKENIZER in present and not {VOCAB, MERGES, ADDED} <= present:
        return [TOKENIZER]
    return [
        VOCAB,
        MERGES,
        TOKENIZER_CONFIG if ADDED not in present and TOKENIZER_CONFIG in present else ADDED,
    ]


def read_tokenizer(files: list[Path]) -> Tokenizer:
    if len(files) == 1:
        return _read_tokenizer_json(Fields.from_json(files[0]))
    vocab, merges, added = files
    lines = read_text(merges).replace("\r\n", "\n").split("\n")
    # Only the first line is a comment: 96 real merges start with "#".
    rules = [line for line in lines[lines[0].startswith("#version") :] if line]
    return _tokenizer(vocab.parent, Fields.from_json(vocab), _added_tokens(added), rules)


def _added_tokens(path: Path) -> list[tuple[Any, Any]]:
    fields = Fields.from_json(path)
    if path.name == ADDED:
        return list(fields.values.items())
    by_id = fields.section("added_tokens_decoder")
    return [
        (by_id.section(key).get("content"), int(key) if key.isdecimal() and len(key) < 10 else key)
        for key in by_id.values
    ]


def _read_tokenizer_json(fields: Fields) -> Tokenizer:
    model = fields.section("model")
    model.expect("type", "BPE")
    merges = model.get("merges")
    if isinstance(merges, list) and merges and isinstance(merges[0], list):
        merges = [" ".join(map(str, pair)) for pair in model.items("merges", list)]
    else:
        merges = model.items("merges", str)
    added = [(item.get("content"), item.get("id")) for item in fields.items("added_tokens", dict)]
    return _tokenizer(fields.source, model.section("vocab"), added, merges)


def _tokenizer(
    source: object, vocab: Fields, added: list[tuple[Any, Any]], merges: list[str]
) -> Tokenizer:
    """Each token goes to the id stated for it: the files are not in id order."""
    by_id: dict[int, str] = {}
    limit = len(vocab.values) + len(added) + MAX_GAP
    for token, index in (*vocab.values.items(), *added):
        if type(token) is not str or type(index) is not int or not 0 <= index < limit:
            raise damaged(source, f"gives the token {quoted(token)} the id {quoted(index)}")
        if by_id.setdefault(index, token) != token:
            raise damaged(source, f"gives the id {index} to two tokens")
    tokens = [by_id.get(index) or f"[PAD{index}]" for index in range(max(by_id, default=-1) + 1)]
    if re.search("[\ud800-\udfff]", "".join(tokens)):  # JSON can spell these, UTF-8 cannot
        raise damaged(source, "has a token that is not valid Unicode")
    return Tokenizer(tokens, merges, [index for _, index in added])
