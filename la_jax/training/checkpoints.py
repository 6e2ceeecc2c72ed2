"""A training run's folder: its settings, its checkpoints, and its log with the curves of it.

`checkpoints/finetuned.py` describes the layout, and reads it as a model.
"""

import contextlib
import json
import logging
import math
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from la_jax.checkpoints import finetuned
from la_jax.checkpoints.checkpoint import EDITS_KEY, Edits
from la_jax.checkpoints.containers import Fields
from la_jax.checkpoints.orbax import quiet_orbax, restore, writer
from la_jax.data.dataset import Dataset
from la_jax.errors import CheckpointError, OutputError, install_extra
from la_jax.evaluation.outcomes import Outcome
from la_jax.files import atomic, cannot_write, check_writable, clear_leftovers, write_text
from la_jax.files.writing import writing_to
from la_jax.runs.identity import Identity, check_same_run
from la_jax.runs.journal import Journal, locked, read_journal
from la_jax.runs.processes import Team

log = logging.getLogger("la_jax.training")

Arrays = dict[str, Any]  # by path
Entry = Mapping[str, Any]  # a line of the log

_LOG, _STATE, _SCORE, _CURVES, _EVENTS = "log.jsonl", "state", "score.json", "curves.png", "events"
_OUTCOMES = "predictions.jsonl"
_SAVING_GB = 4  # of a sharded state that a host holds at a time
_KEPT = 2  # so that the next save does not delete a checkpoint that another command is reading
_PANELS = {
    "loss": ["loss"],
    "learning rate": ["learning_rate"],
    "validation score": ["validation", "visual_prompt_validation"],
}


class Best(NamedTuple):
    step: int
    score: float


def read_log(run: str | PathLike[str]) -> list[dict[str, Any]]:
    """Each step's `loss`, `gradient_norm`, `learning_rate` and `seconds`; each `validation`."""
    finetuned.read_record(Path(run))
    lines = read_journal(Path(run) / _LOG)
    return [entry for _, entry in lines if entry and isinstance(entry.get("step"), int)]


def stored_identity(run: Path) -> Identity:
    """Empty unless there is a checkpoint to resume from."""
    can_resume = finetuned.saved_steps(run) and finetuned.run_of(run) == run
    return finetuned.read_record(run).section("identity").values if can_resume else {}


