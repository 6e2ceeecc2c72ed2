"""What the command does with answers, and with failures part of the way through."""

import json
import os
import re
import resource
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image
from pycocotools.coco import COCO

from la_jax import demo, prompts
from la_jax.data.read import read_dataset
from tests.cli.scripted import interrupt, lines, listing
from tests.support import DATA

pytestmark = pytest.mark.usefixtures("locator")


@pytest.mark.parametrize(
    "words, expected",
    [
        (
            ["--classes", "a", "b", "--classes", "c"],
            [*prompts.detect_in_groups(["a", "b", "c"], 3)],
        ),
        (["--task", "detect", "--query", "a</c>b"], [*prompts.detect_in_groups(["a", "b"], 3)]),
        (["--query", "a", "--query", "b"], [prompts.ground("a"), prompts.ground("b")]),
        (["--task", "ground-one", "--query", "a"], [prompts.ground_one("a")]),
        (["--task", "read_text"], [prompts.read_text()]),
        (["--prompt", "Any words"], ["Any words"]),
    ],
)
def test_flags_become_prompts(command, locator, words, expected):
    outcome = command("--model", "demo", *words)
    assert [record["image"]["path"] for record in outcome.records] == [str(demo.SAMPLE)]
    assert [prompt for _, prompt in locator.items] == expected
    assert all(image is locator.items[0][0] for image, _ in locator.items)
    assert locator.options == {}


def test_decoding_flags_reach_the_locator(command, locator):
    words = "--mode slow --no-guard --template worker --max-new-tokens 9 --temperature 0.7"
    words += " --top-p 0.9 --top-k 5 --repetition-penalty 1.1 --seed 0 --batch-size 3"
    command("--input", "demo", "--query", "a", *words.split())
    assert locator.batch_size == 3
    assert locator.options == {
        **{"mode": "slow", "guard": False, "template": "worker", "max_new_tokens": 9},
        **{"temperature": 0.7, "top_p": 0.9, "top_k": 5, "repetition_penalty": 1.1, "seed": 0},
    }


def test_a_comma_separated_class_list_gets_a_hint(command):
    assert "one class" in command("--input", "demo", "--classes", "cat,dog").err


def test_several_prompts_give_one_line_that_tells_them_apart(command):
    typed = prompts.detect("cat").text
    outcome = command("--input", "photos", "--prompt", typed, "Point to: dog.")
    assert len(outcome.records) == 3
    record = outcome.records[2]
    assert [query["prompt"] for query in record["queries"]] == [typed, "Point to: dog."]
    found = [(box["query"], box["label"], "unasked" in box) for box in record["detections"]]
    assert found == [(0, "cat", False), (0, "dog", True), (1, "Cat", False), (1, "dog", False)]


def test_one_bad_image_does_not_lose_the_others(command):
    shutil.copy(DATA / "pictures/broken/cut_short.jpg", "photos/a2.jpg")
    outcome = command("--input", "photos", "--query", "a", "b", "--annotated", "drawn")
    assert outcome.status == 1
    assert ["error" in record for record in outcome.records] == [False, True, False, False]
    assert "error: photos/a2.jpg is damaged" in outcome.err and "4/4" in outcome.err
    assert listing("drawn") == ["a.png", "b.webp.png", "sub/a.png"]


def test_annotated_names_never_collide(command):
    for name in "A.png", "b.webp.png", "c.jpg":
        Image.new("RGB", (200, 100)).save(f"photos/{name}")
    outcome = command("--input", "photos", "demo", "--query", "a", "--annotated", "drawn")
    names = listing("drawn")
    assert len({name.casefold() for name in names}) == len(outcome.records) >= 6
    assert {Image.open(f"drawn/{name}").format for name in names} == {"PNG", "JPEG"}


@pytest.mark.parametrize(
    "given, written, kind",
    [("new/x.jpg", "new/x.jpg", "JPEG"), ("x", "x", "PNG"), ("new/", "new/a.png", "PNG")],
)
def test_one_annotated_image(command, given, written, kind):
    command("--input", "photos/a.png", "--classes", "cat", "--annotated", given)
    with Image.open(written) as image:
        assert (image.format, image.size) == (kind, (200, 100))
        assert max(image.getpixel((20, 70))) > 100  # the box's left edge, on black


