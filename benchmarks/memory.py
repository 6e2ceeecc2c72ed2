"""How memory and compilations grow with the size of images and with their number.

    python -m benchmarks.memory [--model M]

With a full-size model, it also runs an image of 10,000 patches, which takes minutes.
"""

import argparse
import itertools
import json
import logging
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

from benchmarks import seeded, shapes
from benchmarks.compilations import counting_compilations
from benchmarks.process import measure, peak_gb
from benchmarks.tables import print_table
from la_jax import Locator, demo, prompts
from la_jax.config import Backend
from la_jax.formats import Format
from la_jax.ops import native
from la_jax.processing.folders import find_images
from la_jax.runtime import buckets

STAGES = {
    "vision": "encode_image",
    "image": "prefill_image",
    "query": "prefill_query",
    "decode": "decode",
}


def main() -> None:
    parts = {
        "many": many_images,
        "sizes": many_sizes,
        "compiled": compiled_memory,
        "card": small_card,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", type=Path)
    parser.add_argument("--only", nargs="*", choices=parts, default=list(parts))
    args = parser.parse_args()
    logging.getLogger("la_jax").setLevel(logging.ERROR)  # answers are cut short on purpose
    for name in args.only:
        jax.clear_caches()
        parts[name]()
    if args.model:
        large_image(args.model)


def many_images() -> None:
    query = prompts.detect(["red square", "green circle", "blue triangle"])
    paths = itertools.cycle(find_images([demo.SCENES]))
    locator = Locator.load(demo.MODEL)
    answers = locator.ask_many((path, query) for path in paths)
    rows = []
    with counting_compilations() as compiled:
        for done, _ in enumerate(itertools.islice(answers, 2000), 1):
            if done % 400 == 0:
                rows.append([done, int(1000 * peak_gb()), sum(by_stage(compiled).values())])
    print_table(["Images through ask_many", "Peak MB", "Compilations"], rows)


def many_sizes() -> None:
    locator = Locator.load(demo.MODEL, max_patches=25_600)
    waste = []
    with counting_compilations() as compiled:
        for width, height in np.random.default_rng(0).integers(300, 701, (50, 2)).tolist():
            scene = locator.encode(seeded.image(width, height))
            locator.detect(scene, "red square", max_new_tokens=6)
            patches = scene.grid[0] * scene.grid[1]
            waste.append(buckets.patches(patches, 4) / patches - 1)
    counts = by_stage(compiled)
    header = [
        "Images of 300 to 700 pixels",
        *(f"Compilations: {name}" for name in counts),
        "Padding",
    ]
    print_table(header, [[50, *counts.values(), f"{np.mean(waste):.1%}"]])


def by_stage(compiled: list[str]) -> dict[str, int]:
    return {name: compiled.count(f"jit({program})") for name, program in STAGES.items()}


def compiled_memory() -> None:
    backends: list[Backend] = (
        ["reference"] if native.support().obstacle else ["native", "reference"]
    )
    rows = []
    for backend, patches in itertools.product(backends, (1024, 4096, 10_240, 25_600)):
        config = seeded.real_config().with_backend(backend)
        stages = shapes.stages(config, shapes.param_shapes(config, Format.Q8_0), patches)
        sizes = [shapes.working_bytes(*stages[name]) // 10**6 for name in ("vision", "image")]
        rows.append([backend, patches, *sizes])
    print_table(["Back end", "Patches", "Vision, MB", "Prefill with its cache, MB"], rows)


def small_card() -> None:
    config = seeded.real_config().with_backend("bfloat16")
    params = shapes.param_shapes(config, Format.Q4_K, narrowed=True)
    weights = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(params))
    working = [
        shapes.working_bytes(*stage) for stage in shapes.stages(config, params, 1024).values()
    ]
    header = [
        f"Packed q4_k in bfloat16, compiled for {jax.default_backend()}",
        "Weights",
        "All stages' temporaries",
    ]
    print_table(header, [["GB", f"{weights / 1e9:.2f}", f"{sum(working) / 1e9:.2f}"]])


def large_image(model: Path) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for side in 448, 1400:
            seeded.image(side, side).save(image := Path(scratch, "image.png"))
            flags = ["--model", model, "--input", image, "--classes", *seeded.CLASSES]
            run = measure([sys.executable, "-m", "la_jax.detect", *flags, "--max-new-tokens", 42])
            timings = json.loads(run.stdout)["timings"].values()
            rows.append([(side // 14) ** 2, *(f"{x:.1f}" for x in timings), f"{run.peak_gb:.2f}"])
    print_table(["Patches", "Vision, s", "Prefill, s", "Decode, s", "Peak GB"], rows)


if __name__ == "__main__":
    main()
