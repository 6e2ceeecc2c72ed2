"""The one request that all protocols make: checked, then answered through `Locator.submit`."""

import asyncio
import contextlib
import hashlib
from collections import OrderedDict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from la_jax.config import Options, Template
from la_jax.filters import Filters, iou
from la_jax.labelling.plan import split_options
from la_jax.labelling.questions import Questions, Record, Words, filtered
from la_jax.processing.chat import prompt_length
from la_jax.processing.images import Frame, open_pages
from la_jax.processing.tiles import Tiling
from la_jax.prompts import Prompt, classes_of, detect
from la_jax.result import Result
from la_jax.server import settings as limits
from la_jax.server.errors import Refusal
from la_jax.server.metrics import Metrics
from la_jax.server.settings import Settings

if TYPE_CHECKING:
    from la_jax.locator import Locator
    from la_jax.runtime.scene import Scene

_DECODED = 20  # requests that may hold their pixels: enough to fill any batch
_READERS = 2
_PULSE = 0.5  # seconds between two words of progress


@dataclass(frozen=True)
class Checked:
    """A request that only the model can still fail."""

    images: Sequence[bytes]
    key: tuple[bytes, Template]  # of the first image's scene
    questions: Questions
    options: Mapping[str, Any]
    filters: Filters
    prompt_tokens: int

    def record(self, answers: Sequence[Result | None]) -> Record:
        """As a line of `detect`. A question that has no answer yet is left out."""
        pairs = [pair for pair in zip(self.questions.prompts, answers, strict=True) if pair[1]]
        questions = replace(self.questions, prompts=tuple(prompt for prompt, _ in pairs))
        return filtered(questions.combine([each for each in answers if each]), self.filters)


class Update(NamedTuple):
    answers: list[Result | None]  # so far
    stage: str  # waiting, encoding, decoding or done
    share: float | None = None  # of the encoding
    words: str = ""


