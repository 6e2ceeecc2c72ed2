"""The numbers that the explorer shows for a box, a point, a token or a patch."""

from typing import Any

import numpy as np
from jaxtyping import Float

from la_jax.explain import scale
from la_jax.explain.gaze import PARTS, Gaze
from la_jax.explain.indices import of_heads
from la_jax.explain.vision import Patch, VisionAttention

LEVELS = 64  # of colour: more could not be seen, and would make saved files larger


class GazeSubject:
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


class PatchSubject:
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
    levels = np.rint((LEVELS - 1) * scale.levels(heat)).astype(int)
    return {"levels": levels.ravel().tolist(), "peak": scale.peak(heat)}


def _bars(chances: np.ndarray) -> list[tuple[int, float]]:
    shown = np.flatnonzero(chances > chances.max() / 200)
    return [(int(at), float(f"{chances[at]:.3g}")) for at in shown]


def _thousandths(shares: np.ndarray) -> list[Any]:
    return np.rint(1000 * shares).astype(int).tolist()
