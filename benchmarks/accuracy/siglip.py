"""SigLIP's vision tower as transformers runs it, and as parameters of MoonViT's `Block`."""

import copy
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from einops import rearrange
from jax import Array
from numpy.typing import NDArray
from PIL import Image
from transformers import SiglipVisionModel

from benchmarks.accuracy.schemes import pack
from la_jax.config import Backend, Config
from la_jax.formats import Format
from la_jax.model.layers import LayerNorm, Linear, RoPE
from la_jax.model.moonvit import Block
from la_jax.ops.weights import Params

NAME = "google/siglip-so400m-patch14-384"
SIDE = 384  # pixels, for 729 patches

Floats = NDArray[np.float32]


def pixels_of(image: Image.Image) -> Floats:
    resized = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC), np.float32)
    return (resized / 127.5 - 1).transpose(2, 0, 1)


class Siglip:
    """Both ways give the stream after the embedding, after each layer, and after the last norm.

    Weights are rounded to bfloat16 for everyone, as MoonViT's are stored. Otherwise bfloat16 would
    be charged for an error that it does not make in LocateAnything.
    """

    def __init__(self) -> None:
        narrow = SiglipVisionModel.from_pretrained(NAME, dtype=torch.bfloat16)
        wide = copy.deepcopy(narrow).float()
        self._models = {torch.bfloat16: narrow, torch.float32: wide}
        tower = getattr(wide, "vision_model", wide)  # it depends on transformers' version
        self._eps = wide.config.layer_norm_eps
        self._embedding = _linear(tower.embeddings.patch_embedding, may_round=False)
        self._positions = _array(tower.embeddings.position_embedding.weight)
        self._blocks = list(map(_block, tower.encoder.layers))
        self._last_norm = _norm(tower.post_layernorm)

    @torch.no_grad()
    def theirs(self, pixels: Floats, dtype: torch.dtype) -> list[Floats]:
        batch = torch.tensor(pixels[None], dtype=dtype)
        out = self._models[dtype](batch, output_hidden_states=True)
        return [_array(stage[0]) for stage in (*out.hidden_states, out.last_hidden_state)]

    def ours(self, pixels: Floats, backend: Backend) -> list[Floats]:
        moonvit = Config.locate_anything_3b().vision
        config = replace(moonvit, norm_eps=self._eps, backend=backend)
        side = config.patch_size
        whole = pixels[:, : SIDE // side * side, : SIDE // side * side]
        patches = rearrange(whole, "c (down y) (across x) -> (down across) (c y x)", y=side, x=side)
        stages = [_apply(Linear(config.width, backend), self._embedding, patches) + self._positions]
        unrotated = RoPE.of(jnp.zeros((len(patches), config.head_size // 2)))
        for params in self._blocks:
            stages.append(_apply(Block(config), params, stages[-1], unrotated, len(patches)))
        stages.append(_apply(LayerNorm(self._eps), self._last_norm, stages[-1]))
        return list(map(np.asarray, stages))


@jax.jit(static_argnums=0)
def _apply(module: Any, params: Params, *inputs: Any) -> Array:
    return module.apply({"params": params}, *inputs)


def _block(layer: Any) -> Params:
    attention = layer.self_attn
    return {
        "norm0": _norm(layer.layer_norm1),
        "wqkv": _linear(attention.q_proj, attention.k_proj, attention.v_proj),
        "wo": _linear(attention.out_proj),
        "norm1": _norm(layer.layer_norm2),
        "fc0": _linear(layer.mlp.fc1),
        "fc1": _linear(layer.mlp.fc2),
    }


def _linear(*parts: Any, may_round: bool = True) -> Params:
    weight = np.concatenate([_array(part.weight.flatten(1)) for part in parts])
    bias = np.concatenate([_array(part.bias) for part in parts])
    return {"weight": pack(weight, Format.BF16, may_round), "bias": bias}


def _norm(norm: Any) -> Params:
    return {"weight": _array(norm.weight), "bias": _array(norm.bias)}


def _array(tensor: torch.Tensor) -> Floats:
    return tensor.detach().float().numpy()
