"""Taking every source through the model, from wherever an earlier run stopped."""

import hashlib
import json
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from la_jax.config import Options, precision_of
from la_jax.errors import CheckpointError, ImageError, LaJaxError
from la_jax.files.writing import name_beside
from la_jax.labelling.outputs import Outputs
from la_jax.labelling.plan import Plan, Questions, Record
from la_jax.labelling.store import Store, is_of_other_code, journal_version
from la_jax.processing.frames import frame_count, is_video
from la_jax.processing.images import Frame
from la_jax.processing.tiles import Tiling
from la_jax.result import Result
from la_jax.runs.ledger import Ledger
from la_jax.source import code_stamp

if TYPE_CHECKING:
    from la_jax.locator import Locator


log = logging.getLogger("la_jax")


Answers = list[Result | LaJaxError]  # one for each prompt


class Task(NamedTuple):
    """A frame to ask about, a stored one, a file's failure, or the end of a file of frames."""

    kind: Literal["ask", "stored", "failed", "end"]
    source: int
    frame: Frame | None = None
    number: int = 0
    error: LaJaxError | None = None


class Job:
    def __init__(self, plan: Plan, locator: "Locator", first_image: Frame | None) -> None:
        """`first_image` is that of a job with one image, which was read before the model loaded."""
        as_typed = plan.questions
        if not plan.attention:  # which explains a single answer
            plan = replace(plan, questions=as_typed.in_groups(locator.config.classes_per_query))
        self._plan, self._locator, self._first_image = plan, locator, first_image
        self._stack = ExitStack()
        settings = self._choose_journals(as_typed)
        self.store = self._stack.enter_context(
            closing(Store(self._journals(settings), plan.sources, as_typed.classes))
        )
        self.outputs = self._stack.enter_context(closing(Outputs(plan, self.store, settings)))
        self._has_results = False  # without any, an earlier run's files are left as they are

    def close(self) -> None:
        self._stack.close()

    def run(self, progress: Callable[..., Iterable[Any]]) -> None:
        plan, store = self._plan, self.store
        if done := sum(len(store.frames(source)) for source in range(len(plan.sources))):
            log.info(
                "Resuming: %s images are done already (--restart does them again).", f"{done:,}"
            )
        for _ in progress(self._work(), self._images_left(), "image"):
            pass
        self._has_results = True
        self.outputs.finish()

    def save(self) -> None:
        if self._has_results:
            self.outputs.rewrite(is_last=True)

    def _work(self) -> Iterator[None]:
        """Yields once for each image that is asked about."""
        plan, store, outputs = self._plan, self.store, self.outputs
        for task, answers in self._answered(self._tasks()):
            source = task.source
            if task.kind == "stored":
                outputs.add(source, store.record(source, task.number), task.frame, is_new=False)
            elif task.kind == "end":
                if source not in outputs.failures and not store.is_finished(source):
                    store.add(source, None, ends=True)
                if is_video(plan.sources[source].path):
                    outputs.end_video(source)
            else:
                record = self._record(task, answers)
                if "error" not in record:
                    store.add(
                        source, record, ends=not plan.reading.has_frames(plan.sources[source])
                    )
                self._has_results = True
                outputs.add(source, record, task.frame, is_new=True)
                yield

    def _record(self, task: Task, answers: Answers) -> Record:
        path, frame = str(self._plan.sources[task.source].path), task.frame
        place = {"frame": frame.number, "time": frame.time} if frame else {}
        place = {name: value for name, value in place.items() if value is not None}
        errors = [each for each in (task.error, *answers) if isinstance(each, LaJaxError)]
        if errors and (self._plan.is_one_image or isinstance(errors[0], CheckpointError)):
            raise errors[0]  # no other image would fare better
        if errors:
            log.error("%s", errors[0] if path in str(errors[0]) else f"{path}: {errors[0]}")
            return {"image": {"path": path}, **place, "error": str(errors[0])}
        record = self._plan.questions.combine(
            [each for each in answers if isinstance(each, Result)]
        )
        return {"image": record.pop("image") | {"path": path}, **place, **record}

    def _tasks(self) -> Iterator[Task | None]:
        """None while the next path has not come."""
        latest = -1
        for index in self._plan.sources.indices():
            if index is None:
                yield None
                continue
            self.store.take_in()
            if index <= latest:  # its path has come again
                self.store.forget_if_changed(index)
            latest = max(latest, index)
            if self.store.is_finished(index) and not (
                self.outputs.needs_every_record or self._first_image
            ):
                continue
            self.store.begin(index)
            try:
                yield from self._tasks_of(index)
            except ImageError as error:
                yield Task("failed", index, error=error)
            if self._plan.reading.has_frames(self._plan.sources[index]):
                yield Task("end", index)

    def _tasks_of(self, index: int) -> Iterator[Task]:
        """In the order of the frames. A stored one is read only if an output lacks its image."""
        store, outputs = self.store, self.outputs
        done = set(store.frames(index))
        stored = deque(sorted(done) if outputs.needs_every_record else ())
        lacking = {n for n in stored if outputs.lacks_image(index, store.record(index, n))}
        frames: Iterable[Frame] = ()
        if self._first_image:
            frames = [self._first_image]
        elif lacking or not store.is_finished(index):
            frames = self._plan.reading.frames(
                self._plan.sources[index], lambda n: n not in done or n in lacking
            )
        for frame in frames:
            number = frame.number or 0
            while stored and stored[0] <= number:
                if (earlier := stored.popleft()) < number:
                    yield Task("stored", index, number=earlier)
            yield Task("stored" if number in done else "ask", index, frame, number)
        yield from (Task("stored", index, number=number) for number in stored)

    def _answered(self, tasks: Iterator[Task | None]) -> Iterator[tuple[Task, Answers]]:
        from la_jax.runtime.requests import derived_index

        plan, prompts = self._plan, self._plan.questions.prompts
        if plan.attention:
            return ((task, self._explained(task.frame)) for task in tasks if task)

        def items(task: Task) -> list[Any]:
            return [
                (task.frame, prompt, derived_index(task.source * len(prompts) + place, task.number))
                for place, prompt in enumerate(prompts if task.kind == "ask" else ())
            ]

        groups = (task and (task, items(task)) for task in tasks)
        # Batching changes the rounding, and a result must not depend on where the run resumed.
        return self._locator.ask_groups(
            groups, plan.batch_size, repeatable=bool(plan.resumable), **self._options
        )

    @cached_property
    def _options(self) -> dict[str, Any]:
        """Examples are given as scenes, so that the whole job encodes them once."""
        if (visual := self._plan.questions.visual) is None:
            return self._plan.options
        scenes = [self._locator.encode(example) for example in visual.examples]
        return self._plan.options | visual.keywords() | {"visual_prompt": scenes}

    def _explained(self, frame: Frame | None) -> Answers:
        plan = self._plan
        assert plan.attention and frame
        explanation = self._locator.explain(frame, plan.questions.prompts[0], **plan.options)
        with Ledger(plan.attention.parent).replacing(plan.attention) as draft:
            explanation.save(draft)
        log.info("Wrote %s", plan.attention)
        return [explanation.result]

    def _images_left(self) -> int | None:
        """None if more may come, or a file does not say how many frames it has."""
        reading, total = self._plan.reading, 0
        if self._plan.sources.arriving:
            return None
        for index, source in enumerate(self._plan.sources):
            if self.store.is_finished(index):
                continue
            if not reading.has_frames(source):
                total += 1
            elif is_video(source.path) and (count := frame_count(source.path)):
                total += len(range(0, count, reading.every)) - len(self.store.frames(index))
            else:
                return None
        return total

    def _choose_journals(self, as_typed: Questions) -> str:
        """The digest in their names. With --restart, those that would be resumed are deleted."""
        settings, restart = self._settings(self._plan.questions), self._plan.restart
        # Journals of version 1 come from a release whose default was a single question.
        unsplit = settings if as_typed.classes_per_query else self._settings(as_typed)
        older = [path for path in self._journals(unsplit) if journal_version(path) == 1]
        if older and not restart:
            settings = unsplit
        if any(map(is_of_other_code, self._journals(settings))):
            settings = hashlib.sha256(f"{settings} {code_stamp()}".encode()).hexdigest()[:12]
        if restart:
            for journal in *older, *self._journals(settings):
                journal.unlink(missing_ok=True)
        return settings

    def _journals(self, settings: str) -> list[Path]:
        return [name_beside(p.resolve(), f".{settings}.journal") for p in self._plan.resumable]

    @cached_property
    def _model(self) -> str:
        if not self._plan.resumable:
            return self._plan.model
        options = {k: v for k, v in self._plan.options.items() if not k.startswith("tile")}
        return self._locator.digest(Options(**options))

    def _settings(self, questions: Questions) -> str:
        """A digest of all that decides an image's record. The filters come after the journal."""
        plan, options = self._plan, dict(self._plan.options)
        tiling = Tiling.of(options.pop("tile", None), options.pop("tile_overlap", None))
        vision, language = self._locator.config.vision, self._locator.config.language
        settings = {
            "model": self._model,
            "precision": [precision_of(part.backend) for part in (vision, language)],
            "limits": [vision.max_patches, vision.max_side],
            "prompts": [str(prompt) for prompt in questions.prompts],
            **questions.visual_identity(),
            "is_split": bool(questions.split_classes),
            "tiling": tiling and asdict(tiling),
            "frames": [plan.reading.all_frames, plan.reading.every],
            # Only what differs from the defaults, so that a later release may add options.
            "options": {
                name: value for name, value in options.items() if value != getattr(Options, name)
            },
        }
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]
