"""The scheduler: requests are submitted at any time, decoded in batches, and may be cancelled.

    handle = scheduler.submit(request)   # from any thread; it never blocks
    scheduler.step()                     # admit what fits, and decode each batch a little further
    handle.cancel()                      # its place is free at the next step

A call that waits for its answers steps a scheduler on its own thread, where Ctrl-C, a debugger and
JAX's `with` settings reach the model. `Locator.submit` has one that steps itself.
"""

import atexit
import bisect
import contextlib
import itertools
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np

from la_jax import edits
from la_jax.decoding.state import Method, State, Stop
from la_jax.errors import EditError, LaJaxError, is_out_of_memory
from la_jax.ops.devices import Devices, free_bytes
from la_jax.processing import tiles
from la_jax.prompts import Query, detect
from la_jax.result import Result, merge_results
from la_jax.runtime import buckets, programs
from la_jax.runtime.batch import Batch, batch_size_for, size_that_fits
from la_jax.runtime.engine import Engine, Patches
from la_jax.runtime.requests import PromptTokens, Request, derived_index
from la_jax.runtime.scene import Scene
from la_jax.runtime.scoring import after_prefix

log = logging.getLogger("la_jax.result")  # like the other remarks on an answer

Tag = TypeVar("Tag")
ResultOrError = Result | LaJaxError
OnBoxes = Callable[[Result], object] | None  # gets the result so far, after each box or point
OnScene = Callable[[Scene], object] | None  # gets the first image's scene, once it is encoded
Rounds = Generator[list[Request], list[Result], Result]  # asks in rounds, and joins the results

_TOO_LARGE = (
    "Out of memory, even for this question alone: lower --max-patches (max_patches in Python), "
    "or use a smaller model."
)
_READERS = 2
_LEAST_LEAD = 32  # how far the rest may get ahead of a long answer, whose successors must wait


class Handle(Future[Result]):
    """Unlike an executor's future, it can be cancelled while it runs."""

    def __init__(self, on_boxes: OnBoxes, on_scene: OnScene) -> None:
        super().__init__()
        self.on_boxes, self.on_scene, self.has_started = on_boxes, on_scene, False
        # Until it is notified, `concurrent.futures.wait` takes a cancelled future for pending.
        self.add_done_callback(lambda me: me.cancelled() and me.set_running_or_notify_cancel())

    def running(self) -> bool:
        return self.has_started and not self.done()

    def end(self, outcome: Result | Exception) -> None:
        with contextlib.suppress(InvalidStateError):  # it was cancelled, or a part of it failed
            if isinstance(outcome, Exception):
                self.set_exception(outcome)
            else:
                self.set_result(outcome)


@dataclass(eq=False)
class _Job:
    """One answer to decode: a request's own, that of one of its tiles, or its second question's."""

    request: Request
    handle: Handle
    deliver: Callable[[Result], None]
    part: int = 0
    earlier: Result | None = None  # the answer that left out the classes which this asks for
    scene: Scene | None = None  # kept only while a second question may need it
    fitting: int = 0  # the largest batch that has memory for it
    to_result: Callable[..., Result] = field(init=False)
    timings: dict[str, float] = field(init=False)
    shown: int = 0  # the boxes and points that `on_boxes` has been given

    @property
    def scene_key(self) -> tuple[object, ...]:
        """Equal for jobs that can share a scene."""
        request = self.request
        return request.engine, request.image, request.view, request.options.template

    @property
    def batch_key(self) -> tuple[Engine, Method]:
        return self.request.engine, self.request.engine.method(self.request.options)

    @property
    def fans_out(self) -> bool:
        return bool(self.request.tiling and not self.request.view)

    def turn(self) -> tuple[int, int]:
        """Images in the order of their arrival, with all the questions about one together."""
        return self.request.image.number, -1 if self.fans_out else self.part


_Admitted = tuple[_Job, Patches | Scene, PromptTokens]


