"""Taking every source through the model, from wherever an earlier run stopped."""

import hashlib
import json
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from la_jax.config import Options, check_count, precision_of
from la_jax.errors import CheckpointError, ImageError, LaJaxError, OptionError
from la_jax.files.paths import public_name
from la_jax.files.writing import is_stream, name_beside
from la_jax.labelling.datasets import Datasets
from la_jax.labelling.inputs import Reading, find_inputs
from la_jax.labelling.outputs import Outputs, Summary
from la_jax.labelling.plan import Plan, check_distinct, drawing_places, split_options
from la_jax.labelling.questions import Questions, Record, Words, warn_of_lists
from la_jax.labelling.store import Store, is_of_other_code, journal_version, parts_of
from la_jax.processing.images import Frame
from la_jax.processing.tiles import Tiling
from la_jax.processing.video import frame_count
from la_jax.prompts import Prompt, Query
from la_jax.result import Result
from la_jax.runs import signals
from la_jax.runs.journal import locked
from la_jax.runs.ledger import Ledger
from la_jax.runs.processes import Processes
from la_jax.source import code_stamp

if TYPE_CHECKING:
    from la_jax.locator import Locator


log = logging.getLogger("la_jax")


PLACES = "output", "annotated", "attention", "coco", "yolo", "labelme", "label_studio"

Answers = list[Result | LaJaxError]  # one for each prompt
Place = str | os.PathLike[str]
Progress = Callable[..., Iterable[Any]]  # called as tqdm is: (iterable, total=, unit=)


class LateModel(NamedTuple):
    """Loading may mean a download of gigabytes, so whatever can fail without it fails first."""

    name: str
    files: Sequence[Path]
    load: Callable[[], "Locator"]


def label(
    model: "Locator | Place | LateModel",
    input: Place | Iterable[Place],
    *,
    classes: str | Iterable[str] | None = None,
    classes_file: Place | None = None,
    query: str | Iterable[str] | None = None,
    prompt: Prompt | Iterable[Prompt] | None = None,
    task: str | None = None,
    classes_per_query: int | None = None,
    all_frames: bool = False,
    every: int = 1,
    allow_truncated: bool = False,
    output: Place | None = None,
    annotated: Place | None = None,
    attention: Place | None = None,
    coco: Place | None = None,
    yolo: Place | None = None,
    labelme: Place | None = None,
    label_studio: Place | None = None,
    images: Place | None = None,
    restart: bool = False,
    batch_size: int | None = None,
    progress: Progress | None = None,
    processes: Processes = Processes(),  # noqa: B008 (it is frozen)
    **options: Any,
) -> Summary:
    """Do what the detect command does. The keywords are its flags, and `output="-"` is stdout.

    `model` is a `Locator`, or a name for `Locator.load`. `options` are those of `Locator.detect`.
    `processes` must have joined, and only the first of them writes the outputs.
    """
    began, late = time.monotonic(), _late(model)
    words = Words(
        _several(classes), classes_file, _several(query), _several(prompt), task, classes_per_query
    )
    questions, (filters, asking) = Questions.of(words, options), split_options(options)
    warn_of_lists(questions.split_classes if classes_file is None else ())
    if batch_size is not None:
        check_count("batch_size", batch_size)
    inputs = [os.fspath(each) for each in _several(input) or ()]
    given = output, annotated, attention, coco, yolo, labelme, label_studio
    places = {
        name.replace("_", "-"): os.fspath(p)
        for name, p in zip(PLACES, given, strict=True)
        if p is not None
    }
    for flag, path in *places.items(), *(("input", path) for path in inputs or [""]):
        if not path:  # most likely an unset shell variable, and not the current folder
            raise OptionError(f"--{flag} is empty: give it a path.")
    # Drawings are named from the folder that holds all the inputs.
    sources = find_inputs(inputs, needs_all=bool(annotated or attention or processes.count > 1))
    folder, drawings = drawing_places(places.pop("annotated"), sources) if annotated else (None, [])
    prints = places.get("output") in ("-", "/dev/stdout")
    paths = {name: Path(path) for name, path in places.items()}
    lines, figure = paths.pop("output", None), paths.pop("attention", None)
    plan = Plan(
        sources,
        Reading(all_frames, every, allow_truncated),
        questions,
        options=asking,
        batch_size=batch_size,
        filters=filters,
        model=late.name,
        restart=restart,
        output=None if prints else lines,
        prints=prints,
        datasets=paths,
        images=None if images is None else Path(images),
        attention=figure,
        annotated=drawings,
        annotated_folder=folder,
    )
    others = [classes_file, *(_several(options.get("visual_prompt")) or ())]
    plan.check([*late.files, *(Path(p) for p in others if isinstance(p, str | os.PathLike))])
    summary = _run(plan, late, progress, processes)
    return replace(summary, seconds=time.monotonic() - began)


