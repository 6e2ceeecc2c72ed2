"""The dataset command, and the review tools' formats."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from la_jax import LaJaxError, demo, read_dataset, read_splits, review_order, write_dataset
from la_jax.__main__ import main
from la_jax.data.images import find_files
from la_jax.data.write import FORMATS
from tests.datasets.helpers import boxes, write
from tests.evaluation.helpers import coco, write_json
from tests.support import FIELD


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def by_stem(path):
    """Each image's split and sample."""
    pairs = [(split, s) for split, dataset in read_splits(path).items() for s in dataset.samples]
    found = {Path(sample.file_name).stem: (split, sample) for split, sample in pairs}
    assert len(found) == len(pairs)
    return found


@pytest.mark.parametrize("second", FORMATS)
@pytest.mark.parametrize("first", FORMATS)
def test_boxes_and_splits_survive_two_conversions(first, second):
    assert main(["dataset", "demo", "a", "--format", first, "--val", "0.2", "--test", "0.2"]) == 0
    assert main(["dataset", "a", "b", "--format", second]) == 0
    between, last = by_stem("a"), by_stem("b")
    assert {split for split, _ in last.values()} == {"train", "val", "test"}
    for stem, (_, original) in by_stem("demo").items():
        split, sample = last[stem]
        assert split == between[stem][0] and not sample.model_labelled
        assert (sample.labels, sample.size) == (original.labels, original.size)
        for label, found in boxes(original).items():
            np.testing.assert_allclose(boxes(sample)[label], found, atol=0.01)
    for dataset in read_splits("b").values():
        assert dataset.classes == read_dataset("demo").classes
        assert len(find_files(dataset)) == len(dataset)


def scored(path, scores, classes=("cat",)):
    """A model-labelled file of the first few demo images."""
    file = coco([(n, 1, [1, 2, 30, 40]) for n in range(1, len(scores) + 1)], images=len(scores))
    for image, annotation, score in zip(file["images"], file["annotations"], scores, strict=True):
        shutil.copy(demo.SCENES / f"{image['id']:02}.png", image["file_name"])
        image["model_labelled"], annotation["score"] = score is not None, score
    return write_json(Path(path), file)


@pytest.mark.parametrize("format", FORMATS)
def test_the_least_sure_images_come_first(format, capsys):
    source = scored("c.json", [0.9, None, 0.2, 0.5])
    assert [path.name for path, _ in review_order(read_dataset(source))] == [
        "3.png",
        "4.png",
        "1.png",
    ]
    main(["dataset", "c.json", "out", "--format", format, "--review"])
    assert sorted(by_stem("out")) == ["1-3", "2-4", "3-1", "4-2"]
    capsys.readouterr(), main(["dataset", "out", "--review"])
    assert [line[:6] for line in capsys.readouterr().out.splitlines()] == [
        "0.2000",
        "0.5000",
        "0.9000",
    ]


