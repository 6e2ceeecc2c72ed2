"""A fine-tuned run: the weights that it trained, laid over the base model that it names.

finetune.json                 the format's version, the base, the recipe, any edits
base.gguf                     the base, if it was weights in memory and no file
checkpoints/N/weights/        after step N: an Orbax tree of adapters and whole tensors
checkpoints/N/state/          the optimizer and the place in the data, needed only to resume
best/N/weights/, score.json   the same weights for the step with the best validation score
setback.json                  a step that validated clearly worse than the best, if the last one did
split.json                    the names of the validation images, and the training images' digests
"""

import hashlib
import json
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from la_jax import demo
from la_jax.checkpoints.checkpoint import GROUP_KEY, Base, Checkpoint, Edits, laid_over
from la_jax.checkpoints.containers import Fields, quoted, release
from la_jax.checkpoints.orbax import read_marker, restore
from la_jax.config import CLASSES_PER_QUERY
from la_jax.errors import CheckpointError
from la_jax.formats import Format, Tensor
from la_jax.runs.identity import UNRECORDED

log = logging.getLogger(__name__)

MARKER, CHECKPOINTS, BEST, WEIGHTS = "finetune.json", "checkpoints", "best", "weights"
SETBACK, SPLIT = "setback.json", "split.json"
FORMAT, VERSION = "la_jax.finetune", 1
LORA_A, LORA_B = "/lora_a", "/lora_b"
LORA_SCALE = 2.0  # alpha over the rank
OWN_BASE = "base.gguf"

Opener = Callable[..., Checkpoint]  # from a model's name, its `mmproj` and an adapter's `base`


class RecordedSplit(NamedTuple):
    held_out: list[str]
    trained_on: list[str]


def run_of(path: Path) -> Path | None:
    """The folder of the run that `path` names a model of: its latest, its best, or one step's."""
    if (path / MARKER).exists():
        return path
    whole = Path(os.path.abspath(path))  # noqa: PTH100 (the run's own folder may be a link)
    holder = whole.parent if whole.name.isdecimal() else whole
    is_ours = holder.name in (BEST, CHECKPOINTS) and (holder.parent / MARKER).exists()
    return holder.parent if is_ours else None


def read(named: Path, folder: Path, open_base: Opener) -> Checkpoint:
    """The model `named` in the run's `folder`."""
    record = read_record(folder)
    if named == folder:
        saved = saved_steps(folder)
        if (best := better_step(folder)) is not None:
            log.warning(
                "%s stands for its step %d%s: step %d was clearly worse in validation. "
                "For that one, give %s.",
                *(folder, best, "" if best else ", which is its base", max(saved)),
                saved[max(saved)],
            )
            saved = saved_steps(folder, BEST)
    else:
        saved = {int(named.name): named} if named.name.isdecimal() else _numbered(named)
    if not saved:
        raise CheckpointError(
            f"{named} has no checkpoint yet: let its training go on, or repeat its command."
        )
    name, base = _find_base(folder, record.section("base"), open_base)
    weights = saved[max(saved)] / WEIGHTS
    # An adapter's halves are at most two squares of its weight's longer side.
    most = sum(math.prod(t.shape) + 2 * max(t.shape, default=0) ** 2 for t in base.tensors.values())
    tuned = _laid_over(base, restore(weights, most), record.number("lora_scale"), weights)
    tuned = tuned.asked_in_groups_of(record.section("identity").count(GROUP_KEY, CLASSES_PER_QUERY))
    layout = f"fine-tuned run (step {max(saved)}) over {base.layout}"
    return replace(
        tuned,
        layout=layout,
        files=files_of(folder, base, weights),
        base=base.base or Base(name, base),
        edits=Edits.among(record),
    )


def files_of(folder: Path, base: Checkpoint, weights: Path | None = None) -> tuple[Path, ...]:
    """All that the run's model is made from, by default with its latest weights."""
    weights = weights or max(saved_steps(folder).items())[1] / WEIGHTS
    return folder / MARKER, *base.files, *sorted(filter(Path.is_file, weights.rglob("*")))


def better_step(folder: Path) -> int | None:
    """The best step, if validation found the latest weights clearly worse than it."""
    if not (folder / SETBACK).exists():
        return None
    setback = Fields.from_json(folder / SETBACK)
    steps = [max(saved_steps(folder, kind), default=None) for kind in (CHECKPOINTS, BEST)]
    return steps[1] if steps == [setback.get("step"), setback.get("best")] else None


def read_split(folder: Path) -> RecordedSplit:
    """Empty for a run that has recorded none."""
    record = Fields.from_json(folder / SPLIT) if (folder / SPLIT).exists() else Fields(folder, {})
    return RecordedSplit(*(record.items(name, str, []) for name in RecordedSplit._fields))


def trained_on(files: Iterable[Path]) -> frozenset[str]:
    """The digests of the images that the runs among a model's files were trained on."""
    runs = (file.parent for file in files if file.name == MARKER)
    return frozenset(digest for run in runs for digest in read_split(run).trained_on)


def read_record(folder: Path) -> Fields:
    marker = read_marker(folder / MARKER, FORMAT, VERSION)
    return Fields(marker.source, upgrade(marker.values))


def upgrade(record: Mapping[str, Any]) -> dict[str, Any]:
    """A finetune.json of any version with today's fields."""
    identity = record.get("identity") or {}
    added = {"visual_prompts": 0.0, "mends_digest": UNRECORDED, "images_digest": UNRECORDED}
    added["edits"] = UNRECORDED
    return {**record, "identity": added | identity if isinstance(identity, dict) else identity}


