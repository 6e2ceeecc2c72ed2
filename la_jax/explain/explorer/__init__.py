"""The explorer: one front end, answered by a kernel in a widget and by saved views in a page.

The front end sends a choice: a `kind` (item, token or patch), an `index`, a `row`, a `layer` and a
`head`. Items are the boxes and then the points, a row is one of an item's coordinates, and a
patch's index is [row, column]. It gets back a view: the subject's `summary`, and the `detail` of
that layer and head.
"""

import base64
import gzip
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from importlib.resources import files
from itertools import product
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
from jaxtyping import Float
from PIL import ImageStat

from la_jax.explain import figures
from la_jax.explain.gaze import PARTS, BoxOrPoint, Gaze
from la_jax.explain.indices import of_heads
from la_jax.explain.replay import Replay
from la_jax.explain.steps import Step
from la_jax.explain.vision import Patch, VisionAttention

if TYPE_CHECKING:
    from anywidget import AnyWidget

# Joined, because a widget's module and a lone HTML file have nowhere to import from.
_SCRIPTS = "elements.js", "stage.js", "overview.js", "tokens.js", "explorer.js"
_CHOICE = "kind", "index", "row", "layer", "head"
_IMAGE_SIDE = 900
_LEVELS = 64  # of colour: more could not be seen, and would make saved files larger
_BYTES_OF_HEADS = 12_000_000
_BYTES_OF_POOLED = 3_000_000


@dataclass(frozen=True)
class Explorer:
    replay: Replay
    vision: VisionAttention
    items: Sequence[BoxOrPoint]
    tokens: Sequence[str]
    steps: Sequence[Step]
    gaze_of_item: Callable[[int], Gaze]
    gaze_of_token: Callable[[int], Gaze]

    def widget(self) -> "AnyWidget":
        """For a notebook, where the kernel computes each view when it is chosen."""
        figures.require("matplotlib", "anywidget")
        import anywidget
        import traitlets

        subject_of = lru_cache(maxsize=4)(self._subject)  # so that its other heads come at once

        class Widget(anywidget.AnyWidget):
            _esm = _source(*_SCRIPTS) + "\nexport default { render };\n"
            _css = _source("explorer.css")

            content = traitlets.Dict().tag(sync=True)
            choice = traitlets.Dict().tag(sync=True)
            view = traitlets.Dict().tag(sync=True)

            @traitlets.observe("choice")
            def _show(self, _: object) -> None:
                kind, index, row, layer, head = map(self.choice.get, _CHOICE)
                view: dict[str, Any] = {"problem": "This view could not be made."}
                try:
                    index = tuple(self.choice["index"]) if kind == "patch" else index
                    subject = subject_of(kind, index, row)
                    view = {"summary": subject.summary, "detail": subject.detail(layer, head)}
                finally:  # even when interrupted: the browser waits for an answer
                    self.view = view | {"choice": self.choice}

        return Widget(content=self._content(), choice=self._first_choice())

    def page(self) -> str:
        """One HTML file, with its views computed beforehand."""
        return jinja2.Template(_source("page.html"), autoescape=True).render(
            style=_source("explorer.css"),
            script=_source(*_SCRIPTS) + _source("page.js"),
            saved={
                "content": self._content() | {"isSaved": True},
                "choice": self._first_choice(),
                "subjects": dict(self._subjects_that_fit()),
            },
        )

    def _first_choice(self) -> dict[str, Any]:
        kind, index = ("item", 0) if self.items else ("token", len(self.tokens) - 1)
        return dict.fromkeys(_CHOICE) | {"kind": kind, "index": index}

    def _content(self) -> dict[str, Any]:
        """What the front end needs once: the image, the tokens and the colours."""

        def tower(config: Any, grid: tuple[int, int]) -> dict[str, Any]:
            return {"layers": config.layers, "heads": config.heads, "grid": grid}

        image, replay = self.replay.result.image, self.replay
        config, slots = replay.config, replay.image_slots
        prompt = replay.record.token[: replay.prompt_length].tolist()
        jpeg = io.BytesIO()
        zoom = _IMAGE_SIDE / max(image.size)
        width, height = (max(round(side * zoom), 1) for side in image.size)
        shown = image.resize((width, height), reducing_gap=2)
        shown.save(jpeg, "jpeg", quality=90)
        return {
            "image": f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}",
            "size": image.size,
            "language": tower(config.language, replay.grid),
            "vision": tower(config.vision, self.vision.grid),
            "items": [
                {
                    "label": item.label,
                    "place": (item.place.reshape(-1, 2) / image.size).ravel().tolist(),
                    "rows": item.names,
                    "tokens": list(item.tokens),
                }
                for item in self.items
            ],
            "prompt": [
                [replay.tokenizer.decode([token]) for token in part]
                for part in (prompt[: slots.start], prompt[slots.stop :])
            ],
            "tokens": self.tokens,
            "isCutShort": replay.result.stop_reason == "length",
            "steps": [asdict(step) | {"tokens": list(step.tokens)} for step in self.steps],
            "colours": figures.PART_COLOURS | figures.STEP_COLOURS | {"mark": figures.MARK},
            "scale": {
                "palette": figures.colours(np.linspace(0, 1, _LEVELS)).tolist(),
                "ticks": [
                    [float(figures.level_of(at)), name] for at, name in figures.TICKS.items()
                ],
                "caption": figures.CAPTION,
                # The palette is translucent, so the key needs the image's colour behind it.
                "ground": "rgb({} {} {})".format(*ImageStat.Stat(shown).median),
            },
        }

    def _subject(self, kind: str, index: Any, row: str | None = None) -> "_Subject":
        if kind == "patch":
            return _PatchSubject(self.vision, index)
        if kind == "token":
            return _GazeSubject(self.gaze_of_token(index))
        gaze = self.gaze_of_item(index)
        return _GazeSubject(gaze if row is None else gaze[row])

    def _subjects_that_fit(self) -> Iterator[tuple[str, str]]:
        """The boxes and points come first, then their coordinates, then the other tokens.

        They keep every head until one budget is spent, and then only their pooled map.
        """
        coordinates = [token for item in self.items for token in item.coordinates]
        last = len(self.tokens) - 1  # where an answer without boxes opens
        order = [("item", index) for index in range(len(self.items))]
        order += [("token", index) for index in dict.fromkeys([*coordinates, last, *range(last)])]
        waiting = ((f"{kind} {index}", self._subject(kind, index)) for kind, index in order)
        language = self.replay.config.language
        every_head = list(product([None, *range(language.layers)], [None, *range(language.heads)]))
        next_up = next(waiting, None)
        for heads, room in (every_head, _BYTES_OF_HEADS), (every_head[:1], _BYTES_OF_POOLED):
            while next_up and len(packed := _packed(next_up[1], heads)) <= room:
                yield next_up[0], packed
                room -= len(packed)
                next_up = next(waiting, None)


