"""Maps of what a box depends on, by occlusion and by gradients, and a test that judges any map."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool, Float
from PIL import Image

from la_jax.analysis.probe import Probe, progress
from la_jax.config import Options, check_count
from la_jax.errors import OptionError
from la_jax.explain import Gaze, figures
from la_jax.explain.figures import FAINT, PERCENT, Figure, Panel, line_style, tidy
from la_jax.locator import Locator
from la_jax.processing.images import ImageLike
from la_jax.prompts import Prompt
from la_jax.runtime.requests import AnswerLike
from la_jax.runtime.scene import Scene
from la_jax.runtime.scoring import score_gradient

_WINDOWS_ACROSS = 8  # about the most, unless `side` needs more: each window takes a run
_RANDOM, _RANDOM_ORDERS = "random", 3


@dataclass(frozen=True, eq=False, repr=False)
class Saliency:
    method: str
    heat: Float[np.ndarray, "y x"]  # each cell's part in the box's log-probability, of either sign
    gaze: Gaze  # the attention behind the same box

    def plot(self, *others: "Saliency") -> Figure:
        """The attention map, then the positive part of this map and of any others."""
        gaze, share = self.gaze, self.gaze.shares()["picture"]
        panels = [Panel(f"attention: {share:.0%} on image", gaze.heatmap(), gaze.place)]
        for each in self, *others:  # the sum tells a finding from rounding, which has peaks too
            heat = each.heat.clip(min=0)
            panels.append(Panel(f"{each.method}: {heat.sum():.3g} nats", heat, each.gaze.place))
        return figures.overlays(gaze.image, panels)

    def __repr__(self) -> str:
        return f"<Saliency of {self.gaze.label!r} by {self.method}>"


def occlusion_map(
    locator: Locator,
    image: ImageLike | Scene,
    prompt: Prompt,
    *,
    side: int | None = None,
    blank: ImageLike | Scene | None = None,
    answer: AnswerLike | None = None,
    index: int = 0,
    **options: Any,
) -> Saliency:
    """What the box loses when a sliding window gets the tokens of `blank`, shared among its cells.

    The window is `side` cells square, or by default large enough to hide the box, and for a point
    half of each side. A smaller one finds nothing where several cells each tell the whole answer.
    """
    if side is not None:
        check_count("side", side)
    probe = Probe.of(locator, image, prompt, answer, index, options)
    windows, fill, whole = _windows(probe, side), probe.blank_tokens(blank), probe.measure()
    losses = [
        (whole - probe.measure_without(cells, fill)).sum()
        for cells in progress(windows, "Occlusion")
    ]
    heat = losses @ windows / windows.sum(axis=0) / windows.sum(axis=1).max()
    return Saliency("occlusion", heat.reshape(probe.scene.token_grid), probe.gaze())


def gradient_map(
    locator: Locator,
    image: ImageLike | Scene,
    prompt: Prompt,
    *,
    steps: int = 8,
    blank: ImageLike | Scene | None = None,
    answer: AnswerLike | None = None,
    index: int = 0,
    **options: Any,
) -> Saliency:
    """Integrated gradients: each token's difference from `blank`'s, weighted by the box's mean
    gradient at `steps` points between the two."""
    check_count("steps", steps)
    probe = Probe.of(locator, image, prompt, answer, index, options)
    fill, counted = probe.blank_tokens(blank), np.zeros(len(probe.answer), np.float32)
    difference, counted[probe.box.coordinates] = np.asarray(probe.scene.image_tokens) - fill, 1
    engine, settings = locator._current_engine(), Options(**probe.options)

    def gradient(share: float) -> np.ndarray:
        tokens = fill + share * difference
        scene = locator.encode(probe.scene.with_image_tokens(tokens), settings.template)
        return score_gradient(engine, scene, prompt, probe.answer, settings, counted)

    shares = progress((np.arange(steps) + 0.5) / steps, "Gradients")
    mean = sum(map(gradient, shares)) / steps
    heat = (mean * difference).sum(axis=-1).reshape(probe.scene.token_grid)
    return Saliency("gradients", heat, probe.gaze())


def _windows(probe: Probe, side: int | None) -> Bool[np.ndarray, "windows cells"]:
    """They hang over the image's edges, or cells there would get too much of the blame."""
    grid, spans = probe.scene.token_grid, []
    under = np.unravel_index(probe.scene.cells_in(probe.box.place), grid)
    for count, covered in zip(grid, under, strict=True):
        extent = len(set(covered)) if len(probe.box.place) == 4 else math.ceil(count / 2)
        least = min(side or extent or 1, count)
        stride = min(math.ceil((count + least - 1) / _WINDOWS_ACROSS), side or count)
        size = least if side else least + stride - 1  # so that one window hides the whole box
        starts = np.arange(stride - size, count, stride)[:, None]
        spans.append((starts <= np.arange(count)) & (np.arange(count) < starts + size))
    return np.array([np.outer(down, across).ravel() for down, across in product(*spans)])


