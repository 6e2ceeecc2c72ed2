"""The logit lens: what the model would say if a layer were its last."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from PIL import Image

from la_jax.analysis.probe import Probe, progress
from la_jax.config import Options, Template, check_choice
from la_jax.errors import EditError, OptionError
from la_jax.explain.figures import INK, Figure, backdrop, sheet, tidy, write
from la_jax.explain.indices import checked_layers
from la_jax.locator import Locator
from la_jax.model.composite import LocateAnything
from la_jax.ops.weights import Params
from la_jax.processing.images import ImageLike
from la_jax.prompts import Prompt
from la_jax.runtime import buckets
from la_jax.runtime.definition import program
from la_jax.runtime.requests import AnswerLike
from la_jax.runtime.scene import Scene

_LAYERS, _NORM = "language/layer_*", "language/final_norm"
_TOKENS_AT_ONCE = 64  # whose logits exist at a time
_BINS = 50  # of coordinates, since one in 1,001 is thinner than a pixel
_LAYERS_SHOWN = 4


@dataclass(frozen=True, eq=False, repr=False)
class CoordinateLens:
    label: str
    names: tuple[str, ...]  # of the coordinates
    values: Int[np.ndarray, " coordinates"]  # the answer's, from 0 to 1000
    distributions: Float[np.ndarray, "layers coordinates 1001"]  # other tokens have the rest

    @property
    def probabilities(self) -> Float[np.ndarray, "layers coordinates"]:
        """Of the answer's own values."""
        return self.distributions[:, range(len(self.values)), self.values]

    def plot(self) -> Figure:
        layers, count, _ = self.distributions.shape
        figure = sheet(2.3 * count + 1.2, max(2.4, 0.1 * layers + 1.2), self.label)
        binned = np.add.reduceat(self.distributions, np.arange(0, 1000, 1000 // _BINS), axis=-1)
        row = figure.subplots(1, count, sharey=True, squeeze=False)[0]
        placing = {"extent": (0, 1000, layers - 0.5, -0.5), "aspect": "auto"}
        for at, axes in enumerate(row):
            shown = binned[:, at].clip(min=1e-3)
            cells = axes.imshow(shown, "plasma", "log", vmin=1e-3, vmax=1, **placing)
            axes.plot(self.values[at], -0.5, marker=7, color=INK, clip_on=False, scaley=False)
            axes.set(xlabel="thousandths of the side")
            tidy(axes, f"{self.names[at]} = {self.values[at]}", pad=9)
        row[0].set_ylabel("after layer")
        row[0].locator_params("y", integer=True)
        tidy(figure.colorbar(cells, ax=row, label="probability", pad=0.015).ax)
        return figure

    def __repr__(self) -> str:
        return f"<CoordinateLens of {self.label!r} over {len(self.distributions)} layers>"


@dataclass(frozen=True, eq=False, repr=False)
class ImageLens:
    image: Image.Image
    tokens: np.ndarray  # (layers, y, x): the likeliest token, as text
    probabilities: Float[np.ndarray, "layers y x"]  # of that token
    words: dict[str, Float[np.ndarray, "layers y x"]]  # of the first token of each

    def plot(self, word: str | None = None, layers: Iterable[int] | None = None) -> Figure:
        """Each cell's likeliest token or its probability of a word, by default in four layers."""
        count, down, across = self.tokens.shape
        if word is not None and not self.words:
            raise OptionError(f"The lens did not follow {word!r}: give it to image_lens in words.")
        if word is not None:
            check_choice("word", word, tuple(self.words))
        spread = np.unique(np.linspace(0, count - 1, _LAYERS_SHOWN).round().astype(int))
        chosen = spread.tolist() if layers is None else checked_layers(layers, count)
        width = 2.5 if word else min(max(0.55 * across, 2.5), 5.2)  # text needs room
        columns = min(len(chosen), int(10.5 / width))
        rows = math.ceil(len(chosen) / columns)
        height = width * min(self.image.height / self.image.width, 2)
        figure = sheet(width * columns + 1, (height + 0.35) * rows)
        dimmed, extent = backdrop(self.image, 500), (0, across, down, 0)
        chances = self.words[word] if word else self.probabilities
        style: dict[str, Any] = {"vmin": 0, "vmax": 1, "aspect": height / width * across / down}
        font = {"ha": "center", "fontsize": min(72 * width / across / 5, 9), "in_layout": False}
        for number, layer in enumerate(chosen, 1):
            axes, p = figure.add_subplot(rows, columns, number), chances[layer]
            axes.imshow(dimmed, extent=extent)
            cells = axes.imshow(p, "plasma", alpha=0.75 * p**0.5, extent=extent, **style)
            for y, x in () if word else np.ndindex(down, across):
                colour = INK if p[y, x] > 0.7 else "white"
                write(axes, x + 0.5, y + 0.5, self.tokens[layer, y, x], 7, color=colour, **font)
            axes.set_axis_off()
            tidy(axes, f"layer {layer}: {word} up to {p.max():.1%}" if word else f"layer {layer}")
        tidy(figure.colorbar(cells, ax=figure.axes, label="probability", pad=0.015, shrink=0.7).ax)
        return figure

    def __repr__(self) -> str:
        return f"<ImageLens of {self.tokens[0].size} cells over {len(self.tokens)} layers>"


def coordinate_lens(
    locator: Locator,
    image: ImageLike | Scene,
    prompt: Prompt,
    *,
    answer: AnswerLike | None = None,
    index: int = 0,
    **options: Any,
) -> CoordinateLens:
    """The distribution of each coordinate after each layer, at the position that chooses it."""
    probe, marks = Probe.of(locator, image, prompt, answer, index, options), locator.config.tokens
    found, box = probe.explain().activations(_LAYERS, _NORM, answer=True), probe.box
    wanted = range(marks.coord_start, marks.coord_end + 1)
    seen = _through_lens(locator, found, box.coordinates, wanted)
    values = np.array(probe.answer)[box.coordinates] - marks.coord_start
    return CoordinateLens(box.label, box.names, values, seen.wanted)


def image_lens(
    locator: Locator,
    image: ImageLike | Scene,
    words: str | Iterable[str] = (),
    *,
    template: Template = Options.template,
) -> ImageLens:
    """What each image token says after each layer. The image comes before any question."""
    words, tokenizer = [words] if isinstance(words, str) else list(words), locator.tokenizer
    if not all(isinstance(word, str) and word for word in words):
        raise OptionError(f"words is {words!r}: give a list of words, none of them empty.")
    scene = locator.encode(image, template)
    end = [locator.config.tokens.end]  # any question and answer would do
    explanation = locator.explain(scene, "?", answer=end, mode="slow", template=template)
    found, wanted = explanation.activations(_LAYERS, _NORM), [tokenizer.encode(w)[0] for w in words]
    seen = _through_lens(locator, found, explanation._replay.image_slots, wanted)
    shape = -1, *scene.token_grid
    tokens = np.reshape([tokenizer.decode([token]) for token in seen.best.ravel().tolist()], shape)
    chances = {word: seen.wanted[..., at].reshape(shape) for at, word in enumerate(words)}
    return ImageLens(scene.image, tokens, seen.highest.reshape(shape), chances)


class _Seen(NamedTuple):
    best: Any  # the likeliest token
    highest: Any  # its probability
    wanted: Any  # those of the tokens asked for


def _through_lens(
    locator: Locator, found: Mapping[str, np.ndarray], kept: Any, wanted: Sequence[int]
) -> _Seen:
    """Arrays of (layers, tokens kept, ...), from the activations of the layers and the norm."""
    engine, ids = locator._current_engine(), np.array(wanted, np.int32)
    *layers, normed = (x[kept] for x in found.values())

    def read(x: np.ndarray) -> tuple[np.ndarray, _Seen]:
        chunks = np.split(x, range(_TOKENS_AT_ONCE, len(x), _TOKENS_AT_ONCE))
        padded = (buckets.padded(chunk, _TOKENS_AT_ONCE) for chunk in chunks)
        parts = [_read(engine.definition.unhooked, engine.params, each, ids) for each in padded]
        return jax.tree.map(lambda *each: np.concatenate(each)[: len(x)], *parts)

    # A hook needs to know its tokens, and an early layer's never reach the norm.
    if not np.allclose(read(layers[-1])[0], normed, rtol=1e-3, atol=1e-3 * abs(normed).max()):
        raise EditError(
            f"The lens cannot follow a hook on {_NORM}, or an edit just before it: "
            "hook the last layer instead."
        )
    each = [read(x)[1] for x in progress(layers, "Lens", "layer")]
    return _Seen(*map(np.stack, zip(*each, strict=True)))


@program()
def _read(model: LocateAnything, params: Params, x: Array, ids: Array) -> tuple[Array, _Seen]:
    language = model.bind({"params": params}).language
    normed = language.final_norm(x)
    p = jax.nn.softmax(language.logits(normed))
    return normed, _Seen(p.argmax(axis=-1), p.max(axis=-1), p[:, ids])
