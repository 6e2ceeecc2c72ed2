"""Timing locate-anything.cpp, which reports no times of its own.

It opens the image as soon as the model is loaded, so a named pipe in the image's place shows
when that is. Subtracting the time of its `info` command is unsound: one load can take three times
as long as the next.
"""

import json
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.process import Measured, measure


class PeerRun(NamedTuple):
    whole: Measured
    warm_seconds: float  # from opening the image to writing the result
    detections: list[dict[str, Any]]


def run_peer(command: Callable[[Path], Sequence[object]], image: Path) -> PeerRun:
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as feeder:
        pipe, output = Path(scratch, image.name), Path(scratch, "found.json")
        os.mkfifo(pipe)
        opened = feeder.submit(_feed, pipe, image.read_bytes())
        try:
            whole = measure([*command(pipe), "--output", output])
        finally:
            os.close(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK))  # frees the feeder after a failure
        warm = output.stat().st_mtime - opened.result()
        return PeerRun(whole, warm, json.loads(output.read_text("utf-8"))["detections"])


def _feed(pipe: Path, content: bytes) -> float:
    with pipe.open("wb") as writer:  # waits for the reader
        opened = time.time()
        writer.write(content)
    return opened
