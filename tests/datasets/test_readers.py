import json
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from la_jax.data.dataset import Mask
from la_jax.errors import DatasetError
from la_jax.evaluation import read_dataset
from tests.datasets.helpers import boxes
from tests.evaluation.helpers import coco, command, write_json, write_jsonl
from tests.support import reference

REAL = {
    "coco_val2017_subset": (4, 14, 1),
    "roboflow_chess": (29, 376, 13),  # its fourteenth category is a dummy
    "cvat_instances_default": (20, 300, 5),
    "label_studio_result": (11, 11, 8),
    "lvis_val_20": (20, 237, 213),
}


@pytest.mark.parametrize("name", REAL)
def test_real_exports_score_their_own_boxes_perfectly(name, tmp_path):
    path = reference(f"evaluation/real/{name}.json")
    own = write_json(tmp_path / "own.json", json.loads(path.read_text())["annotations"])
    metrics = command(tmp_path / "run", "--annotations", path, "--predictions", own)
    counts = metrics["counts"]
    assert (counts["pictures"], counts["objects"], len(read_dataset(path).classes)) == REAL[name]
    assert set(metrics["strict"].values()) == {1}
    assert metrics["coco"]["AP"] == pytest.approx(1)  # also where ids start at 0


def test_an_untidy_export(tmp_path):
    content = {
        "images": [
            {"id": "0", "file_name": "images\\a.jpg", "width": "640", "height": "480.0"},
            {"id": "b", "coco_url": "http://example.org/val2017/b%201.jpg?x=1", "width": 0},
        ],
        "categories": [
            {"id": 0, "name": "pets", "supercategory": "none"},
            {"id": "1", "name": " Cat ", "supercategory": "pets"},
            {"id": 2, "name": "cat"},
        ],
        "annotations": [
            {"image_id": 0, "category_id": 1, "bbox": ["1", "2", 3, 4.5]},
            {"image_id": 0.0, "category_id": "2", "bbox": [5, 5, 1, 1], "iscrowd": "1"},
        ],
    }
    dataset = read_dataset(write_json(tmp_path / "set.json", content))
    first, second = dataset.samples
    assert (first.id, first.file_name, first.size) == ("0", "images/a.jpg", (640, 480))
    assert boxes(first) == {"Cat": [(1, 2, 4, 6.5), (5, 5, 6, 6)]}
    assert [target.crowd for target in first.targets] == [False, True]
    assert (second.file_name, second.size, second.labels) == ("val2017/b 1.jpg", None, ())
    assert dataset.classes == ("Cat",)
    assert "same name" in dataset.notes[0]


SAVINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("layout", ["coco", "lines"])
def test_the_ways_that_people_save_files(layout, saving, tmp_path):
    record = {"image_path": "1.png", "task_name": "boxes", "gt": {"café": [[1, 2, 4, 6]]}}
    text = (json.dumps(record, ensure_ascii=False) + "\n") * 2
    if layout == "coco":
        text = json.dumps(coco([(1, 1, [1, 2, 3, 4])], ["café"]), ensure_ascii=False, indent=1)
    (tmp_path / "plain").write_bytes(text.encode())
    (tmp_path / "saved").write_bytes(SAVINGS[saving](text))
    dataset = read_dataset(tmp_path / "saved")
    assert boxes(dataset.samples[0]) == {"café": [(1, 2, 4, 6)]}
    assert dataset.digest == read_dataset(tmp_path / "plain").digest


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *((name, "utf-8") for name in ("5 €", "«a»", "кошка", "قطة")),
        ("قطة", "utf-8-sig"),
        ("5 €", "cp1252"),
    ],
)
def test_a_short_list_of_names_is_not_garbled(name, encoding, tmp_path):
    names = "person", "car", name, "bicycle"
    (tmp_path / "classes.txt").write_bytes("\n".join([*names, ""]).encode(encoding))
    row = {"file_name": "1.png", "objects": {"bbox": [[4, 4, 2, 2]], "label": [2]}}
    assert read_dataset(write_json(tmp_path / "set.json", row)).classes == names


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "shift_jis"])
def test_another_encoding_is_refused(encoding, tmp_path):
    text = json.dumps(coco([(1, 1, [1, 2, 3, 4])], ["ボール"]), ensure_ascii=False)
    (tmp_path / "set.json").write_bytes(text.encode(encoding))
    with pytest.raises(DatasetError, match="save it as UTF-8"):
        read_dataset(tmp_path / "set.json")


