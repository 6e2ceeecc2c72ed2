"""What `explain` costs beside `ask`, in time and in peak memory.

python -m benchmarks.explain_cost --model model-q8_0.gguf --image cats_448.png
python -m benchmarks.explain_cost --model model-q8_0.gguf --image cats_448.png --vision-side 896

Each job runs in a process of its own, so that the peaks are its own.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

from benchmarks.process import peak_gb
from la_jax import Locator, prompts
from la_jax.processing.images import read_image


def measure(job: str, args: argparse.Namespace) -> str:
    locator, image = Locator.load(args.model), read_image(args.image)
    prompt = prompts.detect(args.classes)

    def every_map() -> None:
        explanation = locator.explain(image, prompt)
        for box in range(len(explanation.result.xyxy)):
            explanation.heatmap(box)

    def vision_views() -> str:
        large = image.resize((args.vision_side, args.vision_side))
        explanation = locator.explain(large, prompt, max_new_tokens=6)
        vision, before = explanation.vision, peak_gb()
        views: dict[str, Callable[[], object]] = {
            "token's map": explanation.token(0).heatmap,
            "patch's maps": lambda: vision.maps((0, 0)),
            "rollout": lambda: vision.rollout((0, 0)),
            "distances": vision.distances,
        }
        times = ", ".join(f"{name} {_seconds(view):.1f} s" for name, view in views.items())
        return f"{vision}: {times}; peak {before:.2f} GB before and {peak_gb():.2f} after"

    if job == "vision":
        return vision_views()
    work = {
        "ask": lambda: locator.ask(image, prompt),
        "explain": lambda: locator.explain(image, prompt),
        "explain, and every box's map": every_map,
    }[job]
    work()  # compiles
    best = min(_seconds(work) for _ in range(args.repeats))
    return f"{job:30} {best:5.2f} s, peak {peak_gb():.2f} GB"


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", required=True)
    parser.add_argument("--image", required=True)
    parser.add_argument("--classes", nargs="+", default=["cat", "remote"])
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument(
        "--vision-side", type=int, help="time the tower's views at this size instead"
    )
    args = parser.parse_args()
    jobs = ["vision"] if args.vision_side else ["ask", "explain", "explain, and every box's map"]
    for job in jobs:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(measure, job, args).result(), flush=True)


if __name__ == "__main__":
    main()
