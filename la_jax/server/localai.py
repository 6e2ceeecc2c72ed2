"""LocalAI's detection route, with real scores and in the original image's pixels."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from la_jax.labelling.questions import Words
from la_jax.server.bodies import described, image_bytes, parsed, service_of
from la_jax.server.errors import AsciiJSON, Refusal

router = APIRouter(prefix="/v1", tags=["LocalAI"])


class Detection(BaseModel):
    model: str | None = None
    image: str
    prompt: str | None = Field(None, description="the whole question, as the model gets it")
    classes: list[str] | None = Field(None, description="in place of a prompt")
    threshold: float | None = Field(None, ge=0, le=1)
    points: Any = Field(None, description="not supported")
    boxes: Any = Field(None, description="not supported")


@router.post("/detection", openapi_extra=described(Detection))
async def detection(request: Request) -> Response:
    """A point is a detection with no width or height."""
    service, body = service_of(request), await parsed(request, Detection)
    if body.points or body.boxes:
        raise Refusal("points and boxes are not supported: say what to find in prompt.")
    if not (body.prompt or body.classes):
        raise Refusal("Nothing to look for: give prompt or classes.", field="prompt")
    words = Words(classes=body.classes or None, prompt=[body.prompt] if body.prompt else None)
    image = await image_bytes(body.image, service.settings)
    record = await service.detect(image, words, min_score=body.threshold)
    detections = []
    for each in *record["detections"], *record["points"]:
        x1, y1, x2, y2 = each.get("box") or 2 * each["point"]
        place = {"x": x1, "y": y1, "width": round(x2 - x1, 3), "height": round(y2 - y1, 3)}
        detections.append(place | {"class_name": each["label"], "confidence": each["score"]})
    return AsciiJSON({"detections": detections})