class _GazeSubject:
    def __init__(self, gaze: Gaze) -> None:
        self._gaze, self._to_text = gaze, _attention_to_text(gaze)
        parts = dict(zip(PARTS, np.moveaxis(gaze._summary[1], -1, 0), strict=True))
        overview = {"image": parts["picture"]}
        if gaze.place is not None:
            overview["box" if len(gaze.place) == 4 else "point"] = gaze.inside()
        overview["peak cell"] = gaze.maps().max(axis=(2, 3))
        overview |= {part: parts[part] for part in ("prompt", "answer", "sink")}
        self.summary = {
            "overview": [[name, _thousandths(shares)] for name, shares in overview.items()],
            "rows": [
                {"name": name, "bars": _bars(p)}
                for name, p in zip(gaze.names, gaze.distributions(), strict=True)
                if p.sum() > 0.01
            ],
        }

    def detail(self, layer: int | None, head: int | None) -> dict[str, Any]:
        shares = self._gaze.shares(layer, head)
        return _map(self._gaze.heatmap(layer, head)) | {
            "shares": [[part, round(1000 * share)] for part, share in shares.items()],
            "text": _thousandths(of_heads(self._to_text, layer, head).mean(axis=0)),
        }


class _PatchSubject:
    def __init__(self, vision: VisionAttention, patch: Patch) -> None:
        self._vision, self._patch, self._maps = vision, patch, vision.maps(patch)
        down, across = (slice(max(at - 1, 0), at + 2) for at in patch)
        overview = {
            "3×3 around it": self._maps[..., down, across].sum(axis=(2, 3)),
            "peak cell": self._maps.max(axis=(2, 3)),
        }
        self.summary = {
            "overview": [[name, _thousandths(shares)] for name, shares in overview.items()],
            "rows": [],
        }

    def detail(self, layer: int | None, head: int | None) -> dict[str, Any]:
        if layer is None and head is None:
            heat = self._vision._rollout_of_others(self._patch)
        else:
            heat = of_heads(self._maps, layer, head).mean(axis=0)
        return _map(heat) | {"shares": [["picture", 1000]], "text": []}


_Subject = _GazeSubject | _PatchSubject


def _attention_to_text(gaze: Gaze) -> Float[np.ndarray, "layers heads chips"]:
    """To a block's masks, then to each token in order, with the whole image counted as one."""
    image, weights = gaze._replay.image_slots, gaze.weights()
    ends = [source.position + 1 for source in gaze._sources.values()]
    is_mask = np.arange(weights.shape[-1]) >= np.reshape(ends, (-1, 1, 1, 1))
    to_masks = (weights * is_mask).mean(axis=0).sum(axis=-1, keepdims=True)
    to_tokens = (weights * ~is_mask).mean(axis=0)[..., : max(ends)]
    before, to_image, after = np.split(to_tokens, [image.start, image.stop], axis=-1)
    return np.concatenate([to_masks, before, to_image.sum(axis=-1, keepdims=True), after], axis=-1)


def _map(heat: np.ndarray) -> dict[str, Any]:
    levels = np.rint((_LEVELS - 1) * figures.levels(heat)).astype(int)
    return {"levels": levels.ravel().tolist(), "peak": figures.peak(heat)}


def _bars(chances: np.ndarray) -> list[tuple[int, float]]:
    shown = np.flatnonzero(chances > chances.max() / 200)
    return [(int(at), float(f"{chances[at]:.3g}")) for at in shown]


def _thousandths(shares: np.ndarray) -> list[Any]:
    return np.rint(1000 * shares).astype(int).tolist()


def _packed(subject: _Subject, heads: Iterable[tuple[int | None, int | None]]) -> str:
    """Compressed by itself, so that the browser unpacks only what is clicked."""
    details = {_compact(pair): subject.detail(*pair) for pair in heads}
    text = _compact({"summary": subject.summary, "details": details})
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=4, mtime=0)).decode()


def _compact(value: object) -> str:
    """As JavaScript's `JSON.stringify` writes it."""
    return json.dumps(value, separators=(",", ":"))


def _source(*names: str) -> str:
    return "\n".join(files(__package__).joinpath(name).read_text("utf-8") for name in names)
