"""X-AnyLabeling's remote server. It has a prefix, because its /v1/models is not OpenAI's."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from la_jax.data.fields import bounds_of_points
from la_jax.labelling.questions import Record, Words
from la_jax.processing.images import open_pages
from la_jax.server.bodies import described, image_bytes, parsed, service_of
from la_jax.server.errors import AsciiJSON, Refusal

router = APIRouter(prefix="/anylabeling/v1", tags=["X-AnyLabeling"])

# By the ids that its users know: our task, the menu's words, and the text box's hint.
_TASKS = {
    "detection": ("detect", "Detection", "Classes, such as: cat, remote"),
    "grounding": ("ground", "Grounding", "A description, such as: the cat on the left"),
    "pointing": ("point", "Pointing", "What to point to"),
    "text_detection": ("read_text", "Text", ""),
}
_ALWAYS = "toggle_preserve_existing_annotations", "input_conf", "edit_conf"


class Params(BaseModel):
    text_prompt: str | None = None
    current_task: str | None = None
    conf_threshold: float | None = None
    iou_threshold: float | None = None  # 0 unless the user has set it
    filter_classes: list[str] | None = None


class Predict(BaseModel):
    model: str | None = None
    image: str
    params: Params = Params()


@router.get("/models")
async def models(request: Request) -> Response:
    tasks: list[Record] = []
    for name, (_, title, hint) in _TASKS.items():
        own = (
            {"edit_text": {"placeholder": hint}, "button_send": {}} if hint else {"button_run": {}}
        )
        task: dict[str, Any] = {"id": name, "name": title, "description": title}
        task["batch_processing_mode"] = "text_prompt" if hint else "default"
        tasks.append(task | {"active_widgets": own | {widget: {} for widget in _ALWAYS}})
    values = {"toggle_preserve_existing_annotations": False, "edit_conf": 0.0}
    widgets = "edit_text", "button_send", "button_run", "remote_task_select_combobox", *_ALWAYS
    model = {
        "display_name": f"LocateAnything ({service_of(request).settings.model})",
        "batch_processing_mode": "text_prompt",
        "widgets": [{"name": name, "value": values.get(name)} for name in widgets],
        "available_tasks": tasks,
    }
    return AsciiJSON({"success": True, "data": {"locateanything": model}})


@router.post("/predict", openapi_extra=described(Predict))
async def predict(request: Request) -> Response:
    """A failure has an error's status, since the client never reads `success`."""
    service, body = service_of(request), await parsed(request, Predict)
    params, text = body.params, (body.params.text_prompt or "").strip()
    if (name := params.current_task or "detection") not in _TASKS:
        raise Refusal(f"There is no task {name[:40]!r}: use one of {', '.join(_TASKS)}.")
    if (task := _TASKS[name][0]) == "read_text":
        words = Words(task=task)
    elif not text:
        raise Refusal("Nothing to look for: type it in the text box.")
    elif task == "detect":  # a full stop within a number, as in 3.5mm, separates nothing
        names = (each.strip() for each in re.split(r"[,\n，]|\.(?!\d)", text))
        words = Words(classes=list(dict.fromkeys(filter(None, names))))
    else:
        words = Words(query=[text], task=task)
    image = await image_bytes(body.image, service.settings)
    filters = {"min_score": params.conf_threshold, "nms": params.iou_threshold or None}
    record = await service.detect(image, words, **filters)
    as_shown = partial(_as_stored, record["image"], await service.in_thread(_orientation, image))
    shapes = [_shape(each, task, as_shown) for each in (*record["detections"], *record["points"])]
    shapes = [s for s in shapes if not params.filter_classes or s["label"] in params.filter_classes]
    return AsciiJSON(
        {"success": True, "data": {"shapes": shapes, "description": "", "replace": None}}
    )


def _orientation(image: bytes) -> int:
    with open_pages(image) as pages:
        return pages.orientation


def _as_stored(size: Record, orientation: int, point: Sequence[float]) -> list[float]:
    """The client shows a photo as it is stored. The model has seen it upright."""
    x = size["width"] - point[0] if orientation in (2, 3, 6, 7) else point[0]
    y = size["height"] - point[1] if orientation in (3, 4, 7, 8) else point[1]
    return [y, x] if orientation >= 5 else [x, y]


def _shape(found: Record, task: str, as_shown: Callable[[Sequence[float]], list[float]]) -> Record:
    if "box" in found:
        x1, y1, x2, y2 = bounds_of_points([as_shown(found["box"][:2]), as_shown(found["box"][2:])])
        shape = {"shape_type": "rectangle", "points": [[x1, y1], [x2, y1], [x2, y2], [x1, y2]]}
    else:
        shape = {"shape_type": "point", "points": [as_shown(found["point"])]}
    if task == "read_text":  # or each word would become a class
        return shape | {"label": "object", "description": found["label"], "score": found["score"]}
    return shape | {"label": found["label"] or "object", "score": found["score"]}
