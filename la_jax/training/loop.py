"""The loop: take a step, log it, and now and then validate and save."""

import contextlib
import logging
import math
import time
from collections.abc import Iterable, Sequence
from functools import reduce

import jax
import numpy as np

from la_jax.checkpoints import finetuned
from la_jax.data.dataset import Dataset
from la_jax.errors import TrainingError, is_out_of_memory
from la_jax.evaluation import Evaluation
from la_jax.evaluation.comparison import is_clearly_worse
from la_jax.evaluation.outcomes import Outcome
from la_jax.evaluation.run import Progress
from la_jax.locator import Locator
from la_jax.runs.signals import Dropped, Pending, postponed
from la_jax.training.checkpoints import Best, TrainingFolder, read_log
from la_jax.training.data import Loader, TrainingBatch
from la_jax.training.step import Gradient, TrainingState
from la_jax.training.validation import validate, visual_prompt_score

log = logging.getLogger("la_jax.training")


_SAVE_SECONDS = 600  # on a CPU, the steps between two saves could take all night
_REPORTS, _VALIDATIONS = 20, 4  # in a whole run


class Trainer:
    def __init__(
        self,
        state: TrainingState,
        loader: Loader,
        folder: TrainingFolder,
        validation: Dataset | None,
        *,
        validate_every: int | None,
        save_every: int,
        patience: int | None,
        micro_batch_size: int | None,
        progress: Progress | None,
    ) -> None:
        self._state, self._loader, self._folder = state, loader, folder
        self._validation, self._team, self._signal = validation, loader.team, Pending()
        self._total = loader.recipe.total_steps(len(loader.dataset))
        self._validate_every = validate_every or math.ceil(self._total / _VALIDATIONS)
        self._save_every, self._patience = save_every, patience
        self._micro_batch_size, self._progress = micro_batch_size, progress
        self._saved_step, self._saved_at = state.step, time.monotonic()
        self._scores: dict[int, float] = dict(self._team.by_first(self._logged_scores))
        best = validation and self._team.by_first(folder.best, validation.digest)
        self._best = Best(*best) if best else None
        self._outcomes: Sequence[Outcome] = ()  # of the latest validation, in the first process

    def run(self) -> None:
        """A signal to stop takes its course only after a save."""
        step, total = self._state.step, self._total
        if step >= total:
            log.info("%s has taken all its %d steps.", self._folder.path, total)
        elif step:
            log.info("Resuming after step %d of %d.", step, total)
        with postponed(only_first=True) as self._signal:
            with contextlib.suppress(Dropped):
                self._validate_if_due()
                self._take_steps()
            self._save()
            self._team.by_first(self._folder.draw_curves)
            if self._is_told_to_stop() and (step := self._state.step):
                log.info("Saved step %d of %d: repeat the command to go on.", step, total)
        if not self._signal.number:
            self._conclude()

    def locator(self, device: str | jax.Device) -> Locator:
        """Good until the next step."""
        loader, params = self._loader, self._state.params()
        home = None if self._state.placement.is_sharded else device
        own = self._state.own
        plain = Locator(
            loader.config, params, loader.tokenizer, device=home, model_class=own.model_class
        )
        return reduce(Locator.with_interceptor, own.interceptors[::-1], plain)

    def _take_steps(self) -> None:
        state, total, progress = self._state, self._total, self._progress
        numbers: Iterable[int] = range(state.step + 1, total + 1)
        if progress and state.step < total:
            numbers = progress(numbers, total=total - state.step, unit="step")
        losses = []
        with contextlib.closing(self._loader.steps(state.position)) as steps:
            for number in numbers:
                if self._is_told_to_stop() or self._has_stalled():
                    return
                losses.append(self._take_step(*next(steps)))
                if number % math.ceil(total / _REPORTS) == 0:
                    log.info("Step %d of %d: loss %.4f.", number, total, np.mean(losses))
                    losses.clear()
                if number == total:
                    self._save()
                self._validate_if_due()

    def _take_step(self, examples: list[TrainingBatch], position: int) -> float:
        state, began = self._state, time.monotonic()
        # A process that dropped its part would leave the others waiting.
        with self._signal.droppable() if self._team.count == 1 else contextlib.nullcontext():
            gradient = self._gradient(examples)
        seconds = round(time.monotonic() - began, 3)
        # Only now are the last step's weights known to give a finite loss.
        is_late = any(self._team.gather(began - self._saved_at > _SAVE_SECONDS))
        if (state.step % self._save_every == 0 or is_late) and self._save():
            self._team.by_first(self._folder.draw_curves)
        rate = self._loader.recipe.rate_at(state.step + 1, self._total)
        state.advance(gradient, rate, position)
        used = {} if state.own.optimizer else {"learning_rate": rate}
        self._log(loss=gradient.loss, gradient_norm=gradient.norm, **used, seconds=seconds)
        return gradient.loss

    def _gradient(self, examples: list[TrainingBatch]) -> Gradient:
        step = self._state.step + 1
        try:
            gradient = self._state.gradient(examples, self._team, self._micro_batch_size)
        except (RuntimeError, ValueError) as error:
            if not is_out_of_memory(error):
                raise
            remedy = "lower --micro-batch-size or --max-patches, or use a quantized model"
            raise TrainingError(f"Out of memory at step {step}: {remedy}.") from error
        if not math.isfinite(gradient.loss + gradient.norm):
            raise self._diverged(f"The loss or its gradient at step {step} is")
        return gradient

    def _validate_if_due(self) -> None:
        step, validation, total = self._state.step, self._validation, self._total
        every = self._validate_every
        if validation is None or step in self._scores or (step % every and step < total):
            return
        locator = self.locator(self._state.placement.own_devices[0])
        scores = self._team.by_first(self._score, locator, validation)
        del locator  # with several processes, a copy of the weights
        if not scores:
            raise Dropped
        self._scores[step] = score = scores["validation"]
        if self._best is None or score > self._best.score:
            self._best = Best(step, score)
            self._folder.save_best(self._best, validation, self._outcomes, self._state.weights())
        self._team.by_first(self._judge, step, validation, self._best)
        self._log(**scores)
        images = len(validation.by_image)
        log.info("Step %d: validation score %.3f (images: %d).", step, score, images)
        if (visual := scores.get("visual_prompt_validation")) is not None:
            log.info("Step %d: with visual prompts, %.3f.", step, visual)

    def _score(self, locator: Locator, validation: Dataset) -> dict[str, float]:
        """Nothing, if a signal came meanwhile."""
        arguments = locator, validation, self._loader.recipe
        with contextlib.suppress(Dropped), self._signal.droppable():
            evaluation, visual = validate(*arguments), visual_prompt_score(*arguments)
            self._outcomes = evaluation.outcomes
            more = {} if visual is None else {"visual_prompt_validation": visual}
            return {"validation": evaluation.score, **more}
        return {}

    def _judge(self, step: int, validation: Dataset, best: Best) -> None:
        """A few images give noisy scores, so a lower one alone does not count against a step."""
        its = self._folder.outcomes_of(best) if self._scores[step] < best.score else []
        is_worse = len(its) == len(validation) and is_clearly_worse(
            Evaluation(validation, self._outcomes), than=Evaluation(validation, its)
        )
        self._folder.record_setback(step, best if is_worse else None)

    def _logged_scores(self) -> list[tuple[int, float]]:
        entries = read_log(self._folder.path)
        return [(entry["step"], entry["validation"]) for entry in entries if "validation" in entry]

    def _is_told_to_stop(self) -> bool:
        (number,) = self._team.largest(self._signal.number)
        if number:  # a signal that came while they agreed must not be overwritten
            self._signal.number = number
        return bool(number)

    def _has_stalled(self) -> bool:
        best, patience = self._best, self._patience
        return bool(best and patience and sum(at > best.step for at in self._scores) >= patience)

    def _conclude(self) -> None:
        step, path, best = self._state.step, self._folder.path, self._best
        if step < self._total:
            log.info("Stopping after step %d of %d: the score no longer rises.", step, self._total)
        score, base = self._scores.get(step, math.inf), self._scores.get(0, 0)
        stands_for_best = self._team.by_first(finetuned.better_step, path) is not None
        if best and stands_for_best:
            log.warning(
                "Step %d scores %.3f in validation, clearly less than the %.3f of step %d, "
                "so %s stands for that step.",
                *(step, score, best.score, best.step, path),
            )
            score = best.score if best.step else score
        if score < base:
            log.warning(
                "The tuned model scores %.3f in validation, and its base %.3f: "
                "train again with a lower --learning-rate, or with more data.",
                score,
                base,
            )
        else:
            log.info("To use the tuned model, give --model %s.", path)
        if best and best.score > max(score, base):
            log.info(
                "Step %d scored %.3f, which may be chance. For that one, give --model %s.",
                *(*best, path / "best"),
            )

    def _save(self) -> bool:
        """False if this step is saved already."""
        if (step := self._state.step) == self._saved_step:
            return False
        if not self._state.is_finite():
            raise self._diverged(f"The weights after step {step} are")
        self._folder.save(step, self._state.weights(), self._state.rest())
        self._saved_step, self._saved_at = step, time.monotonic()
        return True

    def _log(self, **metrics: float) -> None:
        self._team.by_first(lambda: self._folder.log(self._state.step, **metrics))

    def _diverged(self, subject: str) -> TrainingError:
        remedy = "train again with a lower --learning-rate"
        if step := self._saved_step:
            remedy += f" and a new --output ({self._folder.path} keeps the model of step {step})"
        return TrainingError(f"{subject} not finite: {remedy}.")
