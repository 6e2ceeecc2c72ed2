"""What has one meaning is repaired, what has none is left out, and both are counted."""

import math

import pytest

from la_jax.evaluation import read_dataset
from la_jax.training.data import _choices
from tests.datasets.helpers import boxes, refused, write
from tests.evaluation.helpers import coco, write_json, write_jsonl

GOOD = [50, 50, 10, 10]


def with_cat(tmp_path, **annotation):
    content = coco([(1, 1, [10, 20, 30, 40]), (2, 2, GOOD)])
    content["annotations"][0] |= annotation
    return write_json(tmp_path / "set.json", content)


def odvg(*instances):
    return {"filename": "a.png", "detection": {"instances": list(instances)}}


@pytest.mark.parametrize(
    "annotation",
    [
        {"bbox": [40, 20, -30, 40]},
        {"bbox": [10, 20, 30, 40, 0]},
        {"bbox": [[10, 20, 30, 40]]},
        {"bbox": "[10, 20, 30, 40]"},
        {"bbox": None, "segmentation": [[10, 20, 15, 20, 15, 25], [35, 55, 40, 55, 40, 60]]},
        {"bbox": [], "segmentation": [10, 20, 40, 20, 20, 60]},
        {"bbox": [0, 0, 0, 0], "segmentation": [[10, 20, 40, 20, 20, 60]]},
        {"bbox": [], "segmentation": {"size": [100, 40], "counts": [1020, 1, 2938, 1, 40]}},
        {"area": "n/a"},
    ],
    ids=str,
)
def test_repairs(annotation, tmp_path):
    dataset = read_dataset(with_cat(tmp_path, **annotation))
    assert boxes(dataset.samples[0]) == {"cat": [(10, 20, 40, 60)]}
    assert (dataset.repaired, dataset.left_out) == (1, 0)


@pytest.mark.parametrize(
    "annotation",
    [
        {"bbox": [10, 20, 30, 40, 0.9]},
        {"bbox": [-1, -1, -1, -1]},
        {"bbox": [10, 20, math.nan, 40]},
        {"bbox": [], "segmentation": [[]]},
        {"category_id": 9},
        {"image_id": 9},
    ],
    ids=str,
)
def test_what_is_left_out(annotation, tmp_path):
    dataset = read_dataset(path := with_cat(tmp_path, **annotation))
    assert [boxes(sample) for sample in dataset.samples] == [{}, {"dog": [(50, 50, 60, 60)]}]
    assert (dataset.repaired, dataset.left_out) == (0, 1)
    assert "(annotation 1)" in dataset.notes[0] and "(annotation 1)" in refused(path, strict=True)


def test_a_class_that_was_left_out_is_not_taught_as_absent(tmp_path):
    dataset = read_dataset(with_cat(tmp_path, bbox=[]))
    assert _choices(dataset, dataset.samples[0]) == ([], ["dog"])


def test_a_file_with_no_usable_annotation_is_refused(tmp_path):
    assert "Nothing else" in refused(write_json(tmp_path / "set.json", coco([(1, 1, [1, 2])])))


def test_an_image_listed_twice(tmp_path):
    content = coco([(1, 1, GOOD)])
    content["images"].append(dict(content["images"][0]))
    assert read_dataset(write_json(tmp_path / "set.json", content)).repaired == 1
    content["images"][-1]["file_name"] = "other.png"
    assert "id is used twice" in refused(write_json(tmp_path / "set.json", content))


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        ({"attributes": {"rotation": 180}}, (10, 20, 40, 60)),
        ({"attributes": {"rotation": "-90"}}, (5, 25, 45, 55)),
        ({"rotation": math.degrees(math.atan2(3, 4))}, (1, 15, 49, 65)),
        ({"rotation": 90, "segmentation": [[10, 20, 40, 20, 40, 60, 10, 60]]}, (5, 25, 45, 55)),
        ({"rotation": 30, "segmentation": [[10, 40, 25, 20, 40, 40, 25, 60]]}, (10, 20, 40, 60)),
        ({"attributes": {"rotation": "left"}}, (10, 20, 40, 60)),
    ],
)
def test_rotations(annotation, expected, tmp_path):
    dataset = read_dataset(with_cat(tmp_path, **annotation), strict=True)
    assert boxes(dataset.samples[0]) == {"cat": [expected]}


