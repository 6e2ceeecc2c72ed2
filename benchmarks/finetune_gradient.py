"""Check a LoRA step's gradient at full size, against `exact` and against the loss itself.

    python -m benchmarks.finetune_gradient --model standin-q4_k.gguf

Ends with status 1 if the gradient is more than 1% from that of `exact`.
"""

import argparse
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import jax
import numpy as np

from benchmarks.errors import relative_error
from benchmarks.finetune_step import write_set
from benchmarks.tables import print_table
from la_jax.config import Precision
from la_jax.data.images import check_images
from la_jax.loading import open_model
from la_jax.runs.processes import Team
from la_jax.training import Recipe, read_training_set
from la_jax.training.data import Loader
from la_jax.training.sharding import Placement
from la_jax.training.step import Gradient, TrainingState

BOUND = 0.01
RATES = 2e-8, 2e-7, 2e-6, 2e-5


class Problem:
    """The default recipe before its first step, on one example."""

    def __init__(self, model: str, precision: Precision, annotations: Path) -> None:
        base, config, devices = open_model(model, precision=precision, device="cpu")
        recipe, dataset = Recipe(batch_size=1), read_training_set(annotations)
        self.state = TrainingState(base, config, recipe, Placement(devices[:1]))
        loader = Loader(dataset, check_images(dataset), config, base.tokenizer, recipe)
        with closing(loader.steps(0)) as steps:
            self._examples = next(steps)[0]

    def gradient(self) -> Gradient:
        return self.state.gradient(self._examples, Team())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        annotations = write_set(Path(folder))
        exact = Problem(args.model, "exact", annotations).gradient()
        problem = Problem(args.model, "tuned", annotations)
    tuned = problem.gradient()
    errors = {
        path: relative_error(tuned.values[path], wanted)
        for path, wanted in exact.values.items()
        if wanted.any()  # an adapter's first half has no gradient while its second is zero
    }
    error = relative_error(*(_flat(each) for each in (tuned, exact)))
    print(f"The gradient errs by {error:.2%}, and its worst array by {max(errors.values()):.2%}.\n")

    # Adam's first step moves each weight by the learning rate, however small its gradient.
    start, slope, rows = problem.state.trainable, float(np.abs(_flat(tuned)).sum()), []
    for rate in RATES:
        problem.state.trainable = jax.tree.map(
            lambda x, g, rate=rate: x - rate * np.sign(g), start, tuned.values
        )
        rows.append([rate, f"{-rate * slope:+.3f}", f"{problem.gradient().loss - tuned.loss:+.3f}"])
    print(f"The loss is {tuned.loss:.3f}.\n")
    print_table(["Learning rate", "Change that the gradient predicts", "Change"], rows)
    return int(error > BOUND)


def _flat(gradient: Gradient) -> np.ndarray:
    return np.concatenate([np.ravel(each) for each in jax.tree.leaves(gradient.values)])


if __name__ == "__main__":
    sys.exit(main())
