"""From a stream of questions to their answers, in order and in bounded memory."""

import logging
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import jax
from PIL import Image

from la_jax.config import Options
from la_jax.decoding.state import Record, State, Stop
from la_jax.errors import EditError, LaJaxError, is_out_of_memory
from la_jax.processing.parser import parse_answer
from la_jax.result import Result, merge_results
from la_jax.runtime.batch import Batch, Watch
from la_jax.runtime.engine import Engine
from la_jax.runtime.requests import Item, Question, RequestQueue, Subject
from la_jax.runtime.scene import Scene
from la_jax.runtime.sizing import Sizing

log = logging.getLogger("la_jax.result")

_TOO_LARGE = (
    "Out of memory, even for this question alone: lower --max-patches (max_patches in Python), "
    "or use a smaller model."
)
_LEAST_LEAD = 32  # how far the rest may get ahead of a long answer, whose successors must wait


class Answer(NamedTuple):
    result: Result
    record: Record  # in NumPy, of the prompt and then the answer
    prompt_length: int


class _Job(NamedTuple):
    question: Question
    image: Image.Image
    path: str | None
    scene: Scene | None  # kept only while classes may have to be asked for again
    timings: dict[str, float]


_Started = tuple[_Job, State] | LaJaxError


def answer_all(
    engine: Engine,
    items: Iterable[Item],
    options: Options,
    batch_size: int | None,
    watch: Watch | None = None,
) -> Iterator[Answer | LaJaxError]:
    """If a batch runs out of memory, its questions start again in a smaller one."""
    sizing = Sizing(engine, options, batch_size)
    with closing(RequestQueue(engine, items, ahead=sizing.most + 1)) as queue:
        queue.top_up()
        batch: Batch[_Job] = Batch(engine, options, size := 0)
        running: dict[int, Question] = {}
        done: dict[int, Answer | LaJaxError] = {}
        wanted, lead = 0, max(4 * sizing.most, _LEAST_LEAD)
        while queue.waiting or running:
            fitting = sizing.size_for([*running.values()], queue.waiting, size)
            if fitting != size and not running:  # a batch empties before it changes size
                batch = Batch(engine, options, size := fitting, watch)
            admitted = queue.take(batch.free_entries * (fitting == size), before=wanted + lead)
            running |= {question.number: question for question in admitted}
            try:
                later = queue.subjects_to_come()
                done |= _admit(engine, batch, admitted, later, options, is_alone=size == 1)
                if not queue.waiting:
                    batch.shrink()
                for number, found in _decode(engine, batch) if batch.owners else ():
                    if isinstance(found, Question):
                        queue.waiting.appendleft(found)
                        del running[number]
                    else:
                        done[number] = found
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    done |= dict.fromkeys(running, LaJaxError(_TOO_LARGE))
                else:
                    sizing.lower(size)
                queue.put_back(running[number] for number in running.keys() - done.keys())
                running, batch = {}, Batch(engine, options, size := 0)
            running = {number: running[number] for number in running.keys() - done.keys()}
            while wanted in done:
                yield done.pop(wanted)
                wanted += 1
        if queue.failure is not None:
            raise queue.failure


def _admit(
    engine: Engine,
    batch: Batch[_Job],
    questions: list[Question],
    later: set[Subject],
    options: Options,
    is_alone: bool,
) -> dict[int, LaJaxError]:
    """Add the questions to the batch, and give the errors of those that cannot be asked."""
    # A scene is as large as an answer's cache, so it goes once its last question has started.
    last = {question.subject: question for question in questions}
    errors = {}
    for question, start in zip(
        questions, _start(engine, questions, options, is_alone), strict=True
    ):
        if last[question.subject] is question and question.subject not in later:
            question.subject.scene = None
        if isinstance(start, LaJaxError):
            errors[question.number] = start
        else:
            batch.add(*start)
    return errors


def _start(
    engine: Engine, questions: list[Question], options: Options, is_alone: bool
) -> Iterable[_Started]:
    """Encode and prefill. Several devices each take an image at a time."""

    def start(question: Question) -> _Started:
        device = engine.devices[question.subject.number % len(engine.devices)]
        try:
            scene, query, spent = question.ready(engine, options, device, is_alone)
        except EditError:
            raise  # no fault of this question
        except LaJaxError as error:
            return error
        began = time.perf_counter()
        state = jax.block_until_ready(
            engine.start(scene, query, question.prompt, options, question.sampling_index)
        )
        timings = spent | {"prefill": spent["prefill"] + time.perf_counter() - began, "decode": 0.0}
        kept = scene if options.guard and question.may_ask_again else None
        return _Job(question, scene.image, scene.path, kept, timings), state

    if len(engine.devices) == 1 or len(questions) < 2:
        return map(start, questions)
    by_image = [list(group) for _, group in groupby(questions, lambda q: q.subject)]
    with ThreadPoolExecutor(len(engine.devices)) as pool:
        groups = pool.map(lambda group: [start(question) for question in group], by_image)
        return [started for group in groups for started in group]


def _decode(engine: Engine, batch: Batch[_Job]) -> list[tuple[int, Answer | Question | LaJaxError]]:
    jobs, began = list(batch.owners.values()), time.perf_counter()
    finished = batch.advance()
    share = (time.perf_counter() - began) / len(jobs)  # so that all answers' timings add up
    for job in jobs:
        job.timings["decode"] += share
    return [(job.question.number, _answer(engine, job, state)) for job, state in finished]


def _answer(engine: Engine, job: _Job, state: State) -> Answer | Question | LaJaxError:
    """Or the question that has to follow it."""
    if state.stop == Stop.NOT_FINITE:
        return engine.why_not_finite()
    record = jax.tree.map(lambda field: field[: state.length], state.record)
    first = int(state.prompt_length)
    result = parse_answer(
        record.token[first:],
        record.probability[first:],
        tokenizer=engine.tokenizer,
        tokens=engine.config.tokens,
        image=job.image,
        path=job.path,
        prompt=job.question.prompt,
        steps=int(state.steps),
        stop_reason=Stop(int(state.stop)).name.lower(),
        timings=job.timings,
        guard=state.guard is not None,
    )
    # A step of the user's own may stop early, and asking again would undo that.
    was_stopped = state.stop == Stop.END and record.token[-1] != engine.config.tokens.end
    if job.scene and not was_stopped and 0 < len(result.unanswered) < len(result.classes):
        return job.question.asked_again(job.scene, result)
    if earlier := job.question.earlier:
        result = merge_results([replace(earlier, unanswered=()), result], earlier.classes)
    if result.unanswered and state.guard and result.stop_reason != "length":  # which is told
        log.warning(
            "The answer%s says nothing of %s, which may be there all the same. Use detect, "
            "with a lower --classes-per-query (classes_per_query in Python).",
            "" if job.path is None else f" for {job.path}",
            ", ".join(map(repr, result.unanswered))[:200],
        )
    return Answer(result, record, first)
