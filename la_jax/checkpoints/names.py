"""Every tensor of the model: its parameter path, its shape, and its name in each layout."""

from typing import NamedTuple

from la_jax.config import Config

EMBEDDING = "language/embedding"
HEAD = "language/head/weight"
OWN = "own/"  # in every layout, before the path of a parameter that an edit has added
SCALAR = "()"  # after such a path: GGUF holds no tensor without an axis

# Each of our modules, with its name in each of these layouts. Files add ".weight" or ".bias".
_LAYOUTS = ("huggingface", "locate_cpp", "llama_cpp")
_NAMES = {
    "vision/patch_embed": ("vision_model.patch_embed.proj", "vit.patch_embed", "v.patch_embd"),
    "vision/position_table": ("vision_model.patch_embed.pos_emb", "vit.pos_emb", "v.position_embd"),
    "vision/block": ("vision_model.encoder.blocks", "vit.blk", "v.blk"),
    "vision/final_norm": ("vision_model.encoder.final_layernorm", "vit.final_norm", "v.post_ln"),
    "projector/norm": ("mlp1.0", "proj.0", "mm.input_norm"),
    "projector/fc0": ("mlp1.1", "proj.1", "mm.1"),
    "projector/fc1": ("mlp1.3", "proj.3", "mm.2"),
    "language/embedding": ("language_model.model.embed_tokens", "lm.tok_embd", "token_embd"),
    "language/layer": ("language_model.model.layers", "lm.blk", "blk"),
    "language/final_norm": ("language_model.model.norm", "lm.output_norm", "output_norm"),
    "language/head": ("language_model.lm_head", "lm.output", "output"),
    # In a vision block, after its name and its number.
    "norm0": ("norm0", "norm0", "ln1"),
    "wqkv": ("wqkv", "wqkv", "attn_qkv"),
    "wo": ("wo", "wo", "attn_out"),
    "norm1": ("norm1", "norm1", "ln2"),
    "fc0": ("mlp.fc0", "fc0", "ffn_up"),
    "fc1": ("mlp.fc1", "fc1", "ffn_down"),
    # In a language layer, likewise.
    "attention_norm": ("input_layernorm", "attn_norm", "attn_norm"),
    "attention/q": ("self_attn.q_proj", "attn_q", "attn_q"),
    "attention/k": ("self_attn.k_proj", "attn_k", "attn_k"),
    "attention/v": ("self_attn.v_proj", "attn_v", "attn_v"),
    "attention/o": ("self_attn.o_proj", "attn_o", "attn_output"),
    "mlp_norm": ("post_attention_layernorm", "ffn_norm", "ffn_norm"),
    "mlp/gate": ("mlp.gate_proj", "ffn_gate", "ffn_gate"),
    "mlp/up": ("mlp.up_proj", "ffn_up", "ffn_up"),
    "mlp/down": ("mlp.down_proj", "ffn_down", "ffn_down"),
}
# MLX's names are Hugging Face's, with these replacements in this order.
_MLX = {
    "vision_model.encoder": "vision_tower",
    "vision_model": "vision_tower",
    ".wqkv": ".attn.wqkv",
    ".wo": ".attn.wo",
    "mlp1.0": "multi_modal_projector.layer_norm",
    "mlp1.1": "multi_modal_projector.linear_1",
    "mlp1.3": "multi_modal_projector.linear_2",
}

Shape = tuple[int, ...]


class Entry(NamedTuple):
    path: str
    shape: Shape  # (out, in)
    file_shape: Shape  # differs only where the files hold a convolution's kernel
    names: dict[str, str]  # by layout


def tensor_table(config: Config) -> list[Entry]:
    merged, width = config.vision.width * config.vision.merge_size**2, config.language.width
    return [
        *_vision(config),
        *_module("projector/norm", (merged,)),
        *_module("projector/fc0", (width, merged)),
        *_module("projector/fc1", (width, width)),
        *_language(config),
    ]


def own_entry(path: str, shape: Shape) -> Entry:
    name = OWN + path + SCALAR * (not shape)
    return Entry(path, shape, shape or (1,), dict.fromkeys(_LAYOUTS, name))


def _vision(config: Config) -> list[Entry]:
    vision = config.vision
    width, mlp, patch = vision.width, vision.mlp_width, vision.patch_size
    kernel, bias = _module("vision/patch_embed", (width, 3 * patch**2))
    table = _bare("vision/position_table", (*vision.table_size, width))
    entries = [kernel._replace(file_shape=(width, 3, patch, patch)), bias, table]
    block = {
        "norm0": (width,),
        "wqkv": (3 * width, width),
        "wo": (width, width),
        "norm1": (width,),
        "fc0": (mlp, width),
        "fc1": (width, mlp),
    }
    for n in range(vision.layers):
        for name, shape in block.items():
            entries += _module(name, shape, ("vision/block", n))
    return entries + _module("vision/final_norm", (width,))


def _language(config: Config) -> list[Entry]:
    language = config.language
    width, mlp = language.width, language.mlp_width
    queries, keys = language.heads * language.head_size, language.kv_heads * language.head_size
    layer = {
        "attention_norm": (width,),
        "attention/q": (queries, width),
        "attention/k": (keys, width),
        "attention/v": (keys, width),
        "attention/o": (width, queries),
        "mlp_norm": (width,),
        "mlp/gate": (mlp, width),
        "mlp/up": (mlp, width),
        "mlp/down": (width, mlp),
    }
    biased = ("attention/q", "attention/k", "attention/v") if language.qkv_bias else ()
    entries = [_bare(EMBEDDING, (language.vocab_size, width))]
    for n in range(language.layers):
        for name, shape in layer.items():
            entries += _module(name, shape, ("language/layer", n), bias=name in biased)
    entries += _module("language/final_norm", (width,), bias=False)
    return entries + _module("language/head", (language.vocab_size, width), bias=False)


def _module(
    path: str, shape: Shape, inside: tuple[str, int] | None = None, *, bias: bool = True
) -> list[Entry]:
    """A weight, and a bias with one value for each output. `inside` is a layer, with its number."""
    names = dict(zip(_LAYOUTS, _NAMES[path], strict=True))
    if inside:
        layer, n = inside
        path = f"{layer}_{n}/{path}"
        for layout, prefix in zip(_LAYOUTS, _NAMES[layer], strict=True):
            names[layout] = f"{prefix}.{n}.{names[layout]}"
    names["mlx"] = names["huggingface"]
    for old, new in _MLX.items():
        names["mlx"] = names["mlx"].replace(old, new)
    parts = {"weight": shape, "bias": shape[:1]} if bias else {"weight": shape}
    return [
        Entry(f"{path}/{part}", size, size, {key: f"{name}.{part}" for key, name in names.items()})
        for part, size in parts.items()
    ]


def _bare(path: str, shape: Shape) -> Entry:
    """A parameter that is in no module of its own here, but is a module's weight in the files."""
    return _module(path, shape, bias=False)[0]._replace(path=path)
