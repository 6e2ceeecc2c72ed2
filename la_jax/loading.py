"""From a checkpoint to the parameters of the Flax modules, on a device."""

import math
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from flax.traverse_util import unflatten_dict

from la_jax.checkpoints import Checkpoint, open_checkpoint
from la_jax.checkpoints.containers import release
from la_jax.checkpoints.names import EMBEDDING
from la_jax.config import DEFAULT_MODEL, Config, Precision, check_choice, check_count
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


def load(
    model: ModelName = DEFAULT_MODEL,
    mmproj: ModelName | None = None,
    precision: Precision = "tuned",
    *,
    vision_precision: Precision | None = None,
    device: str | jax.Device = "auto",
    revision: str | None = None,
    base: ModelName | None = None,
) -> tuple[Config, Params, Tokenizer]:
    """Open `demo`, a file, a folder or a Hub id, for `Module(config).apply({"params": params})`.

    Matrices stay packed as their file has them; `unpack` makes plain arrays of them.
    """
    checkpoint, config, devices = open_model(
        model,
        mmproj,
        precision,
        vision_precision=vision_precision,
        device=device,
        revision=revision,
        base=base,
    )
    return config, place(checkpoint, config, devices[0]), checkpoint.tokenizer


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
    paths = {id(tensor): path for path, tensor in checkpoint.tensors.items()}  # tied ones once
    sizes = ((checkpoint.tensors[path], widened_type(config, path)) for path in paths.values())
    widen = has_room_to_widen(sizes, free_bytes(device))
    fused: set[Format] = set()
    if compute_capability(device):
        stepped = (t for path, t in checkpoint.tensors.items() if may_fuse(config, path))
        fused = formats_to_fuse(stepped, device, widen)

    def convert(path: str) -> Any:
        tensor = checkpoint.tensors[path]
        if len(tensor.shape) != 2:
            return jax.device_put(tensor.values(), device)
        if device.platform == "cpu":
            return Packed.of(tensor, device)
        stored, dtype = narrowed(tensor), widened_type(config, path)
        fuse = stored.format in fused and may_fuse(config, path)
        form = form_of(stored.format, dtype, device.platform, widen, fuse)
        placed = jax.block_until_ready(_put(stored, form, dtype, device))
        release(tensor.data)
        return placed

    converted = {key: convert(path) for key, path in paths.items()}
    flat = {path: converted[id(tensor)] for path, tensor in checkpoint.tensors.items()}
    for path, pair in checkpoint.adapters.items():
        flat[path] = Adapted(flat[path], *jax.device_put(pair, device))
    return unflatten_dict(flat, sep="/")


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
