"""Which parameters learn, and how they join the frozen ones to make a model."""

import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from la_jax.checkpoints import Checkpoint
from la_jax.checkpoints.containers import release
from la_jax.checkpoints.finetuned import LORA_A, LORA_B
from la_jax.checkpoints.names import EMBEDDING, HEAD
from la_jax.config import Config
from la_jax.errors import OptionError
from la_jax.loading import place, widened_type
from la_jax.ops.weights import Adapted, Params
from la_jax.training.placement import Placement
from la_jax.training.recipe import LORA_SCALE, Recipe

# By parameter path. An adapter's halves have their weight's path and one more name.
Trainable = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]

_LANGUAGE_MATRIX = re.compile(r"language/layer_\d+/(attention|mlp)/\w+/weight")
_VISION_MATRIX = re.compile(r"vision/block_\d+/(wqkv|wo|fc0|fc1)/weight")


def trainable_shapes(base: Checkpoint, recipe: Recipe) -> Shapes:
    tied = base.tensors[HEAD] is base.tensors[EMBEDDING]
    shapes: Shapes = {}
    for path, tensor in base.tensors.items():
        if recipe.method == "full" or path.startswith("projector/"):
            if not (tied and path == HEAD):
                shapes[path] = tensor.shape
        elif rank := _rank(path, recipe):
            if rank > max(tensor.shape):
                raise OptionError(f"A rank of {rank} is wider than {path}: use a lower one.")
            outputs, inputs = tensor.shape
            shapes |= {path + LORA_A: (rank, inputs), path + LORA_B: (outputs, rank)}
    return shapes


def initial_values(base: Checkpoint, shapes: Shapes, seed: int) -> Iterator[tuple[str, np.ndarray]]:
    """Values with which the model is still the base: each adapter's second half is zero."""
    random = np.random.default_rng(seed)
    for path, shape in sorted(shapes.items()):
        if path.endswith(LORA_A):
            bound = shape[1] ** -0.5
            yield path, random.uniform(-bound, bound, shape).astype(np.float32)
        elif path.endswith(LORA_B):
            yield path, np.zeros(shape, np.float32)
        else:
            yield path, _merged(base, path)


def _merged(base: Checkpoint, path: str) -> np.ndarray:
    """A copy, because steps overwrite it and the file may be mapped."""
    values = np.array(base.tensors[path].values())
    release(base.tensors[path].data)
    if path in base.adapters:
        a, b = base.adapters[path]
        values += b @ a
    return values


def placed_frozen_part(
    base: Checkpoint, config: Config, shapes: Shapes, placement: Placement
) -> Params:
    if not placement.is_sharded:
        frozen = frozen_part(place(base, config, placement.own_devices[0]), shapes)
        return jax.tree.map(placement.put, frozen)

    def widened(path: str) -> Any:  # packed bytes have no axes to cut along
        values = _merged(base, path)
        dtype = widened_type(config, path) if values.ndim == 2 else values.dtype
        return placement.put(values.astype(dtype, copy=False))

    paths = unflatten_dict({path: path for path in base.tensors}, sep="/")
    return jax.tree.map(widened, frozen_part(paths, shapes))


def frozen_part(params: Params, shapes: Shapes) -> Params:
    """`params` without what is trained whole. A head goes with its embedding."""
    replaced = {*shapes, HEAD} if EMBEDDING in shapes else shapes.keys()
    flat = flatten_dict(params, sep="/")
    return unflatten_dict({path: flat[path] for path in flat.keys() - replaced}, sep="/")


def join(frozen: Params, trainable: Trainable) -> Params:
    """The model's parameters."""
    flat = flatten_dict(frozen, sep="/")
    flat |= {path: v for path, v in trainable.items() if not path.endswith((LORA_A, LORA_B))}
    flat.setdefault(HEAD, flat[EMBEDDING])
    for path in flat:
        if path + LORA_A in trainable:
            a, b = trainable[path + LORA_A], trainable[path + LORA_B]
            flat[path] = Adapted(flat[path], a, LORA_SCALE * b)
    return unflatten_dict(flat, sep="/")


def _rank(path: str, recipe: Recipe) -> int:
    if _LANGUAGE_MATRIX.fullmatch(path):
        return recipe.rank if recipe.method == "lora" else 0
    return recipe.vision_rank if _VISION_MATRIX.fullmatch(path) else 0
