"""Telling of large images: the stage, the layer and the time left, or that one was shrunk a lot.

A compiled stage cannot call back without losing its place in the cache on disk. So a thread reads
the native kernels' count of attention calls, of which each layer makes one. Other back ends show
the stage alone.
"""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tqdm import tqdm

from la_jax.config import Config
from la_jax.ops import native
from la_jax.processing.patches import shrink_factor
from la_jax.runtime.settings import cores

log = logging.getLogger(__name__)


_PLAIN_CORE_SPEED = 50e9  # operations a second that plain JAX sustains on one core of a laptop
_LONG_SECONDS = 100
_QUICK_PATCHES = 4096

_warned: set[int] = set()


def vision_operations(config: Config, patches: int) -> int:
    vision = config.vision
    weights = vision.width * (4 * vision.width + 2 * vision.mlp_width)
    return vision.layers * 2 * patches * (weights + 2 * patches * vision.width)


def prefill_operations(config: Config, tokens: int) -> int:
    language = config.language
    queries, keys = language.heads * language.head_size, language.kv_heads * language.head_size
    weights = language.width * (2 * queries + 2 * keys + 3 * language.mlp_width)
    return language.layers * 2 * tokens * (weights + tokens * queries)


def assumed_speed(config: Config) -> float | None:
    """Before any stage has been timed. The native kernels need none: they report their layers."""
    return None if config.vision.backend in native.BITS else cores() * _PLAIN_CORE_SPEED


def in_words(seconds: float) -> str:
    if seconds < 2 * _LONG_SECONDS:
        return f"about {max(round(seconds / 5), 1) * 5} s"
    return f"about {round(seconds / 60)} minutes"


def warn_if_slow(patches: int, seconds: float) -> None:
    """Once for each size."""
    if seconds > _LONG_SECONDS and patches not in _warned:
        _warned.add(patches)
        log.warning(
            "An image of %s patches takes %s on this CPU. To shrink it first, "
            "give --max-patches %d or less (max_patches in Python), or --max-side.",
            f"{patches:,}",
            in_words(seconds),
            min(_QUICK_PATCHES, patches // 2),
        )


def warn_if_shrunk(config: Config, size: tuple[int, int]) -> bool:
    if is_shrunk := (factor := shrink_factor(*size, config.vision)) <= 0.5:
        log.warning(
            "An image of %dx%d is shrunk to %.0f%% of its side, so small objects may be missed. "
            "To find them, crop it first. A plain search can use tiles instead: "
            "--tile WxH (tile in detect and ask).",
            *size,
            100 * factor,
        )
    return is_shrunk


_LEAST_OPERATIONS = 5e12  # below this an image takes seconds, and nothing is shown
_POLL_SECONDS = 0.05
_LOG_PAUSE = 15  # seconds between two lines, where stderr is no terminal


@dataclass
class Stage:
    """What is known of a stage under way. Times count from its start."""

    name: str
    layers: int
    operations: float
    later_operations: float  # of the stages to come
    speed: float | None  # operations a second: of an earlier stage, and then of this one
    layer: int = 0  # how many have begun their attention
    _first: tuple[int, float] | None = None  # a layer and its time, which is after compiling
    _latest: float = 0

    def note(self, layer: int, now: float) -> None:
        if (layer := min(layer, self.layers)) <= self.layer:
            return
        if self._first:
            first_layer, then = self._first
            self.speed = (
                (layer - first_layer) / self.layers * self.operations / max(now - then, 1e-6)
            )
        self.layer, self._first, self._latest = layer, self._first or (layer, now), now

    def seconds_left(self, now: float) -> float | None:
        if not self.speed:
            return None
        own = self.operations * (1 - self.layer / self.layers) / self.speed - (now - self._latest)
        return max(own, 0) + self.later_operations / self.speed

    def describe(self, now: float) -> str:
        layer = f", layer {self.layer} of {self.layers}" if self.layer else ""
        left = self.seconds_left(now)
        return self.name + layer + ("" if left is None else f": {in_words(left)} left")


class Progress(NamedTuple):
    stage: str
    share: float  # of the image's work that is done
    words: str


class ImageProgress:
    """One for each engine, which remembers the speed from image to image."""

    def __init__(self, config: Config) -> None:
        self._config, self._speed = config, assumed_speed(config)
        self._current: tuple[Stage, float, int, float] | None = None

    def now(self) -> Progress | None:
        if (current := self._current) is None:
            return None
        stage, began, calls_before, whole = current
        stage.note(native.attention_calls() - calls_before, now := time.monotonic() - began)
        left = stage.operations * (1 - stage.layer / stage.layers) + stage.later_operations
        return Progress(stage.name, 1 - left / whole, stage.describe(now))

    @contextmanager
    def during(self, name: str, grid: tuple[int, int]) -> Iterator[None]:
        """Around the stage `vision` or `prefill`, on a CPU."""
        config, patches = self._config, grid[0] * grid[1]
        vision = vision_operations(config, patches)
        prefill = prefill_operations(config, config.vision.image_tokens(grid))
        if name == "vision":
            stage = Stage(name, config.vision.layers, vision, prefill, self._speed)
        else:
            stage = Stage(name, config.language.layers, prefill, 0, self._speed)
        began, ended = time.monotonic(), threading.Event()
        arguments = stage, patches, native.attention_calls(), ended
        self._current = stage, began, arguments[2], max(vision + prefill, 1)
        if vision + prefill < _LEAST_OPERATIONS:
            try:
                yield
            finally:
                self._current = None
            return
        watcher = threading.Thread(target=_watch, args=arguments, daemon=True)
        watcher.start()
        try:
            yield
            self._speed = (
                stage.speed if stage.layer else stage.operations / (time.monotonic() - began)
            )
        finally:
            self._current = None
            ended.set()
            watcher.join()


def _watch(stage: Stage, patches: int, calls_before: int, ended: threading.Event) -> None:
    began, told, has_judged = time.monotonic(), 0.0, stage.name != "vision"
    has_bar = log.isEnabledFor(logging.INFO) and sys.stderr is not None and sys.stderr.isatty()
    with tqdm(
        total=stage.layers, bar_format="{desc} {bar:20}", leave=False, disable=not has_bar
    ) as bar:
        while not ended.wait(_POLL_SECONDS):
            now = time.monotonic() - began
            stage.note(native.attention_calls() - calls_before, now)
            if not has_judged and (left := stage.seconds_left(now)) is not None:
                has_judged = True
                warn_if_slow(patches, now + left)
            if has_bar:
                bar.desc = stage.describe(now)
                bar.update(stage.layer - bar.n)
            elif now - told >= _LOG_PAUSE:
                log.info("%s", stage.describe(now))
                told = now
