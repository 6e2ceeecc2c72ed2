"""A PEFT adapter folder: LoRA pairs and a few whole tensors, laid over a base model.

NVIDIA's trainer saves pairs under the same names inside a whole model, so its reader uses
`split_adapters` and `match_adapters` too.
"""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from la_jax import demo
from la_jax.checkpoints.checkpoint import (
    GROUP_KEY,
    Adapter,
    Base,
    Checkpoint,
    Edits,
    laid_over,
    tensor_of,
)
from la_jax.checkpoints.containers import Fields, damaged, quoted, read_safetensors
from la_jax.checkpoints.names import EMBEDDING, HEAD, Entry, tensor_table
from la_jax.config import Config
from la_jax.errors import CheckpointError
from la_jax.formats import Tensor

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE_KEY = "base_model_name_or_path"

_LANGUAGE = "language_model."
# With bias="all", PEFT saves a whole module's biases again, before and after training.
_COPY = re.compile(r"\.(original_module|modules_to_save\.\w+)\.(.+\.)?bias$")
_MERGE = "merge it with PEFT's merge_and_unload(), and give the saved model"
# With any of these, the adapted weight is no longer W + scale * B @ A.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication"),
    *("target_parameters", "trainable_token_indices", "alora_invocation_tokens"),
    *("arrow_config", "kasa_config", "monteclora_config"),
)
# The other initializations, such as PiSSA and LoftQ, also change the base's weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")

WRAPPER = "base_model.model."  # what PEFT puts before the names of the model that it wraps

# What torch.compile, DDP, FSDP and activation checkpointing put into names.
_TOOLING = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_(orig_mod|\w+_wrapped_module)\.")

Halves = dict[str, dict[str, Tensor]]  # by module, and then by MODULE.lora_A or MODULE.lora_B

_HALF = re.compile(r"(?P<module>.+)\.lora_(?:embedding_)?(?P<half>[AB])(?:\.default)?(?:\.weight)?")


def read(
    folder: Path, given_base: str | None, open_base: Callable[[str], Checkpoint]
) -> Checkpoint:
    """The folder is checked first, because opening the base may download gigabytes."""
    settings = read_settings(folder / CONFIG)
    source = folder / WEIGHTS
    if not source.exists():
        raise CheckpointError(
            f"{folder} has no {WEIGHTS}: save the adapter as safetensors "
            "(a pickled adapter_model.bin is never read)."
        )
    stored, metadata = read_safetensors(source)
    whole, halves = split_adapters(stored)
    if not halves:
        raise damaged(source, "holds no LoRA tensors")
    name = given_base or _stated_base(folder, settings)
    try:
        base = open_base(name)
    except CheckpointError as error:
        if given_base:
            raise
        raise CheckpointError(
            f"The base model of {folder} cannot be opened ({str(error).rstrip('.')}): "
            "name it with --base."
        ) from error
    entries = entries_by_name(base.config)
    # An adapter may have been made for the language model alone, and then has its names.
    entries |= {name.removeprefix(_LANGUAGE): entry for name, entry in entries.items()}
    adapters = match_adapters(source, entries, halves, partial(_rank_and_scale, settings))
    tensors = _match_whole(source, entries, whole)
    if {HEAD, EMBEDDING} & {*tensors, *adapters}:
        _refuse(settings, "ensure_weight_tying", allowed=(False,))
        # PEFT changes each of a tied pair on its own.
        base = replace(base, tensors=base.tensors | {HEAD: replace(base.tensors[HEAD])})
    tuned = laid_over(base, tensors, adapters)
    if isinstance(metadata, dict) and re.fullmatch("[1-9][0-9]{0,8}", str(metadata.get(GROUP_KEY))):
        tuned = tuned.asked_in_groups_of(int(metadata[GROUP_KEY]))
    edits = Edits.among(Fields(source, metadata)) if isinstance(metadata, dict) else None
    return replace(
        tuned,
        edits=edits or base.edits,
        layout=f"PEFT adapter over {base.layout}",
        files=(source, folder / CONFIG, *base.files),
        base=base.base or Base(name, base),
    )


def read_settings(path: Path) -> Fields:
    settings = Fields.from_json(path)
    _refuse(settings, "peft_type", allowed=("LORA",))
    _refuse(settings, "init_lora_weights", allowed=_PLAIN_INITIALIZATIONS)
    for key in _UNSUPPORTED:
        _refuse(settings, key, allowed=(False, [], {}))
    return settings


def _refuse(settings: Fields, key: str, allowed: tuple[object, ...]) -> None:
    if (value := settings.get(key, allowed[0])) not in allowed:
        raise CheckpointError(
            f"{settings.source} has {key} = {quoted(value)}, which is not supported: {_MERGE}."
        )


