"""Exporters' datasets give their controls' boxes, and small files exhaust no memory."""

import os

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from la_jax import read_dataset
from la_jax.checkpoints import open_checkpoint
from la_jax.checkpoints.peft import read_settings
from la_jax.evaluation import score
from la_jax.evaluation.scorers import matching
from la_jax.files import decode_text
from la_jax.labelling.questions import Questions, Words
from tests.caps import capped
from tests.datasets.helpers import boxes, refused, write
from tests.evaluation.helpers import coco, results, write_json
from tests.support import DATA, lengthy

MEDIA = DATA / "media"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LA_JAX_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    "name, control",
    [
        ("pose-split-folder/set/valid", "data.yaml"),
        ("yolo-export-variants/tracks", "control"),
        ("yolo-export-variants/listed", "control"),
        ("parquet-fractions/fractions", "control"),
    ],
)
def test_a_case_has_its_controls_boxes(name, control):
    dataset, expected = read_dataset(MEDIA / name), read_dataset((MEDIA / name).with_name(control))
    for sample, other in zip(dataset.samples, expected.samples, strict=True):
        assert sample.labels == other.labels
        np.testing.assert_allclose([t.box for t in sample.targets], [t.box for t in other.targets])


def test_names_are_never_garbled():
    assert set(read_dataset(MEDIA / "local-code-pages/voc-names").classes) == {
        "красный квадрат",
        "зелёный круг",
    }
    assert set(read_dataset(MEDIA / "local-code-pages/voc-folder").classes) == {
        "red square",
        "green circle",
    }
    assert "save it as UTF-8" in refused(MEDIA / "local-code-pages/yolo")
    for text, encoding in [
        ("кот", "cp1251"),
        ("猫\n狗", "gbk"),
        ("żółw", "cp1250"),
        ("γάτα", "cp1253"),
    ]:
        assert decode_text(text.encode(encoding), "") is None
    for text in "größe", "ação\npão", "5 m³", "thé à la menthe":
        assert decode_text(text.encode("cp1252"), "") == decode_text(text.encode(), "") == text


@pytest.mark.parametrize(
    "bbox", [[0.1, 0.5, 0.8, 0.4], [0.5, 0.7, 0.8, 0.4]], ids=["corner", "centre"]
)
def test_fractions_in_a_coco_file(bbox, tmp_path):
    dataset = read_dataset(write_json(tmp_path / "c.json", coco([(1, 1, bbox)], images=1)))
    assert boxes(dataset.samples[0]) == {"cat": [(10, 50, 90, 90)]}


def test_comments_in_a_voc_list(tmp_path):
    xml = (MEDIA / "local-code-pages/control/Annotations/bench_1.xml").read_text()
    files = {"Annotations/a.xml": xml, "ImageSets/Main/val.txt": "# Monday\na  # blurred"}
    assert len(read_dataset(write(tmp_path, files), strict=True)) == 1


@pytest.mark.parametrize(
    "name, text",
    [
        ("data.yaml", "val: images\nnames: [cat, 'no']"),
        ("data", "val: images\r\nnames:\r\n  1: no\r\n  0: cat"),
        ("names.json", '["cat", "no"]'),
        (
            "coco.json",
            '{"images": [], "categories": [{"id": 4, "name": "no"}, {"id": 1, "name": "cat"}]}',
        ),
    ],
)
def test_a_classes_file_that_is_no_plain_list(name, text, tmp_path):
    words = Words(classes_file=write(tmp_path, {name: text}) / name)
    assert Questions.of(words, {}).classes == ("cat", "no")


def test_a_compiled_models_adapter():
    found, expected = (
        open_checkpoint(MEDIA / "compiled-adapter" / n).adapters for n in ("compiled", "control")
    )
    assert found.keys() == expected.keys() and all(
        map(
            np.array_equal,
            *(np.concatenate([a[k][0] for k in expected], axis=None) for a in (found, expected)),
        )
    )


@pytest.mark.parametrize("initialization", ["nora", "mica"])
def test_initializations_that_leave_the_base_alone(initialization, tmp_path):
    path = write_json(tmp_path / "adapter_config.json", {"init_lora_weights": initialization})
    assert read_settings(path).get("init_lora_weights") == initialization


def shared(value, rows):
    return pyarrow.DictionaryArray.from_arrays(np.zeros(rows, np.int32), pyarrow.array([value]))


@pytest.mark.parametrize(
    "image",
    [
        lambda: shared(bytes(60 * 10**6), 2),
        lambda: shared(os.urandom(900_000), 10_000),
        lambda: shared("a.png", 10**7),
    ],
    ids=["compressed", "shared", "rows"],
)
def test_a_parquet_file_that_unpacks_without_end(image, tmp_path):
    table = pyarrow.table({"image": (column := image()), "objects": pyarrow.nulls(len(column))})
    pyarrow.parquet.write_table(
        table, tmp_path / "a.parquet", compression="zstd", store_schema=False
    )
    with capped():
        assert "smaller shards" in refused(tmp_path / "a.parquet")
    assert not list(tmp_path.glob("cache/datasets/*"))


def test_yaml_that_repeats_a_long_text(tmp_path):
    write(
        tmp_path, {"data.yaml": f"val: images\na: &a {'x ' * 150_000}\nnames: [{'*a, ' * 100_000}]"}
    )
    with capped():
        assert "aliases" in refused(tmp_path)


def crowd(folder, count):
    places = np.random.default_rng(0).uniform(0, 30 * count**0.5, (count, 2)).round(1).tolist()
    truth = coco([(1, 1 + n % 2, [*place, 20, 20]) for n, place in enumerate(places)], images=1)
    truth["images"][0] |= {"width": 4000, "height": 4000}
    found = results(
        *(
            (1, 1 + n % 3 // 2, [x + n % 9, y, 20, 20], 1 / (n + 1))
            for n, (x, y) in enumerate(places)
        )
    )
    return write_json(folder / "found.json", found), read_dataset(
        write_json(folder / "c.json", truth)
    )


def test_blocks_change_no_metric(tmp_path, monkeypatch):
    whole = score(*crowd(tmp_path, 300)).metrics
    monkeypatch.setattr(matching, "_BLOCK", 1000)
    assert score(*crowd(tmp_path, 300)).metrics == whole and whole["errors"]["class"]


@lengthy
def test_an_image_of_ten_thousand_boxes(tmp_path):
    inputs = crowd(tmp_path, 10_000)
    with capped():
        assert score(*inputs, tmp_path / "run").metrics["counts"]["boxes"] == 10_000
