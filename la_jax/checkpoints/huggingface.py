"""The Hugging Face layout: config.json, tokenizer files and safetensors, sharded or not."""

import logging
import re
from functools import partial
from pathlib import Path

from la_jax.checkpoints import lora, mlx
from la_jax.checkpoints.checkpoint import Checkpoint, match_tensors
from la_jax.checkpoints.huggingface_tokenizer import read_tokenizer, tokenizer_files
from la_jax.checkpoints.reading import damaged, quoted
from la_jax.checkpoints.safetensors_file import read_safetensors
from la_jax.checkpoints.settings import (
    BLOCK_SIZE,
    PUBLISHED_MAX_PATCHES,
    Fields,
    make_config,
    with_stated_group,
    with_stated_ids,
)
from la_jax.config import Config, LanguageConfig, VisionConfig
from la_jax.errors import CheckpointError
from la_jax.formats import Tensor
from la_jax.processing.tokenizer import Tokenizer

log = logging.getLogger(__name__)

CONFIG, PREPROCESSOR, PROCESSOR = "config.json", "preprocessor_config.json", "processor_config.json"
INDEX, WEIGHTS = "model.safetensors.index.json", "model.safetensors"
WHOLE_MODEL = {INDEX, WEIGHTS}  # a folder with either holds one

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
    stored, halves = lora.split(_read_shards(folder, shards))
    if mlx.has_its_names(stored):
        layout, tensors = "MLX", mlx.match(folder, config, settings, stored, may_tie)
    else:
        layout = "Hugging Face"
        tensors = match_tensors(
            folder, config, stored, lambda entry: entry.names["huggingface"], may_tie=may_tie
        )
    entries = lora.entries_by_name(config)
    adapters = lora.match_adapters(folder, entries, halves, partial(_rank_and_scale, settings))
    if not _nested_image_settings(folder):  # the files identify the model, so none that is idle
        present.discard(PROCESSOR)
    files = tuple(folder / name for name in (*shards, *small_files(present)))
    return Checkpoint(config, tensors, tokenizer, layout, files, adapters)


def read_description(folder: Path) -> tuple[Config, Tokenizer]:
    """Everything but the weights."""
    present = {path.name for path in folder.iterdir()}
    tokenizer = read_tokenizer([folder / name for name in tokenizer_files(present)])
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
    wanted = (CONFIG, PREPROCESSOR, PROCESSOR, *index, *tokenizer_files(present))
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


def _config(settings: Fields, images: Fields, tokenizer: Tokenizer) -> Config:
    tower, text = settings.section("vision_config"), settings.section("text_config")
    rope = text.section("rope_parameters", {})  # where transformers 5 keeps the base
    tower.expect("model_type", "moonvit")
    text.expect("model_type", "qwen2")
    text.expect("hidden_act", "silu")
    text.expect("use_sliding_window", False)
    text.expect("block_size", BLOCK_SIZE)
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
    config = with_stated_group(settings, make_config(settings.source, vision, language, tokenizer))
    config = with_stated_ids(settings, TOP_TOKEN_KEYS, config)
    return with_stated_ids(text, TEXT_TOKEN_KEYS, config)
