"""locate-anything.cpp's layout: everything in one GGUF file."""

from dataclasses import fields

from la_jax.checkpoints.checkpoint import (
    PUBLISHED_MAX_POSITIONS,
    Checkpoint,
    Edits,
    gguf_tokenizer,
    make_config,
    match_tensors,
    with_stated_ids,
)
from la_jax.checkpoints.containers import Fields, GgufFile
from la_jax.config import Config, LanguageConfig, TokenIds, VisionConfig

ARCHITECTURE = "locateanything"

# Our names for the settings, and theirs after "locateanything.".
VISION_KEYS = {
    "layers": "vit.n_layers",
    "width": "vit.hidden_size",
    "mlp_width": "vit.intermediate_size",
    "heads": "vit.n_heads",
    "patch_size": "vit.patch_size",
    "max_patches": "image.in_token_limit",
}
LANGUAGE_KEYS = {
    "layers": "lm.n_layers",
    "width": "lm.hidden_size",
    "mlp_width": "lm.intermediate_size",
    "heads": "lm.n_heads",
    "kv_heads": "lm.n_kv_heads",
    "head_size": "lm.head_dim",
    "vocab_size": "lm.vocab_size",
}
TOKEN_KEYS = {field.name: f"token.{field.name}" for field in fields(TokenIds) if field.repr} | {
    "end": "token.eos"
}


def read(file: GgufFile) -> Checkpoint:
    prefix = f"{ARCHITECTURE}."
    values = {key.removeprefix(prefix): value for key, value in file.fields.values.items()}
    settings = Fields(file.path, values, prefix)
    settings.expect("lm.block_size", Config.block_size)
    tokenizer = gguf_tokenizer(settings, "tokenizer.", "token_types")
    table_side = settings.count("vit.init_pos_emb_hw")
    vision = VisionConfig(
        **settings.counts(VISION_KEYS),
        merge_size=settings.square("vit.merge_kernel_size"),
        table_size=(table_side, table_side),
        mean=settings.per_channel("image.mean"),
        std=settings.per_channel("image.std"),
        rope_base=settings.number("vit.rope_theta"),
    )
    language = LanguageConfig(
        **settings.counts(LANGUAGE_KEYS),
        max_positions=PUBLISHED_MAX_POSITIONS,  # this layout does not store it
        rope_base=settings.number("lm.rope_theta"),
        norm_eps=settings.number("lm.rms_norm_eps"),
    )
    config = with_stated_ids(
        settings, TOKEN_KEYS, make_config(settings, vision, language, tokenizer)
    )
    tensors = match_tensors(file.path, config, file.tensors, "locate_cpp")
    return Checkpoint(
        config, tensors, tokenizer, "locate-anything.cpp", (file.path,), edits=Edits.among(settings)
    )
