"""Every tensor of the model: its parameter path, its shape, and its name in each layout."""

from typing import NamedTuple

from la_jax.config import Config

EMBEDDING = "language/embedding"
HEAD = "language/head/weight"


class Entry(NamedTuple):
    path: str
    shape: tuple[int, ...]  # (out, in)
    file_shape: tuple[int, ...]  # differs only where the files hold a convolution's kernel
    huggingface: str
    locate_cpp: str
    llama_cpp: str


def tensor_table(config: Config) -> list[Entry]:
    return [*_vision(config), *_projector(config), *_language(config)]


def _vision(config: Config) -> list[Entry]:
    vision = config.vision
    width, mlp = vision.width, vision.mlp_width
    kernel, bias = _module(
        (width, 3 * vision.patch_size**2),
        "vision/patch_embed",
        "vision_model.patch_embed.proj",
        "vit.patch_embed",
        "v.patch_embd",
    )
    entries = [
        kernel._replace(file_shape=(width, 3, vision.patch_size, vision.patch_size)),
        bias,
        _table(
            (*vision.table_size, width),
            "vision/position_table",
            "vision_model.patch_embed.pos_emb",
            "vit.pos_emb",
            "v.position_embd",
        ),
    ]
    for n in range(vision.layers):
        for shape, ours, huggingface, llama_cpp in (
            ((width,), "norm0", "norm0", "ln1"),
            ((3 * width, width), "wqkv", "wqkv", "attn_qkv"),
            ((width, width), "wo", "wo", "attn_out"),
            ((width,), "norm1", "norm1", "ln2"),
            ((mlp, width), "fc0", "mlp.fc0", "ffn_up"),
            ((width, mlp), "fc1", "mlp.fc1", "ffn_down"),
        ):
            entries += _module(
                shape,
                f"vision/block_{n}/{ours}",
                f"vision_model.encoder.blocks.{n}.{huggingface}",
                f"vit.blk.{n}.{ours}",
                f"v.blk.{n}.{llama_cpp}",
            )
    return entries + _module(
        (width,),
        "vision/final_norm",
        "vision_model.encoder.final_layernorm",
        "vit.final_norm",
        "v.post_ln",
    )


def _projector(config: Config) -> list[Entry]:
    merged, width = config.vision.width * config.vision.merge_size**2, config.language.width
    return [
        *_module((merged,), "projector/norm", "mlp1.0", "proj.0", "mm.input_norm"),
        *_module((width, merged), "projector/fc0", "mlp1.1", "proj.1", "mm.1"),
        *_module((width, width), "projector/fc1", "mlp1.3", "proj.3", "mm.2"),
    ]


def _language(config: Config) -> list[Entry]:
    language = config.language
    width, mlp = language.width, language.mlp_width
    queries, keys = language.heads * language.head_size, language.kv_heads * language.head_size
    words = (language.vocab_size, width)
    entries = [
        _table(words, EMBEDDING, "language_model.model.embed_tokens", "lm.tok_embd", "token_embd")
    ]
    for n in range(language.layers):
        for shape, ours, huggingface, locate_cpp, llama_cpp in (
            ((width,), "attention_norm", "input_layernorm", "attn_norm", "attn_norm"),
            ((queries, width), "attention/q", "self_attn.q_proj", "attn_q", "attn_q"),
            ((keys, width), "attention/k", "self_attn.k_proj", "attn_k", "attn_k"),
            ((keys, width), "attention/v", "self_attn.v_proj", "attn_v", "attn_v"),
            ((width, queries), "attention/o", "self_attn.o_proj", "attn_o", "attn_output"),
            ((width,), "mlp_norm", "post_attention_layernorm", "ffn_norm", "ffn_norm"),
            ((mlp, width), "mlp/gate", "mlp.gate_proj", "ffn_gate", "ffn_gate"),
            ((mlp, width), "mlp/up", "mlp.up_proj", "ffn_up", "ffn_up"),
            ((width, mlp), "mlp/down", "mlp.down_proj", "ffn_down", "ffn_down"),
        ):
            entries += _module(
                shape,
                f"language/layer_{n}/{ours}",
                f"language_model.model.layers.{n}.{huggingface}",
                f"lm.blk.{n}.{locate_cpp}",
                f"blk.{n}.{llama_cpp}",
                bias=language.qkv_bias and ours in ("attention/q", "attention/k", "attention/v"),
            )
    return [
        *entries,
        _table(
            (width,),
            "language/final_norm/weight",
            "language_model.model.norm",
            "lm.output_norm",
            "output_norm",
        ),
        _table(words, HEAD, "language_model.lm_head", "lm.output", "output"),
    ]


def _table(shape: tuple[int, ...], path: str, *names: str) -> Entry:
    """A tensor that stands alone."""
    return Entry(path, shape, shape, *(f"{name}.weight" for name in names))


def _module(shape: tuple[int, ...], path: str, *names: str, bias: bool = True) -> list[Entry]:
    """A weight, and a bias with one value for each of its rows."""
    parts = {"weight": shape, "bias": shape[:1]} if bias else {"weight": shape}
    return [
        Entry(f"{path}/{part}", size, size, *(f"{name}.{part}" for name in names))
        for part, size in parts.items()
    ]
