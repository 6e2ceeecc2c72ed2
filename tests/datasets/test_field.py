"""Exports as people hold them read as their clean controls do, and score the same."""

import json
import shutil
from contextlib import closing

import jax
import numpy as np
import pytest

from la_jax.checkpoints import open_checkpoint
from la_jax.data.images import check_images, load_image
from la_jax.errors import OutputError
from la_jax.evaluation import Evaluation, read_dataset
from la_jax.evaluation.outcomes import Outcome, Prediction
from la_jax.finetune import main as finetune
from la_jax.training import Recipe, read_training_set
from la_jax.training.checkpoints import TrainingFolder
from la_jax.training.data import Loader
from tests.datasets.helpers import refused
from tests.evaluation.helpers import command, write_json
from tests.support import FIELD

ODD = ("negative-size", "outline-only", "five-values", "empty-outline")


def read(case, name, reader=read_dataset, **options):
    return reader(FIELD / case / name, FIELD / case / "images", **options)


def objects(dataset):
    return [
        (s.id, label, t.box) for s in dataset.samples for label in s.truth for t in s.truth[label]
    ]


@pytest.mark.parametrize(
    ("case", "name", "control", "pixels"),
    [
        ("label-studio-portrait", "result.json", "control.json", 0),
        ("cvat-rotated-box", "instances_default.json", "control.json", 0),
        ("names-without-suffix", "export.json", "control.json", 0),
        ("odvg-with-label-map", "numbers-only.jsonl", "control.jsonl", 0),
        *(("one-odd-annotation", f"{name}.json", "control.json", 0) for name in ODD),
        ("other-layouts", "data.yaml", "control.json", 0),
        ("other-layouts", "labels", "control.json", 0),
        ("other-layouts", "metadata.jsonl", "control.json", 0),
        ("other-layouts", "voc", "control.json", 0.5),  # these two hold whole pixels
        ("other-layouts", "messages.jsonl", "control.json", 0.6),
    ],
)
def test_an_export_gives_its_controls_images_boxes_and_metrics(case, name, control, pixels):
    export, clean = read(case, name), read(case, control)
    for ours, theirs in zip(objects(export), objects(clean), strict=True):
        assert ours[:2] == theirs[:2]
        assert ours[2] == pytest.approx(theirs[2], abs=pixels + 1e-9)
    files = check_images(export), check_images(clean)
    for samples in zip(export.samples, clean.samples, strict=True):
        ours, theirs = (load_image(s, f[s.file_name]) for s, f in zip(samples, files, strict=True))
        assert ours.size == theirs.size and np.array_equal(ours.image, theirs.image)
    if not pixels:
        shifted = [
            Outcome(tuple(Prediction(n, tuple(np.add(s.truth[n][0].box, 1.7))) for n in s.truth))
            for s in clean.samples
        ]
        ours, theirs = (Evaluation(dataset, shifted).metrics for dataset in (export, clean))
        assert 0.5 < theirs["coco"]["AP"] < 0.95
        for section in "coco", "paper", "strict":
            assert ours[section] == pytest.approx(theirs[section])


@pytest.mark.parametrize("name", ODD)
def test_one_odd_annotation_is_counted_or_refused(name, caplog):
    dataset = read("one-odd-annotation", f"{name}.json")
    assert (dataset.repaired, dataset.left_out) == ((0, 1) if "empty" in name else (1, 0))
    assert "1 annotation was" in caplog.text
    assert "has 1 problem: bbox" in refused(dataset.path, strict=True)


def test_a_group_in_another_letter_case(tmp_path):
    control, mixed = (
        command(tmp_path / name, "--predictions", FIELD / f"jsonl-group-spelling/{name}.jsonl")
        for name in ("control", "mixed")
    )
    assert mixed["groups"] == control["groups"] and mixed["paper"] == control["paper"]