def _stated_base(folder: Path, settings: Fields) -> str:
    """A relative path starts where the trainer was run: try here, and then near the adapter."""
    name = settings.get(BASE_KEY)
    if not (isinstance(name, str) and name and name.isprintable()):
        raise CheckpointError(f"{settings.source} has no {BASE_KEY}: name the model with --base.")
    if name == demo.NAME:
        return name
    for start in Path(), folder.resolve(), folder.resolve().parent:
        if os.path.exists(path := start / os.path.expanduser(name)):  # noqa: PTH110, PTH111
            return os.path.abspath(path)  # noqa: PTH100 (links in the Hub's cache must stay)
    revision = settings.get("revision")
    return f"{name}@{revision}" if revision else name


def _rank_and_scale(settings: Fields, module: str) -> tuple[int, float]:
    ranks, key = _setting_for(settings, module, "rank_pattern", "r")
    rank = ranks.count(key)
    alphas, key = _setting_for(settings, module, "alpha_pattern", "lora_alpha")
    _refuse(settings, "use_rslora", allowed=(False, True))
    return rank, alphas.number(key) / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _setting_for(settings: Fields, module: str, patterns: str, usual: str) -> tuple[Fields, str]:
    """As in PEFT, the first pattern that matches the end of the module's name wins."""
    section = settings.section(patterns, {})
    for pattern in section.values:
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return section, pattern
        except re.error as error:
            problem = f"has {quoted(pattern)} in {patterns}, which is no regular expression"
            raise damaged(settings.source, problem) from error
    return settings, usual


def _match_whole(
    source: Path, entries: dict[str, Entry], whole: dict[str, Tensor]
) -> dict[str, Tensor]:
    """What `modules_to_save` and `bias` add to the file."""
    tensors = {}
    for name in whole:
        if _COPY.search(name):
            continue
        if (entry := entries.get(name)) is None:
            raise damaged(source, f"holds the unknown tensor {quoted(name)}")
        tensor = tensor_of(source, whole, name, entry.file_shape)
        tensors[entry.path] = replace(tensor, shape=entry.shape)
    return tensors


def split_adapters(stored: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Halves]:
    """The whole tensors and the adapters' halves, under the names that they had before PEFT."""
    whole: dict[str, Tensor] = {}
    halves: Halves = {}
    for wrapped, tensor in stored.items():
        name = _TOOLING.sub("", wrapped).replace(WRAPPER, "").replace(".base_layer.", ".")
        if parts := _HALF.fullmatch(name):
            halves.setdefault(parts["module"], {})[f"{parts['module']}.lora_{parts['half']}"] = (
                tensor
            )
        else:  # a name that is there twice stays wrapped, to be refused as unknown
            whole[wrapped if name != wrapped and name in stored else name] = tensor
    return whole, halves


def entries_by_name(config: Config) -> dict[str, Entry]:
    return {entry.names["huggingface"]: entry for entry in tensor_table(config)}


def match_adapters(
    source: object,
    entries: Mapping[str, Entry],
    halves: Halves,
    rank_and_scale: Callable[[str], tuple[int, float]],
) -> dict[str, Adapter]:
    """Key the adapters by weight path, refusing any that is incomplete or fits no matrix."""
    adapters: dict[str, Adapter] = {}
    for module, pair in halves.items():
        entry = entries.get(f"{module}.weight")
        if entry is None or len(entry.shape) != 2:
            raise damaged(source, f"adapts {quoted(module)}, which is no matrix of this model")
        rank, scale = rank_and_scale(module)
        a, b = (
            tensor_of(source, pair, f"{module}.lora_{half}", shape).values()
            for half, shape in _shapes(entry, rank).items()
        )
        a, b = a.reshape(rank, -1), b.reshape(-1, rank)
        if entry.path == EMBEDDING:
            a, b = np.ascontiguousarray(b.T), np.ascontiguousarray(a.T)
        with np.errstate(all="ignore"):
            b = np.float32(scale) * b
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise damaged(source, f"holds NaN or infinity in the adapter of {module}")
        adapters[entry.path] = a, b
    return adapters


def _shapes(entry: Entry, rank: int) -> dict[str, tuple[int, ...]]:
    outputs, *inputs = entry.file_shape
    if entry.path == EMBEDDING:  # to PEFT, the vocabulary is its input
        return {"A": (rank, outputs), "B": (*inputs, rank)}
    pixels = [1] * (len(inputs) - 1)  # a convolution's B is a 1x1 convolution
    return {"A": (rank, *inputs), "B": (outputs, rank, *pixels)}