def saved_steps(folder: Path, kind: str = CHECKPOINTS) -> dict[int, Path]:
    return _numbered(folder / kind)


def _numbered(holder: Path) -> dict[int, Path]:
    """A checkpoint gets its number for a name only once it is whole."""
    return {int(path.name): path for path in holder.glob("*") if path.name.isdecimal()}


def describe_base(
    base: Checkpoint,
    model: str | os.PathLike[str],
    mmproj: str | os.PathLike[str] | None,
    folder: Path,
    adapter_base: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """What a run in `folder` needs to find this base again, and to know it."""
    record: dict[str, Any] = {"model": os.fspath(model), "mmproj": mmproj and os.fspath(mmproj)}
    if adapter_base:
        record["base"] = os.fspath(adapter_base)
    for key, name in list(record.items()):
        if name and (path := Path(os.path.expanduser(name))).exists() and name != demo.NAME:  # noqa: PTH111
            record[key] = os.path.abspath(path)  # noqa: PTH100 (links in the Hub's cache must stay)
            record[f"{key}_from_run"] = os.path.relpath(path, folder.resolve())
    parts = base.files[0].parts
    if "model_from_run" not in record and "snapshots" in parts and model != demo.NAME:
        commit = parts[len(parts) - parts[::-1].index("snapshots")]  # a branch may move
        record["model"] = f"{record['model'].partition('@')[0]}@{commit}"
    return record | {"digest": base_digest(base), "stamps": _stamps(base)}


def _find_base(folder: Path, record: Fields, open_base: Opener) -> Base:
    """Open the base at its recorded path, or else at its path relative to the run."""
    problems: list[str] = []  # the most telling first
    places = dict.fromkeys(_places(folder, record, moved) for moved in (False, True))
    for model, mmproj, adapter_base in places:
        if os.path.isabs(model) and not os.path.exists(model):  # noqa: PTH110, PTH117
            problems.append(f"is not at {model!r}")
            continue
        try:
            base = open_base(model, mmproj=mmproj, base=adapter_base)
        except CheckpointError as error:
            problems.insert(0, f"cannot be opened ({str(error).rstrip('.')})")
            continue
        # Hashing takes seconds, so files that were not touched are taken on trust.
        if _stamps(base) == record.get("stamps") or base_digest(base) == record.get("digest"):
            return Base(model, base)
        problems.insert(0, f"has changed since then ({quoted(model)} holds other weights)")
    raise CheckpointError(
        f"The base model that {folder} was trained on {problems[0]}: put the original back, "
        f"or write its place as base.model in {folder / MARKER}."
    )


def _places(folder: Path, record: Fields, moved: bool) -> tuple[str, str | None, str | None]:
    def place(key: str) -> Any:
        relative = record.get(f"{key}_from_run") if moved else None
        name = record.get(key) if relative is None else relative
        if not (isinstance(name, str) and "\0" not in name) and (name or key == "model"):
            raise CheckpointError(f"{record.source} names no base.{key}: write its place there.")
        return name if relative is None else os.path.normpath(folder.resolve() / name)

    return place("model") or "", place("mmproj") or None, place("base") or None


def _stamps(base: Checkpoint) -> list[list[int]]:
    return [[status.st_size, status.st_mtime_ns] for status in map(Path.stat, base.files)]


def base_digest(base: Checkpoint) -> str:
    """A digest of weights and settings, so that the files may be moved or renamed."""
    vision, language = base.config.vision, base.config.language
    settings = [vision.heads, vision.mean, vision.std, language.heads, language.rope_base]
    digest = hashlib.sha256(json.dumps([settings, base.tokenizer.tokens]).encode())
    for path, tensor in sorted(base.tensors.items()):
        digest.update(f"{path} {tensor.format.name} {tensor.shape}".encode())
        for array in tensor.data, *base.adapters.get(path, ()):
            digest.update(np.ascontiguousarray(array).data)
        release(tensor.data)
    return digest.hexdigest()


def _laid_over(base: Checkpoint, trained: dict[str, Any], scale: float, source: Path) -> Checkpoint:
    def take(path: str, shape: tuple[int, ...]) -> np.ndarray:
        array = trained.pop(path, None)
        if not (
            isinstance(array, np.ndarray) and (array.dtype, array.shape) == (np.float32, shape)
        ):
            raise _unfit(source, path)
        return array

    tensors, adapters = {}, {}
    for path, tensor in base.tensors.items():
        if path in trained:
            data = take(path, tensor.shape).ravel().view(np.uint8)
            tensors[path] = Tensor(Format.F32, tensor.shape, data)
        elif path + LORA_A in trained and len(tensor.shape) == 2:
            (outputs, inputs), rank = (
                tensor.shape,
                np.size(trained[path + LORA_A]) // tensor.shape[1],
            )
            a, b = take(path + LORA_A, (rank, inputs)), scale * take(path + LORA_B, (outputs, rank))
            adapters[path] = a, b
    if trained:
        raise _unfit(source, next(iter(trained)))
    return laid_over(base, tensors, adapters)


def _unfit(source: Path, path: str) -> CheckpointError:
    return CheckpointError(
        f"{source} does not fit its base model at {quoted(path)}: copy the run again, whole."
    )
