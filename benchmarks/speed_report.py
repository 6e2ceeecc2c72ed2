"""The tables and the plot of `benchmarks.speed`."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.tables import print_table

Figures = dict[str, dict[str, float]]  # by model and precision, then by name

# A row's title, our figure, and that of locate-anything.cpp or ik_llama.cpp.
_ROWS = [
    ("load, s", "load", "peer load"),
    ("vision, s", "vision", ""),
    ("prefill, s", "prefill", "ik prefill"),
    ("decode in `hybrid`, s", "decode", ""),
    ("decode in `slow`, s", "slow decode", ""),
    ("single-token step, s", "step", "ik step"),
    ("warm job in `hybrid`, s", "hybrid", "peer hybrid"),
    ("warm job in `slow`, s", "slow", ""),
    ("whole process, warm compilation cache, s", "process", "peer process"),
    ("of which beyond the warm job, s", "start-up", ""),
    ("whole process, cold cache, s", "cold", "peer process"),
    ("peak memory, GB", "peak", "peer peak"),
    ("peak memory with 80 classes, GB", "peak of many", "peer peak of many"),
]
_LIMITS = [
    ("float32 matmul, GFLOP/s", "float32", "{:.0f}"),
    ("memory bandwidth, GB/s", "bandwidth", "{:.1f}"),
    ("vision, share of the integer limit", "vision share", "{:.0%}"),
    ("prefill, likewise", "prefill share", "{:.0%}"),
    ("single-token step, share of the bandwidth", "step share", "{:.0%}"),
    ("steps in `hybrid`", "hybrid steps", "{:.0f}"),
    ("steps in `slow`", "slow steps", "{:.0f}"),
]


def print_report(figures: Figures, sizes: Sequence[str]) -> None:
    def cell(model: dict[str, float], ours: str, theirs: str) -> str:
        if theirs not in model:
            return f"{model[ours]:.3g}" if ours in model else ""
        return f"{model[ours]:.3g} / {model[theirs]:.3g} ({model[theirs] / model[ours]:.2f}×)"

    models = figures.values()
    print_table(
        ["la_jax / peer (ratio)", *figures],
        ([title, *(cell(model, *names) for model in models)] for title, *names in _ROWS),
    )
    if sizes:
        print_table(
            ["Vision and prefill, s: la_jax / baseline (ratio)", *figures],
            (
                [size, *(cell(model, size, f"baseline {size}") for model in models)]
                for size in sizes
            ),
        )
    print_table(
        ["Against the machine's limits", *figures],
        ([title, *(form.format(m[name]) for m in models)] for title, name, form in _LIMITS),
    )


def plot(figures: Figures, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 1.2 + 0.55 * len(figures)), layout="constrained")
    axes, models = figure.subplots(), list(figures.values())
    rows, left = [row - 0.2 for row in range(len(models))], [0.0] * len(models)
    for stage, colour in ("vision", "#1b6ca8"), ("prefill", "#4fa3d9"), ("decode", "#f2a541"):
        widths = [model[stage] for model in models]
        bars = axes.barh(rows, widths, 0.38, left, color=colour, label=f"la_jax: {stage}")
        left = [start + width for start, width in zip(left, widths, strict=True)]
    axes.bar_label(bars, [f"{model['hybrid']:.1f}" for model in models], padding=3)
    if peers := {row + 0.2: m["peer hybrid"] for row, m in enumerate(models) if "peer hybrid" in m}:
        bars = axes.barh(
            [*peers], [*peers.values()], 0.38, color="0.7", label="locate-anything.cpp"
        )
        axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set_yticks(range(len(models)), figures)
    axes.set_xlabel("seconds for the standard job in hybrid, model loaded")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
