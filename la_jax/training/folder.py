"""A training run's folder: its settings, checkpoints and log, safe against interruption.

`checkpoints/finetuned.py` describes the layout, and reads it as a model.
"""

import contextlib
import json
import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from la_jax.checkpoints import finetuned
from la_jax.checkpoints.containers import Fields
from la_jax.checkpoints.orbax import quiet_orbax, restore, writer
from la_jax.data.dataset import Dataset
from la_jax.errors import CheckpointError, OutputError
from la_jax.evaluation.folder import Identity, check_same_run
from la_jax.evaluation.outcomes import Outcome
from la_jax.files import atomic, cannot_write, check_writable, locked, read_journal, write_text
from la_jax.training import curves
from la_jax.training.recipe import LORA_SCALE

if TYPE_CHECKING:
    from la_jax.training.team import Team

Arrays = dict[str, Any]  # by path

_LOG, _STATE, _SCORE, _CURVES, _EVENTS = "log.jsonl", "state", "score.json", "curves.png", "events"
_OUTCOMES = "predictions.jsonl"
_SAVING_GB = 4  # of a sharded state that a host holds at a time
_NEWER = "mends_digest", "images_digest"  # the first release's identities lack these
_KEPT = 2  # so that the next save does not delete a checkpoint that another command is reading


class Best(NamedTuple):
    step: int
    score: float


def read_log(run: str | PathLike[str]) -> list[dict[str, Any]]:
    """Each step's `loss`, `gradient_norm`, `learning_rate` and `seconds`; each `validation`."""
    finetuned.read_record(Path(run))
    path, entries = Path(run) / _LOG, []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):  # the last line may have been cut short
            if isinstance(entry := json.loads(line), dict) and isinstance(entry.get("step"), int):
                entries.append(entry)
    return entries


def stored_identity(run: Path) -> Identity:
    """Empty unless there is a checkpoint to resume from."""
    return _identity(run) if finetuned.saved_steps(run) and finetuned.run_of(run) == run else {}


def _identity(run: Path) -> Identity:
    return finetuned.read_record(run).section("identity").values


class RunFolder:
    """All processes save and load together. Everything else is for the first."""

    def __init__(self, path: str | PathLike[str], team: "Team") -> None:
        self.path, self._team = Path(path), team
        self._events: curves.Events | None = None
        self._marker = self.path / finetuned.MARKER

    @property
    def last_step(self) -> int:
        """That of the latest checkpoint, or 0."""
        return max(finetuned.saved_steps(self.path), default=0)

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

    def check(self, identity: Identity) -> None:
        """Refuse to resume from the checkpoint of a run with another identity."""
        if not self.last_step:
            return
        unrecorded = {name: identity[name] for name in _NEWER if name in identity}
        hint = f" (with --model {self.path} to train it further)"
        check_same_run(self.path, {**unrecorded, **_identity(self.path)}, identity, hint)

    def predates(self, identity: Identity, name: str) -> bool:
        """Whether the checkpoints come from a release that knew nothing of this field."""
        return bool(self.last_step and identity[name]) and name not in _identity(self.path)

    def begin(self, identity: Identity, base: Mapping[str, Any], tensorboard: bool) -> None:
        """Write the marker, and forget whatever came after the latest checkpoint."""
        record = {"format": finetuned.FORMAT, "version": finetuned.VERSION, "base": base}
        record |= {"lora_scale": LORA_SCALE, "identity": identity}
        write_text(self._marker, json.dumps(record, indent=1) + "\n")
        last = self.last_step
        kept = [entry for entry in read_log(self.path) if last and entry["step"] <= last]
        write_text(self.path / _LOG, "".join(json.dumps(entry) + "\n" for entry in kept))
        if not last:  # it may be from other settings
            _remove_all_but(0, self.path, finetuned.BEST)
            self.record_setback(0, None)
        if tensorboard:
            self._events = curves.Events(kept, self.path / _EVENTS)
        for parent in self.path, self.path / finetuned.CHECKPOINTS, self.path / finetuned.BEST:
            for unfinished in parent.glob(".partial-*"):
                shutil.rmtree(unfinished, ignore_errors=True)

    def record_split(self, held_out: list[str], trained_on: list[str]) -> None:
        record = {"version": finetuned.VERSION, **finetuned.Split(held_out, trained_on)._asdict()}
        write_text(self.path / finetuned.SPLIT, json.dumps(record, indent=1) + "\n")

    def record_setback(self, step: int, best: Best | None) -> None:
        """That this step is clearly worse than `best`, or with None that it is not."""
        if best is None:
            (self.path / finetuned.SETBACK).unlink(missing_ok=True)
        else:
            record = {"version": finetuned.VERSION, "step": step, "best": best.step}
            write_text(self.path / finetuned.SETBACK, json.dumps(record) + "\n")

    def log(self, step: int, **metrics: float) -> None:
        try:
            with (self.path / _LOG).open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": step, **metrics}) + "\n")
        except OSError as error:
            raise cannot_write(self.path / _LOG, error) from error
        if self._events:
            self._events.add({"step": step, **metrics})

    def draw_curves(self) -> None:
        if entries := read_log(self.path):
            curves.draw_curves(entries, self.path / _CURVES)

    def save(self, step: int, weights: Arrays, state: Arrays) -> None:
        trees = {finetuned.WEIGHTS: weights, _STATE: state}
        self._write(self.path / finetuned.CHECKPOINTS / str(step), trees, {})
        self._team.by_first(_remove_all_but, _KEPT, self.path, finetuned.CHECKPOINTS)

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
        self._team.by_first(self._keep_as_best, best.step)

    def best(self, validation: str) -> Best | None:
        """None too if it was scored on another dataset."""
        if not (saved := finetuned.saved_steps(self.path, finetuned.BEST)):
            return None
        scored = Fields.from_json(saved[max(saved)] / _SCORE)
        is_comparable = scored.get("validation") == validation
        return Best(max(saved), scored.values["score"]) if is_comparable else None

    def outcomes_of(self, best: Best) -> list[Outcome]:
        """None are there if an earlier release saved it."""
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
                        raise cannot_write(target, OSError(said)) from error
            for name, text in texts.items():
                self._team.by_first(write_text, draft / name, text)
            self._team.by_first(drafting.close)

    def _keep_as_best(self, step: int) -> None:
        for other, folder in finetuned.saved_steps(self.path, finetuned.BEST).items():
            if other != step:
                _remove(folder)


def _remove_all_but(latest: int, run: Path, kind: str) -> None:
    for _, old in sorted(finetuned.saved_steps(run, kind).items(), reverse=True)[latest:]:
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
