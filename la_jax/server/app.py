"""The routes put together, and a server that answers while its model loads."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from la_jax import __version__, demo
from la_jax.server import anylabeling, detect, label_studio, localai, openai
from la_jax.server.errors import AsciiJSON, Refusal, error_response, refusal_of
from la_jax.server.gate import Gate
from la_jax.server.metrics import Metrics
from la_jax.server.service import Service
from la_jax.server.settings import Settings

if TYPE_CHECKING:
    from la_jax.locator import Locator

PAGE = Path(__file__).parent / "page"
_SAMPLES = demo.SAMPLE, demo.SCENES / "05.png", demo.SCENES / "06.png"


def new_app(settings: Settings) -> FastAPI:
    """Requests for the model wait until `app.state.service.begin` is given one."""
    # FastAPI's pages for the description would load scripts from another host.
    app = FastAPI(
        title="la_jax", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False
    )
    metrics = Metrics()
    service = app.state.service = Service(settings, metrics)
    app.state.files = label_studio.Files(settings)
    for protocol in detect, openai, localai, anylabeling, label_studio:
        app.include_router(protocol.router)

    @app.get("/health")
    async def health() -> Response:
        """Always 200. `status` is `loading` or `ok`."""
        status = "ok" if service.is_ready else "loading"
        is_demo, has_key = settings.model == demo.NAME, bool(settings.api_key)
        return AsciiJSON(
            {"status": status, "demo": is_demo, "needs_key": has_key, "max_body": settings.max_body}
        )

    @app.get("/ready")
    async def ready() -> Response:
        """503 until the model has loaded."""
        if not service.is_ready:
            raise Refusal("The model is loading: try again soon.", 503)
        return AsciiJSON({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def counts() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(PAGE / "index.html")

    @app.get("/page/samples/{name}", include_in_schema=False)
    async def sample(name: str) -> Response:
        if not (path := {f"{n}.png": path for n, path in enumerate(_SAMPLES, 1)}.get(name)):
            raise HTTPException(404)
        return FileResponse(path)

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        return error_response(request.url.path, refusal_of(error))

    app.mount("/page", StaticFiles(directory=PAGE))
    app.add_middleware(Gate, settings=settings, metrics=metrics, routes=set(app.openapi()["paths"]))
    return app


class Server(uvicorn.Server):
    """`should_exit`, or a signal, ends it once the requests under way are answered."""

    def __init__(self, settings: Settings, load: Callable[[], "Locator"]) -> None:
        self.app, self._load = new_app(settings), load
        self.failure: BaseException | None = None
        # An access log would hold whatever clients put in their addresses.
        quiet: dict[str, Any] = {"log_config": None, "log_level": "critical", "access_log": False}
        super().__init__(
            uvicorn.Config(self.app, lifespan="off", ws="none", proxy_headers=False, **quiet)
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        loop = asyncio.get_running_loop()

        def load() -> None:
            locator = None
            try:
                locator = self._load()
            except BaseException as error:
                self.failure, self.should_exit = error, True
            with contextlib.suppress(RuntimeError):  # the server has ended
                loop.call_soon_threadsafe(self.app.state.service.begin, locator)

        threading.Thread(target=load, name="la_jax-loader", daemon=True).start()
