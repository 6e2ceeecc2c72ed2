"""Label Studio's ML backend. Its health and setup calls must answer at once, whatever else runs."""

import asyncio
import base64
import logging
import secrets
import time
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import httpx
from fastapi import APIRouter, Request, Response
from lxml import etree
from pydantic import BaseModel, Field

from la_jax.data.formats.label_studio import region
from la_jax.labelling.questions import Record, Words, labels_of
from la_jax.prompts import label_key
from la_jax.server.bodies import (
    FetchRefused,
    described,
    fetch,
    image_bytes,
    is_at,
    new_client,
    parsed,
    service_of,
)
from la_jax.server.errors import AsciiJSON, Refusal, refusal_of
from la_jax.server.service import Service
from la_jax.server.settings import MOST_TASKS, Settings

log = logging.getLogger("la_jax.server")

router = APIRouter(prefix="/label-studio", tags=["Label Studio"])

_SHARE_OF_TIME = 0.8  # of its limit, after which a batch is given back
_AT_ONCE = 4  # tasks
_TOKEN_SECONDS = 60  # an access token lasts five minutes
_MOST_PROJECTS = 1000
_FILE_PATHS = "/data/", "/storage-data/", "/tasks/"


class Setup(BaseModel):
    project: str | int = ""
    config: str = Field(alias="schema")
    access_token: str | None = Field(None, max_length=200)


class Task(BaseModel):
    id: int | None = None
    data: dict[str, Any]


class Context(BaseModel):
    result: list[dict[str, Any]] = []


class Params(BaseModel):
    context: Context | None = None


class Predict(BaseModel):
    tasks: list[Task] = Field(max_length=MOST_TASKS)
    project: str | int | None = ""
    label_config: str
    params: Params | None = None


class Control(NamedTuple):
    """The part of a label config that takes our boxes or points."""

    name: str
    image: str
    key: str  # of a task's data
    labels: dict[str, str]  # what is stored, by what is asked for
    takes_points: bool

    @classmethod
    def of(cls, config: str) -> "Control":
        parser = etree.XMLParser(resolve_entities=False, no_network=True, encoding="utf-8")
        try:
            root = etree.fromstring(config.strip().encode(errors="replace"), parser)
        except etree.XMLSyntaxError as error:
            raise Refusal("The label config is not well-formed XML: mend it.") from error
        if root.getroottree().docinfo.doctype:
            raise Refusal("The label config declares a document type: remove that.")
        images = {each.get("name"): each.get("value", "") for each in root.iter("Image")}
        for control in *root.iter("RectangleLabels"), *root.iter("KeyPointLabels"):
            values = (each for each in control.iter("Label") if each.get("value", "").strip())
            labels = {e.get("value").strip(): e.get("alias") or e.get("value") for e in values}
            if labels and (key := images.get(image := control.get("toName"), "")).startswith("$"):
                return cls(
                    control.get("name"), image, key[1:], labels, control.tag == "KeyPointLabels"
                )
        raise Refusal(
            "The label config has no RectangleLabels or KeyPointLabels for an Image: add one, "
            "with a Label for each class."
        )

    def stored(self, label: str) -> str | None:
        return next((v for k, v in self.labels.items() if label_key(k) == label_key(label)), None)


class Files:
    """Gets tasks' images. A token goes only to the address that the operator gave."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._base = settings, settings.label_studio_url.rstrip("/")
        self._tokens: dict[str, str] = {}  # by project, from its setup
        self._access, self._expires = "", 0.0
        self.seconds_each = 0.0  # that tasks have lately taken

    def remember(self, project: str, token: str) -> None:
        self._tokens[project[:100]] = token
        if len(self._tokens) > _MOST_PROJECTS:
            del self._tokens[next(iter(self._tokens))]

    async def get(self, value: str, task: Task, project: str) -> bytes:
        if value.startswith("upload/"):
            value = f"/storage-data/uploaded/?filepath={quote(value)}"
        elif value.startswith(("s3://", "gs://", "azure-blob://")):
            uri = base64.urlsafe_b64encode(value.encode()).decode()
            value = f"/tasks/{task.id}/presign/?fileuri={uri}"
        if not (value.startswith("/") or is_at(value, self._base)):
            return await image_bytes(value, self._settings)
        if not self._base:
            raise Refusal("Label Studio holds the image: start the server with --label-studio-url.")
        url = self._base + value if value.startswith("/") else value
        path = unquote(url.partition("?")[0]).replace("\\", "/")
        if ".." in path.split("/") or not any(each in path for each in _FILE_PATHS):
            raise Refusal("The task's image is none of Label Studio's files: check its address.")
        try:
            return await fetch(url, self._settings, await self._authorization(project))
        except FetchRefused as error:
            if error.remote_status != 401:
                raise
            self._expires = 0
            raise Refusal(
                "Label Studio refused the token: put a personal access token in "
                "LABEL_STUDIO_API_KEY, or turn on legacy tokens in its organization's settings."
            ) from error

    async def _authorization(self, project: str) -> str:
        key = self._settings.label_studio_key or self._tokens.get(project[:100], "")
        if key != self._settings.label_studio_key or key.count(".") != 2:
            return key and f"Token {key}"
        if time.monotonic() > self._expires:  # a personal token only serves to get another
            try:
                async with new_client() as client:
                    reply = await client.post(
                        f"{self._base}/api/token/refresh/", json={"refresh": key}
                    )
                self._access = reply.raise_for_status().json()["access"]
            except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
                raise Refusal(
                    "Label Studio did not take the personal access token: check "
                    "LABEL_STUDIO_API_KEY and --label-studio-url."
                ) from error
            self._expires = time.monotonic() + _TOKEN_SECONDS
        return f"Bearer {self._access}"


@router.get("/health")
@router.get("/", include_in_schema=False)
async def health() -> Response:
    return AsciiJSON({"status": "UP"})


@router.post("/setup", openapi_extra=described(Setup))
async def setup(request: Request) -> Response:
    body = Setup.model_validate_json(await request.body())
    Control.of(body.config)
    if body.access_token:
        request.app.state.files.remember(str(body.project), body.access_token)
    return AsciiJSON({"model_version": service_of(request).settings.version})


@router.post("/webhook")
async def webhook() -> Response:
    """Ignored: `finetune` trains on a project's export."""
    return AsciiJSON({"status": "ignored"})