def _late(model: "Locator | Place | LateModel") -> LateModel:
    if isinstance(model, LateModel):
        return model
    from la_jax.evaluation.citation import model_name
    from la_jax.locator import Locator

    if isinstance(model, Locator):
        return LateModel(model_name(model), model.files, lambda: model)
    return LateModel(public_name(model), [Path(model)], lambda: Locator.load(model))


def _several(values: Any) -> list[Any] | None:
    is_one = isinstance(values, str | os.PathLike | Query) or not isinstance(values, Iterable)
    return None if values is None else [values] if is_one else list(values)


def _run(plan: Plan, model: LateModel, progress: Progress | None, processes: Processes) -> Summary:
    if processes.count > 1 and not plan.resumable:
        raise OptionError(
            "Several processes need a file to share: give --output or a dataset, or run alone with "
            "--num-processes 1 --process-id 0."
        )
    with ExitStack() as stack:
        # Of many drawings the first stands for all: runs on other images may share their folder.
        others = filter(None, [*plan.annotated[:1], plan.attention])
        written = list(dict.fromkeys([*plan.resumable, *others]))
        for path in filterfalse(is_stream, written) if processes.index == 0 else ():
            busy = f"Another command is writing {path}: wait for it, or choose other outputs."
            stack.enter_context(locked(path, busy))
        datasets = stack.enter_context(closing(Datasets(plan)))
        first_image = _first_image(plan)
        locator = model.load()
        check_distinct(written, locator.files)
        if processes.count > 1:
            with closing(Job(plan, locator, datasets, None, processes)) as share:
                share.answer_share(progress if processes.index == 0 else None)
            processes.leave()
            if processes.index:
                return Summary()
            plan = replace(plan, restart=False)  # which the shares have seen to
        job = stack.enter_context(closing(Job(plan, locator, datasets, first_image)))
        try:
            job.run(progress if processes.count == 1 else None)
        finally:
            with signals.postponed():
                job.save()
        if plan.annotated and plan.is_one_image:
            log.info("Wrote %s", plan.annotated[0])
        return job.outputs.summary()


def _first_image(plan: Plan) -> Frame | None:
    """A lone input is tried at once, and so is the first if none exists. Only an image is kept."""
    first, is_alone = plan.sources[0], len(plan.sources) == 1
    if plan.sources.arriving:
        return None
    if is_alone and (plan.is_one_image or plan.attention):
        return next(plan.reading.frames(first))
    if (is_alone and first.is_named and first.path.is_file()) or not any(
        s.path.exists() for s in plan.sources
    ):
        next(plan.reading.frames(first))
    return None


class Task(NamedTuple):
    """A frame to ask about, a stored one, one that nothing needs, a file's failure, or its end."""

    kind: Literal["ask", "stored", "needless", "failed", "end"]
    source: int
    frame: Frame | None = None
    number: int = 0
    error: LaJaxError | None = None


