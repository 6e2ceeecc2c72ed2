"""The attention behind one part of an answer."""

from functools import cached_property
from typing import Literal, NamedTuple, get_args

import numpy as np
from jaxtyping import Float
from PIL import Image

from la_jax.config import check_choice
from la_jax.errors import OptionError
from la_jax.explain import figures
from la_jax.explain.capture import stack_weights
from la_jax.explain.figures import FAINT, INK, LINE_COLOURS, Figure, plain, tidy, write
from la_jax.explain.indices import of_heads
from la_jax.explain.pooling import consensus, coverage, normalised, replicated
from la_jax.explain.replay import Replay, Source

Pooling = Literal["replicated", "consensus", "mean"]

PARTS = ("picture", "prompt", "answer", "own", "sink")


class BoxOrPoint(NamedTuple):
    label: str
    place: np.ndarray  # four numbers or two, in pixels
    start: int  # of its <box> in the answer

    @property
    def names(self) -> tuple[str, ...]:
        return ("x1", "y1", "x2", "y2") if len(self.place) == 4 else ("x", "y")

    @property
    def tokens(self) -> range:
        return range(self.start, self.start + len(self.place) + 2)

    @property
    def coordinates(self) -> range:
        return self.tokens[1:-1]


class Gaze:
    """The positions at which the language model chose a box, a point, a token or a step.

    `names` has one entry for each position, and `gaze["x1"]` is that one alone. Nothing is computed
    until it is asked for. Leave `layer` or `head` out to pool over them.
    """

    def __init__(
        self,
        replay: Replay,
        image: Image.Image,
        label: str,
        place: np.ndarray | None,
        sources: dict[str, Source],
    ) -> None:
        self.image, self.label, self.names = image, label, tuple(sources)
        self.place = place  # the box or point that they belong to, in pixels
        self._replay, self._sources = replay, sources

    def __getitem__(self, name: str) -> "Gaze":
        check_choice("The name", name, self.names)
        label = f"{self.label}, {name}" if self.label else name
        return Gaze(self._replay, self.image, label, self.place, {name: self._sources[name]})

    def __repr__(self) -> str:
        return f"<Gaze {self.label!r}: {', '.join(self.names)}>"

    def heatmap(
        self, layer: int | None = None, head: int | None = None, pooling: Pooling = "replicated"
    ) -> Float[np.ndarray, "y x"]:
        """Where in the image the attention went: an array over the token grid that sums to 1."""
        check_choice("pooling", pooling, get_args(Pooling))
        maps = of_heads(self._summary[0], layer, head)
        if pooling == "mean" or len(maps) == 1:
            heat = maps.mean(axis=0)
        else:
            pool = replicated if pooling == "replicated" else consensus
            heat = pool(maps, of_heads(self._replay.idle_attention, layer, head))
        return normalised(heat).reshape(self._replay.grid)

    def maps(self) -> Float[np.ndarray, "layers heads y x"]:
        """Every head's attention to the image as it is, averaged over the positions."""
        maps = self._summary[0]
        return maps.reshape(*maps.shape[:2], *self._replay.grid).copy()

    def weights(self) -> Float[np.ndarray, "names layers heads keys"]:
        """The whole attention, by the position of the key, and 0 past what was seen.

        A block's own six tokens take the positions from the last token before it onwards.
        """
        return stack_weights([self._replay.weights(source) for source in self._sources.values()])

    def shares(self, layer: int | None = None, head: int | None = None) -> dict[str, float]:
        """How the attention divides, as a plain mean over the heads chosen.

        `picture` is the image, `answer` the answer so far, `own` the position itself or its block,
        `sink` the first token, and `prompt` the rest of the text.
        """
        shares = of_heads(self._summary[1], layer, head).mean(axis=0)
        return dict(zip(PARTS, shares.tolist(), strict=True))

    def inside(self) -> Float[np.ndarray, "layers heads"]:
        """The share of each head's whole attention that falls inside the box."""
        if self.place is None:
            raise OptionError(f"{self.label!r} is in no box or point: use `box(i)` or `point(i)`.")
        corners = self.place.reshape(-1, 2) / self.image.size
        return self._summary[0] @ coverage(corners, self._replay.grid).ravel()

    def distributions(self) -> Float[np.ndarray, "names 1001"]:
        """Each position's probabilities of <0> to <1000>, before any sampling filter.

        What their sum lacks to 1 went to tokens that are no coordinates.
        """
        return self._distributions.copy()

    def plot(
        self, layer: int | None = None, head: int | None = None, pooling: Pooling = "replicated"
    ) -> Figure:
        """The heatmap over the image, beside each position's own if there are several."""
        titled = [(self.label, self), *((name, self[name]) for name in self.names)]
        titled = titled if len(self.names) > 1 else titled[:1]
        panels = [gaze._panel(title, layer, head, pooling) for title, gaze in titled]
        return figures.overlays(self.image, panels, across=len(panels))

    def plot_heads(self) -> Figure:
        """Every head's map: a row for each layer."""
        return figures.head_grid(self.image, self.maps(), self.place, self.label)

    def plot_distributions(self) -> Figure:
        """The probability of each value of each coordinate."""
        figure = figures.sheet(7.5, 0.62 * len(self.names) + 0.85, self.label)
        column = figure.subplots(len(self.names), sharex=True, squeeze=False)[:, 0]
        for axes, name, p in zip(column, self.names, self._distributions, strict=True):
            best, shown = int(p.argmax()), np.flatnonzero(p > p.max() / 500)
            axes.vlines(shown, 0, p[shown], color=LINE_COLOURS[0], linewidth=2)
            axes.set(xlim=(-8, 1008), ylim=(0, max(1.1 * p.max(), 0.05)), yticks=[])
            tidy(axes)
            axes.spines["left"].set_visible(False)
            axes.set_ylabel("", rotation=0, ha="right", va="center", color=INK, fontsize=10)
            axes.yaxis.label.set(**plain(name, 16))
            said = f"<{best}> {p[best]:.0%}" if p.sum() >= 0.01 else "no coordinate"
            write(axes, 1.01, 0.5, said, transform=axes.transAxes, fontsize=9)
        axes.set_xlabel("thousandths of the image's side", fontsize=9, color=FAINT)
        return figure

    def _panel(
        self, title: str, layer: int | None, head: int | None, pooling: Pooling
    ) -> figures.Panel:
        heat = self.heatmap(layer, head, pooling)
        return figures.Panel(title, heat, self.place, self.shares(layer, head))

    @cached_property
    def _summary(self) -> tuple[np.ndarray, np.ndarray]:
        """For each layer and head: the attention to each image token, and to each of `PARTS`."""
        image, maps, shares = self._replay.image_slots, [], []
        for source in self._sources.values():
            weights = self._replay.weights(source)
            part = np.full(weights.shape[-1], "prompt", object)
            part[0], part[image] = "sink", "picture"
            part[self._replay.prompt_length :] = "answer"
            part[source.position :] = "own"
            maps.append(weights[..., image])
            shares.append(weights @ (part[:, None] == PARTS).astype(np.float32))
        return np.mean(maps, axis=0), np.mean(shares, axis=0)

    @cached_property
    def _distributions(self) -> np.ndarray:
        ids, logits = self._replay.config.tokens, self._replay.logits(self._sources.values())
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return odds[:, ids.coord_start : ids.coord_end + 1] / odds.sum(axis=1, keepdims=True)