def test_one_bad_box_or_line_in_the_layouts_of_lines(tmp_path):
    written = [[9, 9, 1, 1], [1, 2], [2, 2, 4, 4]]
    paper = {"image_path": "a.png", "task_name": "boxes", "gt": {"cat": written}}
    for record in paper, odvg(*({"category": "cat", "bbox": box} for box in written)):
        dataset = read_dataset(write_jsonl(tmp_path / "set.jsonl", [{}, record]))
        (sample,) = dataset.samples
        assert (sample.id, boxes(sample)) == (2, {"cat": [(1, 1, 9, 9), (2, 2, 4, 4)]})
        assert (dataset.repaired, dataset.left_out) == (1, 2)


def test_sizes_in_place_of_corners_are_not_taken_for_slips(tmp_path):
    path = write_jsonl(tmp_path / "set.jsonl", [odvg({"category": "cat", "bbox": GOOD})] * 3)
    assert "--box-format xywh" in refused(path)
    assert boxes(read_dataset(path, box_format="xywh").samples[0]) == {"cat": [(50, 50, 60, 60)]}


def test_corners_in_place_of_sizes_are_remarked_on(tmp_path):
    path = write_json(tmp_path / "set.json", coco([(1, 1, [50, 50, 90, 90])]))
    assert "--box-format xyxy" in read_dataset(path).notes[0]
    dataset = read_dataset(path, box_format="xyxy")
    assert (boxes(dataset.samples[0]), dataset.notes) == ({"cat": [(50, 50, 90, 90)]}, ())


@pytest.mark.parametrize(
    "files",
    [
        {"label_map.json": '{"1": "dog", "0": "cat"}'},
        {"set_label_map.json": '["cat", "dog"]', "other_label_map.json": '["a", "b"]'},
        {"o365_label_map.json": '{"cat": 0, "dog": 1}'},
        {"classes.txt": "cat\r\ndog\r\n\r\n".encode("utf-16")},
    ],
    ids=lambda files: next(iter(files)),
)
def test_label_maps(files, tmp_path):
    path = write_jsonl(tmp_path / "set.jsonl", [odvg({"label": 1, "bbox": [1, 1, 5, 5]})])
    assert "--class-names" in refused(path)
    write(tmp_path, files)
    dataset = read_dataset(path)
    assert (dataset.samples[0].labels, dataset.categories) == (("dog",), {0: "cat", 1: "dog"})
    named = write(tmp_path, {"my/names.yaml": "names: [hen, no]"}) / "my/names.yaml"
    assert read_dataset(path, class_names=named).samples[0].labels == ("no",)


def test_groups_take_their_commonest_spelling(tmp_path):
    record = {"file_name": "a.png", "instruction": "close", "answer": [1, 1, 5, 5]}
    spellings = ["Mac OS", "mac_os", "mac_os", "macos2"]
    path = write_jsonl(tmp_path / "set.jsonl", [record | {"group": name} for name in spellings])
    assert [s.dataset_name for s in read_dataset(path).samples] == [*["mac_os"] * 3, "macos2"]


def test_lvis_fields(tmp_path):
    content = coco([(1, 1, GOOD)], images=1)
    content["images"][0] |= {"neg_category_ids": [2], "not_exhaustive_category_ids": [1]}
    content["categories"][0]["frequency"] = "r"
    dataset = read_dataset(write_json(tmp_path / "set.json", content))
    assert (dataset.samples[0].absent, dataset.samples[0].incomplete) == ({"dog"}, {"cat"})
    assert dataset.frequencies == {"cat": "r"}
