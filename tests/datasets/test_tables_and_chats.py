"""Hugging Face's rows, RefCOCO's pickle and chat messages."""

import io
import json
import os
import pickle
import random

import pytest
from PIL import Image

from la_jax.data.images import find_files
from la_jax.errors import DatasetError
from la_jax.evaluation import read_dataset
from la_jax.training import read_training_set
from tests.caps import capped, scrambled
from tests.datasets.helpers import boxes, by_image, refused, write
from tests.evaluation.helpers import coco, write_json, write_jsonl

XYWH, BOX = [80, 30, 40, 40], (80, 30, 120, 70)
CARD = """---
dataset_info:
  features:
  - {name: label, dtype: {class_label: {names: [day, night]}}}
  - name: objects
    sequence:
    - name: category
      dtype: {class_label: {names: {'0': cat, '1': dog}}}
---
# Pets
"""


@pytest.mark.parametrize(
    "objects",
    [
        {"bbox": [XYWH], "categories": [1]},
        [{"bbox": XYWH, "label": "dog"}],
        {"bbox": [BOX], "category": ["dog"], "area": [1600]},
    ],
)
def test_metadata(objects, tmp_path):
    write(tmp_path, {"README.md": CARD, "train/a.png": (9, 9), "validation/b.png": (200, 100)})
    rows = [{"file_name": "b.png", "objects": objects}, {"file_name": "c.png", "objects": None}]
    write_jsonl(tmp_path / "validation/metadata.jsonl", rows)
    dataset = read_dataset(tmp_path)
    assert by_image(dataset) == {"b.png": {"dog": [BOX]}, "c.png": {}}
    assert list(find_files(dataset)) == ["b.png"]


def test_boxes_that_may_be_corners_name_the_flag(tmp_path):
    row = {"file_name": "a.png", "objects": {"bbox": [BOX], "category": ["dog"]}}
    path = write_jsonl(tmp_path / "metadata.jsonl", [row])
    assert "--box-format xyxy" in read_dataset(path).notes[0]
    assert boxes(read_dataset(path, box_format="xyxy").samples[0]) == {"dog": [BOX]}


def write_parquet(path, widths):
    parquet = pytest.importorskip("pyarrow.parquet")
    import pyarrow

    rows = []
    for width in widths:
        Image.new("RGB", (width, 100)).save(file := io.BytesIO(), "PNG")
        image = {"bytes": file.getvalue(), "path": "../same.png"}
        rows.append({"image": image, "objects": {"bbox": [XYWH], "category": [1]}})
    labels = {"feature": {"names": ["cat", "dog"], "_type": "ClassLabel"}, "_type": "List"}
    features = json.dumps({"info": {"features": {"objects": {"category": labels}}}})
    path.parent.mkdir(exist_ok=True)
    parquet.write_table(pyarrow.Table.from_pylist(rows, metadata={"huggingface": features}), path)
    return path


def test_parquet_shards_with_their_images_inside(tmp_path, monkeypatch):
    monkeypatch.setenv("LA_JAX_CACHE", str(tmp_path / "cache"))
    write_parquet(tmp_path / "data/train-00000-of-00001.parquet", [200])
    write_parquet(tmp_path / "data/validation-00000-of-00002.parquet", [201, 202])
    write_parquet(tmp_path / "data/validation-00001-of-00002.parquet", [203])
    for _ in "unpacking", "from the cache":
        dataset = read_dataset(tmp_path)
        assert list(by_image(dataset).values()) == [{"dog": [BOX]}] * 3
        assert [Image.open(path).width for path in find_files(dataset).values()] == [201, 202, 203]
    assert dataset.images.is_relative_to(tmp_path / "cache") and dataset.classes == ("cat", "dog")


def test_parquet_without_its_extra(tmp_path, monkeypatch):
    monkeypatch.setattr("la_jax.data.formats.huggingface.find_spec", lambda name: None)
    assert '".[parquet]"' in refused(write(tmp_path, {"a.parquet": "PAR1"}))


def refcoco(folder, protocol=0):
    refs = [
        {"ann_id": n, "image_id": n, "split": split, "file_name": f"{n}_{n}.png"}
        | {"sentences": [{"sent_id": 10 * n + k, "sent": f"dog {k}", "raw": "?"} for k in (0, 1)]}
        for n, split in enumerate(["train", "val", "testA", "testB"], 1)
    ]
    write(folder, {"refcoco+/refs(unc).p": pickle.dumps(refs, protocol)})
    content = coco([(n, 1, XYWH) for n in range(1, 5)], images=4)
    write_json(folder / "refcoco+/instances.json", content)
    return folder / "refcoco+/refs(unc).p"


