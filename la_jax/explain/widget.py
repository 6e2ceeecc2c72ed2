"""The explorer. The browser sends what was chosen, and gets back that one map."""

import base64
import io
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anywidget
import numpy as np
import traitlets
from PIL import Image

from la_jax.explain import style
from la_jax.explain.gaze import Gaze

if TYPE_CHECKING:
    from la_jax.explain.explanation import Explanation

_IMAGE_SIDE = 900
_HEAT_SIDE = 256


class Explorer(anywidget.AnyWidget):
    """`choice` has a `kind` (item, token or patch), an `index`, a `row`, a `layer` and a `head`.

    Items are the boxes and then the points. A patch's index is [row, column].
    """

    _esm = Path(__file__).with_name("widget.js")
    _css = Path(__file__).with_name("widget.css")

    content = traitlets.Dict().tag(sync=True)
    choice = traitlets.Dict().tag(sync=True)
    view = traitlets.Dict().tag(sync=True)

    def __init__(self, explanation: "Explanation") -> None:
        self._explanation = explanation
        self._gaze = lru_cache(maxsize=4)(self._find_gaze)  # sliding reuses its maps
        kind, index = ("item", 0) if explanation._items else ("token", len(explanation.tokens) - 1)
        choice = {"kind": kind, "index": index, "row": None, "layer": None, "head": None}
        super().__init__(content=_content(explanation), choice=choice)

    @traitlets.observe("choice")
    def _show(self, _: object) -> None:
        kind, index, row, layer, head = (
            self.choice.get(key) for key in ("kind", "index", "row", "layer", "head")
        )
        view = self.view | {"title": "This view could not be made."}
        try:
            if kind == "patch":
                view = self._patch_view(tuple(self.choice["index"]), layer, head)
            else:
                view = _gaze_view(self._gaze(kind, index, row), layer, head)
        finally:  # even when interrupted: the browser sends nothing more until it has an answer
            self.view = view | {"choice": self.choice}

    def _find_gaze(self, kind: str, index: int, row: str | None) -> Gaze:
        if kind == "token":
            return self._explanation.token(index)
        gaze = self._explanation._gaze(index)
        return gaze if row is None else gaze[row]

    def _patch_view(self, patch: Any, layer: int | None, head: int | None) -> dict[str, Any]:
        vision = self._explanation.vision
        rollout = layer is None and head is None
        heat = vision._rollout_of_others(patch) if rollout else vision.heatmap(patch, layer, head)
        title = f"vision tower, from patch {patch}" + (": rollout" if rollout else "")
        return {"title": title, "heat": _heat_url(heat), "shares": {}, "heads": [], "rows": []}


def _gaze_view(gaze: Gaze, layer: int | None, head: int | None) -> dict[str, Any]:
    on_image = gaze.maps().sum(axis=(2, 3))
    rows = [
        {
            "name": name,
            "bars": [[int(at), float(p[at])] for at in np.flatnonzero(p > p.max() / 200)],
        }
        for name, p in zip(gaze.names, gaze._distributions, strict=True)
        if p.sum() > 0.01
    ]
    return {
        "title": gaze.label,
        "heat": _heat_url(gaze.heatmap(layer, head)),
        "shares": gaze.shares(layer, head),
        "heads": (on_image.mean(axis=0) if layer is None else on_image[layer]).tolist(),
        "rows": rows,
    }


def _content(explanation: "Explanation") -> dict[str, Any]:
    image, config = explanation.result.image, explanation._replay.config
    return {
        "picture": _data_url(style.backdrop(image, _IMAGE_SIDE), "jpeg"),
        "size": image.size,
        "patches": explanation.vision.grid,
        "language": {"layers": config.language.layers, "heads": config.language.heads},
        "vision": {"layers": config.vision.layers, "heads": config.vision.heads},
        "items": [
            {
                "label": item.label,
                "place": (item.place.reshape(-1, 2) / image.size).ravel().tolist(),
                "rows": item.names,
                "tokens": list(item.tokens),
            }
            for item in explanation._items
        ],
        "tokens": explanation.tokens,
        "steps": [asdict(step) | {"tokens": list(step.tokens)} for step in explanation.steps],
        "colours": style.PART_COLOURS | style.STEP_COLOURS | {"mark": style.MARK},
    }


def _heat_url(heat: np.ndarray) -> str:
    down, across = heat.shape
    scale = max(_HEAT_SIDE // max(down, across), 1)  # the browser stretches it the rest of the way
    return _data_url(style.glow(heat, (scale * across, scale * down)), "png")


def _data_url(image: Image.Image, kind: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
