"""The matplotlib figures. Maps are drawn in the original image's pixels."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from PIL import Image

from la_jax.errors import OptionError
from la_jax.explain import scale
from la_jax.explain.activations import LayerMatch
from la_jax.explain.steps import Step
from la_jax.explain.style import (
    FAINT,
    INK,
    LINE_COLOURS,
    MARK,
    PART_COLOURS,
    RULE,
    STEP_COLOURS,
    Sheet,
    backdrop,
    glow,
    plain,
    scale_bar,
    tidy,
)
from la_jax.files import atomic

_MOST_STEPS = 40


class Panel(NamedTuple):
    title: str
    heat: np.ndarray
    place: np.ndarray | None  # a box or a point to mark, in pixels
    shares: Mapping[str, float] | None = None


def overlays(
    image: Image.Image, panels: Sequence[Panel], across: int = 4, note: str = ""
) -> Figure:
    down = math.ceil(len(panels) / across)
    across = math.ceil(len(panels) / down)
    width, height = _fitted(image, min(10.5 / across, 4.2))
    has_shares = panels[0].shares is not None
    size = across * (max(width, 1.9) + 0.1), down * (height + 0.5 + 0.35 * has_shares)
    figure = _sheet_with_key(max(size[0], 4.6), size[1] + 0.3 * bool(note), has_shares)
    dimmed = backdrop(image, round(200 * max(width, height)))
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, number)
        extent = (0, image.width, image.height, 0)
        axes.imshow(dimmed, extent=extent)
        axes.imshow(glow(panel.heat, dimmed.size), extent=extent)
        _mark(axes, [panel.place], 1.6)
        axes.set_title("", fontsize=10, color=INK).set(
            **plain(panel.title, int(11 * max(width, 1.9)))
        )
        axes.set_axis_off()
        lines, drop = [scale.peak(panel.heat)], 0.05
        if panel.shares is not None:
            _share_bar(axes.inset_axes((0, -0.15 / height, 1, 0.1 / height)), panel.shares)
            lines.insert(0, f"{panel.shares['picture']:.0%} of attention on image")
            drop = 0.2
        caption: dict[str, Any] = {"ha": "center", "va": "top", "fontsize": 8, "color": INK}
        axes.text(0.5, -drop / height, "\n".join(lines), transform=axes.transAxes, **caption)
    if note:
        figure.suptitle(note, fontsize=9, color=FAINT)
    return figure


def head_grid(image: Image.Image, maps: np.ndarray, place: np.ndarray | None, title: str) -> Figure:
    """One mosaic, since the real model's 576 axes would take a minute to draw."""
    layers, heads, down, across = maps.shape
    inches = _fitted(image, min(9.6 / heads, 1.4))
    width, height = (
        max(round(100 * side), cells) for side, cells in zip(inches, (across, down), strict=True)
    )
    dimmed = backdrop(image, 400).resize((width, height)).convert("RGBA")
    shares = maps.sum(axis=(2, 3))
    bar = 0 if np.allclose(shares, 1, atol=1e-3) else 4  # the tower sees nothing but the image
    step = np.array([width + 4, height + bar + 6])
    mosaic = Image.new("RGBA", (heads * step[0], layers * step[1]), "white")
    places = []
    for layer, head in np.ndindex(layers, heads):
        x, y = corner = (step * (head, layer)).tolist()
        heat = glow(maps[layer, head], dimmed.size, smooth=False)
        mosaic.paste(Image.alpha_composite(dimmed, heat), (x, y))
        for colour, share in (RULE, 1), (PART_COLOURS["picture"], shares[layer, head]):
            mosaic.paste(
                colour, (x, y + height + 1, x + round(width * float(share)), y + height + 1 + bar)
            )
        if place is not None:
            places.append(place.reshape(-1, 2) / image.size * dimmed.size + corner)

    figure = _sheet_with_key(max(mosaic.width / 100, 4) + 0.7, mosaic.height / 100 + 1, False)
    axes = figure.add_subplot()
    axes.imshow(mosaic, extent=(0, mosaic.width, mosaic.height, 0))
    _mark(axes, places, 0.7)
    tidy(axes)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    axes.set_xticks(np.arange(heads) * step[0] + width / 2, map(str, range(heads)))
    axes.set_yticks(np.arange(layers) * step[1] + height / 2, map(str, range(layers)))
    axes.set(xlabel="head" + " (the bar is the image's share of its attention)" * bool(bar))
    axes.set(ylabel="layer")
    axes.set_title("", fontsize=10, color=INK).set(**plain(title))
    return figure


