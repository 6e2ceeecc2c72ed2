"""Writing a PEFT adapter folder: only what a tuned model has that its base has not."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from la_jax import demo
from la_jax.checkpoints import Checkpoint
from la_jax.checkpoints.checkpoint import GROUP_KEY, own_settings
from la_jax.checkpoints.names import EMBEDDING, HEAD, tensor_table
from la_jax.checkpoints.peft import BASE_KEY, CONFIG, WEIGHTS, WRAPPER
from la_jax.conversion.huggingface import write_json, write_safetensors
from la_jax.conversion.stream import Stream
from la_jax.errors import CheckpointError
from la_jax.files.paths import seen_from
from la_jax.formats import Format, Tensor

log = logging.getLogger(__name__)

_A, _B = ".lora_A.weight", ".lora_B.weight"
_ALPHA_PER_RANK = 2  # as in training; a power of two, so that dividing by it loses nothing


def trained_part(checkpoint: Checkpoint) -> Checkpoint:
    """`checkpoint` with the tensors of its adapter file in place of its own, by their names."""
    if checkpoint.base is None or not checkpoint.adapters:
        raise _cannot("it is no LoRA run or adapter over a base model")
    base = checkpoint.base.checkpoint
    if checkpoint.own_paths():
        raise _cannot("an edit has added parameters to it")
    if base.adapters:
        raise _cannot("its base has unmerged adapters of its own")
    table = tensor_table(checkpoint.config)
    modules = {entry.path: entry.names["huggingface"].rpartition(".")[0] for entry in table}
    changed = {
        modules[path]
        for path, tensor in checkpoint.tensors.items()
        if tensor is not base.tensors[path]
    }
    tensors: dict[str, Tensor] = {}
    for entry in table:
        module = modules[entry.path]
        if entry.path in checkpoint.adapters:
            if module in changed:
                raise _cannot(f"{module} is both adapted and trained whole")
            if entry.path in (EMBEDDING, HEAD) or entry.shape != entry.file_shape:
                raise _cannot(f"{module} is adapted, and is no layer's matrix")
            a, b = checkpoint.adapters[entry.path]
            tensors |= {
                module + _A: _float32(a),
                module + _B: _float32(b / np.float32(_ALPHA_PER_RANK)),
            }
        elif module in changed:  # PEFT saves a module with all of its tensors
            values = checkpoint.tensors[entry.path].values()
            tensors[entry.names["huggingface"]] = _float32(values.reshape(entry.file_shape))
    if base.layout != "Hugging Face":
        log.warning(
            "The base %s is no Hugging Face folder: in PEFT, load the adapter onto one that has "
            "the same weights.",
            checkpoint.base.name,
        )
    return replace(checkpoint, tensors=tensors, adapters={})


def write(stream: Stream, folder: Path) -> None:
    tensors, base = stream.checkpoint.tensors, stream.checkpoint.base
    assert base is not None
    ranks = {name.removesuffix(_A): t.shape[0] for name, t in tensors.items() if name.endswith(_A)}
    whole = {name.rpartition(".")[0] for name in tensors if not name.endswith((_A, _B))}
    usual = max(ranks.values(), key=list(ranks.values()).count)
    others = {module: rank for module, rank in ranks.items() if rank != usual}
    name, _, revision = base.name.partition("@")
    if base.name != demo.NAME and os.path.exists(path := os.path.expanduser(base.name)):  # noqa: PTH110, PTH111
        name, revision = seen_from(stream.target.parent, path), ""
    settings = {
        "peft_type": "LORA",
        BASE_KEY: name,
        "revision": revision or None,
        "inference_mode": True,
        "r": usual,
        "lora_alpha": _ALPHA_PER_RANK * usual,
        "rank_pattern": others,
        "alpha_pattern": {module: _ALPHA_PER_RANK * rank for module, rank in others.items()},
        "target_modules": list(ranks),
        "modules_to_save": sorted(whole) or None,
    }
    folder.mkdir()
    write_json(folder / CONFIG, settings)
    contents = {WRAPPER + name: (name, tensor.shape) for name, tensor in tensors.items()}
    # Not among the settings, since PEFT complains of a key that it does not know.
    own = {GROUP_KEY: stream.checkpoint.config.classes_per_query} | own_settings(stream.checkpoint)
    write_safetensors(stream, contents, folder / WEIGHTS, **{k: str(v) for k, v in own.items()})


def _float32(values: NDArray[np.float32]) -> Tensor:
    return Tensor(Format.F32, values.shape, values.ravel().view(np.uint8))


def _cannot(reason: str) -> CheckpointError:
    return CheckpointError(
        f"The source cannot be a PEFT adapter, since {reason}: drop --layout to write it whole."
    )
