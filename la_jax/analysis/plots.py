"""The analyses' figures."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from la_jax.config import check_choice
from la_jax.errors import OptionError
from la_jax.explain import figures
from la_jax.explain.indices import checked_layers
from la_jax.explain.style import FAINT, INK, LINE_COLOURS, RULE, Sheet, backdrop, plain, tidy

if TYPE_CHECKING:
    from la_jax.analysis.deletion import Curves
    from la_jax.analysis.heads import HeadRanking
    from la_jax.analysis.lens import CoordinateLens, ImageLens
    from la_jax.analysis.maps import Saliency
    from la_jax.analysis.sweeps import Sweep

_BINS = 50  # of coordinates, since one in 1,001 is thinner than a pixel
_BEST_HEADS = 10
_LENS_LAYERS = 4


def sweep(found: "Sweep") -> Figure:
    figure = Sheet(7, 3)
    axes = figure.add_subplot()
    for number, effect in enumerate(found.effect.T):
        axes.plot(found.layers, effect, **_line(number))
    _legend(axes, found.regions, loc="center left", bbox_to_anchor=(1, 0.5))
    axes.axhline(0, color=RULE, linewidth=0.8, zorder=0)
    # The scale never shrinks to fit, which would make noise look like an effect.
    axes.update_datalim([(found.layers[0], -1 if found.goal is None else 1)])
    axes.autoscale_view()
    if found.goal is None:
        axes.set(ylabel="change in the box's log-probability")
    else:
        axes.set(ylabel="share of the box restored")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="layer")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _finish(axes, found.title, 80)
    return figure


def saliencies(maps: Sequence["Saliency"]) -> Figure:
    gaze = maps[0].gaze
    share = gaze.shares()["picture"]
    panels = [figures.Panel(f"attention: {share:.0%} on image", gaze.heatmap(), gaze.place)]
    for each in maps:  # the sum tells a finding from rounding error, which has its peaks too
        heat = each.heat.clip(min=0)
        panels.append(figures.Panel(f"{each.method}: {heat.sum():.3g} nats", heat, each.gaze.place))
    return figures.overlays(gaze.image, panels)


def curves(found: "Curves") -> Figure:
    figure = Sheet(9, 3.6)
    figure.suptitle("", fontsize=10, color=INK).set(**plain(found.label))
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, lines, areas, verb, better in (
        (left, found.deletion, found.deletion_area, "deleted", "lower"),
        (right, found.insertion, found.insertion_area, "inserted", "higher"),
    ):
        for number, (name, line) in enumerate(lines.items()):
            dotted = {"linestyle": ":", "color": FAINT, "marker": "."}
            axes.plot(found.shares, line, **dotted if name == "random" else _line(number))
        names = [f"{area:.3f} {name}" for name, area in areas.items()]
        _legend(axes, names, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2)
        axes.set(xlabel=f"cells {verb}", xlim=(0, 1), ylim=(-0.02, 1.02))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        _finish(axes, f"A {better} area is better")
    left.set_ylabel("probability of a coordinate")
    return figure


def heads(found: "HeadRanking") -> Figure:
    mean, best = found.inside.mean(axis=0), found.ranking[:_BEST_HEADS]
    figure = Sheet(9, max(3, 0.13 * len(mean) + 1))
    left, right = figure.subplots(1, 2)
    cells = left.imshow(mean, cmap="plasma", vmin=0, vmax=max(mean.max(), 0.25), aspect="auto")
    tidy(figure.colorbar(cells, ax=left, format=PercentFormatter(1, decimals=0)).ax)
    left.set(xlabel="head", ylabel="layer")
    for axis in left.xaxis, left.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True))
    _finish(left, f"Attention inside the box, over {len(found.questions)} questions")
    for place, score in enumerate(best):
        each = found.inside[:, score.layer, score.head]
        right.plot(each, np.full(len(each), place), ".", color=LINE_COLOURS[0], alpha=0.4)
        right.plot(score.inside, place, "|", color=INK, markersize=12)
    right.set_yticks(range(len(best)), [f"layer {s.layer}, head {s.head}" for s in best])
    right.set(xlim=(0, 1), ylim=(len(best) - 0.5, -0.5), xlabel="a dot for each question")
    right.xaxis.set_major_formatter(PercentFormatter(1))
    _finish(right, "The best heads")
    return figure


def coordinate_lens(lens: "CoordinateLens") -> Figure:
    layers, count, _ = lens.distributions.shape
    figure = Sheet(2.3 * count + 1.2, max(2.4, 0.1 * layers + 1.2))
    figure.suptitle("", fontsize=10, color=INK).set(**plain(lens.label))
    binned = np.add.reduceat(lens.distributions, np.arange(0, 1000, 1000 // _BINS), axis=-1)
    row, norm = figure.subplots(1, count, sharey=True, squeeze=False)[0], LogNorm(1e-3, 1)
    for at, axes in enumerate(row):
        extent = 0, 1000, layers - 0.5, -0.5
        shown = binned[:, at].clip(min=1e-3)
        cells = axes.imshow(shown, "plasma", norm, aspect="auto", extent=extent)
        axes.plot(lens.values[at], -0.5, marker=7, color=INK, clip_on=False, scaley=False)
        axes.set(xlabel="thousandths of the side")
        _finish(axes, f"{lens.names[at]} = {lens.values[at]}", pad=9)
    row[0].set_ylabel("after layer")
    row[0].yaxis.set_major_locator(MaxNLocator(integer=True))
    tidy(figure.colorbar(cells, ax=row, label="probability", pad=0.015).ax)
    return figure


def image_lens(lens: "ImageLens", word: str | None, layers: Iterable[int] | None) -> Figure:
    count, down, across = lens.tokens.shape
    if word is not None:
        if not lens.words:
            raise OptionError(f"The lens did not follow {word!r}: give it to image_lens in words.")
        check_choice("word", word, tuple(lens.words))
    spread = np.unique(np.linspace(0, count - 1, _LENS_LAYERS).round().astype(int))
    chosen = spread.tolist() if layers is None else checked_layers(layers, count)
    width = 2.5 if word else min(max(0.55 * across, 2.5), 5.2)  # text needs room
    columns = min(len(chosen), int(10.5 / width))
    rows = math.ceil(len(chosen) / columns)
    height = width * min(lens.image.height / lens.image.width, 2)
    figure, dimmed = Sheet(width * columns + 1, (height + 0.35) * rows), backdrop(lens.image, 500)
    chances, extent = lens.words[word] if word else lens.probabilities, (0, across, down, 0)
    aspect = height / width * across / down
    for number, layer in enumerate(chosen, 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.imshow(dimmed, extent=extent)
        style: dict[str, Any] = {"vmin": 0, "vmax": 1, "extent": extent, "aspect": aspect}
        cells = axes.imshow(chances[layer], "plasma", alpha=0.75 * chances[layer] ** 0.5, **style)
        for y, x in () if word else np.ndindex(down, across):
            colour = INK if chances[layer, y, x] > 0.7 else "white"
            text = axes.text(x + 0.5, y + 0.5, "", ha="center", va="center", color=colour)
            text.set(fontsize=min(72 * width / across / 5, 9), **plain(lens.tokens[layer, y, x], 7))
            text.set_in_layout(False)
        axes.set_axis_off()
        peak = f": {word} up to {chances[layer].max():.1%}" if word else ""
        _finish(axes, f"layer {layer}{peak}")
    tidy(figure.colorbar(cells, ax=figure.axes, label="probability", pad=0.015, shrink=0.7).ax)
    return figure


def _line(number: int) -> dict[str, Any]:
    """Hollow markers of several shapes, so that lines which coincide all show."""
    colour, marker = LINE_COLOURS[number % len(LINE_COLOURS)], "osD^v"[number % 5]
    return {"color": colour, "marker": marker, "markersize": 5, "markerfacecolor": "none"}


def _legend(axes: Axes, names: Sequence[str], **placing: Any) -> None:
    legend = axes.legend(axes.lines, ["-"] * len(names), frameon=False, fontsize=9, **placing)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(**plain(name, 28))


def _finish(axes: Axes, title: str, longest: int = 60, pad: float = 6) -> None:
    axes.set_title("", fontsize=10, color=INK, pad=pad).set(**plain(title, longest))
    tidy(axes)