def distributions(names: Sequence[str], chances: np.ndarray, title: str) -> Figure:
    figure = Sheet(7.5, 0.62 * len(names) + 0.85)
    figure.suptitle("", fontsize=10, color=INK).set(**plain(title))
    column = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    for axes, name, p in zip(column, names, chances, strict=True):
        best, shown = int(p.argmax()), np.flatnonzero(p > p.max() / 500)
        axes.vlines(shown, 0, p[shown], color=LINE_COLOURS[0], linewidth=2)
        axes.set(xlim=(-8, 1008), ylim=(0, max(1.1 * p.max(), 0.05)), yticks=[])
        tidy(axes)
        axes.spines["left"].set_visible(False)
        axes.set_ylabel("", rotation=0, ha="right", va="center", color=INK, fontsize=10)
        axes.yaxis.label.set(**plain(name, 16))
        said = f"<{best}> {p[best]:.0%}" if p.sum() >= 0.01 else "no coordinate"
        axes.text(1.01, 0.5, said, transform=axes.transAxes, va="center", fontsize=9, color=INK)
    axes.set_xlabel("thousandths of the image's side", fontsize=9, color=FAINT)
    return figure


def steps(taken: Sequence[Step], tokens: Sequence[str], chances: np.ndarray) -> Figure:
    shown = taken[:_MOST_STEPS]
    lines = len(shown) + sum(bool(step.fallback) for step in shown) + (len(shown) < len(taken))
    figure = Sheet(7.5, 0.27 * lines + 0.45)
    axes, line = figure.add_subplot(), 0
    for number, step in enumerate(shown):
        colour = STEP_COLOURS[step.kind]
        axes.text(-0.85, line, str(number), ha="right", va="center", fontsize=8, color=FAINT)
        axes.text(-0.75, line, step.kind, va="center", fontsize=9, color=colour, weight="bold")
        for column, token in enumerate(step.tokens):
            for length, alpha in (0.96, 0.12), (0.96 * chances[token], 0.3):
                axes.barh(line, length, 0.84, left=column, color=to_rgba(colour, alpha))
            label = axes.text(column + 0.48, line, "", ha="center", va="center", fontsize=9)
            label.set(color=INK, **plain(tokens[token], 13))
        if step.fallback:
            line += 1
            label = axes.text(0, line, "", va="center", fontsize=8, color=FAINT)
            label.set(**plain(f"↳ {step.fallback}", 100))
        line += 1
    if len(shown) < len(taken):
        axes.text(0, line, f"… and {len(taken) - len(shown)} more", va="center", color=FAINT)
    axes.set(xlim=(-1.1, 6), ylim=(lines - 0.5, -0.5))
    axes.set_title("The darker part of a token is its probability", fontsize=8, color=FAINT)
    axes.set_axis_off()
    return figure


def distances(mean_distance: np.ndarray) -> Figure:
    layers, heads = mean_distance.shape
    figure = Sheet(min(3 + 0.2 * layers, 8), 2.8)
    axes = figure.add_subplot()
    spread = np.linspace(-0.15, 0.15, heads)
    axes.scatter(np.arange(layers)[:, None] + spread, mean_distance, 18, LINE_COLOURS[0], alpha=0.8)
    axes.set(xlabel="layer (a dot for each head)", ylabel="mean distance, in patches")
    axes.set(xlim=(-0.6, layers - 0.4), ylim=(0, 1.1 * mean_distance.max()))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    tidy(axes)
    return figure


