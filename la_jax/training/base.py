"""What a run starts from: a model's name, or a Locator with its edits and its weights."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import optax

from la_jax.checkpoints import Checkpoint, finetuned, open_checkpoint
from la_jax.config import precision_of
from la_jax.conversion import write_checkpoint
from la_jax.errors import OptionError
from la_jax.loading import ModelName, Opened, Origin, open_model
from la_jax.locator import Locator
from la_jax.runtime.edited import check_edits
from la_jax.training.objective import Loss
from la_jax.training.step import Own

Record = dict[str, Any]  # of the base, in finetune.json


@dataclass(frozen=True)
class Given:
    origin: Origin | None  # None for weights that no file holds
    how: dict[str, Any]  # for `Locator.load`
    own: Own
    locator: Locator | None = None

    @classmethod
    def of(
        cls,
        model: ModelName | Locator,
        where: Origin,
        how: dict[str, Any],
        loss: Loss | None,
        optimizer: Any,
    ) -> "Given":
        if not (loss is None or callable(loss)):
            raise OptionError("loss is no function: give loss(logits, targets).")
        if not (optimizer is None or isinstance(optimizer, optax.GradientTransformation)):
            raise OptionError("optimizer is none of optax's: give one such as optax.sgd(0.01).")
        own = Own(loss=loss, optimizer=optimizer)
        if isinstance(model, str | PathLike):
            return cls(where._replace(model=model), how, own)
        if not isinstance(model, Locator):
            raise OptionError(f"{model!r} is no model: give its name, or a Locator.")
        if any(where) or set(how.values()) - {None, "tuned", "auto"}:
            raise OptionError("A Locator is loaded already: give such keywords to Locator.load.")
        config, definition = model.config, model.definition
        how = {
            "precision": precision_of(config.language.backend),
            "vision_precision": precision_of(config.vision.backend),
            "device": model.devices[0] if len(model.devices) == 1 else model.devices[0].platform,
            "max_patches": config.vision.max_patches,
            "max_side": config.vision.max_side,
        }
        own = replace(own, model_class=type(definition.model), interceptors=definition.interceptors)
        return cls(model.origin, how, own, model)

    def open(self) -> Opened:
        if self.locator:
            held = self.locator.checkpoint()  # which refuses hooks
            checkpoint = self.origin.open() if self.origin else held
            return Opened(checkpoint, self.locator.config, self.locator.devices)
        assert self.origin
        opened = open_model(**self.origin._asdict(), **self.how)
        check_edits(self.origin.model, opened.checkpoint)
        return opened

    def describe(self, start: Checkpoint, run: Path) -> Record:
        if self.origin is None:
            return {"digest": finetuned.base_digest(start)}
        model, mmproj, _, base = self.origin
        return finetuned.describe_base(start, model, mmproj, run, base)

    def keep(self, start: Checkpoint, run: Path, record: Record) -> Record:
        """Weights that no file holds are written into the run, which needs them to be opened."""
        if self.origin:
            return record
        path = run / finetuned.OWN_BASE
        if not (path.exists() and finetuned.saved_steps(run)):
            path.unlink(missing_ok=True)
            write_checkpoint(start, path, "gguf", None, is_exact=True)
        return finetuned.describe_base(open_checkpoint(path), path, None, run)

    def stored(self, start: Checkpoint, run: Path) -> Checkpoint:
        return start if self.origin else replace(start, files=(run / finetuned.OWN_BASE,))

    def load(self, run: ModelName) -> Locator:
        edits: dict[str, Any] = {"model_class": self.own.model_class}
        return Locator.load(run, **self.how, **edits, interceptors=self.own.interceptors[::-1])
