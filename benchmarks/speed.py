"""Time the standard job and larger photographs, in turns with any peers that are given.

    python -m benchmarks.speed
    python -m benchmarks.speed --model q8_0.gguf q4_k.gguf --image cats.png --peer PROGRAM
    python -m benchmarks.speed --llama-bench PROGRAM --baseline OLDER_CHECKOUT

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

from benchmarks import limits, llama_bench, photographs, seeded, speed_report
from benchmarks.answers import COCO
from benchmarks.peer import run_peer
from benchmarks.process import Measured, measure
from la_jax import Locator, Result, prompts
from la_jax.config import Precision
from la_jax.conversion import convert
from la_jax.formats import Format
from la_jax.ops import native
from la_jax.processing import chat
from la_jax.processing.patches import resized_size
from la_jax.runtime import progress
from la_jax.runtime.settings import limit_threads

PRECISIONS: tuple[Precision, ...] = ("tuned", "int8")
QUERY = prompts.detect(seeded.CLASSES)
STANDARD: list[object] = ["--prompt", QUERY]


@dataclass(frozen=True)
class Job:
    model: Path
    image: Path
    threads: int
    budgets: dict[str, int]
    peer: Path | None
    llama_bench: Path | None
    scratch: Path

    def command(self, program: list[object], asking: list[object], image: Path) -> list[object]:
        """The two programs take the same flags."""
        inputs = ["--model", self.model, "--input", image, *asking]
        return [*program, *inputs, "--mode", "hybrid", "--threads", self.threads]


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
    parser.add_argument("--llama-bench", type=Path, help="ik_llama.cpp's program of that name")
    parser.add_argument("--sizes", nargs="*", default=photographs.SIZES, metavar="WxH")
    parser.add_argument("--baseline", type=Path, help="another checkout, to time on --sizes too")
    parser.add_argument(
        "--alone", nargs="+", type=Path, default=[], help="models without the peers"
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--threads", type=int, default=progress.cores())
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
            peer, ik = (args.peer, args.llama_bench) if model in args.model else (None, None)
            with tempfile.TemporaryDirectory() as own:
                job = Job(model, args.image, args.threads, budgets, peer, ik, Path(own))
                found = time_job(job, args.runs)
                found["tuned"] |= peaks_with_many_classes(job)
            for precision, seconds in time_photographs(job, args.sizes, args.baseline).items():
                figures[f"{model.stem}, {precision}"] = found[precision] | seconds
    speed_report.print_report(figures, args.sizes)
    if args.plot:
        speed_report.plot(figures, args.plot)


def time_job(job: Job, runs: int) -> dict[Precision, dict[str, float]]:
    """Medians over runs, each of which times everything once."""
    locators = {each: Locator.load(job.model, None, each, device="cpu") for each in PRECISIONS}
    samples: dict[Precision, dict[str, list[float]]] = {}
    for precision, locator in locators.items():
        print(f"{job.model}: {locator.backend}", file=sys.stderr)
        samples[precision] = defaultdict(list, cold=[run_command(job, precision).seconds])
    answers = {p: {mode: ask(job, locators[p], mode) for mode in job.budgets} for p in PRECISIONS}
    language_model = job.scratch / "language.gguf"
    if job.llama_bench:
        llama_bench.write_language_model(job.model, language_model)
        os.sync()  # or the writing goes on beside the timings
    for _ in range(runs):
        ours = {}
        theirs: dict[str, float] = {}
        for precision, locator in locators.items():
            ours[precision] = time_warm(job, locator)
            seconds, peak, _ = run_command(job, precision)
            beyond = seconds - ours[precision]["hybrid"]
            ours[precision] |= {"process": seconds, "start-up": beyond, "peak": peak}
        if job.llama_bench:
            tokens = round(ours["int8"]["tokens"])
            theirs |= llama_bench.time_llama_bench(
                job.llama_bench, language_model, job.threads, tokens
            )
        if job.peer:
            theirs |= time_peer(job, locators["tuned"], list(answers.values()))
        for precision, figures in ours.items():
            for name, value in (figures | theirs).items():
                samples[precision][name].append(value)
    return {p: {name: median(each) for name, each in samples[p].items()} for p in PRECISIONS}


def peaks_with_many_classes(job: Job) -> dict[str, float]:
    """We ask in groups, and our first run compiles. The peer has one question for all."""
    ours = [run_command(job, "tuned", ["--classes", *COCO]) for _ in range(2)]
    peaks = {"peak of many": ours[-1].peak_gb}
    if job.peer:
        theirs = job.command([job.peer, "detect"], ["--prompt", prompts.detect(COCO)], job.image)
        peaks["peer peak of many"] = measure(theirs).peak_gb
    return peaks


def time_photographs(
    job: Job, sizes: list[str], baseline: Path | None
) -> dict[Precision, dict[str, float]]:
    def of(checkout: Path | None, precision: Precision) -> dict[str, float]:
        if not (checkout and sizes):
            return {}
        return photographs.time_sizes(checkout, job.model, precision, job.image, sizes, job.threads)

    def both(precision: Precision) -> dict[str, float]:
        older = {f"baseline {size}": seconds for size, seconds in of(baseline, precision).items()}
        return of(Path(__file__).parent.parent, precision) | older

    return {precision: both(precision) for precision in PRECISIONS}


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
    figures["slow decode"] = results["slow"].timings["decode"]
    figures["step"] = results["slow"].timings["decode"] / results["slow"].steps

    config, bandwidth, rate = locator.config, limits.bandwidth(job.threads), limits.float32_rate()
    width, height = resized_size(*results["slow"].size, config.vision)
    patches = width * height // config.vision.patch_size**2
    tokens = len(chat.prefix_ids(locator.tokenizer, patches // config.vision.merge_size**2))
    tokens += len(chat.query_ids(locator.tokenizer, QUERY))
    integer_rate = rate * 32 / native.BITS.get(config.language.backend, 32)  # more to a register
    return figures | {
        "tokens": tokens,
        "bandwidth": bandwidth / 1e9,
        "float32": rate / 1e9,
        "vision share": progress.vision_operations(config, patches)
        / figures["vision"]
        / integer_rate,
        "prefill share": progress.prefill_operations(config, tokens)
        / figures["prefill"]
        / integer_rate,
        "step share": limits.step_bytes(locator.params) / figures["step"] / bandwidth,
    }


def run_command(job: Job, precision: Precision, asking: list[object] = STANDARD) -> Measured:
    """The first for each precision finds no compiled programs."""
    command = job.command([sys.executable, "-m", "la_jax.detect"], asking, job.image)
    command += ["--device", "cpu", "--precision", precision]
    # JAX's own setting, so that only compiled programs are forgotten and not a kernel build.
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(job.scratch / precision),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.02",
    }
    return measure([*command, "--max-new-tokens", job.budgets["hybrid"]], environment)


def time_peer(job: Job, locator: Locator, answers: list[dict[str, Result]]) -> dict[str, float]:
    run = run_peer(partial(job.command, [job.peer, "detect"], STANDARD), job.image)
    for each in answers:
        check_same_boxes(locator, each["hybrid"], run.detections)
    seconds, peak, _ = run.whole
    times = {"peer hybrid": run.warm_seconds, "peer load": seconds - run.warm_seconds}
    return times | {"peer process": seconds, "peer peak": peak}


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
