import base64
import contextlib
import http.server
import json
import re
import socket
import threading
from concurrent.futures import Future

import httpx

from la_jax import demo
from la_jax.server.app import Server
from la_jax.server.settings import Settings

IMAGE = demo.SAMPLE.read_bytes()
CLASSES = ["red square", "green circle"]


def data_url(data=IMAGE):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def detect(client, image=IMAGE, headers=None, **fields):
    image = data_url(image) if isinstance(image, bytes) else image
    body = json.dumps({"image": image, "classes": CLASSES} | fields)
    return client.post("/v1/detect", content=body, headers=headers)


def events(reply):
    return [json.loads(line[6:]) for line in reply.iter_lines() if line]


def metric(client, name):
    found = re.search(rf"^la_jax_{re.escape(name)} (.*)", client.get("/metrics").text, re.MULTILINE)
    return float(found[1]) if found else 0


@contextlib.contextmanager
def serving(load, **settings):
    server, listener = Server(Settings(**settings), load), socket.create_server(("127.0.0.1", 0))
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    thread.start()
    try:
        with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
            client.server = server
            yield client
    finally:
        server.should_exit = server.force_exit = True
        thread.join(30)


class Stalled:
    """A model that answers only when the test does it."""

    def __init__(self, locator):
        self.config, self.tokenizer, self.handles, self.on_boxes = (
            locator.config,
            locator.tokenizer,
            [],
            [],
        )

    def submit_all(self, image, questions, on_scene, **options):
        self.on_boxes += [on_boxes for _, on_boxes in questions]
        self.handles += (handles := [Future() for _ in questions])
        return handles

    def progress(self):
        return None


@contextlib.contextmanager
def other_server(reply):
    """`reply(path, headers)` gives a status, headers and a body. Yields its address and calls."""
    calls = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            calls.append((self.path, dict(self.headers)))
            status, headers, body = reply(self.path, self.headers)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", calls
        server.shutdown()
