"""A PEFT adapter folder: LoRA pairs and a few whole tensors, laid over a base model."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from la_jax import demo
from la_jax.checkpoints import lora
from la_jax.checkpoints.checkpoint import Base, Checkpoint, laid_over, misshapen
from la_jax.checkpoints.names import EMBEDDING, HEAD, Entry
from la_jax.checkpoints.reading import damaged, quoted
from la_jax.checkpoints.safetensors_file import read_safetensors
from la_jax.checkpoints.settings import GROUP_KEY, Fields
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
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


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
    whole, halves = lora.split(stored)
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
    entries = lora.entries_by_name(base.config)
    # An adapter may have been made for the language model alone, and then has its names.
    entries |= {name.removeprefix(_LANGUAGE): entry for name, entry in entries.items()}
    adapters = lora.match_adapters(source, entries, halves, partial(_rank_and_scale, settings))
    tensors = _match_whole(source, entries, whole)
    if {HEAD, EMBEDDING} & {*tensors, *adapters}:
        _refuse(settings, "ensure_weight_tying", allowed=(False,))
        # PEFT changes each of a tied pair on its own.
        base = replace(base, tensors=base.tensors | {HEAD: replace(base.tensors[HEAD])})
    tuned = laid_over(base, tensors, adapters)
    if isinstance(metadata, dict) and re.fullmatch("[1-9][0-9]{0,8}", str(metadata.get(GROUP_KEY))):
        tuned = tuned.asked_in_groups_of(int(metadata[GROUP_KEY]))
    return replace(
        tuned,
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
    for name, tensor in whole.items():
        if _COPY.search(name):
            continue
        if (entry := entries.get(name)) is None:
            raise damaged(source, f"holds the unknown tensor {quoted(name)}")
        if tensor.shape != entry.file_shape:
            raise misshapen(source, name, tensor, entry.file_shape)
        tensors[entry.path] = replace(tensor, shape=entry.shape)
    return tensors