class Scheduler:
    """Only one thread at a time may step it. Each mode and each version of the model has its own
    batch, and together they hold at most `most` answers."""

    def __init__(self, devices: Devices, batch_size: int | None = None) -> None:
        self.most = batch_size_for(devices, batch_size)
        self._devices, self._follows_memory, self._free = devices, batch_size is None, 0
        self._arrivals: deque[_Job] = deque()
        self._waiting: list[_Job] = []  # in their turn
        self._batches: dict[tuple[Engine, Method], Batch[_Job]] = {}
        self._readers = ThreadPoolExecutor(_READERS, thread_name_prefix="la_jax-reader")
        self._reads: dict[object, Future[Patches | Scene]] = {}  # of the next images
        self._scenes: dict[object, Scene] = {}  # of the latest image, for its other questions

    def submit(
        self, request: Request | LaJaxError, on_boxes: OnBoxes = None, on_scene: OnScene = None
    ) -> Handle:
        """An error in place of a request that could not be made becomes its outcome."""
        handle = Handle(on_boxes, on_scene)
        if isinstance(request, Request):
            self._arrivals.append(_Job(request, handle, handle.end))
        else:
            handle.end(request)
        return handle

    def step(self) -> None:
        while self._arrivals:
            self._enqueue(self._arrivals.popleft())
        self._waiting = [job for job in self._waiting if not job.handle.done()]
        for batch in self._batches.values():
            batch.drop(lambda job: job.handle.done())
        admitted: list[_Admitted] = []
        try:
            self._admit(admitted)
            self._start(admitted)
            for key, batch in [*self._batches.items()]:
                if batch.owners:
                    with self._failing(*batch.owners.values()):
                        self._decode(batch)
                if not batch.owners:
                    del self._batches[key]
        except Exception as error:  # `_failing` lets only a lack of memory through
            self._go_on_smaller([job for job, *_ in admitted], error)

    @property
    def is_idle(self) -> bool:
        return not (self._arrivals or self._waiting or self._batches)

    def in_order(
        self,
        groups: Iterable[tuple[Tag, Sequence[Request | LaJaxError]] | None],
        are_tiled: bool = False,
        one_by_one: bool = False,
    ) -> Iterator[tuple[Tag, list[ResultOrError]]]:
        """Each group's tag with its answers. None stands for a group that has not come yet."""
        pending: deque[tuple[Tag, list[Handle], set[object]]] = deque()
        source, has_ended, failure = iter(groups), False, None
        images_ahead = 1 if one_by_one else 2 if are_tiled else 2 * self.most + 1

        def has_answer() -> bool:
            return bool(pending) and all(handle.done() for handle in pending[0][1])

        def has_room() -> bool:
            busy = (images for _, own, images in pending if not all(map(Handle.done, own)))
            is_near = len(pending) < max(4 * self.most, _LEAST_LEAD)
            return is_near and len(set().union(*busy)) < images_ahead

        while pending or not has_ended:
            try:
                while not has_ended and not has_answer() and has_room() and (group := next(source)):
                    images: set[object] = {r.image for r in group[1] if isinstance(r, Request)}
                    pending.append((group[0], list(map(self.submit, group[1])), images))
            except StopIteration:
                has_ended = True
            except Exception as error:  # reading ahead must not cost the earlier ones their answers
                has_ended, failure = True, error
            if has_answer():
                tag, handles, _ = pending.popleft()
                yield tag, list(map(_answer_of, handles))
            else:
                self.step()
        if failure:
            raise failure

    def stream(self, request: Request) -> Iterator[Result]:
        """The result so far after each box or point, and at last the whole."""
        so_far: deque[Result] = deque()
        handle = self.submit(request, so_far.append)
        while not handle.done():
            self.step()
            while so_far:
                yield so_far.popleft()
        yield handle.result()

    @property
    def _running(self) -> list[_Job]:
        return [job for batch in self._batches.values() for job in batch.owners.values()]

    @property
    def _entries(self) -> int:
        return sum(batch.size for batch in self._batches.values())

    def _enqueue(self, job: _Job) -> None:
        bisect.insort(self._waiting, job, key=_Job.turn)

    @contextlib.contextmanager
    def _failing(self, *jobs: _Job) -> Iterator[None]:
        """An error ends these requests, and no other."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error) and self._entries > 1:
                raise
            for job in jobs:
                job.handle.end(LaJaxError(_TOO_LARGE) if is_out_of_memory(error) else error)

    def _admit(self, admitted: list[_Admitted]) -> None:
        """Take the next jobs that fit, and do the host's share of their work."""
        running = self._running
        if self._follows_memory and not running:
            self._free = free_bytes(self._devices[0])
        while self._waiting and len(running) < self.most:
            job = self._waiting[0]
            with self._failing(job):
                if job.fans_out:
                    self._follow(job, _in_tiles(job.request), None)
                elif not job.handle.done():
                    same = (
                        first for other, first, _ in admitted if other.scene_key == job.scene_key
                    )
                    first = job.scene or next(same, None) or self._read(job)
                    tokens = job.request.prompt_tokens(first)
                    job.fitting = self._fitting(job, len(tokens.ids))
                    # Every answer in a batch takes the memory of the longest.
                    if len(running) >= min(each.fitting for each in (*running, job)):
                        return
                    running.append(job)
                    admitted.append((job, first, tokens))
            self._waiting.remove(job)

    def _read(self, job: _Job) -> Patches | Scene:
        """Its image. The next few are read meanwhile."""
        later = (each for each in self._waiting if not (each.fans_out or each.scene))
        upcoming = {each.scene_key: each for each in itertools.islice(later, 2 * self.most + 1)}
        self._reads = {image: read for image, read in self._reads.items() if image in upcoming}
        for image, each in upcoming.items():
            if image not in (job.scene_key, *self._reads, *self._scenes):
                with contextlib.suppress(RuntimeError):  # Python is shutting down
                    self._reads[image] = self._readers.submit(each.request.read)
        if job.scene_key in self._scenes:
            return self._scenes[job.scene_key]
        if job.scene_key not in self._reads:
            return job.request.read()
        return self._reads[job.scene_key].result()

    def _fitting(self, job: _Job, prompt_length: int) -> int:
        if not self._free:  # the device does not say, or a size was given
            return self.most
        slots = buckets.cache_slots(prompt_length)
        size = size_that_fits(job.request.engine.config, slots, self._free)
        return max(size * len(self._devices), 1)

    def _start(self, admitted: list[_Admitted]) -> None:
        """Encode, prefill and join the batches. Several devices each take an image at a time."""
        jobs = [*self._running, *(job for job, *_ in admitted)]
        limit = min([self.most, *(job.fitting for job in jobs)])
        for key, count in Counter(job.batch_key for job in jobs).items():
            batch = self._batches.setdefault(key, Batch(*key))
            batch.make_room(count, limit, more_may_come=bool(self._waiting))

        def start(device: jax.Device, group: list[_Admitted]) -> Iterator[tuple[_Job, State]]:
            scene = None
            for job, first, tokens in group:
                if not job.handle.done():
                    job.handle.has_started = True
                    job.timings = {"vision": 0.0, "prefill": 0.0, "decode": 0.0}
                    with self._failing(job):
                        scene = job.scene or scene or self._encode(job, first, tokens, device)
                        if job.handle.on_scene and not job.request.view:
                            job.handle.on_scene(scene)
                        yield job, self._prefill(job, scene, tokens)

        by_image = [
            list(group) for _, group in itertools.groupby(admitted, lambda a: a[0].scene_key)
        ]
        started: Iterable[Any] = map(start, itertools.cycle(self._devices), by_image)
        if len(self._devices) > 1 and len(by_image) > 1:
            with ThreadPoolExecutor(len(self._devices)) as pool:
                started = list(pool.map(list, started))
        for job, state in itertools.chain.from_iterable(started):
            with self._failing(job):
                self._batches[job.batch_key].add(job, state, job.request.options)

    def _encode(
        self, job: _Job, first: Patches | Scene, tokens: PromptTokens, device: jax.Device
    ) -> Scene:
        engine, options = job.request.engine, job.request.options
        self._scenes = {}  # a scene is as large as an answer's cache
        if isinstance(first, Scene):
            scene = engine.adopt(first, options.template)
        else:
            ids = [] if tokens.shown else tokens.ids
            is_alone = bool(ids) and self._batches[job.batch_key].size == 1
            meanwhile = partial(engine.compile_decoding, ids, options) if is_alone else None
            scene = engine.encode(first, options.template, device, ids, meanwhile)
            job.timings |= scene.timings
        self._scenes = {job.scene_key: scene}
        return scene

    def _prefill(self, job: _Job, scene: Scene, tokens: PromptTokens) -> State:
        request, engine, options = job.request, job.request.engine, job.request.options
        began = time.perf_counter()
        images = tokens.image_tokens(engine, scene)
        seen = time.perf_counter()
        if (shared := request.prefilled) is None:
            cache = engine.prefill(scene, tokens.ids, images)
        else:
            shared[:] = shared or [engine.prefill(scene, tokens.ids, images)]
            cache = programs.with_slots(shared[0], len(shared[0][0].keys))  # a copy
        if request.prefix:
            state = after_prefix(engine, cache, tokens.ids, request)
        else:
            state = engine.first_state(tokens.ids, cache, request.query, options, request.index)
        jax.block_until_ready(state)
        job.timings["vision"] += (seen - began) * bool(images)
        job.timings["prefill"] += time.perf_counter() - seen
        job.to_result = partial(engine.to_result, scene.image, scene.path, request.query, options)
        query = request.query
        may_ask_again = isinstance(query, Query) and query.asks_again and len(query.classes) > 1
        job.scene = scene if may_ask_again and options.guard else None
        return state

    def _decode(self, batch: Batch[_Job]) -> None:
        began, jobs = time.perf_counter(), [*batch.owners.values()]
        states = batch.advance(by_steps=any(job.handle.on_boxes for job in jobs))
        share = (time.perf_counter() - began) / len(jobs)  # so that all answers' timings add up
        for job, state in states:
            job.timings["decode"] += share
            try:
                self._tell(job, state) if state.running else self._finish(job, state)
            except Exception as error:
                job.handle.end(error)

    def _tell(self, job: _Job, state: State) -> None:
        """Up to the last whole box. The guard may yet take back what follows that."""
        if not job.handle.on_boxes or job.request.view:  # joining tiles may drop any box
            return
        answer = state.record.token[state.prompt_length : state.length]
        ends = np.flatnonzero(answer == job.request.engine.config.tokens.box_end)
        if len(ends) and ends[-1] >= len(answer) - job.request.engine.config.block_size:
            so_far = state.updated(length=state.prompt_length + ends[-1] + 1)
            if len(result := _joined(job, job.to_result(so_far, job.timings))) > job.shown:
                job.shown = len(result)
                job.handle.on_boxes(replace(result, stop_reason="running"))

    def _finish(self, job: _Job, state: State) -> None:
        request, result = job.request, job.to_result(state, job.timings)
        # A step of the user's own may stop early, and asking again would undo that.
        end = request.engine.config.tokens.end
        was_stopped = state.stop == Stop.END and result.token_ids[-1:] != [end]
        if job.scene and not was_stopped and 0 < len(result.unanswered) < len(result.classes):
            job.request = replace(request, prompt=detect(result.unanswered), prefix=())
            job.earlier = result
            self._enqueue(job)
        else:
            job.scene = None
            job.deliver(warn_of_unanswered(_joined(job, result), request.options.guard))

    def _follow(self, job: _Job, rounds: Rounds, results: Any) -> None:
        """Submit the next round of requests, or deliver what has been made of them all."""
        try:
            requests = rounds.send(results)
        except StopIteration as end:
            job.deliver(end.value)
            return
        found: dict[int, Result] = {}

        def deliver(part: int, result: Result) -> None:
            request = requests[part]
            assert request.view
            found[part] = tiles.in_whole_image(result, request.view, request.image.whole)
            if len(found) == len(requests):
                self._follow(job, rounds, [found[part] for part in sorted(found)])

        for part, request in enumerate(requests):
            self._enqueue(_Job(request, job.handle, partial(deliver, part), part))

    def _go_on_smaller(self, admitted: list[_Job], error: Exception) -> None:
        """Everything that was running starts again, from its image."""
        if not is_out_of_memory(error):
            for job in *self._running, *admitted:
                job.handle.end(error)
            self._batches = {}
            return
        failed, devices = self._entries, len(self._devices)
        self.most = max(min(failed, self.most) // devices // 2 * devices, 1)
        log.warning("Out of memory with a batch of %d: going on with %d.", failed, self.most)
        for job in dict.fromkeys([*self._running, *admitted]):
            job.scene = None
            if job not in self._waiting:
                self._enqueue(job)
        self._batches, self._scenes = {}, {}


class BackgroundScheduler(Scheduler):
    """It steps itself, on a thread that lives only while there is work."""

    def __init__(self, devices: Devices) -> None:
        super().__init__(devices)
        self._lock, self._is_closing = threading.Lock(), False
        self._thread: threading.Thread | None = None

    def submit(
        self, request: Request | LaJaxError, on_boxes: OnBoxes = None, on_scene: OnScene = None
    ) -> Handle:
        with self._lock:
            handle = super().submit(request, on_boxes, on_scene)
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="la_jax", daemon=True)
                self._thread.start()
                atexit.register(self._close)
        return handle

    def _work(self) -> None:
        edits.caller_waits.set(False)
        while not self._is_closing:
            self.step()
            with self._lock:
                if self.is_idle:
                    atexit.unregister(self._close)
                    self._thread, self._scenes, self._reads = None, {}, {}
                    self.most = batch_size_for(self._devices, None)  # after any lack of memory
                    return

    def _close(self) -> None:
        """Python may crash if it ends while this thread is inside XLA."""
        self._is_closing = True
        if thread := self._thread:
            thread.join()


