"""What every request passes first: who may ask, how much, and whether they are still there."""

import asyncio
import base64
import contextlib
import hashlib
import hmac
import ipaddress
import time
from collections.abc import Collection, Iterator
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from la_jax.server.errors import Refusal, error_response, refusal_of
from la_jax.server.metrics import Metrics
from la_jax.server.settings import Settings

# Label Studio sends no key with its webhooks, which are ignored. The page asks for the key itself.
_OPEN = ("/", "/health", "/ready", "/openapi.json", "/label-studio/webhook")
_NEVER_QUEUED = ("/label-studio/setup", "/label-studio/webhook")
_SMALL_BODY = 2 * 10**6  # bytes, for those
_BODY_SECONDS = 120
_LEFT = 499  # as nginx logs a client that left
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; "
    "frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class Gate:
    def __init__(
        self, app: ASGIApp, settings: Settings, metrics: Metrics, routes: Collection[str]
    ) -> None:
        self._app, self._settings, self._metrics, self._routes = app, settings, metrics, routes
        self._queued = 0
        metrics.queued.set_function(lambda: self._queued)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path, began, status, is_whole = scope["path"], time.monotonic(), 0, False

        async def reply(message: Message) -> None:
            nonlocal status, is_whole
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(_HEADERS)
            else:
                is_whole = not message.get("more_body")
            await send(message)

        try:
            self._check(path, Headers(scope=scope))
            takes_place = scope["method"] == "POST" and path not in _NEVER_QUEUED
            with self._place() if takes_place else contextlib.nullcontext():
                limit = self._settings.max_body * 10**6 if takes_place else _SMALL_BODY
                if (body := await _body(scope, receive, limit)) is not None:
                    await self._until_it_leaves(scope, body, receive, reply)
        except Exception as error:
            refusal = refusal_of(error)
            if not status:
                await error_response(path, refusal)(scope, receive, reply)
        route = path if path in self._routes else "other"
        self._metrics.count(route, status if is_whole else _LEFT, time.monotonic() - began)

    def _check(self, path: str, headers: Headers) -> None:
        settings, host = self._settings, headers.get("host", "").lower()
        # A page can point a name of its own at this machine, and is then of the same origin.
        if settings.is_local and not (is_loopback(_name_in(host)) or self._is_ours(host)):
            raise Refusal(
                "This server does not go by that name: use localhost, or give it --server-name.",
                403,
            )
        origin = headers.get("origin", f"//{host}").lower().partition("//")[2]
        if origin != host and not self._is_ours(origin):
            raise Refusal("A page of another origin cannot use this server.", 403)
        if settings.api_key and path not in _OPEN and not path.startswith("/page/"):
            wanted = _digest(settings.api_key.encode())
            if not sum(hmac.compare_digest(_digest(key), wanted) for key in _keys_in(headers)):
                raise Refusal("The API key is missing or wrong: send the server's.", 401)

    def _is_ours(self, address: str) -> bool:
        return _name_in(address) in self._settings.server_names

    @contextlib.contextmanager
    def _place(self) -> Iterator[None]:
        if self._queued >= self._settings.max_queue:
            raise Refusal("The server's queue is full: try again in a few seconds.", 429)
        self._queued += 1
        try:
            yield
        finally:
            self._queued -= 1

    async def _until_it_leaves(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        work = asyncio.ensure_future(self._app(scope, messages.get, send))
        left = asyncio.ensure_future(receive())  # after the body, nothing else can come
        try:
            await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
            work.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await work


async def _body(scope: Scope, receive: Receive, limit: int) -> bytes | None:
    """None if the client has left."""
    too_large = Refusal(f"The request has over {limit // 10**6} MB: send a smaller one.", 413)
    if (stated := Headers(scope=scope).get("content-length", "")).isdecimal() and int(
        stated
    ) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) > limit:
                    raise too_large
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        raise Refusal(f"The request took over {_BODY_SECONDS} s to arrive.", 408) from None
    return None


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def _name_in(address: str) -> str:
    try:
        return "" if "@" in address else urlsplit(f"//{address}").hostname or ""
    except ValueError:
        return ""


def _keys_in(headers: Headers) -> Iterator[bytes]:
    """As OpenAI's and LocalAI's clients, X-AnyLabeling and Label Studio send one."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            yield base64.b64decode(value).partition(b":")[2]
    for key in value.strip(), headers.get("x-api-key", ""), headers.get("token", ""):
        yield key.encode("latin-1")


def _digest(key: bytes) -> bytes:
    """So that not even a key's length shows in the time of comparing."""
    return hashlib.sha256(key).digest()
