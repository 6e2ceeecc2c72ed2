"""Figures as Markdown."""

from collections.abc import Iterable, Sequence


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for cells in header, ["---"] * len(header), *rows:
        print(f"| {' | '.join(map(str, cells))} |")
    print(flush=True)
