"""The detect command on long jobs, with the demo model: python -m benchmarks.long_jobs"""

import argparse
import contextlib
import io
import itertools
import os
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import av
import numpy as np
from PIL import Image

from benchmarks.process import measure
from la_jax import Locator, detect
from la_jax.data.write import FORMATS

COMMAND = [sys.executable, "-m", "la_jax.detect"]
ASK = ["--model", "demo", "--classes", "red square", "--quiet"]


def scene(number: int) -> np.ndarray:
    pixels, left = np.full((112, 112, 3), 238, np.uint8), 5 + number % 60
    pixels[30:70, left : left + 40] = 220, 35, 35
    return pixels


def outputs(folder: Path) -> list[str]:
    return ["--output", str(folder / "out.jsonl"), "--coco", str(folder / "labels.json")]


def video(folder: Path, frames: int) -> None:
    clip = folder / "clip.mp4"
    with av.open(str(clip), "w") as container:
        stream = container.add_stream("h264", 25, width=112, height=112)
        for number in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene(number))))
        container.mux(stream.encode())
    drawn = folder / "drawn.mp4"
    run = measure([*COMMAND, *ASK, "--input", clip, *outputs(folder), "--annotated", drawn])
    print(f"{frames:,} frames: {run.seconds:.0f} s, a peak of {1000 * run.peak_gb:.0f} MB")


def grow(folder: Path, images: int) -> None:
    """The finished images get one real answer again and again, which saves hours."""
    photos = folder / "photos"
    photos.mkdir()
    Image.fromarray(scene(0)).save(first := photos / "0.png")
    for number in range(1, images):  # what follows its end makes each a file of its own
        (photos / f"{number}.png").write_bytes(first.read_bytes() + b"%d" % number)
    answer = Locator.load("demo").detect(first, ["red square"])

    def ask_groups(_: Locator, groups: Any, *__: Any, **___: Any) -> Any:
        return ((tag, [answer] * len(items)) for tag, items in groups)

    words = [*ASK, "--input", str(photos)]
    datasets = {name: [f"--{name}", str(folder / name)] for name in FORMATS}
    with (
        mock.patch.object(Locator, "ask_groups", ask_groups),
        mock.patch("os.fsync", int),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        detect.main([*words, *itertools.chain(*datasets.values())])

    os.sync()
    Image.fromarray(scene(1)).save(photos / "the-new-one.png")
    for name, flags in datasets.items():
        run = measure([*COMMAND, *words, *flags])
        history = next(folder.glob(f"{name}*.history"), folder / name / "la-jax.history")
        assert "the-new-one" in history.read_text()
        peak = f"a peak of {1000 * run.peak_gb:.0f} MB"
        print(f"One image more in {name} of {images:,}: {run.seconds:.1f} s, {peak}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, nargs="*", default=[1000, 10_000])
    parser.add_argument("--images", type=int, nargs="*", default=[10_000, 100_000])
    args = parser.parse_args()
    for job, sizes in (grow, args.images), (video, args.frames):
        for size in sizes:
            with tempfile.TemporaryDirectory() as folder:
                job(Path(folder), size)


if __name__ == "__main__":
    main()
