"""The page in a real browser."""

import base64
import io
import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from tests.server.helpers import CLASSES, IMAGE, Stalled
from tests.support import lengthy, wait_until

pytestmark = lengthy

NASTY = "<img src=x onerror=alert(1)>'\"@"


@pytest.fixture
def visit(browser):
    context = browser.new_context(
        viewport={"width": 360, "height": 740}, permissions=["clipboard-read", "clipboard-write"]
    )
    context.set_default_timeout(30_000)
    strays = []

    def visit(client):
        page, home = context.new_page(), str(client.base_url)
        page.on("pageerror", strays.append)
        page.on("dialog", strays.append)
        page.on("request", lambda r: r.url.startswith((home, "blob:")) or strays.append(r.url))
        page.goto(home, wait_until="networkidle")
        return page

    yield visit
    context.close()
    assert not strays


def pick(page, data=IMAGE, name="photo.png"):
    page.set_input_files("#file", {"name": name, "mimeType": "image/png", "buffer": data})


def said(page, where, text):
    page.locator(where, has_text=text).wait_for()


def test_from_a_sample_to_the_downloads_by_keyboard(visit, client, exact_locator):
    page, expected = visit(client), exact_locator.detect("demo", CLASSES).to_dict()["detections"]
    for key in "Tab", "Tab", "Enter":
        page.keyboard.press(key)
    said(page, "#status", "sample-1.png")
    page.fill("#words", ", ".join(CLASSES)), page.keyboard.press("Enter")
    said(page, "#status", "Found 2.")
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 360
    plain = page.locator("#view").screenshot()
    page.locator("#found button").first.press("Enter")
    said(page, "#status", "Where the model looked for red square")
    assert (
        page.locator("#view").screenshot() != plain
        and page.locator("#found button:focus").count() == 1
    )
    with page.expect_download() as saved:
        page.click("#save-json")
    assert json.loads(Path(saved.value.path()).read_text())["detections"] == expected
    with page.expect_download() as saved:
        page.click("#save-drawing")
    assert Image.open(saved.value.path()).width == 900
    page.locator("#score").press("End")
    assert page.locator("#found button").count() == 0


def test_the_copied_calls_give_the_same_answer(visit, client, tmp_path, monkeypatch, capsys):
    page = visit(client)
    pick(page, name=f"{NASTY}.png")
    page.fill("#words", f"red square, {NASTY}")
    page.click("#find")
    said(page, "#status", "Found")
    page.click("summary"), page.click("[data-copy=python]"), said(page, "#status", "Copied")
    monkeypatch.chdir(tmp_path), Path(f"{NASTY}.png").write_bytes(IMAGE)
    exec(page.evaluate("() => navigator.clipboard.readText()"), {})
    assert "'label': 'red square'" in capsys.readouterr().out
    assert shlex.split(page.text_content("#curl"))[-2:] == ["--form-string", f"classes={NASTY}"]


@pytest.mark.parametrize(
    "event, field", [("DragEvent", "dataTransfer"), ("ClipboardEvent", "clipboardData")]
)
def test_a_tiff_is_dropped_or_pasted(visit, client, event, field):
    Image.open(io.BytesIO(IMAGE)).save(file := io.BytesIO(), "TIFF")
    page, kind = visit(client), "drop" if event == "DragEvent" else "paste"
    page.evaluate(
        f"""(text) => {{
            const data = new DataTransfer();
            data.items.add(new File([Uint8Array.from(atob(text), (c) => c.charCodeAt())], "a.tif"));
            document.dispatchEvent(new {event}("{kind}", {{{field}: data}}));
        }}""",
        base64.b64encode(file.getvalue()).decode(),
    )
    page.locator("#view").wait_for()


def test_boxes_arrive_as_text_and_stop_cancels(visit, start, exact_locator):
    model = Stalled(exact_locator)
    page = visit(start(lambda: model))
    pick(page), page.fill("#words", "a"), page.click("#find")
    wait_until(lambda: model.handles)
    model.on_boxes[0](replace(exact_locator.detect("demo", CLASSES[0]), labels=[NASTY]))
    said(page, "#found", NASTY)
    assert page.locator("#found img").count() == 0 and page.is_visible("#bar")
    page.click("#stop"), said(page, "#status", "Stopped.")
    wait_until(model.handles[0].cancelled)


def test_each_error_is_explained(visit, start):
    page = visit(client := start(api_key="s3cret"))
    page.click("#find"), said(page, "#error", "Choose an image")
    pick(page), page.click("#find"), said(page, "#error", "Type what")
    page.fill("#words", "red square"), page.click("#find"), said(page, "#error", "API key")
    page.fill("#key", "s3cret"), pick(page, b"words"), said(page, "#error", "not an image")
    pick(page)
    page.fill("#words", "x1" * 9000)
    page.click("#find")
    said(page, "#error", "characters")
    client.server.should_exit = True
    wait_until(lambda: not client.server.servers[0].is_serving())
    page.click("#find"), said(page, "#error", "does not answer")