def test_a_merge_takes_a_persons_labels_and_counts(capsys):
    scored("a.json", [None, 0.5]), scored("b.json", [0.5, None, 0.5])
    assert main(["dataset", "a.json", "b.json", "out", "--format", "coco"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[:5] == [
        ["all"],
        ["images", "3"],
        ["model-labelled", "1"],
        ["boxes", "3"],
        ["cat", "3"],
    ]


def test_splits_are_seeded_and_keep_their_images_as_others_come():
    whole = read_dataset("demo")
    for name, dataset, seed in ("few", whole.first(20), 0), ("all", whole, 0), ("other", whole, 1):
        write_dataset(dataset, name, "yolo", val=0.3, seed=seed)
    few, every, other = ({k: v[0] for k, v in by_stem(n).items()} for n in ("few", "all", "other"))
    assert few.items() < every.items() and every != other


def test_copies_and_frames_are_on_one_side():
    names = [f"clip{n // 4}.mp4-{n:06}.png" for n in range(16)] + [f"copy{n}.png" for n in range(8)]
    file = coco([(1, 1, [1, 2, 3, 4])], images=len(names))
    for number, (image, name) in enumerate(zip(file["images"], names, strict=True)):
        image["file_name"] = name
        Image.new("RGB", (100, 100), (min(number, 16), 0, 0)).save(name)
    write_dataset(read_dataset(write_json(Path("c.json"), file)), "out", "yolo", val=0.5)
    sides = {
        (stem[:5].rstrip("01234567") if "copy" in stem else stem[:5], split)
        for stem, (split, _) in by_stem("out").items()
    }
    assert len(sides) == 5 and {split for _, split in sides} == {"train", "val"}


def test_a_portrait_photo_is_written_as_its_boxes_were_drawn():
    folder = FIELD / "label-studio-portrait"
    original = read_dataset(folder / "result.json")
    write_dataset(original, "out", "labelme")
    written = read_dataset("out")
    for before, after in zip(original.samples, written.samples, strict=True):
        assert Image.open(find_files(written)[after.file_name]).size == before.size
        assert boxes(after) == boxes(before)


@pytest.mark.parametrize(
    "words, cause",
    [
        ("demo full --format coco", "there already"),
        ("demo new", "give --format"),
        ("demo new --format yolo --val 0.6 --test 0.5", "below 1"),
        ("demo new --format yolo --val nan", "below 1"),
        ("absent new --format yolo", "Cannot read absent"),
    ],
)
def test_refusals(words, cause, capsys):
    write(Path(), {"full/mine.txt": "mine"})
    assert main(["dataset", *words.split()]) == 1
    assert cause in capsys.readouterr().err and not Path("new").exists()


def test_a_failure_leaves_no_folder():
    source = scored("c.json", [0.5, 0.5])
    Path("2.png").write_text("no image")
    with pytest.raises(LaJaxError, match=r"2\.png"):
        write_dataset(read_dataset(source), "out")
    assert sorted(path.name for path in Path().iterdir()) == ["1.png", "2.png", "c.json"]


@pytest.mark.parametrize("format", FORMATS)
def test_any_label_stays_text(format):
    file = json.loads(scored("c.json", [0.5]).read_text())
    file["categories"][0]["name"] = label = "<a href=\"x\"> & 'é': #1 猫"
    write_dataset(read_dataset(write_json(Path("c.json"), file)), "out", format)
    assert read_dataset("out").samples[0].labels == (label,)


def test_labelmes_shapes(tmp_path, monkeypatch):
    monkeypatch.setenv("LA_JAX_CACHE", str(tmp_path / "cache"))
    shapes = [
        ("rectangle", [[60, 60], [40, 40]]),
        ("rectangle", [[40, 40], [60, 40], [60, 60], [40, 60]]),
        ("polygon", [[50, 40], [60, 60], [40, 60]]),
        ("circle", [[50, 50], [56, 58]]),
        ("point", [[1, 1]]),
    ]
    shapes = [{"label": "cat", "shape_type": kind, "points": points} for kind, points in shapes]
    data = base64.b64encode(demo.SAMPLE.read_bytes()).decode()
    files = {
        "set/sub/a.json": json.dumps({"shapes": shapes, "imagePath": "..\\old name.png"}),
        "set/sub/a.png": (100, 100),
        "set/b.json": json.dumps({"shapes": [], "imagePath": "b.png", "imageData": data}),
        "set/settings.json": "{}",
    }
    dataset = read_dataset(write(tmp_path, files) / "set")
    assert [boxes(sample) for sample in dataset.samples] == [{}, {"cat": [(40, 40, 60, 60)] * 4}]
    assert list(find_files(dataset)) == ["b.png", "sub/a.png"]


def test_label_studios_export(tmp_path):
    def region(label, **value):
        size = {"original_width": 200, "original_height": 100}
        return size | {"value": {"rectanglelabels": [label], "width": 10, "height": 40} | value}

    old, new = ([region(label, x=50, y=20)] for label in ("dog", "cat"))
    turned = [region("cat", x=50, y=20, rotation=90), {"value": {"choices": ["day"]}}]
    tasks = [
        {
            "data": {"image": "/data/local-files/?d=pets/my%20a.png"},
            "annotations": [
                {"result": old},
                {"result": new},
                {"result": [], "was_cancelled": True},
            ],
            "predictions": [7],
        },
        {
            "data": {"photo": "s3://bucket/b.png"},
            "annotations": [],
            "predictions": [{"result": turned}],
        },
        {"data": {"image": "c.png"}, "annotations": []},
    ]
    write(tmp_path, {"export.json": json.dumps(tasks), "my a.png": (200, 100), "b.png": (200, 100)})
    dataset = read_dataset("export.json")
    assert [(boxes(sample), sample.model_labelled) for sample in dataset.samples] == [
        ({"cat": [(100, 20, 120, 60)]}, False),
        ({"cat": [(60, 20, 100, 40)]}, True),
    ]
    assert len(find_files(dataset)) == 2


LABELS = "<labels><label><name>dog</name></label><label><name>cat</name></label></labels>"
CORNERS = 'xtl="40" ytl="45" xbr="60" ybr="55"'


def test_cvats_images(tmp_path):
    shapes = f"""<box label="cat" {CORNERS} rotation="90"/><tag label="dog"/>
        <polygon label="cat" points="45,40;55,60;45,60"/>
        <ellipse label="cat" cx="50" cy="50" rx="5" ry="10"/>"""
    xml = f"""<annotations><meta><task>{LABELS}</task></meta>
        <image id="0" name="a.png" width="100" height="100">{shapes}</image></annotations>"""
    dataset = read_dataset(write(tmp_path, {"annotations.xml": xml, "images/a.png": (100, 100)}))
    assert boxes(dataset.samples[0]) == {"cat": [(45, 40, 55, 60)] * 3}
    assert dataset.classes == ("dog", "cat") and len(find_files(dataset)) == 1


def test_cvats_tracks(tmp_path):
    track = "".join(f'<box frame="{n}" outside="{n - 1}" {CORNERS}/>' for n in (1, 2))
    xml = f"""<annotations><meta><task><size>3</size>{LABELS}</task></meta>
        <track id="0" label="cat">{track}</track></annotations>"""
    files = {"annotations.xml": xml, "images/frame_000001.PNG": (100, 100)}
    dataset = read_dataset(write(tmp_path, files))
    assert [boxes(sample) for sample in dataset.samples] == [{}, {"cat": [(40, 45, 60, 55)]}, {}]
    assert list(find_files(dataset)) == ["frame_000001"]


def test_fiftyones_folder(tmp_path):
    files = {
        "labels.json": json.dumps(coco([(1, 1, [1, 2, 3, 4])], images=1)),
        "data/1.png": (9, 9),
    }
    assert list(find_files(read_dataset(write(tmp_path, files))).values()) == [
        tmp_path / "data/1.png"
    ]
