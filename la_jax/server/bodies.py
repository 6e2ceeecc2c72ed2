"""What the protocols share in reading requests and in streaming replies."""

import asyncio
import base64
import contextlib
import json
import ssl
from collections.abc import AsyncGenerator
from functools import cache
from typing import Any, TypeVar
from urllib.parse import urljoin

import httpx
from fastapi import Request
from pydantic import BaseModel
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from la_jax.server.errors import Refusal, error_body, refusal_of
from la_jax.server.service import Service
from la_jax.server.settings import Settings

Body = TypeVar("Body", bound=BaseModel)

_FETCH_SECONDS = 30
_MOST_REDIRECTS = 5


def service_of(request: Request) -> Service:
    return request.app.state.service


async def parsed(request: Request, model: type[Body]) -> Body:
    return await service_of(request).in_thread(model.model_validate_json, await request.body())


def described(model: type[BaseModel]) -> dict[str, Any]:
    """For OpenAPI, which does not see a body that a route reads for itself."""
    schema = model.model_json_schema()
    parts = schema.pop("$defs", {})

    def inlined(value: Any) -> Any:
        if isinstance(value, dict):
            if "$ref" in value:
                return inlined(parts[value["$ref"].rpartition("/")[2]])
            return {key: inlined(each) for key, each in value.items()}
        return list(map(inlined, value)) if isinstance(value, list) else value

    content = {"application/json": {"schema": inlined(schema)}}
    return {"requestBody": {"required": True, "content": content}}


async def image_bytes(text: str, settings: Settings) -> bytes:
    """From Base64, a data URL, or the URL of a listed host. Never from a path."""
    if text[:8].lower().startswith(("http://", "https://")):
        return await fetch(text, settings)
    encoded = text.partition(",")[2] if text.startswith("data:") else text
    try:
        plain = "".join(encoded.split()).rstrip("=")
        return base64.b64decode(plain + "=" * (-len(plain) % 4), b"-_", validate=True)
    except ValueError as error:
        raise Refusal(
            "The image is not Base64: send the file's content, since no path is read."
        ) from error


async def fetch(url: str, settings: Settings, authorization: str | None = None) -> bytes:
    """`authorization` goes only to the operator's Label Studio, whatever redirects there are."""
    limit = settings.max_body * 10**6
    try:
        async with asyncio.timeout(_FETCH_SECONDS), new_client() as client:
            for _ in range(_MOST_REDIRECTS):
                is_trusted = authorization is not None and is_at(url, settings.label_studio_url)
                if not (is_trusted or _is_listed(url, settings)):
                    raise Refusal(
                        "This server fetches no image from that address: send it as Base64, or "
                        "start the server with --image-host."
                    )
                headers = {"Authorization": authorization} if is_trusted and authorization else {}
                client.cookies.clear()  # which would follow to another port
                async with client.stream("GET", url, headers=headers) as reply:
                    if reply.has_redirect_location:
                        url = urljoin(url, reply.headers["location"])
                        continue
                    if not reply.is_success:
                        raise FetchRefused(reply.status_code)
                    data = bytearray()
                    async for chunk in reply.aiter_raw():
                        data += chunk
                        if len(data) > limit:
                            raise Refusal(f"The image has over {settings.max_body} MB.", 413)
                    return bytes(data)
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, ValueError) as error:
        cause = type(error).__name__
        raise Refusal(f"The image could not be fetched ({cause}): check its address.") from error
    raise Refusal("The image's address redirects too often: give the last one.")


class FetchRefused(Refusal):
    def __init__(self, status: int) -> None:
        super().__init__(f"The image's server answered {status}: check its address.")
        self.remote_status = status


def new_client() -> httpx.AsyncClient:
    """The environment's proxy would see the token, and its .netrc would add others."""
    headers = {"Accept-Encoding": "identity"}
    return httpx.AsyncClient(
        headers=headers, trust_env=False, timeout=_FETCH_SECONDS, verify=_tls()
    )


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def is_at(url: str, base: str) -> bool:
    return bool(base) and _origin(url) == _origin(base)


def _is_listed(url: str, settings: Settings) -> bool:
    scheme, host, port = _origin(url)
    names = {host, f"{host}:{port}", f"[{host}]", f"[{host}]:{port}"}
    return scheme in ("http", "https") and not names.isdisjoint(settings.image_hosts)


def _origin(url: str) -> tuple[str, str, int | None]:
    """As the client that connects reads it."""
    with contextlib.suppress(httpx.InvalidURL, ValueError):
        parts = httpx.URL(url)
        return parts.scheme, parts.host, parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    return "", "", None


class EventStream(StreamingResponse):
    """Server-sent events. A failure after the headers is the last of them."""

    def __init__(self, path: str, events: AsyncGenerator[object, None]) -> None:
        self._events = events

        async def lines() -> AsyncGenerator[str, None]:
            try:
                async for event in events:
                    yield f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n"
            except Exception as error:
                yield f"data: {json.dumps(error_body(path, refusal_of(error)))}\n\n"

        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        super().__init__(lines(), headers=headers, media_type="text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._events):  # the gate watches for a client that leaves
            await self.stream_response(send)
