"""Folders and files as other tools lay them out."""

import json
import subprocess
import sys

import pytest

from la_jax.data.images import find_files
from la_jax.evaluation import read_dataset, score
from tests.datasets.helpers import boxes, refused, write
from tests.evaluation.helpers import coco, results, write_json

SIZE, BOX, LINE = (100, 100), (40, 40, 60, 60), "0 .5 .5 .2 .2"
OBJECT = (
    "<object><name>cat</name><bndbox>"
    "<xmin>40</xmin><ymin>40</ymin><xmax>60</xmax><ymax>60</ymax></bndbox></object>"
)
VOC = f"<annotation><filename>1.png</filename>{OBJECT}</annotation>"
COCO = json.dumps(coco([(1, 1, [40, 40, 20, 20])], images=1))


def row(category="cat", key="file_name"):
    return json.dumps({key: "1.png", "objects": {"bbox": [[40, 40, 20, 20]], "label": [category]}})


@pytest.mark.parametrize(
    ("files", "image"),
    [
        ({"annotations/instances_val2017.json": COCO}, "val2017/1.png"),
        ({"annotations/instances_default.json": COCO}, "images/default/1.png"),
        ({"annotations/instances_val.json": COCO, "val/1.png": SIZE}, "annotations/1.png"),
        ({"result.json": COCO.replace("1.png", "/files/?d=my%20pets/1.png")}, "my pets/1.png"),
        ({"data.yml": "val: images\nnames: [cat]", "labels/1.txt": LINE}, "images/1.png"),
        ({"valid/_darknet.labels": "cat", "valid/1.txt": LINE}, "valid/1.png"),
        ({"classes.txt": "cat", "1.txt": f"{LINE} .4 .4 1 .5 .5 0"}, "1.png"),
        ({"classes.txt": "cat", "1.txt": "0 .4 .4 .5 .4 .6 .4 .6 .6 .4 .6"}, "1.png"),
        ({"VOC2007/Annotations/1.xml": VOC}, "VOC2007/JPEGImages/1.png"),
        ({"annotations/val/1.xml": VOC}, "images/val/1.png"),
        ({"Annotations/a/1.xml": VOC, "ImageSets/Main/val.txt": "a/1.png"}, "JPEGImages/a/1.png"),
        ({"Annotations/1.xml": VOC, "ImageSets/Main/val.txt": "1 -1"}, "JPEGImages/1.png"),
        ({"1.xml": VOC.replace(OBJECT, f"<objects>{OBJECT}</objects>")}, "1.png"),
        ({"1.xml": VOC.replace("<annotation>", '<annotation xmlns="urn:voc">')}, "1.png"),
        ({"data/val/metadata.jsonl": row(key="image_file_name")}, "data/val/1.png"),
    ],
)
def test_an_exports_folder(files, image, tmp_path):
    dataset = read_dataset(write(tmp_path, files | {image: SIZE}))
    assert [boxes(sample) for sample in dataset.samples] == [{"cat": [BOX]}]
    assert list(find_files(dataset).values()) == [tmp_path / image]


@pytest.mark.parametrize("name", ["default/validation/0000", "full/test-00000-of-00001"])
def test_a_hugging_face_configurations_folder(name, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    import pyarrow

    path = write(tmp_path, {f"{name}.parquet": ""}) / f"{name}.parquet"
    parquet.write_table(pyarrow.Table.from_pylist([json.loads(row())]), path)
    assert boxes(read_dataset(tmp_path).samples[0]) == {"cat": [BOX]}


def test_several_annotation_files_are_named(tmp_path):
    write(tmp_path, {"annotations/train.json": COCO, "annotations/val.json": COCO})
    assert "several datasets (train.json, val.json)" in refused(tmp_path)


def test_the_images_flag_never_lends_another_split(tmp_path):
    config = "train: images/train\nval: images/val\nnames: [cat]"
    write(tmp_path, {"data.yaml": config, "images/train/1.png": SIZE, "labels/train/1.txt": LINE})
    assert "is not there" in refused(tmp_path, tmp_path / "images")


def test_a_stale_voc_name_never_takes_anothers_image(tmp_path):
    dataset = read_dataset(write(tmp_path, {"1.xml": VOC, "2.xml": VOC, "1.png": SIZE}))
    assert (list(dataset.by_image), list(find_files(dataset))) == (["1.png", "2.png"], ["1.png"])


def test_class_names_number_vocs_classes_and_name_numbers_in_text(tmp_path):
    write(tmp_path, {"voc/1.xml": VOC, "rows.jsonl": row("1"), "names.txt": "dog\ncat"})
    for name in "voc", "rows.jsonl":
        dataset = read_dataset(tmp_path / name, class_names=tmp_path / "names.txt")
        assert (dataset.categories, dataset.samples[0].labels) == ({0: "dog", 1: "cat"}, ("cat",))


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (row("1"), "names are numbers"),
        (row() + row(), "Several entries name one image"),
        (COCO.replace('"bbox"', '"angle": 0.5, "bbox"'), "angle was ignored"),
    ],
)
def test_what_may_be_misread_is_noted(content, note, tmp_path):
    (found,) = read_dataset(write(tmp_path, {"set.json": content}) / "set.json").notes
    assert note in found


def test_results_with_class_names_and_confidences(tmp_path):
    dataset = read_dataset(write(tmp_path, {"set.json": COCO}))
    found = [
        {"image_id": 1, "category_id": "Cat", "bbox": [x, 40, 20, 20], "confidence": confidence}
        for x, confidence in ((0, 0.1), (40, 0.9))
    ]
    metrics = score(write_json(tmp_path / "found.json", found), dataset).metrics
    assert metrics["coco"]["AP"] == pytest.approx(1)


def test_a_few_boxes_that_all_have_the_wrong_class_are_a_sign(tmp_path):
    write(tmp_path, {"1.xml": VOC, "2.xml": VOC.replace("cat", "dog")})
    found = results((1, 2, [40, 40, 20, 20], 1), (2, 1, [40, 40, 20, 20], 1))
    result = score(write_json(tmp_path / "found.json", found), read_dataset(tmp_path))
    assert "(dog on cat, cat on dog)" in result.metrics["notes"][0]


def test_numeric_stems_of_which_most_are_also_the_ids(tmp_path):
    files = {"data.yaml": "val: images\nnames: [cat]"}
    for stem, x in (1, 0.1), (10, 0.5), (2, 0.9):
        files |= {f"images/{stem}.png": SIZE, f"labels/{stem}.txt": f"0 {x} .5 .2 .2"}
    found = results((1, 0, [0, 40, 20, 20], 1), (2, 0, [80, 40, 20, 20], 1))
    result = score(write_json(tmp_path / "found.json", found), read_dataset(write(tmp_path, files)))
    assert [len(outcome.predictions) for outcome in result.outcomes] == [1, 0, 1]


def test_detecting_needs_no_scorer_and_no_parser():
    code = (
        "import sys; sys.modules |= dict.fromkeys('hotcoco pycocotools yaml lxml'.split());"
        "import la_jax.detect, la_jax.data.formats"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
