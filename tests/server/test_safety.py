"""Who may ask, what is refused, and what happens under load."""

import base64
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import pytest
from PIL import Image

from la_jax import demo, serve
from la_jax.errors import CheckpointError
from tests.server.helpers import (
    CLASSES,
    IMAGE,
    Stalled,
    data_url,
    detect,
    events,
    metric,
    other_server,
)
from tests.support import ROOT, lengthy, wait_until


def png(size):
    Image.new("1", size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def stalled(exact_locator):
    return Stalled(exact_locator)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_an_open_address_needs_a_key(host, capsys, monkeypatch):
    monkeypatch.setenv("LA_JAX_API_KEY", " ")
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    assert serve.main(["--model", "demo", "--host", host]) == 1
    assert "LA_JAX_API_KEY" in capsys.readouterr().err


def test_a_port_that_is_taken_is_one_line(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert serve.main(["--port", str(taken.getsockname()[1])]) == 1
    assert capsys.readouterr().err.count("\n") == 1


def test_each_protocols_way_to_send_the_key(start, caplog):
    client = start(api_key="s3cret")
    basic = "Basic " + base64.b64encode(b"anyone:s3cret").decode()
    for name, value in [
        ("Authorization", "Bearer s3cret"),
        ("Authorization", basic),
        ("Token", "s3cret"),
        ("x-api-key", "s3cret"),
    ]:
        assert client.get("/v1/models", headers={name: value}).status_code == 200
        assert client.get("/v1/models", headers={name: value[:-4]}).status_code == 401
    for path, methods in client.get("/openapi.json").json()["paths"].items():
        is_open = path in ("/health", "/ready", "/label-studio/webhook")
        assert (client.request(next(iter(methods)), path).status_code == 401) != is_open
    assert "s3cret" not in caplog.text + repr(client.server.app.state.service.settings)


@pytest.mark.parametrize(
    "headers, status",
    [
        ({"Host": "other.test"}, 403),
        ({"Host": "other.test", "Origin": "http://other.test"}, 403),
        ({"Host": "127.0.0.1.other.test"}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Origin": "https://proxy.test"}, 200),
    ],
)
def test_other_origins_are_kept_out(start, headers, status):
    assert (
        start(server_names=("proxy.test",)).get("/v1/models", headers=headers).status_code == status
    )


def test_no_path_is_read_and_only_listed_hosts_are_fetched(start):
    with (
        other_server(lambda *_: (200, {}, IMAGE)) as (unlisted, calls),
        other_server(
            lambda path, _: {"/a": (200, {}, IMAGE), "/large": (200, {}, bytes(2 * 10**6))}.get(
                path, (302, {"Location": unlisted}, b"")
            )
        ) as (listed, _),
    ):
        client = start(image_hosts=(listed.removeprefix("http://"),), max_body=1)
        disguised = f"{listed}@{unlisted.removeprefix('http://')}"
        for image in (
            "demo",
            str(demo.SAMPLE),
            demo.SAMPLE.as_uri(),
            unlisted,
            f"{listed}/on",
            disguised,
        ):
            assert detect(client, image).status_code == 400
        assert detect(client, f"{listed}/large").status_code == 413
        assert len(detect(client, f"{listed}/a").json()["detections"]) == 2 and not calls
    assert detect(client, classes=None, classes_file=str(demo.ANNOTATIONS)).status_code == 400
    assert client.get("/page/%2e%2e/app.py").status_code == 404


@pytest.mark.parametrize(
    "fields, status, cause",
    [
        ({"image": b"words"}, 400, "not an image"),
        ({"image": IMAGE[:-200]}, 400, "damaged"),
        ({"image": png((8000, 8000))}, 413, "million pixels"),
        ({"image": bytes(10**6)}, 413, "1 MB"),
        ({"image": png((4000, 4000)), "tile": 28 * 4}, 400, "tiles"),
        ({"classes": [f"c{n}" for n in range(300)]}, 400, "256 classes"),
        ({"classes": ["x" * 30_000]}, 400, "characters"),
        ({"classes": ["x1" * 900]}, 400, "context"),
        ({"classes": [" "]}, 400, "empty"),
        ({"classes": ["\ud800"]}, 400, "not valid"),
        ({"classes": None}, 400, "Nothing to look for"),
        ({"query": "a"}, 400, "only one"),
        ({"max_new_tokens": 10**5}, 400, "8,192"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"mode": "quick"}, 400, "mode"),
        ({"colour": "red"}, 400, "colour is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_never_reaches_the_model(start, stalled, fields, status, cause):
    language = replace(stalled.config.language, max_positions=1000)
    stalled.config = replace(stalled.config, language=language)
    reply = detect(start(lambda: stalled, max_body=1), **fields)
    assert reply.status_code == status and cause in reply.json()["error"]["message"]
    assert not stalled.handles


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"[" * 10**5, b"\xff\xfe", b'{"image": 1}'], ids=len
)
def test_a_broken_body_is_refused_on_every_route(client, body):
    for path, methods in client.get("/openapi.json").json()["paths"].items():
        for kind in "application/json", "multipart/form-data; boundary=x", "multipart/form-data":
            if "post" in methods and "webhook" not in path:
                reply = client.post(path, content=body, headers={"Content-Type": kind})
                assert reply.status_code == 400 and reply.json()


def test_a_body_of_unstated_length_is_cut_off(start, stalled):
    client = start(lambda: stalled, max_body=1)
    assert client.post("/v1/detect", content=iter([bytes(600_000)] * 2)).status_code == 413


def test_health_answers_while_the_model_loads(start, exact_locator):
    may_load = threading.Event()
    client = start(lambda: may_load.wait(60) and exact_locator)
    with ThreadPoolExecutor() as pool:
        early = pool.submit(detect, client)
        assert client.get("/health").json()["status"] == "loading"
        assert client.get("/ready").status_code == 503 and metric(client, "model_ready") == 0
        may_load.set()
        assert early.result().status_code == client.get("/ready").status_code == 200


def test_a_model_that_cannot_load_ends_the_command(capsys):
    assert serve.main(["--model", "absent.gguf", "--port", "0"]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("error: ")


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(start, stalled, stream):
    client = start(lambda: stalled, max_queue=1)
    body = json.dumps({"image": data_url(), "classes": CLASSES, "stream": stream})
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as waiting:
        head = f"POST /v1/detect HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        waiting.sendall((head + body).encode())
        wait_until(lambda: stalled.handles)
        refusal = detect(client)
        assert refusal.status_code == 429 and int(refusal.headers["Retry-After"]) > 0
        assert client.get("/health").status_code == 200
    wait_until(lambda: metric(client, 'requests_total{route="/v1/detect",status="499"}') == 1)
    assert stalled.handles[0].cancelled() and metric(client, "queued_requests") == 0


def test_a_failure_of_the_model_is_one_requests_alone(start, stalled, exact_locator):
    client = start(lambda: stalled)
    with ThreadPoolExecutor() as pool:
        replies = []
        for number, stream in enumerate([False, True, False], 1):
            replies.append(pool.submit(detect, client, png((number, 9)), stream=stream))
            wait_until(lambda: len(stalled.handles) == len(replies))
        stalled.handles[0].set_exception(KeyError("a detail"))
        stalled.handles[1].set_exception(CheckpointError("NaN in /home/me/model.gguf"))
        stalled.handles[2].set_result(exact_locator.detect("demo", CLASSES))
        bug, damaged, fine = (each.result() for each in replies)
    assert (bug.status_code, fine.status_code) == (500, 200) and "detail" not in bug.text
    assert events(damaged)[-1]["error"]["message"] == "NaN in .../model.gguf"


def test_scenes_are_kept_by_content_within_their_budget(start, exact_locator):
    client = start(scene_memory=2.5 * exact_locator.encode("demo").nbytes / 10**6)
    with ThreadPoolExecutor() as pool:
        seconds = [r.json()["timings"]["vision"] for r in pool.map(detect, [client] * 2)]
    assert min(seconds) == 0 < max(seconds)
    for extra in b"1", b"2":
        detect(client, IMAGE + extra)
    assert metric(client, "scene_bytes") == 2 * exact_locator.encode("demo").nbytes
    assert detect(client, IMAGE + b"1").json()["timings"]["vision"] == 0
    assert detect(client).json()["timings"]["vision"] > 0


@lengthy
def test_sigterm_finishes_what_is_running():
    command = [sys.executable, "-m", "la_jax.serve", "--model", "demo", "--port", "0"]
    environment = os.environ | {"LA_JAX_API_KEY": "s3cret"}
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            address = re.search(r"http://\S+", process.stderr.readline())[0]
            client = httpx.Client(base_url=address, headers={"Token": "s3cret"}, timeout=120)
            with ThreadPoolExecutor() as pool:
                reply = pool.submit(detect, client)
                wait_until(lambda: metric(client, "queued_requests") == 1)
                process.send_signal(signal.SIGTERM)
            assert len(reply.result().json()["detections"]) == 2 and process.wait(60) == 0
            assert not re.search("s3cret|Traceback", process.stderr.read())
        finally:
            process.kill()