def comparisons(named: Mapping[str, Sequence[LayerMatch]]) -> Figure:
    stages = list(dict.fromkeys(match.name for matches in named.values() for match in matches))
    if not stages:
        raise OptionError("There is nothing to plot: give {name: compare_layers(...)}.")
    figure = Sheet(10, 3.6)
    left, right = figure.subplots(1, 2)
    for number, matches in enumerate(named.values()):
        x = [stages.index(match.name) for match in matches]
        colour = LINE_COLOURS[number % len(LINE_COLOURS)]
        left.plot(x, [match.cosine for match in matches], ".-", color=colour)
        right.plot(x, [match.error or np.nan for match in matches], ".-", color=colour)
    if any(match.error > 0 for matches in named.values() for match in matches):
        right.set_yscale("log")
    left.ticklabel_format(axis="y", useOffset=False)
    ticks = range(0, len(stages), math.ceil(len(stages) / 14))
    for axes, measure in (left, "cosine similarity"), (right, "relative error"):
        axes.set_xticks(
            ticks, [stages[tick] for tick in ticks], rotation=35, ha="right", parse_math=False
        )
        axes.set(ylabel=measure, xlim=(-0.4, len(stages) - 0.6))
        axes.grid(axis="y", color=RULE, linewidth=0.5)
        tidy(axes)
    blank = ["-"] * len(named)
    legend = figure.legend(left.lines, blank, loc="outside upper center", ncols=4, frameon=False)
    for text, name in zip(legend.get_texts(), named, strict=True):
        text.set(fontsize=9, **plain(name))
    return figure


def save(draw: Callable[[], Figure], path: Path) -> None:
    with atomic(path) as draft:
        draw().savefig(draft, format=path.suffix[1:].lower(), dpi=150, bbox_inches="tight")


def _sheet_with_key(width: float, height: float, has_shares: bool) -> Figure:
    """A figure whose foot holds the colour scale, and the key to the bars of shares."""
    foot = 0.6 + 0.3 * has_shares
    figure = Sheet(width, height + foot)
    below = foot / (height + foot)
    figure.set_layout_engine("constrained", rect=(0, below, 1, 1 - below))
    # Not among `figure.axes`, which callers take for the panels.
    bar = Axes(
        figure, (0.5 - 1.6 / width, 0.42 / (height + foot), 3.2 / width, 0.1 / (height + foot))
    )
    scale_bar(bar)
    figure.add_artist(bar)
    if has_shares:
        keys = [
            Patch(color=colour, label=part.replace("picture", "image"))
            for part, colour in PART_COLOURS.items()
        ]
        keys.insert(0, Patch(color="none", label="attention to:"))
        style = {"handlelength": 0.9, "handletextpad": 0.4, "columnspacing": 1, "frameon": False}
        middle = 0.5, 0.72 / (height + foot)
        figure.legend(
            handles=keys, loc="center", bbox_to_anchor=middle, ncols=6, fontsize=8, **style
        )
    return figure


def _fitted(image: Image.Image, side: float) -> tuple[float, float]:
    """Inches for an image that is `side` wide, unless that makes it much taller."""
    scale = min(side / image.width, 1.2 * side / image.height)
    return image.width * scale, max(image.height * scale, 0.05)


def _mark(axes: Axes, places: Sequence[np.ndarray | None], line: float) -> None:
    corners = [place.reshape(-1, 2) for place in places if place is not None]
    boxes = [[a, (b[0], a[1]), b, (a[0], b[1])] for a, b in (c for c in corners if len(c) == 2)]
    outlines = PolyCollection(boxes, facecolors="none", edgecolors=MARK, linewidths=line)
    axes.add_collection(outlines, autolim=False)
    if points := [corner[0] for corner in corners if len(corner) == 1]:
        style: dict[str, Any] = {"mfc": MARK, "mec": INK, "markersize": 4.5 * line, "mew": line / 2}
        axes.plot(*np.transpose(points), "o", scalex=False, scaley=False, **style)


def _share_bar(axes: Axes, shares: Mapping[str, float]) -> None:
    sizes = np.array(list(shares.values()))
    axes.barh(0, sizes, 1, left=sizes.cumsum() - sizes, color=[PART_COLOURS[p] for p in shares])
    axes.set(xlim=(0, 1), ylim=(-0.5, 0.5))
    axes.set_axis_off()
