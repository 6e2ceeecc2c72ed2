"""Timing the vision tower and the prefill on images of a camera's sizes.

It runs as a script of its own, so that it can time the la_jax of an older checkout too.
"""

import json
import os
import sys
import time
from pathlib import Path

SIZES = ("640x480", "1280x720", "1920x1080")


def time_sizes(
    checkout: Path, model: Path, precision: str, image: Path, sizes: list[str], threads: int
) -> dict[str, float]:
    """Seconds for each size, in a process of its own, after a run that compiles."""
    from benchmarks.process import measure

    arguments = model.resolve(), precision, image.resolve(), *sizes
    command = [sys.executable, Path(__file__).resolve(), checkout.resolve(), threads, *arguments]
    return json.loads(measure(command).stdout)


def _main(checkout: str, threads: str, model: str, precision: str, path: str, *sizes: str) -> None:
    sys.path[0] = checkout
    os.environ["NPROC"] = os.environ["PJRT_NPROC"] = threads
    from PIL import Image

    from la_jax import Locator

    locator = Locator.load(model, precision=precision, device="cpu")  # type: ignore[arg-type]
    image, seconds = Image.open(path), {}
    for size in sizes:
        width, height = map(int, size.split("x"))
        locator.encode(image.resize((width, height)))
        began = time.perf_counter()
        locator.encode(image.resize((width, height)))
        seconds[size] = time.perf_counter() - began
    print(json.dumps(seconds))


if __name__ == "__main__":
    _main(*sys.argv[1:])
