"""The command from end to end, on the demo model."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

from la_jax import demo
from la_jax.cli import flags
from tests.support import DATA, ROOT, lengthy, read_jsonl

IMAGES = DATA / "pictures"
EXPECTED = json.loads((IMAGES / "expected.json").read_text())["detections"]
CLASSES = ["--classes", "red square", "green circle"]


@pytest.fixture
def command(command, exact_locator, monkeypatch):
    """The model is loaded once for all, and compiled for one batch size."""
    monkeypatch.setattr(flags, "load_locator", lambda args: exact_locator)
    return partial(command, "--batch-size=1")


def boxes(record):
    return [{"label": found["label"], "box": found["box"]} for found in record["detections"]]


def test_the_readmes_first_command(tmp_path):
    words = ["-m", "la_jax.detect", "--model", "demo", *CLASSES, "--annotated", "annotated.png"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *words], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    record = json.loads(done.stdout)
    assert list(record) == ["image", "detections", "points", "answer", "stop_reason", "timings"]
    assert set(record["timings"]) == {"vision", "prefill", "decode"}
    assert boxes(record) == EXPECTED
    assert all(0.5 < found["score"] <= 1 for found in record["detections"])
    assert "Back end" in done.stderr and "four" in done.stderr
    with Image.open(tmp_path / "annotated.png") as drawn, Image.open(demo.SAMPLE) as sample:
        assert drawn.size == sample.size and drawn.tobytes() != sample.convert("RGB").tobytes()


@lengthy
def test_a_folder_of_images_saved_every_way(command):
    outcome = command("--input", IMAGES, *CLASSES, "--coco", "labels.json")
    records = {Path(record["image"]["path"]).name: record for record in outcome.records}
    assert len(records) == 20
    failed = {name for name, record in records.items() if "error" in record}
    assert (outcome.status, failed) == (1, {"cut_short.jpg", "empty.jpg", "web_page.jpg"})
    for name in records.keys() - failed:
        if not name.startswith(("grey", "too_wide")):
            assert boxes(records[name]) == EXPECTED, name
    assert records["grey16.png"]["answer"] == records["grey8.png"]["answer"]
    images = json.loads(Path("labels.json").read_text())["images"]
    assert len(images) == 17 and all((IMAGES / image["file_name"]).exists() for image in images)


def test_the_peers_flags_give_the_golden_answer(command):
    run = next(
        run
        for run in read_jsonl(DATA / "small/answers.jsonl")
        if (run["weights"], run["mode"], run["template"]) == ("hf", "slow", "jinja")
    )
    image = demo.SCENES.parent / run["image"]
    words = ["--input", image, "--prompt", run["prompt"], "--mode", "slow", "--threads", 0]
    assert command(*words, "--output", "out.json").status == 0
    assert json.loads(Path("out.json").read_text())["answer"] == run["answer"]


def test_classes_in_groups_give_one_merged_line(command):
    (record,) = command("--input", "demo", *CLASSES, "--classes-per-query", 1).records
    assert boxes(record) == EXPECTED
    assert record["answer"].count("<|im_end|>") == 2


def test_several_queries_give_one_line(command):
    words = ["--task", "point", "--query", *CLASSES[1:], "--mode", "slow"]
    (record,) = command("--input", "demo", *words).records
    assert [point["query"] for point in record["points"]] == [0, 1]
    for found, expected in zip(record["points"], EXPECTED, strict=True):
        (x, y), (left, top, right, bottom) = found["point"], expected["box"]
        assert left < x < right and top < y < bottom


def test_a_cut_answer_keeps_its_whole_boxes_and_warns(command):
    outcome = command("--input", "demo", *CLASSES, "--max-new-tokens", 12)
    assert (outcome.status, outcome.records[0]["stop_reason"]) == (0, "length")
    assert boxes(outcome.records[0]) == EXPECTED  # the class that it never reached is asked again
    assert "warning: " in outcome.err and "--max-new-tokens" in outcome.err


def test_a_prompt_too_long_for_the_context_is_one_line(command):
    outcome = command("--input", "demo", "--prompt", "x1" * 20_000)
    assert (outcome.status, outcome.records) == (1, [])
    assert outcome.err.startswith("error: ") and outcome.err.count("\n") == 1


@lengthy
def test_attention_writes_a_figure_beside_the_usual_line(command):
    pytest.importorskip("matplotlib")
    (record,) = command("--input", "demo", *CLASSES, "--attention", "looked.png").records
    assert boxes(record) == EXPECTED
    with Image.open("looked.png") as figure:
        assert len(figure.convert("RGB").getcolors(1 << 24)) > 50