class Service:
    locator: "Locator"

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.settings, self._metrics = settings, metrics
        self.is_ready = False
        self._loaded = asyncio.Event()
        self._scenes: OrderedDict[object, Scene] = OrderedDict()  # the latest last
        self._scene_bytes = 0
        self._encoding: dict[object, asyncio.Event] = {}
        self._turns, self._readers = asyncio.Semaphore(_DECODED), asyncio.Semaphore(_READERS)
        self._explaining = asyncio.Lock()

    def begin(self, locator: "Locator | None") -> None:
        """None if the model could not be loaded."""
        if locator:
            self.locator, self.is_ready = locator, True
            self._metrics.ready.set(1)
        self._loaded.set()

    async def check(self, images: Sequence[bytes], words: Words, **options: Any) -> Checked:
        """`options` are the keywords of `Locator.detect`, with None for the server's default."""
        if not 0 < len(images) <= limits.MOST_IMAGES:
            raise Refusal(f"The request has {len(images)} images: give 1 to {limits.MOST_IMAGES}.")
        _check_words(words)
        given = {name: value for name, value in options.items() if value is not None}
        filters, asking = split_options({**self.settings.options, **given})
        most = max(limits.MOST_TOKENS, self.settings.options.get("max_new_tokens", 0))
        if asking.get("max_new_tokens", 0) > most:
            raise Refusal(f"An answer may have at most {most:,} tokens: ask for fewer.")
        questions, template = Questions.of(words, {}), asking.get("template", Options.template)

        def look() -> tuple[tuple[bytes, Template], list[tuple[int, int]]]:
            key = hashlib.sha256(images[0]).digest(), template
            first = scene.image if (scene := self._scenes.get(key)) else self.read(images[0]).image
            return key, [first.size, *(self.read(each).image.size for each in images[1:])]

        key, sizes = await self.in_thread(look)
        if tiling := Tiling.of(asking.get("tile"), asking.get("tile_overlap")):
            if len(tiling.views(*sizes[0])) > limits.MOST_TILES:
                raise Refusal(f"That takes over {limits.MOST_TILES} tiles: use larger ones.")
            sizes = [(min(sizes[0][0], tiling.size[0]), min(sizes[0][1], tiling.size[1]))]
        await self._loaded.wait()
        if not self.is_ready:
            raise Refusal("The model could not be loaded: the server's log says why.", 503)
        config, tokenizer = self.locator.config, self.locator.tokenizer
        questions = questions.in_groups(config.classes_per_query)
        lengths = (prompt_length(config, tokenizer, sizes, p, template) for p in questions.prompts)
        return Checked(images, key, questions, asking, filters, await self.in_thread(sum, lengths))

    async def answer(self, request: Checked) -> list[Result]:
        """One for each of its prompts. Cancelling this cancels the model's work."""
        async with self._submitted(request, None) as handles:
            return [await asyncio.wrap_future(handle) for handle in handles]

    async def detect(self, image: bytes, words: Words, **options: Any) -> Record:
        request = await self.check([image], words, **options)
        return request.record(await self.answer(request))

    async def stream(self, request: Checked) -> AsyncGenerator[Update, None]:
        """After each box, and twice a second. Close it to cancel the model's work."""
        answers: list[Result | None] = [None] * len(request.questions.prompts)
        news = asyncio.Event()

        def note(number: int, result: Result) -> None:
            answers[number] = result
            news.set()

        yield Update(list(answers), "waiting")
        async with self._submitted(request, note) as handles:
            for handle in handles:
                handle.add_done_callback(_on_loop(lambda _: news.set()))
            while not all(handle.done() for handle in handles):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), _PULSE)
                news.clear()
                if not any(handle.running() or handle.done() for handle in handles):
                    yield Update(list(answers), "waiting")
                elif not any(answers) and (progress := self.locator.progress()):
                    yield Update(list(answers), "encoding", progress.share, progress.words)
                else:
                    yield Update(list(answers), "decoding")
            done = Update([handle.result() for handle in handles], "done")
        yield done

    async def heatmap(self, request: Checked, label: str, place: Sequence[float]) -> np.ndarray:
        """Where the model looked for a box or a point of this request's answer."""
        options, prompts = dict(request.options), request.questions.prompts
        if "tile" in options:
            raise Refusal("A map is of the whole image: leave out tile.")
        own: list[Prompt] = [each for each in prompts if label in classes_of(each)]
        # A class that its group left out was asked for again.
        questions = [*own, detect(label)] if own else prompts

        def look(scene: "Scene | None") -> np.ndarray:
            template = request.key[1]
            scene = scene or self.locator.encode(self.read(request.images[0]), template)
            for question in questions:
                explanation = self.locator.explain(scene, question, **options)
                if (index := _index_of(explanation.result, label, np.array(place))) is not None:
                    return explanation.heatmap(index)
            raise Refusal("The model's answer has no such box: send one that it gave.")

        async with self._explaining:
            return await _whole(asyncio.to_thread(look, self._scenes.get(request.key)))

    def read(self, data: bytes) -> Frame:
        with open_pages(data) as pages:
            if pages.pixels > (most := self.settings.max_pixels) * 10**6:
                raise Refusal(f"The image has over {most} million pixels: shrink it.", 413)
            return Frame(pages.read(0))

    async def in_thread(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Only a few at a time, for each may decode a large image."""
        async with self._readers:
            return await _whole(asyncio.to_thread(function, *arguments))

    @contextlib.asynccontextmanager
    async def _submitted(
        self, request: Checked, on_boxes: Callable[[int, Result], None] | None
    ) -> AsyncIterator[list[Future[Result]]]:
        key, has_scene = request.key, len(request.images) == 1 and "tile" not in request.options
        async with self._turns, contextlib.AsyncExitStack() as stack:
            while has_scene and key in self._encoding:  # for another request
                await self._encoding[key].wait()
            scene, keep = self._scenes.get(key) if has_scene else None, None
            self._metrics.scenes.labels("kept" if scene else "encoded").inc()
            if scene:
                self._scenes.move_to_end(key)
            elif has_scene:
                keep = _on_loop(stack.enter_context(self._encoding_of(key)))
            images = scene or await self.in_thread(lambda: list(map(self.read, request.images)))
            questions = [
                (prompt, _on_loop(partial(on_boxes, number)) if on_boxes else None)
                for number, prompt in enumerate(request.questions.prompts)
            ]
            handles = self.locator.submit_all(images, questions, keep, **request.options)
            for handle in handles:
                stack.callback(handle.cancel)
            yield handles
            self._metrics.tokens.inc(sum(len(handle.result().token_ids) for handle in handles))

    @contextlib.contextmanager
    def _encoding_of(self, key: object) -> Iterator[Callable[["Scene"], None]]:
        """Others wait until the scene is kept, or until this request ends without one."""
        ended = self._encoding[key] = asyncio.Event()

        def end() -> None:
            if not ended.is_set():
                del self._encoding[key]
                ended.set()

        def keep(scene: "Scene") -> None:
            budget = self.settings.scene_memory * 10**6
            if key not in self._scenes and scene.nbytes <= budget:
                self._scenes[key], self._scene_bytes = scene, self._scene_bytes + scene.nbytes
                while self._scene_bytes > budget:
                    self._scene_bytes -= self._scenes.popitem(last=False)[1].nbytes
                self._metrics.scene_bytes.set(self._scene_bytes)
            end()

        try:
            yield keep
        finally:
            end()


def _check_words(words: Words) -> None:
    names = [*(words.classes or ()), *(words.query or ()), *map(str, words.prompt or ())]
    most = limits.MOST_CLASSES if words.classes else limits.MOST_QUERIES
    if len(names) > most or sum(name.count("</c>") for name in names) >= limits.MOST_CLASSES:
        raise Refusal(
            f"A request may have {limits.MOST_CLASSES} classes or {limits.MOST_QUERIES} queries: "
            "split it."
        )
    if sum(map(len, names)) > limits.MOST_CHARACTERS:
        raise Refusal(f"The text has over {limits.MOST_CHARACTERS:,} characters: shorten it.")


def _on_loop(function: Callable[..., object]) -> Callable[..., None]:
    """For the scheduler's thread to call."""
    loop = asyncio.get_running_loop()

    def call(*arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # the server has ended
            loop.call_soon_threadsafe(function, *arguments)

    return call


async def _whole(work: Any) -> Any:
    """A thread cannot be cancelled, so its place stays taken until it ends."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        with contextlib.suppress(Exception):
            await task
        raise


def _index_of(result: Result, label: str, place: np.ndarray) -> int | None:
    """Rounding in another batch may have moved it a little."""
    if len(place) == 4:
        fits, labels, first = iou(place, result.xyxy), result.labels, 0
    else:
        distances = np.abs((result.points - place) / result.size).max(axis=1, initial=0)
        fits, labels, first = 1 - 10 * distances, result.point_labels, len(result.xyxy)
    fits = fits * [each == label for each in labels]
    return first + int(fits.argmax()) if fits.max(initial=0) > 0.5 else None
