"""Our own protocol: `detect`'s tasks, tiles, filters and JSON. The page is its client."""

import contextlib
import io
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat

from la_jax.labelling.questions import Words
from la_jax.result import NOTEBOOK_SIDE
from la_jax.server.bodies import Body, EventStream, described, image_bytes, parsed, service_of
from la_jax.server.errors import AsciiJSON, Refusal
from la_jax.server.service import Checked, Service

router = APIRouter(prefix="/v1", tags=["la_jax"])

Texts = Annotated[list[str] | None, BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Task = Literal["detect", "ground", "ground_one", "point", "gui", "find_text", "read_text"]


def _sides(value: Any) -> Any:
    sides = value.lower().split("x") if isinstance(value, str) else value
    sides = [sides] if isinstance(sides, int) else sides
    return sides * 2 if isinstance(sides, list) and len(sides) == 1 else sides


class Detect(BaseModel):
    """Each field means what the detect command's flag of that name does."""

    model_config = ConfigDict(extra="forbid")

    image: str = Field("", description="Base64 or a data URL; in a form, the file itself")
    classes: Texts = None
    query: Texts = None
    prompt: Texts = None
    task: Task | None = None
    classes_per_query: int | None = Field(None, ge=1)
    tile: Annotated[tuple[int, int] | None, BeforeValidator(_sides)] = None
    tile_overlap: float | None = None
    min_score: float | None = None
    nms: float | None = None
    class_agnostic: bool | None = None
    drop_unasked: bool | None = None
    mode: str | None = None
    guard: bool | None = None
    template: str | None = None
    max_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stream: bool = Field(False, description="send events: progress, the boxes so far, the result")


class Attention(Detect):
    label: str
    place: list[FiniteFloat] = Field(min_length=2, max_length=4, description="a box or a point")


class Found(BaseModel):
    label: str
    score: float


class Box(Found):
    box: tuple[float, float, float, float] = Field(description="x1, y1, x2, y2 in upright pixels")


class Point(Found):
    point: tuple[float, float]


class Line(BaseModel):
    """A line of the detect command's output."""

    image: dict[str, int | str | None]
    detections: list[Box]
    points: list[Point]
    unanswered: list[str] = []
    answer: str
    stop_reason: str
    timings: dict[str, float]


def _json_or_form(model: type[BaseModel]) -> dict[str, Any]:
    extra = described(model)
    content = extra["requestBody"]["content"]
    schema = content["application/json"]["schema"]
    fields = schema["properties"] | {"image": {"type": "string", "format": "binary"}}
    content["multipart/form-data"] = {"schema": schema | {"properties": fields}}
    return extra


@router.post("/detect", response_model=Line, openapi_extra=_json_or_form(Detect))
async def detect(request: Request) -> Response:
    """Find things in an image."""
    service, (body, image) = service_of(request), await _read(request, Detect)
    checked = await _checked(service, body, image)
    if body.stream:
        return EventStream(request.url.path, _events(service, checked))
    return AsciiJSON(checked.record(await service.answer(checked)))


@router.post("/attention", openapi_extra=_json_or_form(Attention))
async def attention(request: Request) -> Response:
    """Where the model looked for one box or point: a grid over the image, which sums to 1."""
    service, (body, image) = service_of(request), await _read(request, Attention)
    if len(body.place) == 3:
        raise Refusal("place has three numbers: give a box's four or a point's two.")
    heatmap = await service.heatmap(await _checked(service, body, image), body.label, body.place)
    return AsciiJSON({"heatmap": heatmap.astype(float).round(6).tolist()})


@router.post("/preview", openapi_extra=_json_or_form(Detect), response_class=Response)
async def preview(request: Request) -> Response:
    """The image as a small JPEG, for formats that browsers cannot show."""
    service, (_, data) = service_of(request), await _read(request, Detect)

    def as_jpeg() -> bytes:
        image, file = service.read(data).image, io.BytesIO()
        image.thumbnail((2 * NOTEBOOK_SIDE,) * 2)
        image.save(file, "JPEG", quality=90)
        return file.getvalue()

    return Response(await service.in_thread(as_jpeg), media_type="image/jpeg")


async def _read(request: Request, model: type[Body]) -> tuple[Body, bytes]:
    values: Any = None
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        async with request.form(max_files=1) as form:
            values = {name: form.getlist(name) for name in form}
            values = {name: each if len(each) > 1 else each[0] for name, each in values.items()}
            file = values.pop("file", None) or values.get("image")
            if hasattr(file, "read"):
                return model.model_validate(values | {"image": ""}), await file.read()
    body: Any = await parsed(request, model) if values is None else model.model_validate(values)
    if not body.image:
        raise Refusal("The request has no image: give one as image.", field="image")
    return body, await image_bytes(body.image, service_of(request).settings)


async def _checked(service: Service, body: Detect, image: bytes) -> Checked:
    fields = body.model_dump(include=set(Detect.model_fields) - {"image", "stream"})
    words = Words(**{name: fields.pop(name) for name in Words._fields if name in fields})
    return await service.check([image], words, **fields)


async def _events(service: Service, request: Checked) -> AsyncGenerator[object, None]:
    async with contextlib.aclosing(service.stream(request)) as updates:
        async for answers, stage, share, words in updates:
            result = request.record(answers) if any(answers) else None
            yield {"stage": stage, "share": share, "progress": words, "result": result}
