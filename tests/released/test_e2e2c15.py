"""What release e2e2c15 stored still opens, scores and resumes."""

import json
import shutil

import numpy as np
import pytest

from benchmarks.errors import relative_error
from la_jax import Locator, demo
from la_jax.__main__ import main
from la_jax.checkpoints import open_checkpoint
from la_jax.evaluation import compare, read_dataset, score
from la_jax.training import read_log
from tests.support import DATA, lengthy, read_jsonl, reference

STORED = DATA / "released" / "e2e2c15"
CLASSES = ["red square", "green circle"]
EXACT_DEMO = ["--model", "demo", "--precision", "exact", "--annotations", "scenes/instances.json"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy to work in, with the scenes where the release had them."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    shutil.copytree(demo.SCENES, tmp_path / "scenes")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def assert_holds(now, released, tolerance=1e-9):
    """`now` has every field of `released`, with the same value. It may have more."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert_holds(now[key], value, tolerance)
    elif isinstance(released, list):
        for pair in zip(now, released, strict=True):
            assert_holds(*pair, tolerance)
    else:
        assert now == (pytest.approx(released, abs=tolerance) if released else released)


def test_the_orbax_checkpoint_holds_the_demo_model():
    path = reference("released/e2e2c15/demo.orbax")
    ours, theirs = open_checkpoint(path), open_checkpoint("demo")
    assert (ours.config, ours.tensors.keys()) == (theirs.config, theirs.tensors.keys())
    for name, tensor in theirs.tensors.items():
        np.testing.assert_array_equal(ours.tensors[name].values(), tensor.values())
    assert Locator.load(path).detect("demo", CLASSES).labels == CLASSES


def test_the_evaluation_run_scores_as_it_did(stored):
    released = json.loads((STORED / "evaluation" / "metrics.json").read_text())
    dataset = read_dataset("scenes/instances.json")
    metrics = score("evaluation/predictions.jsonl", dataset, limit=12).metrics
    for section in "version", "coco", "paper", "strict", "classes", "counts":
        assert_holds(metrics[section], released[section])
    assert compare("evaluation", "evaluation", resamples=2).pictures == 12


def test_the_evaluation_run_resumes_and_keeps_its_answers(stored):
    assert main(["evaluate", *EXACT_DEMO, "--limit", "14", "--output", "evaluation"]) == 0
    lines = read_jsonl(stored / "evaluation" / "predictions.jsonl")
    assert len(lines) == 14
    assert_holds(lines[:12], read_jsonl(STORED / "evaluation" / "predictions.jsonl"))
    assert_holds(
        *(
            json.loads((at / "evaluation/run.json").read_text())["identity"]
            for at in (stored, STORED)
        )
    )


def test_the_training_run_opens_as_a_model(stored):
    assert all(b.any() for _, b in open_checkpoint("finetune").adapters.values())
    assert Locator.load("finetune", precision="exact").detect("demo", CLASSES).labels == CLASSES


@lengthy
def test_the_training_run_resumes_to_the_weights_that_it_reached(stored):
    released = open_checkpoint("finetune").adapters
    shutil.rmtree("finetune/checkpoints/4")
    recipe = "--rank 2 --steps 4 --batch-size 2 --holdout 0 --save-every 2"
    assert main(["finetune", *EXACT_DEMO, *recipe.split(), "--output", "finetune"]) == 0

    log, released_log = read_log("finetune"), read_jsonl(STORED / "finetune" / "log.jsonl")
    assert log[:2] == released_log[:2]
    for name in "loss", "gradient_norm", "learning_rate":
        expected = [entry[name] for entry in released_log]
        assert [entry[name] for entry in log] == pytest.approx(expected, rel=1e-3)
    resumed = open_checkpoint("finetune").adapters
    assert max(relative_error(resumed[path][1], b) for path, (_, b) in released.items()) < 1e-2


def test_detect_writes_every_field_that_it_wrote(stored):
    flags = ["--input", "scenes", "--output", "new.jsonl", "--coco", "new.json"]
    assert main(["detect", "--model", "demo", "--classes", *CLASSES, *flags]) == 0
    for line, released in zip(
        *map(read_jsonl, (stored / "new.jsonl", STORED / "lines.jsonl")), strict=True
    ):
        assert line.pop("timings").keys() >= released.pop("timings").keys()
        assert_holds(line, released, tolerance=0.01)  # scores differ a little between CPUs
    coco, released = (
        json.loads((stored / name).read_text()) for name in ("new.json", "labels.json")
    )
    assert coco["info"].pop("version") >= released["info"].pop("version")
    assert "model-labelled" in coco["info"].pop("description")  # each image now says so for itself
    del released["info"]["description"]
    assert_holds(coco, released, tolerance=0.01)


def test_the_exported_labels_open_as_a_dataset(stored):
    dataset = read_dataset("labels.json", "scenes")
    boxes = sum(len(line["detections"]) for line in read_jsonl(STORED / "lines.jsonl"))
    assert (len(dataset), sum(len(sample.targets) for sample in dataset.samples)) == (30, boxes)
