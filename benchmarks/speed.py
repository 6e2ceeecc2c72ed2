"""Time the standard job, in turns with locate-anything.cpp if its program is given.

    python -m benchmarks.speed
    python -m benchmarks.speed --model q8_0.gguf q4_k.gguf --image cats.png --peer PROGRAM

With no model, seeded weights of the real size are written to a temporary folder (6.3 GB).
"""

import argparse
import os
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks import limits, seeded, speed_report
from benchmarks.peer import run_peer
from benchmarks.process import measure
from la_jax import Locator, Result, prompts
from la_jax.conversion import convert
from la_jax.formats import Format
from la_jax.processing import chat
from la_jax.processing.patches import resized_size
from la_jax.runtime import estimates
from la_jax.runtime.settings import limit_threads

QUERY = prompts.detect(seeded.CLASSES)


@dataclass(frozen=True)
class Job:
    model: Path
    image: Path
    threads: int
    budgets: dict[str, int]
    peer: Path | None

    def command(self, program: list[object], mode: str, image: Path) -> list[object]:
        """The two programs take the same flags."""
        inputs = ["--model", self.model, "--input", image, "--prompt", QUERY]
        return [*program, *inputs, "--mode", mode, "--threads", self.threads]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", nargs="+", type=Path, default=[])
    parser.add_argument(
        "--type", default="q8_0", choices=["q8_0", "q6_k", "q5_k", "q4_k"], help="of seeded weights"
    )
    parser.add_argument("--image", type=Path, help="default: a synthetic one of 448x448")
    parser.add_argument("--peer", type=Path, help="locate-anything.cpp's program")
    parser.add_argument("--alone", nargs="+", type=Path, default=[], help="models without the peer")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--threads", type=int, default=estimates.cores())
    parser.add_argument("--plot", type=Path, help="also draw the result to this file")
    args = parser.parse_args()
    if args.peer and not args.model:
        parser.error("--peer needs --model: the peer's answer to noise has no fixed length")
    limit_threads(args.threads)

    with tempfile.TemporaryDirectory() as scratch:
        budgets: dict[str, int] = {"hybrid": 64, "slow": 64}
        if not args.model:
            args.model, budgets = [Path(scratch, f"seeded-{args.type}.gguf")], seeded.BUDGETS
            convert(seeded.checkpoint(Format[args.type.upper()]), args.model[0], args.type)
        if not args.image:
            seeded.image().save(image := Path(scratch, "synthetic.png"))
            args.image = image
        figures = {}
        for model in *args.model, *args.alone:
            peer = args.peer if model in args.model else None
            job = Job(model, args.image, args.threads, budgets, peer)
            figures[model.stem] = time_job(job, args.runs)
    speed_report.print_report(figures)
    if args.plot:
        speed_report.plot(figures, args.plot)


def time_job(job: Job, runs: int) -> dict[str, float]:
    """Medians over runs, each of which times everything once."""
    locator = Locator.load(job.model, device="cpu")
    print(f"{job.model}: {locator.backend}", file=sys.stderr)
    answers = {mode: ask(job, locator, mode) for mode in job.budgets}
    samples = defaultdict(list)
    for _ in range(runs):
        figures = time_warm(job, locator) | time_processes(job)
        if job.peer:
            figures |= time_peer(job, locator, answers)
        for name, value in figures.items():
            samples[name].append(value)
    return {name: median(values) for name, values in samples.items()}


def ask(job: Job, locator: Locator, mode: str) -> Result:
    return locator.ask(job.image, QUERY, mode=mode, max_new_tokens=job.budgets[mode])


def time_warm(job: Job, locator: Locator) -> dict[str, float]:
    load = limits.least_seconds(lambda: Locator.load(job.model, device="cpu"), tries=1)
    figures, results = {"load": load}, {}
    for mode in job.budgets:
        began = time.perf_counter()
        results[mode] = ask(job, locator, mode)
        figures[mode], figures[f"{mode} steps"] = time.perf_counter() - began, results[mode].steps
    figures |= results["hybrid"].timings
    figures["step"] = results["slow"].timings["decode"] / results["slow"].steps

    config, bandwidth, rate = locator.config, limits.bandwidth(job.threads), limits.float32_rate()
    width, height = resized_size(*results["slow"].size, config.vision)
    patches = width * height // config.vision.patch_size**2
    tokens = len(chat.prefix_ids(locator.tokenizer, patches // config.vision.merge_size**2))
    tokens += len(chat.query_ids(locator.tokenizer, QUERY))
    integer_rate = 2 * rate  # a register holds twice as many int16 as float32
    return figures | {
        "bandwidth": bandwidth / 1e9,
        "float32": rate / 1e9,
        "vision share": estimates.vision_operations(config, patches)
        / figures["vision"]
        / integer_rate,
        "prefill share": estimates.prefill_operations(config, tokens)
        / figures["prefill"]
        / integer_rate,
        "step share": limits.step_bytes(locator.params) / figures["step"] / bandwidth,
    }


def time_processes(job: Job) -> dict[str, float]:
    command = job.command([sys.executable, "-m", "la_jax.detect"], "hybrid", job.image)
    command += ["--device", "cpu", "--max-new-tokens", job.budgets["hybrid"]]
    with tempfile.TemporaryDirectory() as cache:
        # JAX's own setting, so that only compiled programs are forgotten and not a kernel build.
        environment = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": cache,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
        }
        cold, warm = measure(command, environment), measure(command, environment)
    return {"cold": cold.seconds, "process": warm.seconds, "peak": max(cold.peak_gb, warm.peak_gb)}


def time_peer(job: Job, locator: Locator, answers: dict[str, Result]) -> dict[str, float]:
    """`hybrid` goes second, when the peer loads fastest: it gets the memory that `slow` freed."""
    figures = {}
    for mode in "slow", "hybrid":
        run = run_peer(partial(job.command, [job.peer, "detect"], mode), job.image)
        check_same_boxes(locator, answers[mode], run.detections)
        figures[f"peer {mode}"] = run.warm_seconds
    seconds, peak, _ = run.whole
    load = seconds - run.warm_seconds
    return figures | {"peer load": load, "peer process": seconds, "peer peak": peak}


def check_same_boxes(locator: Locator, ours: Result, found: list[dict[str, Any]]) -> None:
    # The peer reports pixels of the resized image.
    scale = np.tile(np.divide(ours.size, resized_size(*ours.size, locator.config.vision)), 2)
    boxes = np.reshape([each["box"] for each in found], (-1, 4)) * scale
    if [each["label"] for each in found] != ours.labels or not np.allclose(
        boxes, ours.xyxy, atol=2
    ):
        raise SystemExit(
            f"The two disagree, so their times are not comparable: {found}, {ours.answer}"
        )


if __name__ == "__main__":
    main()
