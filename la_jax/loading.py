"""From a checkpoint to the parameters of the Flax modules, on a device."""

import math
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from la_jax import demo
from la_jax.checkpoints import Checkpoint, open_checkpoint
from la_jax.checkpoints.containers import release
from la_jax.checkpoints.names import EMBEDDING, HEAD, tensor_table
from la_jax.config import Config, Precision, check_choice, check_count
from la_jax.errors import CheckpointError
from la_jax.formats import FLOAT_TYPES, Format, Tensor
from la_jax.ops.api import operand_type
from la_jax.ops.devices import (
    Devices,
    choose_backends,
    compute_capability,
    find_devices,
    free_bytes,
)
from la_jax.ops.trial import formats_to_fuse
from la_jax.ops.weights import Adapted, Packed, Params, Weight, unpack
from la_jax.processing.tokenizer import Tokenizer

ModelName = str | os.PathLike[str]
Form = Literal["plain", "widened on the host", "widened", "packed", "fused"]

_WORKING_BYTES = 4 * 2**30  # left on a card for activations and caches


class Opened(NamedTuple):
    checkpoint: Checkpoint
    config: Config  # the checkpoint's, with the user's choices
    devices: Devices


class Origin(NamedTuple):
    """What opens a checkpoint again."""

    model: ModelName
    mmproj: ModelName | None = None
    revision: str | None = None
    base: ModelName | None = None

    def absolute(self) -> "Origin":
        """So that it holds after a change of the working folder."""
        paths = {"model": self.model, "mmproj": self.mmproj, "base": self.base}
        found: dict[str, Any] = {
            key: Path(name).absolute()
            for key, name in paths.items()
            if name and name != demo.NAME and Path(name).exists()
        }
        return self._replace(**found)

    def open(self) -> Checkpoint:
        return open_checkpoint(self.model, self.mmproj, self.revision, base=self.base)


def open_model(
    model: ModelName,
    mmproj: ModelName | None = None,
    precision: Precision = "tuned",
    *,
    vision_precision: Precision | None = None,
    device: str | jax.Device = "auto",
    revision: str | None = None,
    max_patches: int | None = None,
    max_side: int | None = None,
    base: ModelName | None = None,
) -> Opened:
    """Checks every choice first, because opening may download gigabytes."""
    vision_precision = vision_precision or precision
    check_choice("precision", precision, get_args(Precision))
    check_choice("vision_precision", vision_precision, get_args(Precision))
    limits: dict[str, Any] = {"max_patches": max_patches, "max_side": max_side}
    limits = {name: value for name, value in limits.items() if value is not None}
    for name, value in limits.items():
        check_count(name, value)
    devices = find_devices(device)
    checkpoint = open_checkpoint(model, mmproj, revision, base=base)
    config = choose_backends(checkpoint.config, devices[0], precision, vision_precision)
    limits = {name: int(value) for name, value in limits.items()}
    config = replace(config, vision=replace(config.vision, **limits))
    return Opened(checkpoint, config, devices)


def place(checkpoint: Checkpoint, config: Config, device: jax.Device) -> Params:
    """On the CPU, matrices are views of the mapped file. Elsewhere, see `form_of`."""
    tensors, own = dict(checkpoint.tensors), checkpoint.own_paths()
    if checkpoint.is_tied():  # one leaf, so that a gradient step keeps them tied
        del tensors[HEAD]
    sizes = ((tensor, widened_type(config, path)) for path, tensor in tensors.items())
    widen = has_room_to_widen(sizes, free_bytes(device))
    fused: set[Format] = set()
    if compute_capability(device):
        stepped = (t for path, t in tensors.items() if may_fuse(config, path))
        fused = formats_to_fuse(stepped, device, widen)

    def convert(path: str) -> Any:
        tensor = tensors[path]
        if len(tensor.shape) != 2 or path in own:
            return jax.device_put(tensor.values(), device)
        if device.platform == "cpu":
            return Packed.of(tensor, device)
        stored, dtype = narrowed(tensor), widened_type(config, path)
        fuse = stored.format in fused and may_fuse(config, path)
        form = form_of(stored.format, dtype, device.platform, widen, fuse)
        placed = jax.block_until_ready(_put(stored, form, dtype, device))
        release(tensor.data)
        return placed

    flat = {path: convert(path) for path in tensors}
    for path, pair in checkpoint.adapters.items():
        flat[path] = Adapted(flat[path], *jax.device_put(pair, device))
    return unflatten_dict(flat, sep="/")