class Job:
    def __init__(
        self,
        plan: Plan,
        locator: "Locator",
        datasets: Datasets,
        first_image: Frame | None,
        processes: Processes | None = None,
    ) -> None:
        """`first_image` is that of a job with one image, which was read before the model loaded.

        With `processes`, the job is only there to `answer_share`.
        """
        as_typed = plan.questions
        if not plan.attention:  # which explains a single answer
            plan = replace(plan, questions=as_typed.in_groups(locator.config.classes_per_query))
        self._plan, self._locator, self._first_image = plan, locator, first_image
        self._stack, self._processes = ExitStack(), processes
        settings = self._choose_journals(as_typed)
        part = processes.index if processes else None
        store = Store(self._journals(settings), plan.sources, as_typed.classes, part, plan.restart)
        self.store = self._stack.enter_context(closing(store))
        self.outputs = self._stack.enter_context(closing(Outputs(plan, store, datasets, settings)))
        self._has_results = False  # without any, an earlier run's files are left as they are

    def close(self) -> None:
        self._stack.close()

    def run(self, progress: Progress | None) -> None:
        plan, store, sources = self._plan, self.store, range(len(self._plan.sources))
        if (done := sum(len(store.frames(source)) for source in sources)) and progress:
            log.info(
                "Resuming: %s images are done already (--restart does them again).", f"{done:,}"
            )
        self.outputs.begin()
        self._follow(self._work(self._tasks(plan.sources.indices())), sources, progress)
        self._has_results = True

    def answer_share(self, progress: Progress | None) -> None:
        """Into this process's own journal. The first later tries the failed again, and tells."""
        assert self._processes
        sources = self._processes.share(range(len(self._plan.sources)))
        tasks = (task for task in self._tasks(sources) if task and task.kind != "stored")

        def work() -> Iterator[None]:
            broken = set()
            for task, answers in self._answered(tasks):
                if task.error or any(isinstance(each, LaJaxError) for each in answers):
                    broken.add(task.source)
                elif task.kind == "ask":
                    self._store(task, self._record(task, answers))
                elif task.kind == "needless":
                    broken.add(task.source)
                elif task.source not in broken:
                    self.store.add(task.source, None, ends=True)
                yield from [None] * (task.kind != "end")

        self._follow(work(), sources, progress)

    def save(self) -> None:
        if self._has_results:
            self.outputs.rewrite(is_last=True)

    def _follow(
        self, work: Iterator[None], sources: Iterable[int], progress: Progress | None
    ) -> None:
        deque(
            progress(work, total=self._images_left(sources), unit="image") if progress else work, 0
        )

    def _work(self, tasks: Iterator[Task | None]) -> Iterator[None]:
        """Yields once for each image that has no answer yet."""
        plan, store, outputs = self._plan, self.store, self.outputs
        for task, answers in self._answered(tasks):
            source = task.source
            if task.kind == "stored":
                outputs.add_stored(source, task.number, task.frame)
            elif task.kind == "end":
                has_gaps = source in outputs.failures or source in outputs.needless
                if not (has_gaps or store.is_finished(source)):
                    store.add(source, None, ends=True)
                if plan.sources[source].is_video:
                    outputs.end_video(source)
            elif task.kind == "needless":
                outputs.pass_over(source, task.number, task.frame)
                yield
            else:
                record = self._record(task, answers)
                if "error" not in record:
                    self._store(task, record)
                self._has_results = True
                outputs.add(source, record, task.frame)
                yield
            if task.kind == "end" or not plan.reading.has_frames(plan.sources[source]):
                outputs.ended.add(source)

    def _store(self, task: Task, record: Record) -> None:
        has_frames = self._plan.reading.has_frames(self._plan.sources[task.source])
        self.store.add(task.source, record, ends=not has_frames)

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

    def _tasks(self, indices: Iterable[int | None]) -> Iterator[Task | None]:
        """None while the next path has not come."""
        latest = -1
        for index in indices:
            if index is None:
                yield None
                continue
            self.store.take_in()
            if index <= latest:  # its path has come again
                self.store.forget_if_changed(index)
            latest = max(latest, index)
            self.store.begin(index)
            try:
                yield from self._tasks_of(index)
            except ImageError as error:
                yield Task("failed", index, error=error)
            if self._plan.reading.has_frames(self._plan.sources[index]):
                yield Task("end", index)

    def _tasks_of(self, index: int) -> Iterator[Task]:
        """In the order of the frames. A stored one is read only if an output lacks its image."""
        store, outputs, reading = self.store, self.outputs, self._plan.reading
        source, done = self._plan.sources[index], set(store.frames(index))
        stored = deque(sorted(done))
        lacking = {n for n in stored if not self._processes and outputs.lacks_image(index, n)}
        frames: Iterable[Frame] = ()
        if self._first_image:
            frames = [self._first_image]
        elif not (done or reading.has_frames(source) or outputs.needs_answer(index, 0, None)):
            yield Task("needless", index)
        elif lacking or not store.is_finished(index):
            frames = reading.frames(source, lambda n: n not in done or n in lacking)
        for frame in frames:
            number = frame.number or 0
            while stored and stored[0] <= number:
                if (earlier := stored.popleft()) < number:
                    yield Task("stored", index, number=earlier)
            if number in done:
                yield Task("stored", index, frame, number)
            else:
                is_needed = outputs.needs_answer(index, number, frame)
                yield Task("ask" if is_needed else "needless", index, frame, number)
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

    def _images_left(self, sources: Iterable[int]) -> int | None:
        """None if more may come, or a file does not say how many frames it has."""
        reading, total = self._plan.reading, 0
        if self._plan.sources.arriving:
            return None
        for index in sources:
            source = self._plan.sources[index]
            if self.store.is_finished(index):
                continue
            if not reading.has_frames(source):
                total += 1
            elif source.is_video and (count := frame_count(source.path)):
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
        if restart and not (self._processes and self._processes.index):
            count = self._processes.count if self._processes else 0  # each sees to its own part
            for journal in *older, *self._journals(settings):
                for file in journal, *(p for n, p in parts_of(journal).items() if n >= count):
                    file.unlink(missing_ok=True)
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
                name: value
                for name, value in Options(**options).plain().items()
                if value != getattr(Options, name)
            },
        }
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]
