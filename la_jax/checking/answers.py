"""Whole answers, through the programs that users run: their speed, and boxes that are known."""

import hashlib
from typing import NamedTuple

import numpy as np
from PIL import Image

from la_jax import demo
from la_jax.checking.report import Finding, weight_formats
from la_jax.config import Config
from la_jax.formats import FLOAT_TYPES, Format
from la_jax.locator import Locator
from la_jax.processing.patches import resized_size
from la_jax.result import Result

BUDGET = 42  # tokens: room for the known answers, and an end to a broken model's


class Known(NamedTuple):
    """What a model answers to a detect query. Coordinates are in thousandths of a side."""

    classes: list[str]
    boxes: list[tuple[str, tuple[int, int, int, int]]]


# From the official code, on the demo's sample image.
DEMO = Known(
    ["red square", "green circle"],
    [("red square", (0, 400, 400, 800)), ("green circle", (500, 100, 800, 500))],
)
# As jacobsparts/locate-anything-rs reports them for q8_0 in `slow`, converted from pixels.
PUBLISHED = Known(
    ["cat", "remote"],
    [
        ("cat", (7, 113, 495, 990)),
        ("cat", (540, 52, 998, 775)),
        ("remote", (62, 154, 274, 245)),
        ("remote", (521, 160, 578, 389)),
    ],
)
PUBLISHED_TOLERANCE = 2  # for that conversion
_OTHER_TOLERANCE = 20  # nothing is published for other weights, or for 8-bit and bfloat16 products
_CATS_PIXELS = "cef893aeba2d9a24d138bccbabb7e92f97f497bb9d6332d14a4b3702d786f23e"


def is_cats(image: Image.Image) -> bool:
    return hashlib.sha256(image.tobytes()).hexdigest() == _CATS_PIXELS


def speed(locator: Locator, image: Image.Image, classes: list[str]) -> Finding:
    """Each is run twice, because the first time compiles."""

    def step(mode: str) -> str:
        _, result = (
            locator.detect(scene, classes, mode=mode, max_new_tokens=BUDGET) for _ in range(2)
        )
        return _duration(result.timings["decode"] / result.steps)

    _, scene = (locator.encode(image) for _ in range(2))
    # One sum, because the two overlap: the prefill is started while the tower runs.
    encoding = _duration(scene.timings["vision"] + scene.timings["prefill"])
    return Finding(
        "timed",
        f"{np.prod(scene.grid)} patches: vision and prefill {encoding}; "
        f"a step {step('slow')} in slow, {step('hybrid')} in hybrid",
    )


def demo_boxes(locator: Locator) -> Finding:
    """`locator` holds the demo model."""
    scene = locator.encode(demo.SAMPLE)
    for mode in "slow", "hybrid":
        result = locator.detect(scene, DEMO.classes, mode=mode, max_new_tokens=BUDGET)
        if (finding := compare_boxes(result, DEMO, 0)).verdict == "FAILED":
            return finding._replace(text=f"in {mode}, {finding.text}")
    return Finding("ok", "right in slow and hybrid")


def published_boxes(locator: Locator, image: Image.Image) -> Finding:
    ours, real = locator.config.language, Config.locate_anything_3b().language
    if (ours.layers, ours.width) != (real.layers, real.width):
        return Finding("skipped", "they are for LocateAnything-3B")
    if not is_cats(image):
        return Finding("skipped", "give --image parity_image.png, from locate-anything.cpp's tests")
    if resized_size(*image.size, locator.config.vision) != image.size:
        return Finding("skipped", "the image is shrunk: leave out --max-patches and --max-side")
    result = locator.detect(image, PUBLISHED.classes, mode="slow", max_new_tokens=BUDGET)
    tolerance = PUBLISHED_TOLERANCE if _runs_as_published(locator) else _OTHER_TOLERANCE
    return compare_boxes(result, PUBLISHED, tolerance)


def compare_boxes(result: Result, known: Known, tolerance: int) -> Finding:
    labels, boxes = zip(*known.boxes, strict=True)
    if result.labels != list(labels):
        return Finding("FAILED", f"expected {', '.join(labels)}, but got {result.answer!r}")
    distance = np.abs((result.xyxy / np.tile(result.size, 2) * 1000).round() - boxes).max()
    text = f"off by {distance:g} thousandths, bound {tolerance}"
    holds = distance <= tolerance
    return Finding.of(holds, text if holds else f"{text}: {result.answer}")


def _runs_as_published(locator: Locator) -> bool:
    backends = {locator.config.vision.backend, locator.config.language.backend}
    is_q8_0 = weight_formats(locator) - FLOAT_TYPES.keys() == {Format.Q8_0}
    return is_q8_0 and backends <= {"reference", "native"}


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
