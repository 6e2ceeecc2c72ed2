"""An answer, together with everything needed to look inside it."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from la_jax.config import Options
from la_jax.errors import LaJaxError, OptionError
from la_jax.explain import activations
from la_jax.explain.explorer import Explorer
from la_jax.explain.figures import Figure, overlays, require
from la_jax.explain.gaze import BoxOrPoint, Gaze, Pooling
from la_jax.explain.heads import HeadScore, ranked
from la_jax.explain.indices import checked_index
from la_jax.explain.replay import Replay, Source
from la_jax.explain.steps import Step, plot_steps, read_steps
from la_jax.explain.vision import VisionAttention
from la_jax.files import atomic
from la_jax.prompts import Prompt
from la_jax.runtime.engine import Engine
from la_jax.runtime.scene import Scene

if TYPE_CHECKING:
    from anywidget import AnyWidget

_MOST_PANELS = 12
_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg", ".html")


class Explanation:
    """Made by `Locator.explain`. As the last line of a notebook cell, it is an explorer."""

    def __init__(
        self,
        engine: Engine,
        scene: Scene,
        prompt: Prompt,
        options: Options,
        answer: list[int] | None = None,
    ) -> None:
        self._replay = Replay(engine, scene, prompt, options, answer)
        self.result = result = self._replay.result
        self.grid = self._replay.grid  # height and width, in image tokens
        self.vision = VisionAttention(self._replay.tower)
        self.tokens = [engine.tokenizer.decode([token]) for token in result.token_ids]
        self._items = [BoxOrPoint(each.label, each.place, each.start) for each in result._found()]

    def heatmap(
        self,
        index: int = 0,
        coordinate: str | None = None,
        *,
        layer: int | None = None,
        head: int | None = None,
        pooling: Pooling = "replicated",
    ) -> Float[np.ndarray, "y x"]:
        """Where the model looked for a box, or for one `coordinate` of it, such as "x1".

        Points are numbered after the boxes. The array covers the image, and sums to 1.
        """
        gaze = self._gaze(checked_index("box or point", index, len(self._items)))
        return (gaze if coordinate is None else gaze[coordinate]).heatmap(layer, head, pooling)

    def box(self, index: int) -> Gaze:
        """The positions that chose x1, y1, x2 and y2 of `result.xyxy[index]`."""
        return self._gaze(checked_index("box", index, len(self.result.xyxy)))

    def point(self, index: int) -> Gaze:
        """The positions that chose x and y of `result.points[index]`."""
        index = checked_index("point", index, len(self.result.points))
        return self._gaze(len(self.result.xyxy) + index)

    def token(self, index: int) -> Gaze:
        """The position that chose `tokens[index]`."""
        index = checked_index("token", index, len(self.tokens))
        text = self.tokens[index]
        return self._gaze_of(text, index, {text: self._replay.source(index)})

    def step(self, index: int) -> Gaze:
        """The positions of `steps[index]`: for a block all six, kept or not."""
        index = checked_index("step", index, len(self.steps))
        tokens = self.steps[index].tokens
        if not tokens:
            raise OptionError(
                f"The guard dropped step {index}: explain with guard=False to see it."
            )
        sources = dict.fromkeys(map(self._replay.source, tokens))
        if (first := next(iter(sources))).span > 1:
            sources = dict.fromkeys(first._replace(offset=each) for each in range(first.span))
        named = {f"row {number}": source for number, source in enumerate(sources)}
        return self._gaze_of(f"step {index}", tokens.start, named)

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        return read_steps(self._replay)

    def rank_heads(self) -> list[HeadScore]:
        """The language model's heads, by how much of their attention falls in the predicted box."""
        return ranked(*self._head_shares())

    def activations(self, *names: str, answer: bool = False) -> dict[str, np.ndarray]:
        """Intermediate values by name, where `*` matches within one part of a name.

        Without names: each stage's output. Language arrays cover each token of the
        prompt or, with `answer`, the position that chose each token of the answer.
        """
        return activations.collect(self._replay, names or activations.STAGES, answer)

    def activation_names(self) -> list[str]:
        return activations.names(self._replay)

    def plot(
        self, layer: int | None = None, head: int | None = None, pooling: Pooling = "replicated"
    ) -> Figure:
        """A heatmap for each of the first twelve boxes and points."""
        gazes, note = list(self._gazes(_MOST_PANELS)), ""
        if len(gazes) < len(self._items):
            note = f"The first {len(gazes)} of {len(self._items)}"
        elif not gazes:
            gazes, note = [self.token(-1)], "Nothing was found. This is the answer's last token."
        panels = [gaze._panel(gaze.label, layer, head, pooling) for gaze in gazes]
        return overlays(self.result.image, panels, note=note)

    def plot_steps(self) -> Figure:
        """The answer's tokens, a line for each step, with their probabilities."""
        chances = self._replay.record.probability[self._replay.prompt_length :]
        return plot_steps(self.steps, self.tokens, chances)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `plot()` as .png, .jpg, .pdf or .svg, or the explorer as one .html file."""
        if (suffix := Path(path).suffix.lower()) not in _SUFFIXES:
            raise OptionError(f"{path} names no figure or explorer: use {', '.join(_SUFFIXES)}.")
        require("matplotlib")
        with atomic(Path(path)) as draft:
            if suffix == ".html":
                draft.write_text(self._explorer().page(), "utf-8")
            else:
                self.plot().savefig(draft, format=suffix[1:], dpi=150, bbox_inches="tight")

    def widget(self) -> "AnyWidget":
        """The explorer, for use among other widgets."""
        return self._explorer().widget()

    def __repr__(self) -> str:
        return f"<Explanation of {self.result!r}>"

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The explorer, and a still image for viewers that run no JavaScript."""
        bundle: dict[str, Any] = {"text/plain": repr(self)}
        try:
            bundle["image/png"] = self.plot()._repr_png_()  # type: ignore[attr-defined]
            bundle = (self.widget()._repr_mimebundle_() or [{}])[0] | bundle
        except LaJaxError as missing:
            bundle["text/plain"] += f"\n{missing}"
        return bundle, {}

    def _explorer(self) -> Explorer:
        return Explorer(
            self._replay, self.vision, self._items, self.tokens, self.steps, self._gaze, self.token
        )

    def _head_shares(self) -> Float[np.ndarray, "2 layers heads"]:
        """Each head's attention inside the box and in the image, averaged over the boxes."""
        checked_index("box or point", 0, len(self._items))
        gazes = self._gazes(len(self._items))
        return np.mean([(gaze.inside(), gaze.maps().sum(axis=(2, 3))) for gaze in gazes], axis=0)

    def _gaze(self, index: int) -> Gaze:
        item = self._items[index]
        sources = map(self._replay.source, item.coordinates)
        return self._gaze_of(item.label, item.start, dict(zip(item.names, sources, strict=True)))

    def _gazes(self, most: int) -> Iterator[Gaze]:
        return map(self._gaze, range(len(self._items))[:most])

    def _gaze_of(self, label: str, token: int, sources: dict[str, Source]) -> Gaze:
        place = next((item.place for item in self._items if token in item.tokens), None)
        return Gaze(self._replay, self.result.image, label, place, sources)
