"""SmolLM2 as transformers runs it, and as parameters of our Qwen2."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from flax.traverse_util import flatten_dict, unflatten_dict
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, AutoTokenizer

from la_jax.config import LanguageConfig
from la_jax.ops.weights import Params

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = Path(__file__).with_name("passage.txt")

Floats = NDArray[np.float32]

_MODULES = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{f"attention/{name}": f"self_attn.{name}_proj" for name in "qkvo"},
    **{f"mlp/{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


@dataclass(frozen=True)
class Model:
    config: LanguageConfig
    params: Params
    embedded: Floats  # the passage


def load(tokens: int) -> tuple[Model, Floats, float]:
    """The model, transformers' logits for the passage, and the largest input of any matmul."""
    theirs = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(NAME).encode(PASSAGE.read_text("utf-8"))[:tokens]
    peaks = []
    for module in theirs.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, x: peaks.append(float(x[0].abs().max())))
    with torch.no_grad():
        logits = theirs(torch.tensor([ids])).logits[0].numpy()

    sizes = theirs.config
    config = LanguageConfig(
        layers=sizes.num_hidden_layers,
        width=sizes.hidden_size,
        mlp_width=sizes.intermediate_size,
        heads=sizes.num_attention_heads,
        kv_heads=sizes.num_key_value_heads,
        head_size=sizes.head_dim,
        vocab_size=sizes.vocab_size,
        max_positions=sizes.max_position_embeddings,
        rope_base=sizes.rope_parameters["rope_theta"],
        norm_eps=sizes.rms_norm_eps,
        qkv_bias=False,
    )
    modules = {"final_norm": "model.norm", "head": "lm_head"} | {
        f"layer_{n}/{ours}": f"model.layers.{n}.{name}"
        for n in range(config.layers)
        for ours, name in _MODULES.items()
    }
    state = theirs.state_dict()
    flat = {f"{ours}/weight": state[f"{name}.weight"].numpy() for ours, name in modules.items()}
    embedded = state["model.embed_tokens.weight"].numpy()[ids]
    return Model(config, unflatten_dict(flat, sep="/"), embedded), logits, max(peaks)


def padded(model: Model, block: int) -> Model:
    """The same function, with zero channels and zero heads that make whole blocks of each width."""
    config = model.config
    width = -(-config.width // block) * block
    heads = width // config.head_size
    kv_heads = heads * config.kv_heads // config.heads
    wider = {config.width: width, config.kv_heads * config.head_size: kv_heads * config.head_size}
    share = config.width / width  # by which the zeros lower a norm's mean square

    def pad(array: Floats) -> Floats:
        return np.pad(array, [(0, wider.get(size, size) - size) for size in array.shape])

    flat = {
        path: pad(weight * share**0.5 if weight.ndim == 1 else weight)
        for path, weight in flatten_dict(model.params).items()
    }
    return Model(
        replace(
            config, width=width, heads=heads, kv_heads=kv_heads, norm_eps=config.norm_eps * share
        ),
        unflatten_dict(flat),
        np.pad(model.embedded, [(0, 0), (0, width - config.width)]),
    )
