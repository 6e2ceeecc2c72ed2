"""Markdown on stdout, and a list of the bounds that did not hold."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

NOISE = 1.1  # `tuned` may err this many times as much as its yardstick
EXACT_BOUND = 2e-5  # between two float32 implementations


@dataclass
class Report:
    failures: list[str] = field(default_factory=list)

    def paragraph(self, text: str) -> None:
        print(text, end="\n\n", flush=True)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
        self.paragraph("\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]))

    def at_most(self, what: str, value: float, bound: float) -> None:
        if not value <= bound:  # NaN fails too
            self.failures.append(f"{what} is {value:.2g}, above its bound of {bound:.2g}.")


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    actual, expected = np.asarray(actual), np.asarray(expected)
    squares = np.square(actual - expected).sum(dtype=np.float64)
    return float(np.sqrt(squares / np.square(expected).sum(dtype=np.float64)))