def test_all_problems_come_together_with_their_ids(tmp_path):
    content = coco(
        [
            (1, 1, [1, 2, 3]),
            (9, 1, [1, 2, 3, 4]),
            (1, 7, [1, 2, 3, 4]),
            (1, 1, [1, 2, -3, 4]),
            (1, 1, [1, 2, float("nan"), 4]),
        ]
    )
    content["images"] += [{"id": 1, "file_name": "again.png"}, {"id": 3}]
    with pytest.raises(DatasetError) as caught:
        read_dataset(write_json(tmp_path / "set.json", content), strict=True)
    for part in (
        "has 7 problems",
        "id is used twice (image 1)",
        "bbox is not 4 finite numbers (annotation 1, annotation 5)",
        "image_id names no image (annotation 2)",
        "category_id names no category (annotation 3)",
        "negative width or height (annotation 4)",
        "file_name is missing or not text (image 3)",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "is empty"),
        (b'{"gt": {}}\n\n{"gt": \n', "not JSON at line 4"),
        (b"[" * 100_000, "too deep"),
        (b"[" + b"9" * 100_000, "too long a number"),
        (b"PK\x03\x04", "compressed"),
        ('["é'.encode() + b'\x81\x81"]', "save it as UTF-8"),
        (b'{"a": 1}', "no known layout"),
        (b'[{"image_id": 1}]', "give it with --predictions"),
        (b'{"images": [], "annotations": [], "categories": []}', "lists no images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(content, cause, tmp_path):
    (tmp_path / "set").write_bytes(content)
    with pytest.raises(DatasetError, match=cause):
        read_dataset(tmp_path / "set")


def test_an_area_that_stands_for_unknown_is_the_boxs(tmp_path):
    content = coco([(1, 1, [0, 0, 99, 99]), (2, 1, [0, 0, 99, 99])])
    for annotation, area in zip(content["annotations"], (0, -1), strict=True):
        annotation["area"] = area
    flags = "--annotations", write_json(tmp_path / "set.json", content)
    own = write_json(tmp_path / "own.json", content["annotations"][:1])
    metrics = command(tmp_path / "run", *flags, "--predictions", own)["coco"]
    assert (metrics["ARl"], metrics["ARs"]) == (0.5, -1)


def test_mdetr_expressions_and_phrases(tmp_path):
    content = coco([(1, 1, [0, 0, 5, 5]), (2, 1, [1, 1, 2, 2]), (2, 1, [3, 3, 2, 2])])
    content["images"][0] |= {"caption": "the left dog", "dataset_name": "refcocog"}
    content["images"][1] |= {"caption": " A red and old hat on a man", "file_name": "1.png"}
    spans = [[9, 12]], [[15, 18], [1, 6]], [[22, 27]]
    for annotation, positive in zip(content["annotations"], spans, strict=True):
        annotation["tokens_positive"] = positive
    dataset = read_dataset(write_json(tmp_path / "set.json", content))
    expression, sentence = dataset.samples
    assert (expression.task, expression.labels) == ("refer", ("the left dog",))
    assert boxes(sentence) == {"A red hat": [(1, 1, 3, 3)], "a man": [(3, 3, 5, 5)]}
    assert dataset.by_image == {"1.png": [0, 1]}


def test_odvg(tmp_path):
    regions = [{"phrase": "two cups", "bbox": [[0, 0, 1, 2], [3, 3, 5, 5]]}]
    instances = [{"bbox": [1, 2, 3, 4], "label": 7, "category": "cup"}]
    records = [
        {"filename": "a.jpg", "height": 8, "width": 9, "grounding": {"regions": regions}},
        {"filename": "b.jpg", "detection": {"instances": instances}},
    ]
    dataset = read_dataset(write_jsonl(tmp_path / "set.jsonl", records))
    assert [boxes(sample) for sample in dataset.samples] == [
        {"two cups": [(0, 0, 1, 2), (3, 3, 5, 5)]},
        {"cup": [(1, 2, 3, 4)]},
    ]
    assert (dataset.samples[0].size, dataset.categories) == ((9, 8), {7: "cup"})


def test_gt_mask_counts_only_inside_gt(tmp_path):
    masks = {"ring": [{"size": [2, 2], "counts": [3, 1]}]}
    record = {"image_path": "a.png", "task_name": "pointing", "gt": {"ring": [[0, 0, 9, 9]]}}
    records = [record | {"gt_mask": masks}, record | {"gt": record["gt"] | {"gt_mask": masks}}]
    beside, inside = read_dataset(write_jsonl(tmp_path / "set.jsonl", records)).samples
    assert (beside.targets[0].point, inside.targets[0].point) == ((4.5, 4.5), (1.5, 1.5))


@settings(max_examples=40)
@given(st.integers(1, 70), st.integers(1, 20), st.floats(0, 1), st.integers(0, 99))
def test_masks_agree_with_pycocotools(height, width, density, seed):
    random = np.random.default_rng(seed)
    bitmap = random.random((height, width)) < density**3
    bitmap[random.integers(height), random.integers(width)] = True
    encoded = coco_mask.encode(np.asfortranarray(bitmap, np.uint8))
    mask = Mask.decode(height, width, encoded["counts"].decode())
    seen = [[mask.contains(x, y) for x in range(-1, width + 1)] for y in range(-1, height + 1)]
    assert np.array_equal(seen, np.pad(bitmap, 1))
    x, y, across, down = coco_mask.toBbox(encoded)
    assert mask.box() == (x, y, x + across, y + down)
    assert mask.contains(*mask.inner_point())