Map = ArrayLike | Saliency


@dataclass(frozen=True, eq=False, repr=False)
class Curves:
    """For each map, the geometric mean of the probabilities of the box's coordinates."""

    label: str
    shares: Float[np.ndarray, " points"]  # of the cells, deleted or inserted from the top down
    deletion: dict[str, Float[np.ndarray, " points"]]
    insertion: dict[str, Float[np.ndarray, " points"]]

    @property
    def deletion_area(self) -> dict[str, float]:
        """Lower is better."""
        return self._areas(self.deletion)

    @property
    def insertion_area(self) -> dict[str, float]:
        """Higher is better."""
        return self._areas(self.insertion)

    def plot(self) -> Figure:
        figure = figures.sheet(9, 3.6, self.label)
        left, right = figure.subplots(1, 2, sharey=True)
        for axes, lines, areas, verb, better in (
            (left, self.deletion, self.deletion_area, "deleted", "lower"),
            (right, self.insertion, self.insertion_area, "inserted", "higher"),
        ):
            for number, (name, line) in enumerate(lines.items()):
                dotted = {"linestyle": ":", "color": FAINT, "marker": "."}
                axes.plot(self.shares, line, **dotted if name == _RANDOM else line_style(number))
            names = [f"{area:.3f} {name}" for name, area in areas.items()]
            figures.legend(axes, names, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2)
            axes.set(xlabel=f"cells {verb}", xlim=(0, 1), ylim=(-0.02, 1.02))
            axes.xaxis.set_major_formatter(PERCENT)
            tidy(axes, f"A {better} area is better")
        left.set_ylabel("probability of a coordinate")
        return figure

    def __repr__(self) -> str:
        areas = ", ".join(f"{name} {area:.3f}" for name, area in self.deletion_area.items())
        return f"<Curves with deletion areas: {areas}>"

    def _areas(self, curves: Mapping[str, np.ndarray]) -> dict[str, float]:
        return {name: float(np.trapezoid(curve, self.shares)) for name, curve in curves.items()}


def deletion_curves(
    locator: Locator,
    image: ImageLike | Scene,
    prompt: Prompt,
    maps: Map | Mapping[str, Map],
    *,
    steps: int = 10,
    blank: ImageLike | Scene | None = None,
    answer: AnswerLike | None = None,
    index: int = 0,
    **options: Any,
) -> Curves:
    """Give a map's cells the tokens of `blank`, highest first, and do the reverse from `blank`.

    The curve named "random" is the mean over some random orders, unless you give a map that name.
    """
    check_count("steps", steps)
    probe = Probe.of(locator, image, prompt, answer, index, options)
    fill, named = probe.blank_tokens(blank), maps if isinstance(maps, Mapping) else {"map": maps}
    random = np.random.default_rng(0)
    shuffles = [random.permutation(len(fill)) for _ in range(_RANDOM_ORDERS)]
    # Ties are shuffled, or a flat map would be judged by what lies at the top of the image.
    ranks = {
        str(name): [np.lexsort((shuffles[0], -_on_grid(heat, probe.scene).ravel())).argsort()]
        for name, heat in named.items()
    }
    ranks.setdefault(_RANDOM, shuffles)
    counts = np.unique(np.linspace(0, len(fill), steps + 1).round())

    marked = {name: np.array(each)[:, None] < counts[:, None] for name, each in ranks.items()}
    every = np.concatenate(list(marked.values())).reshape(-1, len(fill))
    found = {
        cells.tobytes(): np.exp(probe.measure_without(cells, fill).mean())
        for cells in progress(np.unique(np.concatenate([every, ~every]), axis=0), "Deletion")
    }

    def curve(deleted: np.ndarray) -> np.ndarray:
        return np.mean([[found[cells.tobytes()] for cells in order] for order in deleted], axis=0)

    deletion = {name: curve(cells) for name, cells in marked.items()}
    insertion = {name: curve(~cells) for name, cells in marked.items()}
    return Curves(probe.box.label, counts / len(fill), deletion, insertion)


def _on_grid(given: Map, scene: Scene) -> Float[np.ndarray, "y x"]:
    heat = np.asarray(given.heat if isinstance(given, Saliency) else given)
    cells, patches, pixels = scene.token_grid, scene.grid, scene.image.size[::-1]
    if heat.shape not in (cells, patches, pixels):
        raise OptionError(
            f"A map has the shape {heat.shape}: give one of the image's cells {cells}, "
            f"its patches {patches} or its pixels {pixels}."
        )
    if heat.dtype.kind not in "biuf" or not np.isfinite(heat).all():
        raise OptionError("A map holds something other than finite numbers: give only those.")
    image = Image.fromarray(heat.astype(np.float32))
    return np.asarray(image.resize(cells[::-1], Image.Resampling.BOX))