@pytest.mark.parametrize(("split", "ids"), [(None, [20, 21]), ("test", [30, 31, 40, 41])])
def test_refcoco_splits(split, ids, tmp_path):
    write(tmp_path, {f"images/mscoco/images/train2014/{n}.png": (9, 9) for n in (2, 3, 4)})
    dataset = read_dataset(refcoco(tmp_path), split=split)
    assert [sample.id for sample in dataset.samples] == ids
    assert (dataset.samples[1].task, boxes(dataset.samples[1])) == ("refer", {"dog 1": [BOX]})
    assert len(find_files(dataset)) == len(ids) // 2
    assert "testA, testB" in refused(dataset.path, split="testC")


def test_a_pickle_may_name_no_class(tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for protocol in 0, 2, 5:
        (path := refcoco(tmp_path)).write_bytes(pickle.dumps([Makes()], protocol))
        assert "no class in a pickle is ever loaded" in refused(path)
    assert not (tmp_path / "made").exists()


def chat(question, answer, **more):
    roles = {"system": "Be brief.", "user": question, "assistant": answer}
    return {"messages": [{"role": r, "content": words} for r, words in roles.items()], **more}


MARKUP = "<ref>dog</ref><box><400><300><600><700></box>"


@pytest.mark.parametrize(
    "record",
    [
        chat("<image>Find dog", MARKUP, images=["a.png"]),
        chat(
            [{"type": "image_url", "image_url": {"url": "a.png"}}, {"text": "Find dog"}],
            [{"type": "text", "text": MARKUP}],
        ),
        chat(
            "Find <ref-object>", "<bbox>", images="a.png", objects={"ref": ["dog"], "bbox": [BOX]}
        ),
        chat(
            "Find dog",
            "<ref-object><bbox>",
            images=[{"path": "a.png"}],
            objects={"ref": ["dog"], "bbox": [[0.4, 0.3, 0.6, 0.7]], "bbox_type": "norm1"},
        ),
    ],
)
def test_chat_messages(record, tmp_path):
    unfilled = chat("Find", "<bbox><bbox>", images=["a.png"], objects={"bbox": [BOX]})
    path = write_jsonl(write(tmp_path, {"a.png": (200, 100)}) / "set.jsonl", [record, unfilled])
    training = read_training_set(path)
    assert [(s.id, s.exchange) for s in training.samples] == [(1, ("Find dog", MARKUP))]
    assert training.left_out == 1
    assert by_image(read_dataset(path)) == {"a.png": {"dog": [BOX]}}


def test_a_split_of_a_file_that_has_none():
    assert "has no splits" in refused("demo", split="test")


@pytest.mark.parametrize("kind", ["yaml", "labels", "xml", "rows", "chat", "pickle", "parquet"])
def test_a_damaged_file_is_read_or_refused_in_one_line(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("LA_JAX_CACHE", str(tmp_path / "cache"))
    corners = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox>"
    files = {
        "images/a.png": (200, 100),
        "data.yaml": "path: .\nval: [images]\nnames: {0: cat}",
        "labels/a.txt": "0 0.5 0.5 0.2 0.2",
        "a.xml": f"<annotation><object><name>a</name>{corners}</object></annotation>",
        "rows.jsonl": json.dumps({"file_name": "a", "objects": {"bbox": [XYWH], "label": [0]}}),
        "chat.jsonl": json.dumps(chat("?", "<bbox>", images=["a"], objects={"bbox": [BOX]})),
    }
    write(tmp_path, files)
    names = dict(zip(["yaml", "labels", "xml", "rows", "chat"], list(files)[1:], strict=True))
    if kind == "parquet":
        path = write_parquet(tmp_path / "a.parquet", [9])
    else:
        path = refcoco(tmp_path, protocol=2) if kind == "pickle" else tmp_path / names[kind]
    assert read_dataset(path).samples
    rng, content = random.Random(0), path.read_bytes()
    for _ in range(60):
        path.write_bytes(scrambled(content, rng))
        try:
            with capped():
                assert read_dataset(path).samples
        except DatasetError as error:
            assert len(str(error).splitlines()) == 1