@router.post("/predict", openapi_extra=described(Predict))
async def predict(request: Request) -> Response:
    """For several tasks that would take too long, one result has it ask for each alone."""
    service, body = service_of(request), await parsed(request, Predict)
    files: Files = request.app.state.files
    control, version = Control.of(body.label_config), service.settings.version
    nothing = AsciiJSON({"results": [{"result": [], "model_version": version}]})
    context = body.params and body.params.context
    if (asked := _asked(control, context.result if context else None)) is None:
        return nothing
    turns, count = asyncio.Semaphore(_AT_ONCE), len(body.tasks)

    async def one(task: Task) -> Record | Refusal:
        async with turns:
            try:
                if not isinstance(value := task.data.get(control.key), str):
                    raise Refusal(f"The task has no image under {control.key!r}.")
                image = await files.get(value, task, str(body.project))
                return await _prediction(service, image, control, *asked)
            except Exception as error:
                return refusal_of(error)

    limit, began = _SHARE_OF_TIME * service.settings.label_studio_timeout, time.monotonic()
    if count > 1 and count * files.seconds_each > limit:
        return nothing
    try:
        async with asyncio.timeout(limit if count > 1 else None):
            results = await asyncio.gather(*map(one, body.tasks))
    except TimeoutError:
        return nothing
    finally:
        files.seconds_each = (time.monotonic() - began) / max(count, 1)
    failures = [each for each in results if isinstance(each, Refusal)]
    if failures and len(failures) == count:
        raise failures[0]
    for failure in failures[:3]:
        log.warning("One of Label Studio's tasks failed: %s", failure)
    # Nothing is stored for an empty list, so that task can be tried again.
    return AsciiJSON({"results": [[] if isinstance(each, Refusal) else each for each in results]})


def _asked(control: Control, regions: Sequence[Record] | None) -> tuple[Words, str] | None:
    """The question, and the label for what is none of the config's. None if nothing is asked."""
    values = [each["value"] for each in regions or () if isinstance(each.get("value"), dict)]
    texts, chosen = (
        [
            t.strip()
            for v in values
            for k in keys
            if isinstance(v.get(k), list)
            for t in v[k]
            if isinstance(t, str)
        ]
        for keys in (["text"], ["rectanglelabels", "keypointlabels"])
    )
    chosen = [asked for asked, stored in control.labels.items() if stored in chosen]
    names = chosen if regions is not None else list(control.labels)
    if text := next(filter(None, reversed(texts)), ""):
        names = [name.strip() for name in text.split(",") if name.strip()]
        if not all(map(control.stored, names)):
            named = (name for name in control.labels if name.casefold() in text.casefold())
            label = control.labels[next(iter([*chosen, *named, *control.labels]))]
            return Words(query=[text], task="point" if control.takes_points else "ground"), label
    if not names:
        return None
    return (Words(query=names, task="point") if control.takes_points else Words(classes=names)), ""


async def _prediction(
    service: Service, image: bytes, control: Control, words: Words, usual: str
) -> Record:
    record = await service.detect(image, words)
    size, regions = (record["image"]["width"], record["image"]["height"]), []
    for each in record["points" if control.takes_points else "detections"]:
        if label := control.stored(each["label"]) or usual:
            box = each.get("box") or 2 * each["point"]
            found = region(label, box, size, control.name, control.image)
            if control.takes_points:
                point = {"x": found["value"]["x"], "y": found["value"]["y"], "width": 0.5}
                found |= {"type": "keypointlabels", "value": point | {"keypointlabels": [label]}}
            regions.append(found | {"id": secrets.token_hex(5), "score": each["score"]})
    score = labels_of(record).confidence
    return {"result": regions, "score": score, "model_version": service.settings.version}
