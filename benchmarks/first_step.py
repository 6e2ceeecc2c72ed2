"""Every stage of the first `hybrid` step, named as in the official code's golden files."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from la_jax.config import Config
from la_jax.decoding.state import BLOCK
from la_jax.decoding.steps import block_inputs
from la_jax.model.composite import LocateAnything
from la_jax.model.moonvit import Block
from la_jax.model.qwen2 import Layer
from la_jax.ops.masks import causal
from la_jax.ops.weights import Params
from la_jax.processing.chat import Inputs
from la_jax.processing.patches import to_patches


def first_step(config: Config, params: Params, inputs: Inputs) -> dict[str, np.ndarray]:
    return jax.device_get(_stages(config, params, inputs))


@jax.jit(static_argnums=0)
def _stages(config: Config, params: Params, inputs: Inputs) -> dict[str, Array]:
    stages, state = LocateAnything(config).apply(
        {"params": params},
        inputs,
        method=_ends,
        capture_intermediates=lambda module, _: isinstance(module, Block | Layer),
    )
    vision, language = state["intermediates"]["vision"], state["intermediates"]["language"]
    stages["vision_embed"] = vision["embedded"][0]
    for index in range(config.vision.layers):
        stages[f"vision_block_{index}"] = vision[f"block_{index}"]["__call__"][0]
    for index in range(config.language.layers):
        stages[f"lm_layer_{index}"] = language[f"layer_{index}"]["__call__"][0][0]
    return stages


def _ends(model: LocateAnything, inputs: Inputs) -> dict[str, Array]:
    patches, grid = to_patches(jnp.asarray(inputs.pixels), model.config.vision)
    features = model.vision(patches, grid)
    projected = model.projector(features, grid)

    prompt, length = jnp.asarray(inputs.token_ids), jnp.int32(len(inputs.token_ids))
    slots = jnp.arange(len(prompt))
    block = block_inputs(model.config, prompt[-1], length, length)
    tokens, positions, mask = map(
        jnp.concatenate, zip((prompt, slots, causal(slots)), block, strict=True)
    )
    hidden, _ = model.language(model.embed(tokens, projected), None, 0, positions, mask)
    logits = model.language.logits(hidden[-BLOCK - 1 :])
    return {
        "vision_final": features,
        "projected": projected,
        "lm_final": hidden,
        "prompt_logits": logits[0],
        "block_logits": logits[1:],
    }