def checkpoint_of(config: Config, params: Params, tokenizer: Tokenizer) -> Checkpoint:
    """The inverse of `place`. Matrices stay packed, and on the CPU nothing is copied."""
    tensors, adapters = {}, {}
    for path, weight in flatten_dict(params, sep="/").items():
        pairs = []
        while isinstance(weight, Adapted):
            pairs.append([np.asarray(half, np.float32) for half in (weight.a, weight.b)])
            weight = weight.base
        if pairs:
            adapters[path] = np.vstack([a for a, _ in pairs]), np.hstack([b for _, b in pairs])
        tensors[path] = _tensor_of(path, weight)
    tensors.setdefault(HEAD, tensors.get(EMBEDDING))  # type: ignore[arg-type]
    for entry in tensor_table(config):
        if getattr(tensors.get(entry.path), "shape", None) != entry.shape:
            raise CheckpointError(
                f"The parameters lack {entry.path} in the shape {entry.shape}, which every "
                "checkpoint of this configuration has: keep it, even if the model does not read it."
            )
    if EMBEDDING in adapters and tensors[HEAD] is tensors[EMBEDDING]:
        adapters[HEAD] = adapters[EMBEDDING]
    return Checkpoint(config, tensors, tokenizer, "in-memory", (), adapters)


def _tensor_of(path: str, weight: Weight) -> Tensor:
    if isinstance(weight, Packed):
        return Tensor(weight.format, weight.shape, np.asarray(weight.data)[weight.skip :])
    array = np.asarray(weight)
    if not (kinds := [kind for kind, dtype in FLOAT_TYPES.items() if array.dtype == dtype]):
        raise CheckpointError(f"{path} holds {array.dtype}, which no layout does: use float32.")
    tensor = Tensor(kinds[0], array.shape, array.ravel().view(np.uint8))
    return tensor if array.ndim == 2 else narrowed(tensor)  # as `place` has widened it


def form_of(format: Format, dtype: Any, platform: str, widen: bool, fuse: bool) -> Form:
    """How an accelerator holds a matrix whose products are in `dtype`."""
    if FLOAT_TYPES.get(format) is np.dtype(dtype).type:
        return "plain"
    if platform == "tpu":
        # A TPU pads every last axis to 128, so decoding blocks there takes many times their size.
        return "plain" if format == Format.BF16 else "widened on the host"
    return "fused" if fuse else "widened" if widen else "packed"


def widened_type(config: Config, path: str) -> Any:
    return operand_type(
        (config.language if path.startswith("language/") else config.vision).backend
    )


def may_fuse(config: Config, path: str) -> bool:
    """The Pallas kernel is for the few tokens of a decoding step, in bfloat16."""
    is_stepped = path.startswith("language/") and path != EMBEDDING
    return is_stepped and widened_type(config, path) == jnp.bfloat16


def _put(tensor: Tensor, form: Form, dtype: Any, device: jax.Device) -> Weight:
    if form == "plain":
        values: np.ndarray = tensor.data.view(FLOAT_TYPES[tensor.format])
        return jax.device_put(values.reshape(tensor.shape), device)
    if form == "widened on the host":
        return jax.device_put(tensor.values().astype(dtype), device)
    packed = Packed.of(tensor, device)
    if form == "widened":
        return unpack(packed, dtype)
    return packed.fusing() if form == "fused" else packed


def has_room_to_widen(tensors: Iterable[tuple[Tensor, Any]], free: int) -> bool:
    needed = sum(math.prod(tensor.shape) * np.dtype(dtype).itemsize for tensor, dtype in tensors)
    return needed + _WORKING_BYTES <= free


def narrowed(tensor: Tensor) -> Tensor:
    """A float32 tensor in bfloat16 if that loses nothing, as in the published GGUF files."""
    if tensor.format != Format.F32 or tensor.data.view(np.uint16)[::2].any():
        return tensor
    halves = tensor.values().astype(ml_dtypes.bfloat16)
    return Tensor(Format.BF16, tensor.shape, halves.reshape(-1).view(np.uint8))