@pytest.mark.parametrize(
    ("case", "name", "digest"),
    [
        ("label-studio-portrait", "result.json", "bc1b39e9ca322a44"),
        ("cvat-rotated-box", "instances_default.json", "1b630d6df682f8e3"),
        ("jsonl-group-spelling", "mixed.jsonl", "ec15cadc017d32b0"),
    ],
)
def test_mends_keep_the_digest_that_stored_runs_have(case, name, digest):
    assert read(case, name).digest.startswith(digest)


def test_placeholders_become_the_models_markup():
    exchange = read("other-layouts", "messages.jsonl", read_training_set).samples[0].exchange
    assert exchange == (
        "Find the shapes.",
        "<ref>red square</ref><box><0><500><300><804></box>"
        "<ref>green circle</ref><box><500><750><800><946></box>",
    )


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("label-studio-portrait", "result.json"),
        ("cvat-rotated-box", "instances_default.json"),
        ("one-odd-annotation", "negative-size.json"),
        ("other-layouts", "data.yaml"),
    ],
)
def test_training_gets_the_controls_examples(case, name):
    base = open_checkpoint("demo")

    def examples(name):
        dataset = read(case, name, read_training_set)
        files, recipe = check_images(dataset), Recipe(batch_size=4)
        with closing(Loader(dataset, files, base.config, base.tokenizer, recipe).steps(0)) as steps:
            return jax.tree.leaves(next(steps))

    for ours, theirs in zip(examples(name), examples("control.json"), strict=True):
        assert np.array_equal(ours, theirs)


def test_finetune_has_the_warnings_and_flags(tmp_path, capsys, monkeypatch):
    def stop(folder, identity):
        raise OutputError(f"orientation: {identity['orientation']}")

    def said(path, *flags):
        flags = "--annotations", path, "--images", path.parent / "images", *flags
        assert finetune([*map(str, flags), "--model", "demo", "--output", str(tmp_path)]) == 1
        return capsys.readouterr().err

    monkeypatch.setattr(TrainingFolder, "check", stop)  # the last step before the model loads
    portraits = FIELD / "label-studio-portrait/result.json"
    assert "EXIF rotation was applied" in said(portraits)
    assert "orientation: stored" in said(portraits, "--orientation", "stored")
    odd = FIELD / "one-odd-annotation/negative-size.json"
    assert "was repaired" in said(odd) and "has 1 problem" in said(odd, "--strict")
    yolo = FIELD / "other-layouts/data.yaml"
    assert "no split 'test'" in said(yolo, "--validation", yolo, "--validation-split", "test")


def test_training_resumes_only_on_the_same_angles_and_images(tmp_path, capsys, monkeypatch):
    def stop(*_):
        raise OutputError("resumed")

    def zeros(*shapes):
        return jax.tree.map(lambda each: np.zeros(each.shape, each.dtype), shapes)

    def said():
        flags = "--annotations", path, "--images", case / "images", "--output", tmp_path / "run"
        assert finetune([*map(str, flags), "--model", "demo"]) == 1
        return capsys.readouterr().err

    monkeypatch.setattr("la_jax.training.loop.Trainer.run", stop)
    case = shutil.copytree(FIELD / "cvat-rotated-box", tmp_path / "case")
    path, marker = case / "instances_default.json", tmp_path / "run/finetune.json"
    said()
    (tmp_path / "run/checkpoints/1").mkdir(parents=True)
    monkeypatch.setattr(
        TrainingFolder, "load", lambda _, __, *shapes_and_put: zeros(*shapes_and_put[:2])
    )
    record = json.loads(marker.read_text())
    del record["identity"]["mends_digest"], record["identity"]["images_digest"]
    write_json(marker, record)  # as the first release wrote it
    first, second = said(), said()
    assert "resumed" in first and "without applying the rotation" in first
    assert "resumed" in second and "without applying" not in second

    content = json.loads(path.read_text())
    content["annotations"][0]["attributes"]["rotation"] += 10
    write_json(path, content)
    assert "with other rotations of boxes or images:" in said()
    image = case / "images/table_1.png"
    image.write_bytes(image.read_bytes()[:-1] + b"\0")
    assert "; other images:" in said()
