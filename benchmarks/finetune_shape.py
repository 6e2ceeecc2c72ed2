"""Teach the demo model a shape that it has never seen, and see what it forgets.

    python -m benchmarks.finetune_shape [--model demo tests/data/small/gguf/small-q4_k.gguf]

Ends with status 1 if a model misses a target.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.process import measure
from benchmarks.tables import print_table
from la_jax import Locator
from la_jax.data.shapes import NEW_SHAPE
from la_jax.evaluation import Dataset, evaluate, read_dataset
from la_jax.training import draw_shapes

FLAGS = "--rank 32 --learning-rate 1.5e-3 --batch-size 4 --classes-per-query 2 --absent-classes 1"
MODELS = "demo", str(Path(__file__).parent.parent / "tests/data/small/gguf/small-q4_k.gguf")


class Skill(NamedTuple):
    """AP50, in `hybrid`, with every class asked for."""

    new: float
    old: float  # the mean of the four, beside the new shape
    old_at_home: float  # the same on the demo's own scenes, which lack it


def ap50(locator: Locator, dataset: Dataset) -> dict[str, float]:
    scored = evaluate(locator, dataset, ask_for="all", classes_per_query=1, max_new_tokens=64)
    return {name: row["coco"]["AP50"] for name, row in scored.metrics["classes"].items()}


def skill(model: str | Path, held_out: Dataset) -> Skill:
    locator = Locator.load(model)
    drawn, at_home = ap50(locator, held_out), ap50(locator, read_dataset("demo"))
    new = drawn.pop(NEW_SHAPE)
    return Skill(new, *(float(np.mean(list(each.values()))) for each in (drawn, at_home)))


def keeps_the_old(before: Skill, after: Skill) -> bool:
    return max(before.old - after.old, before.old_at_home - after.old_at_home) < 0.1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=MODELS)
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    rows, met = [], True
    with tempfile.TemporaryDirectory() as name:
        annotations = draw_shapes(Path(name, "training"), 1000)
        held_out = read_dataset(draw_shapes(Path(name, "held-out"), 100, seed=2))
        for number, model in enumerate(args.model):
            run = Path(name, f"run-{number}")
            command = [sys.executable, "-m", "la_jax.finetune", "--model", model, *FLAGS.split()]
            command += ["--annotations", annotations, "--output", run, "--steps", args.steps]
            seconds = measure(command).seconds
            before, after = skill(model, held_out), skill(run, held_out)
            changes = (f"{old:.2f} to {new:.2f}" for old, new in zip(before, after, strict=True))
            rows.append([Path(model).name, f"{seconds:.0f}", *changes])
            learnt = before.new < 0.2 and after.new > 0.7
            met &= learnt and keeps_the_old(before, after) and seconds <= 600
    print_table(["Base", "Seconds", "New shape", "Old classes", "Old, on the demo's scenes"], rows)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
