"""From a checkpoint to the parameters of the Flax modules, on a device."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import starmap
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
from la_jax.ops.dequantize import code_bits
from la_jax.ops.devices import (
    Devices,
    choose_backends,
    compute_capability,
    find_devices,
    free_bytes,
)
from la_jax.ops.trial import repacking_works
from la_jax.ops.weights import Adapted, Packed, Params, Repacked, Weight, unpack
from la_jax.processing.tokenizer import Tokenizer

ModelName = str | os.PathLike[str]
Form = Literal["widened on the host", "widened", "packed", "repacked"]
Stored = Tensor | Packed  # of which only the format and the shape are read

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
    """On the CPU, matrices are views of the mapped file. Elsewhere, see `choose_forms`."""
    tensors, own = dict(checkpoint.tensors), checkpoint.own_paths()
    if checkpoint.is_tied():  # one leaf, so that a gradient step keeps them tied
        del tensors[HEAD]
    matrices = {path: t for path, t in tensors.items() if len(t.shape) == 2 and path not in own}
    forms: dict[str, Form] = {}
    if device.platform != "cpu":
        choose = partial(choose_forms, config, matrices, device.platform, free_bytes(device))
        forms = choose(repacks=bool(compute_capability(device)))
        if "repacked" in forms.values() and not repacking_works(device):
            forms = choose(repacks=False)

    def convert(path: str) -> Any:
        tensor = tensors[path]
        if path not in matrices:
            return jax.device_put(tensor.values(), device)
        if device.platform == "cpu":
            return Packed.of(tensor, device, may_round=path.startswith("vision/block_"))
        placed = _put(narrowed(tensor), forms[path], widened_type(config, path), device)
        jax.block_until_ready(placed)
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
    array = np.asarray(unpack(weight, jnp.bfloat16) if isinstance(weight, Repacked) else weight)
    if not (kinds := [kind for kind, dtype in FLOAT_TYPES.items() if array.dtype == dtype]):
        raise CheckpointError(f"{path} holds {array.dtype}, which no layout does: use float32.")
    tensor = Tensor(kinds[0], array.shape, array.ravel().view(np.uint8))
    return tensor if array.ndim == 2 else narrowed(tensor)  # as `place` has widened it


def choose_forms(
    config: Config, matrices: Mapping[str, Stored], platform: str, free: int, repacks: bool
) -> dict[str, Form]:
    """How an accelerator holds each matrix, unless it `is_plain`."""
    if platform == "tpu":
        # A TPU pads every last axis to 128, so decoding blocks there takes many times their size.
        return dict.fromkeys(matrices, "widened on the host")

    def bytes_of(path: str, form: Form) -> float:
        format, count = matrices[path].format, math.prod(matrices[path].shape)
        if form == "repacked":  # with room for its scales
            return count * (0.75 if code_bits(format) <= 4 else 1.25)
        wide = count * np.dtype(widened_type(config, path)).itemsize
        return wide if form == "widened" else min(format.byte_count(count), wide)

    def choice(repacked: list[str], rest: Form) -> dict[str, Form]:
        return {path: "repacked" if path in repacked else rest for path in matrices}

    wanted = [p for p, t in matrices.items() if repacks and may_repack(config, p, t.format)]
    for forms in choice([], "widened"), choice(wanted, "packed"):
        if sum(starmap(bytes_of, forms.items())) + _WORKING_BYTES <= free:
            return forms
    # Codes of 4 or 8 bits take hardly more room than they do in their file.
    return choice([path for path in wanted if code_bits(matrices[path].format) % 4 == 0], "packed")


def widened_type(config: Config, path: str) -> Any:
    return operand_type(
        (config.language if path.startswith("language/") else config.vision).backend
    )


def may_repack(config: Config, path: str, format: Format) -> bool:
    """That pays for the few tokens of a decoding step, and needs bfloat16."""
    is_stepped = path.startswith("language/") and path != EMBEDDING and format not in FLOAT_TYPES
    return is_stepped and widened_type(config, path) == jnp.bfloat16


def is_plain(format: Format, dtype: Any, platform: str) -> bool:
    """Whether an accelerator takes it as it is stored, for products in `dtype`."""
    is_kept = platform == "tpu" and format == Format.BF16
    return is_kept or FLOAT_TYPES.get(format) is np.dtype(dtype).type


def _put(tensor: Tensor, form: Form, dtype: Any, device: jax.Device) -> Weight:
    if is_plain(tensor.format, dtype, device.platform):
        values: np.ndarray = tensor.data.view(FLOAT_TYPES[tensor.format])
        return jax.device_put(values.reshape(tensor.shape), device)
    if form == "widened on the host":
        return jax.device_put(tensor.values().astype(dtype), device)
    packed = Packed.of(tensor, device)
    if form == "widened":
        return unpack(packed, dtype)
    return Repacked.of(packed) if form == "repacked" else packed


def narrowed(tensor: Tensor) -> Tensor:
    """A float32 tensor in bfloat16 if that loses nothing, as in the published GGUF files."""
    if tensor.format != Format.F32 or tensor.data.view(np.uint16)[::2].any():
        return tensor
    halves = tensor.values().astype(ml_dtypes.bfloat16)
    return Tensor(Format.BF16, tensor.shape, halves.reshape(-1).view(np.uint8))