class TrainingFolder:
    """All processes save and load together. Everything else is for the first."""

    def __init__(self, path: str | PathLike[str], team: Team) -> None:
        self.path, self._team = Path(path), team
        self._events: "Events | None" = None
        self._marker = self.path / finetuned.MARKER

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        check_writable(self._marker)
        # A marker among a model's files would hide that model.
        if not self._marker.exists() and any(self.path.glob("[!.]*")):
            raise OutputError(f"{self.path} holds other files: choose a new folder as --output.")
        busy = f"Another command is training in {self.path}: wait, or choose another --output."
        with locked(self._marker, busy):
            try:
                yield
            finally:
                if self._events:
                    self._events.close()

    def check(self, identity: Identity) -> int:
        """Refuse the checkpoint of a run with another identity. Gives the step to resume from."""
        hint = f" (with --model {self.path} to train it further)"
        if before := stored_identity(self.path):
            check_same_run(self.path, before, identity, hint)
        return _last_step(self.path)

    def begin(
        self,
        identity: Identity,
        base: Mapping[str, Any],
        tensorboard: bool,
        edits: Edits | None = None,
    ) -> None:
        """Write the marker, and forget whatever came after the latest checkpoint."""
        record = {"format": finetuned.FORMAT, "version": finetuned.VERSION, "base": base}
        record |= {"lora_scale": finetuned.LORA_SCALE, "identity": identity}
        record |= {EDITS_KEY: edits.to_text()} if edits else {}
        write_text(self._marker, json.dumps(record, indent=1) + "\n")
        last = _last_step(self.path)
        kept = [entry for entry in read_log(self.path) if last and entry["step"] <= last]
        write_text(self.path / _LOG, "".join(json.dumps(entry) + "\n" for entry in kept))
        if not last:  # it may be from other settings
            _remove_steps(self.path, finetuned.BEST)
            self.record_setback(0, None)
        if tensorboard:
            self._events = Events(kept, self.path / _EVENTS)
        for parent in self.path, self.path / finetuned.CHECKPOINTS, self.path / finetuned.BEST:
            clear_leftovers(parent)

    def record_split(self, held_out: list[str], trained_on: list[str]) -> None:
        record = {
            "version": finetuned.VERSION,
            **finetuned.RecordedSplit(held_out, trained_on)._asdict(),
        }
        write_text(self.path / finetuned.SPLIT, json.dumps(record, indent=1) + "\n")

    def record_setback(self, step: int, best: Best | None) -> None:
        """That this step is clearly worse than `best`, or with None that it is not."""
        if best is None:
            (self.path / finetuned.SETBACK).unlink(missing_ok=True)
        else:
            record = {"version": finetuned.VERSION, "step": step, "best": best.step}
            write_text(self.path / finetuned.SETBACK, json.dumps(record) + "\n")

    def log(self, step: int, **metrics: float) -> None:
        with contextlib.closing(Journal(self.path / _LOG)) as journal:
            journal.append(json.dumps({"step": step, **metrics}) + "\n")
        if self._events:
            self._events.add({"step": step, **metrics})

    def draw_curves(self) -> None:
        if entries := read_log(self.path):
            _draw_curves(entries, self.path / _CURVES)

    def save(self, step: int, weights: Arrays, state: Arrays) -> None:
        trees = {finetuned.WEIGHTS: weights, _STATE: state}
        self._write(self.path / finetuned.CHECKPOINTS / str(step), trees, {})
        latest = sorted(finetuned.saved_steps(self.path))[-_KEPT:]
        self._team.by_first(_remove_steps, self.path, finetuned.CHECKPOINTS, latest)

    def save_best(
        self, best: Best, validation: Dataset, outcomes: Sequence[Outcome], weights: Arrays
    ) -> None:
        """Only the first process need have the `outcomes` that gave the score."""
        target = self.path / finetuned.BEST / str(best.step)
        score = json.dumps({"score": best.score, "validation": validation.digest})
        lines = "".join(
            o.to_line(s, "") for o, s in zip(outcomes, validation.samples, strict=False)
        )
        self._team.by_first(_remove, target)  # a step can be taken again, after a kill
        self._write(target, {finetuned.WEIGHTS: weights}, {_SCORE: score, _OUTCOMES: lines})
        self._team.by_first(_remove_steps, self.path, finetuned.BEST, [best.step])

    def best(self, validation: str) -> Best | None:
        """None too if it was scored on another dataset."""
        if not (saved := finetuned.saved_steps(self.path, finetuned.BEST)):
            return None
        scored = Fields.from_json(saved[max(saved)] / _SCORE)
        is_comparable = scored.get("validation") == validation
        return Best(max(saved), scored.values["score"]) if is_comparable else None

    def outcomes_of(self, best: Best) -> list[Outcome]:
        """Empty if they were not stored."""
        lines = read_journal(self.path / finetuned.BEST / str(best.step) / _OUTCOMES)
        return [Outcome.from_record(line) for _, line in lines if line]

    def load(
        self, step: int, weights: Arrays, state: Arrays, put: Callable[[np.ndarray], Any]
    ) -> tuple[Arrays, Arrays]:
        """A checkpoint, which must have these shapes. Each array but a scalar goes to `put`."""
        folder = self.path / finetuned.CHECKPOINTS / str(step)

        def like(name: str, expected: Arrays) -> Arrays:
            most = sum(math.prod(a.shape) * a.dtype.itemsize // 4 for a in expected.values())
            found = restore(folder / name, most, lambda a: put(a) if a.ndim else a)
            if _shapes(found) != _shapes(expected):
                raise CheckpointError(f"{folder / name} holds other arrays")
            return found

        try:
            return like(finetuned.WEIGHTS, weights), like(_STATE, state)
        except CheckpointError as error:
            raise CheckpointError(
                f"{folder} is damaged: delete it, and the run goes on from the checkpoint before."
            ) from error

    def _write(self, target: Path, trees: Mapping[str, Arrays], texts: Mapping[str, str]) -> None:
        """Each process writes its own shards into a draft, which the first puts in place."""
        from flax.traverse_util import unflatten_dict

        with contextlib.ExitStack() as drafting, quiet_orbax() as ocp:
            draft = Path(self._team.by_first(lambda: str(drafting.enter_context(atomic(target)))))
            if all(isinstance(each, np.ndarray) for each in trees[finetuned.WEIGHTS].values()):
                handler = writer(ocp, np.ndarray)
            else:
                handler = ocp.PyTreeCheckpointHandler(save_device_host_concurrent_gb=_SAVING_GB)
            with ocp.Checkpointer(handler) as checkpointer:
                for name, arrays in trees.items():
                    try:
                        checkpointer.save(draft / name, unflatten_dict(arrays, sep="/"))
                    except (OSError, ValueError) as error:  # the second is TensorStore's full disk
                        said = getattr(error, "strerror", "") or " ".join(str(error).split())[:200]
                        said = "no space is left" if "RESOURCE_EXHAUSTED" in said else said
                        raise cannot_write(target, OSError(said)) from error
            for name, text in texts.items():
                self._team.by_first(write_text, draft / name, text)
            self._team.by_first(drafting.close)


def _last_step(run: Path) -> int:
    return max(finetuned.saved_steps(run), default=0)


def _remove_steps(run: Path, kind: str, keep: Collection[int] = ()) -> None:
    for step, old in finetuned.saved_steps(run, kind).items():
        if step not in keep:
            _remove(old)


def _remove(checkpoint: Path) -> None:
    """Renamed first, so that a kill leaves no half-deleted step. Orbax's CheckpointManager either
    deletes in place or only renames."""
    if checkpoint.exists():
        shutil.rmtree(checkpoint.rename(checkpoint.with_name(f".partial-{checkpoint.name}")))


def _shapes(arrays: Arrays) -> dict[str, Any]:
    return {
        path: (np.shape(array), getattr(array, "dtype", None)) for path, array in arrays.items()
    }


def _draw_curves(entries: Sequence[Entry], path: Path) -> None:
    if not find_spec("matplotlib"):
        log.info("For %s, %s.", path.name, install_extra("train"))
        return
    from matplotlib.figure import Figure

    present = {name for entry in entries for name in entry}
    panels = {title: names for title, names in _PANELS.items() if names[0] in present}
    figure = Figure((7, 2.2 * len(panels)), layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (title, names) in zip(column, panels.items(), strict=True):
        for name in filter(present.__contains__, names):
            steps, values = zip(*((e["step"], e[name]) for e in entries if name in e), strict=True)
            axes.plot(steps, values, marker="o" if len(steps) < 50 else "", label=name)
        axes.set(ylabel=title, ylim=(0, None))
        if len(axes.lines) > 1:
            axes.legend()
    column[-1].set(xlabel="step")
    with atomic(path) as draft:
        figure.savefig(draft)


class Events:
    """The log for TensorBoard, written afresh at each start so that a repeated step shows once."""

    def __init__(self, entries: Sequence[Entry], folder: Path) -> None:
        from tensorboardX import SummaryWriter

        with writing_to(folder):
            for earlier in folder.glob("events.out.tfevents.*"):
                earlier.unlink()
            self._writer = SummaryWriter(str(folder.resolve()), flush_secs=10)
        for entry in entries:
            self.add(entry)

    def add(self, entry: Entry) -> None:
        for name in entry.keys() - {"step"}:
            self._writer.add_scalar(name, entry[name], entry["step"])

    def close(self) -> None:
        self._writer.close()