def test_coco_annotations(command, locator):
    locator.answer += "<box><1><2></box>"
    outcome = command("--input", "photos", "--classes", "bird", "cat", "--coco", "labels.json")
    assert "3 points are left out" in outcome.err
    coco = COCO("labels.json")
    assert coco.dataset["info"]["model_labelled"] and coco.dataset["info"]["complete"]
    assert [image["file_name"] for image in coco.imgs.values()] == ["a.png", "b.webp", "sub/a.png"]
    assert list(coco.cats.values()) == [
        {"id": 1, "name": "bird", "supercategory": ""},
        {"id": 2, "name": "cat", "supercategory": ""},
        {"id": 3, "name": "dog", "supercategory": "", "unasked": True},
    ]
    assert sorted(coco.anns) == [1, 2, 3, 4, 5, 6]
    assert coco.anns[5] == {
        **{"id": 5, "image_id": 3, "category_id": 2, "bbox": [20, 20, 80, 80]},
        **{"area": 6400, "segmentation": [], "iscrowd": 0, "score": 0.5},
    }


def test_our_own_reader_takes_the_coco_annotations(command):
    command("--input", "photos", "--classes", "cat", "dog", "--coco", "labels.json")
    dataset = read_dataset("labels.json", "photos")
    assert (len(dataset.samples), dataset.categories) == (3, {1: "cat", 2: "dog"})
    assert "model-labelled" in dataset.notes[0]


def test_output_replaces_stdout_and_an_older_file(command):
    Path("out.json").write_text("older\n" * 1000)
    assert command("--input", "photos", "--query", "a", "--output", "out.json").records == []
    assert lines("out.json") == command("--input", "photos", "--query", "a").records


@pytest.mark.parametrize("done", [0, 2])
def test_ctrl_c_keeps_the_results_so_far(command, locator, done):
    Path("out.json").write_text('"older"\n')
    locator.before_item[done] = interrupt
    outcome = command("--input", "photos", "--query", "a", "--output", "out.json", "--coco", "c")
    assert outcome.status == 130 and outcome.err.endswith("Interrupted.\n")
    if done:
        coco = json.loads(Path("c").read_text())
        assert len(lines("out.json")) == len(coco["images"]) == done
        assert not coco["info"]["complete"]
    else:
        assert lines("out.json") == ["older"] and not Path("c").exists()


def test_a_disk_that_fills_leaves_whole_lines(command, locator):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    locator.before_item[2] = lambda: resource.setrlimit(
        resource.RLIMIT_FSIZE, (Path("out.json").stat().st_size + 20, limits[1])
    )
    try:
        outcome = command("--input", "photos", "--query", "a", "--output", "out.json")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert outcome.status == 1 and re.search("error: Cannot write .*out.json", outcome.err)
    assert len(lines("out.json")) == 2


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("flag", ["--output", "--annotated", "--coco", None])
def test_a_full_disk_is_one_line(command, monkeypatch, flag):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        if not flag:
            patch.setattr(sys, "stdout", full)
        outcome = command("--input", "demo", "--query", "a", *([flag, "/dev/full"] if flag else []))
    assert outcome.status == 1
    assert "No space left" in outcome.err and outcome.err.count("\n") == 1


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("stream, state", [("stdout", None), ("stderr", None), ("stderr", "full")])
def test_a_stream_that_nobody_reads_does_not_stop_the_work(command, monkeypatch, stream, state):
    with Path("/dev/full").open("w", buffering=1) as full, monkeypatch.context() as patch:
        patch.setattr(sys, stream, state and full)
        assert command("--input", "photos", "--query", "a", "--coco", "c").status == 0
    assert json.loads(Path("c").read_text())["info"]["complete"]


def test_a_log_gets_whole_lines_of_progress(command):
    err = command("--input", "photos", "--query", "a").err
    assert "3/3" in err and err.count("\n") == 2 and "\r" not in err


def test_a_closed_pipe_ends_quietly(command, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    # Closing the file flushes it, as Python does on exit: that must not fail again.
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        outcome = command("--input", "demo", "--query", "a")
    assert (outcome.status, outcome.err) == (141, "")
