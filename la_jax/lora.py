"""LoRA: which matrices get adapters, how those start, and how they join the parameters."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from la_jax.checkpoints.finetuned import LORA_A, LORA_B, LORA_SCALE
from la_jax.config import check_count
from la_jax.errors import OptionError
from la_jax.ops.weights import Adapted, Params

Shapes = dict[str, tuple[int, ...]]

_LANGUAGE_MATRIX = re.compile(r"language/layer_\d+/(attention|mlp)/\w+/weight")
_VISION_MATRIX = re.compile(r"vision/block_\d+/(wqkv|wo|fc0|fc1)/weight")


def lora_parameters(
    params: Params, rank: int = 8, *, vision_rank: int = 0, seed: int = 0
) -> dict[str, Any]:
    """Adapters for each layer's matrices, by path. They start as no change."""
    for name, count in {"rank": rank, "vision_rank": vision_rank, "seed": seed}.items():
        check_count(name, count, least=0)
    weights = {path: weight.shape for path, weight in flatten_dict(params, sep="/").items()}
    shapes = adapter_shapes(weights, rank, vision_rank)
    return {path: jnp.asarray(values) for path, values in initial_adapters(shapes, seed)}


def with_lora(params: Params, lora: Mapping[str, Any]) -> Params:
    """`params` with these adapters. Packed matrices stay packed, and gradients reach `lora`."""
    flat = flatten_dict(params, sep="/")
    for path in dict.fromkeys(name.removesuffix(LORA_A).removesuffix(LORA_B) for name in lora):
        if path not in flat or not {path + LORA_A, path + LORA_B} <= lora.keys():
            raise OptionError(f"{path} is no adapted matrix: give what lora_parameters made.")
        flat[path] = Adapted(flat[path], lora[path + LORA_A], LORA_SCALE * lora[path + LORA_B])
    return unflatten_dict(flat, sep="/")


def adapter_shapes(weights: Shapes, rank: int, vision_rank: int) -> Shapes:
    shapes: Shapes = {}
    for path, shape in weights.items():
        in_tower = vision_rank if _VISION_MATRIX.fullmatch(path) else 0
        if own := rank if _LANGUAGE_MATRIX.fullmatch(path) else in_tower:
            if own > max(shape):
                raise OptionError(f"A rank of {own} is wider than {path}: use a lower one.")
            shapes |= {path + LORA_A: (own, shape[1]), path + LORA_B: (shape[0], own)}
    return shapes


def initial_adapters(shapes: Shapes, seed: int) -> Iterator[tuple[str, np.ndarray]]:
    """Of those among `shapes`. Each second half is zero."""
    random = np.random.default_rng(seed)
    for path, shape in sorted(shapes.items()):
        if path.endswith(LORA_A):
            bound = shape[1] ** -0.5
            yield path, random.uniform(-bound, bound, shape).astype(np.float32)
        elif path.endswith(LORA_B):
            yield path, np.zeros(shape, np.float32)