def warn_of_unanswered(result: Result, has_guard: bool) -> Result:
    if result.unanswered and has_guard and result.stop_reason != "length":  # which is told
        log.warning(
            "The answer%s says nothing of %s, which may be there all the same. Use detect, "
            "with a lower --classes-per-query (classes_per_query in Python).",
            "" if result.path is None else f" for {result.path}",
            ", ".join(map(repr, result.unanswered))[:200],
        )
    return result


def _in_tiles(request: Request) -> Rounds:
    """Ask about every view, and then look again at the boxes that may be pieces of others."""
    assert request.tiling
    size = request.image.whole.size
    views = request.tiling.views(*size)
    results = yield [
        replace(request, view=view, index=derived_index(request.index, number))
        for number, view in enumerate(views)
    ]
    found = tiles.Sightings(results, views)
    looks = [replace(request, view=request.tiling.around(box, size)) for box in found.in_doubt]
    return found.joined((yield looks) if looks else [])


def _joined(job: _Job, result: Result) -> Result:
    if job.earlier is None:
        return result
    return merge_results([replace(job.earlier, unanswered=()), result], job.earlier.classes)


def _answer_of(handle: Handle) -> ResultOrError:
    """Bad input is one item's answer. A bug or an edit that cannot work is no fault of any one."""
    error = handle.exception()
    return (
        error
        if isinstance(error, LaJaxError) and not isinstance(error, EditError)
        else handle.result()
    )
