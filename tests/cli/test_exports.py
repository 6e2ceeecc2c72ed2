"""The files that other programs read, and the filters and summary that go with them."""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO

from la_jax import evaluate
from la_jax.data.images import find_files
from la_jax.data.read import read_dataset
from tests.cli.scripted import BOX

ASK = "--input", "photos", "--classes", "cat"

pytestmark = pytest.mark.usefixtures("locator")


def test_pycocotools_shows_the_coco_file(command):
    from matplotlib import pyplot

    command(*ASK, "--coco", "c.json")
    coco = COCO("c.json")
    pyplot.switch_backend("agg")
    coco.showAnns(list(coco.anns.values()), draw_bbox=True)
    assert len(pyplot.gca().collections[0].get_paths()) == 6
    pyplot.close()
    assert coco.getCatIds(supNms=[""]) == [1, 2]


def test_an_answer_that_was_cut_short_is_marked(command, locator):
    locator.before_item[2] = lambda: setattr(locator, "stop_reason", "length")
    assert "1 cut short" in command(*ASK, "--coco", "c.json").err
    coco = json.loads(Path("c.json").read_text())
    assert [image.get("cut_short") for image in coco["images"]] == [None, None, True]
    assert coco["info"]["cut_short_images"] == 1


def test_evaluate_finds_every_name_that_is_exported(command):
    for name in os.fsdecode(b"caf\xe9.png"), "sub\\a.png", "x\\y.png", " a.png":
        shutil.copy("photos/a.png", f"photos/{name}")
    command(*ASK, "dog", "--coco", "c.json", "--output", "o.jsonl")
    words = ["--annotations", "c.json", "--images", "photos"]
    assert evaluate.main([*words, "--predictions", "o.jsonl", "--output", "scored"]) == 0
    metrics = json.loads(Path("scored/metrics.json").read_text())
    assert metrics["counts"]["pictures"] == 7 and metrics["strict"]["f1@0.5"] == 1
    assert len(set(find_files(read_dataset("c.json", "photos")).values())) == 7


def test_a_yolo_dataset(command, locator):
    locator.answer = f"<ref>cat</ref>{BOX}<ref>no: #1</ref>{BOX}<|im_end|>"
    turned = Image.Exif()
    turned[0x112] = 6
    Image.new("RGB", (100, 200)).save("photos/a.jpg", exif=turned)
    command(*ASK, "--yolo", "set")
    data = yaml.safe_load(Path("set/data.yaml").read_text())
    assert data["names"] == {0: "cat", 1: "no: #1"}
    images = sorted(Path("set/images").glob("*/*"), key=lambda image: image.name)
    assert [image.stem for image in images] == ["a-2", "a", "b", "sub_a"]
    for image in images:
        assert Image.open(image).size == (200, 100)
        rows = Path(f"set/labels/{image.parent.name}/{image.stem}.txt").read_text().splitlines()
        assert [list(map(float, row.split())) for row in rows] == [
            [number, 0.3, 0.6, 0.4, 0.8] for number in (0, 1)
        ]


@pytest.mark.parametrize(
    "words, labels",
    [
        ("", ["cat", "cat", "dog"]),
        ("--min-score 0.5", ["cat", "cat", "dog"]),
        ("--min-score 0.51", []),
        ("--nms 0.5", ["cat", "dog"]),
        ("--nms 0.5 --class-agnostic", ["cat"]),
        ("--drop-unasked", ["cat", "cat"]),
    ],
)
def test_filters_reach_every_output(command, locator, words, labels):
    locator.answer = f"<ref>cat</ref>{BOX}{BOX}<ref>dog</ref>{BOX}<|im_end|>"
    words = (
        "--input",
        "photos/a.png",
        "--classes",
        "cat",
        "--coco",
        "c",
        "--yolo",
        "y",
        *words.split(),
    )
    (record,) = command(*words).records
    assert [box["label"] for box in record["detections"]] == labels
    assert len(json.loads(Path("c").read_text())["annotations"]) == len(labels)
    assert len(Path("y/labels/train/a.txt").read_text().splitlines()) == len(labels)


def test_the_last_line_sums_up_unless_quiet(command):
    Path("photos/c.png").write_text("no image")
    last = command(*ASK).err.splitlines()[-1]
    assert last.startswith("Done: 4 images, 6 boxes (3 'cat', 3 'dog'), 1 failed, in ")
    (only,) = command(*ASK, "--quiet").err.splitlines()
    assert only.startswith("error: photos/c.png")
