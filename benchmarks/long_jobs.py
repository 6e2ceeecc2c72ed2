"""The detect command on long jobs, with the demo model: python -m benchmarks.long_jobs"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import av
import numpy as np
from PIL import Image

from benchmarks.process import measure
from la_jax import Locator, detect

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


def resume(folder: Path, images: int) -> None:
    """The finished images get one real answer again and again, which saves hours."""
    photos = folder / "photos"
    photos.mkdir()
    Image.fromarray(scene(0)).save(first := photos / "0.png")
    for number in range(1, images):
        (photos / f"{number}.png").write_bytes(first.read_bytes())
    words = [*ASK, "--input", str(photos), *outputs(folder)]
    answer = Locator.load("demo").detect(first, ["red square"])

    def ask_groups(_: Locator, groups: Any, *__: Any, **___: Any) -> Any:
        return ((tag, [answer] * len(items)) for tag, items in groups)

    with mock.patch.object(Locator, "ask_groups", ask_groups):
        detect.main(words)

    Image.fromarray(scene(1)).save(photos / "the-new-one.png")
    with next(folder.glob(".out.jsonl.*.journal")).open("rb") as journal:
        journal.seek(0, 2)
        began, added = time.perf_counter(), b""
        with subprocess.Popen([*COMMAND, *words]) as process:
            while b"the-new-one" not in (added := added + journal.read()):
                if process.poll() is not None:
                    raise SystemExit("The new image was never done.")
                time.sleep(0.02)
            done = time.perf_counter() - began
    whole = time.perf_counter() - began
    print(f"After {images:,} images: the next is done in {done:.1f} s, and all in {whole:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, nargs="*", default=[1000, 10_000])
    parser.add_argument("--images", type=int, nargs="*", default=[100_000])
    args = parser.parse_args()
    for job, sizes in (resume, args.images), (video, args.frames):
        for size in sizes:
            with tempfile.TemporaryDirectory() as folder:
                job(Path(folder), size)


if __name__ == "__main__":
    main()
