"""The detect command with an example in place of words."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from la_jax.cli import flags
from tests.cli.scripted import lines
from tests.support import DATA, DEMO, SCENES, lengthy, read_jsonl

RUNS = read_jsonl(DATA / "small" / "several_pictures.jsonl")
CASES = {run["case"]: run for run in RUNS if run["guard"]}
BOX = "--visual-prompt-box", 1, 2, 300, 400


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("crop_worker", ["--visual-prompt-box", 0, 50, 400, 350]),
        (
            "given_worker",
            ["--visual-prompt", SCENES / "00.png", "--yolo", "set", "--coco", "c.json"],
        ),
        (
            "crop_and_given_appended_worker",
            [
                *("--task", "point", "--query", "red square", "--visual-prompt", SCENES / "04.png"),
                *("--visual-prompt-box", 0.1, 0.5, 0.5, 0.8),
                *("--visual-prompt-box-format", "normalized_1"),
            ],
        ),
    ],
)
@lengthy
def test_answers_are_the_official_ones(command, exact_locator, monkeypatch, case, words):
    monkeypatch.setattr(flags, "load_locator", lambda args: exact_locator)
    run = CASES[case]
    outcome = command("--input", DEMO / run["image"], "--max-new-tokens", 48, *words)
    assert (outcome.status, outcome.records[0]["answer"]) == (0, run["answer"])


def test_a_job_resumes_only_with_the_same_example(command, locator):
    locator.encode = lambda image: image
    Image.new("RGB", (9, 9), "red").save("red.png")
    shutil.copy("red.png", "moved.png")

    def asked(*words):
        job = "--input", "photos", "--classes", "bird", "--output", "out.jsonl"
        assert command(*job, *words).status == 0
        return len(locator.asked())

    assert (asked(), asked("--visual-prompt", "red.png")) == (3, 3)
    assert not any("unasked" in each for each in lines("out.jsonl")[0]["detections"])
    assert (asked("--visual-prompt", "moved.png"), asked()) == (0, 0)
    Image.new("RGB", (9, 9), "blue").save("red.png")
    assert asked("--visual-prompt", "red.png") == 3
    assert (asked(*BOX), asked(*BOX), asked(*BOX[:-1], 401)) == (3, 0, 3)
    assert asked(*BOX, "--visual-prompt-box-format", "pixel") == 3
    assert asked(*BOX, "--replace-text", "bird") == 3


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--visual-prompt", "none.png"], "Cannot open none.png"),
        (["--visual-prompt", ""], "is empty"),
        (["--visual-prompt", "example.png", "--annotated", "example.png"], "is an input"),
        (["--classes", "cat", "--replace-text", "cat"], "needs an example"),
        (["--classes", "cat", "--visual-prompt-box-format", "pixel"], "describes a box"),
        ([*BOX, "--classes", "cat", "--replace-text", "dog"], "does not hold"),
        ([*BOX[:-1], "nan"], "four numbers"),
        ([*BOX, "--template", "jinja"], "template worker"),
        ([*BOX, "--tile", 56], "not in a tile"),
        ([*BOX, "--attention", "a.png"], "explains one image"),
    ],
)
def test_refusals_come_before_the_model_loads(command, monkeypatch, words, cause):
    monkeypatch.setattr(flags, "load_locator", lambda args: pytest.fail("the model was loaded"))
    shutil.copy(SCENES / "00.png", Path("example.png"))
    outcome = command("--input", "demo", *words)
    assert (outcome.status, outcome.err.count("\n")) == (1, 1) and cause in outcome.err
