"""The vision kernels: `exact` against transformers, then `tuned` and bfloat16 against `exact`."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from jax import Array
from numpy.typing import NDArray
from PIL import Image

from benchmarks.accuracy import dinov2
from benchmarks.accuracy.dinov2 import Dinov2, Operation, Pixels
from benchmarks.accuracy.report import EXACT_BOUND, NOISE, Report
from benchmarks.errors import relative_error
from benchmarks.tables import print_table
from la_jax.config import Backend

_BACKENDS: tuple[Backend, ...] = ("native", "bfloat16")
_COLUMNS = ("`tuned`", "our bfloat16", "PyTorch's bfloat16")

# For each stage or operation, and each time that it ran: the error of `tuned`, then of yardsticks.
Errors = dict[str, list[list[float]]]


def measure(report: Report, images: Sequence[Image.Image]) -> None:
    model = Dinov2()
    stages: Errors = defaultdict(list)
    operations: Errors = defaultdict(list)
    worst = np.max([_compare(model, dinov2.pixels_of(p), stages, operations) for p in images])
    report.at_most("The error of `exact` in the vision model", worst, EXACT_BOUND)
    report.paragraph(
        f"{dinov2.NAME} at {dinov2.SIDE}×{dinov2.SIDE}. Photographs: {len(images)}. "
        f"Every layer of `exact` is within {worst:.1e} of transformers'."
    )
    _tabulate(report, "After", stages)
    _tabulate(report, "Operation alone", operations)


def _compare(model: Dinov2, pixels: Pixels, stages: Errors, operations: Errors) -> float:
    """Add this image's errors, and give the largest of `exact` itself."""

    def run_exactly(name: str, operation: Operation) -> Array:
        exact = operation("reference")
        operations[name].append([relative_error(operation(b), exact) for b in _BACKENDS])
        return exact

    def run_on(backend: Backend) -> list[Array]:
        return model.ours(pixels, lambda _, operation: operation(backend))

    exact = model.ours(pixels, run_exactly)
    runs = [*map(run_on, _BACKENDS), model.theirs(pixels, torch.bfloat16)]
    names = ["embedding", *(f"layer {n}" for n in range(1, len(exact) - 1)), "final norm"]
    for name, expected, *results in zip(names, exact, *runs, strict=True):
        stages[name].append([relative_error(result, expected) for result in results])
    return float(np.max(list(map(relative_error, exact, model.theirs(pixels, torch.float32)))))


def _tabulate(report: Report, title: str, errors: Errors) -> None:
    """Mean errors. The bound is on the worst single case, against the better yardstick."""
    rows = []
    for name, cases in errors.items():
        table: NDArray[np.float64] = np.array(cases)
        ratio = np.max(table[:, 0] / table[:, 1:].min(axis=1))
        report.at_most(f"The error of `tuned` over that of bfloat16 ({name})", ratio, NOISE)
        rows.append([name, *(f"{error:.1e}" for error in table.mean(axis=0)), f"{ratio:.2g}"])
    print_table([title, *_COLUMNS[: table.shape[1]], "Worst ratio"], rows)
