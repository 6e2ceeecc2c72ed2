"""DINOv2 as transformers runs it, and written out over our `matmul` and `attention`."""

import copy
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
from einops import rearrange
from huggingface_hub import hf_hub_download
from jax import Array
from numpy.typing import NDArray
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModel

from benchmarks.accuracy.schemes import pack
from la_jax.config import Backend
from la_jax.formats import Format
from la_jax.model.layers import LayerNorm
from la_jax.ops import api

NAME = "facebook/dinov2-small"
SIDE = 448  # pixels, for 1,024 patches

Pixels = NDArray[np.float32]  # (channel, row, column)
Operation = Callable[[Backend], Array]
Runner = Callable[[str, Operation], Array]  # given each matmul and attention, with its name

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_matmul = jax.jit(api.matmul, static_argnums=2)
_attention = jax.jit(api.attention, static_argnums=4)


def pixels_of(image: Image.Image) -> Pixels:
    resized = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC))
    return ((resized / 255 - _MEAN) / _STD).astype(np.float32).transpose(2, 0, 1)


class Dinov2:
    """Both ways give the stream after the embedding, after each layer, and after the last norm.

    Weights are rounded to bfloat16 for everyone, as MoonViT's are stored. Otherwise bfloat16 would
    be charged for an error that it does not make in LocateAnything.
    """

    def __init__(self) -> None:
        narrow = AutoModel.from_pretrained(NAME, dtype=torch.bfloat16)
        wide = copy.deepcopy(narrow).float()
        self.models = {torch.bfloat16: narrow, torch.float32: wide}
        self.sizes = wide.config
        # From the file, since transformers renames tensors between its versions.
        stored = load_file(hf_hub_download(NAME, "model.safetensors"))
        self.state = {name: tensor.bfloat16().float().numpy() for name, tensor in stored.items()}
        self.matrices = {
            name: pack(weight.reshape(len(weight), -1), Format.BF16)
            for name, weight in self.state.items()
            if name.endswith(".weight") and weight.ndim > 1
        }
        with torch.no_grad():  # without pixels: the class token, the bias and the positions
            self.blank = wide.embeddings(torch.zeros(1, 3, SIDE, SIDE))[0].numpy()

    @torch.no_grad()
    def theirs(self, pixels: Pixels, dtype: torch.dtype) -> list[NDArray[np.float32]]:
        out = self.models[dtype](torch.tensor(pixels[None], dtype=dtype), output_hidden_states=True)
        return [stage[0].float().numpy() for stage in (*out.hidden_states, out.last_hidden_state)]

    def ours(self, pixels: Pixels, run: Runner) -> list[Array]:
        side = self.sizes.patch_size
        patches = rearrange(pixels, "c (row y) (column x) -> (row column) (c y x)", y=side, x=side)
        weight = self.matrices["embeddings.patch_embeddings.projection.weight"]
        embedded = run("patch embedding", partial(_matmul, patches, weight))
        stages = [self.blank + jnp.pad(embedded, [(1, 0), (0, 0)])]
        for n in range(self.sizes.num_hidden_layers):
            stages.append(self._layer(stages[-1], f"encoder.layer.{n}", run))
        return [*stages, self._norm(stages[-1], "layernorm")]

    def _layer(self, x: Array, layer: str, run: Runner) -> Array:
        def linear(x: Array, name: str, label: str) -> Array:
            product = run(label, partial(_matmul, x, self.matrices[f"{layer}.{name}.weight"]))
            return product + self.state[f"{layer}.{name}.bias"]

        normed, heads = self._norm(x, f"{layer}.norm1"), self.sizes.num_attention_heads
        q, k, v = (
            linear(normed, f"attention.attention.{name}", name).reshape(len(x), heads, -1)
            for name in ("query", "key", "value")
        )
        mixed = run("attention", partial(_attention, q, k, v, jnp.int32(len(x))))
        mixed = linear(mixed.reshape(x.shape), "attention.output.dense", "attention's output")
        x += mixed * self.state[f"{layer}.layer_scale1.lambda1"]
        hidden = linear(self._norm(x, f"{layer}.norm2"), "mlp.fc1", "into the MLP")
        out = linear(_gelu(hidden), "mlp.fc2", "out of the MLP")
        return x + out * self.state[f"{layer}.layer_scale2.lambda1"]

    def _norm(self, x: Array, name: str) -> Array:
        params = {part: self.state[f"{name}.{part}"] for part in ("weight", "bias")}
        return _layer_norm(params, x, self.sizes.layer_norm_eps)


@jax.jit
def _gelu(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=False)


@jax.jit(static_argnames="eps")
def _layer_norm(params: dict[str, Array], x: Array, eps: float) -> Array:
    return jnp.asarray(LayerNorm(eps).apply({"params": params}, x))
