"""What release 1de59d8 stored still opens and resumes, though the defaults are others now."""

import json
import shutil

import pytest

from benchmarks.errors import relative_error
from la_jax import demo
from la_jax.__main__ import main
from la_jax.checkpoints import open_checkpoint
from la_jax.evaluation import compare, read_dataset
from tests.cli.owners import forget_hidden_files
from tests.released.test_e2e2c15 import EXACT_DEMO, assert_holds
from tests.support import DATA, lengthy, read_jsonl

STORED = DATA / "released" / "1de59d8"
CLASSES = read_dataset("demo").classes


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for folder, names in ("scenes", "*"), ("few", "0[0-6].png"):
        (tmp_path / folder).mkdir()
        for file in demo.SCENES.glob(names):
            shutil.copy(file, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_detect_resumes_and_names_the_classes_that_were_left_out(stored, capsys):
    outputs = "--output", "detect/lines.jsonl", "--coco", "detect/labels.json"
    assert (
        main(["detect", "--model", "demo", "--input", "few", "--classes", *CLASSES, *outputs]) == 0
    )
    assert "6 images are done already" in capsys.readouterr().err
    *kept, new = read_jsonl(stored / "detect/lines.jsonl")
    assert_holds(kept, read_jsonl(STORED / "detect/lines.jsonl"))
    assert any("unanswered" in line for line in kept) and "unanswered" not in new
    for line in kept:
        silent = [name for name in CLASSES if f"<ref>{name}</ref>" not in line["answer"]]
        assert line.get("unanswered", []) == silent
    assert not list(stored.rglob("*.bak"))


def grow(capsys, *words):
    assert main(["detect", "--model", "demo", "--input", "few", *words]) == 0
    return capsys.readouterr().err


@pytest.mark.parametrize("has_hidden_files", [True, False])
def test_a_corrected_coco_file_goes_on_growing(stored, capsys, has_hidden_files):
    file = stored / "detect/labels.json"
    old = json.loads(file.read_text())
    old["annotations"][0]["bbox"][0] -= 9
    if has_hidden_files:
        removed = old["images"].pop(2)["id"]
        old["annotations"] = [a for a in old["annotations"] if a["image_id"] != removed]
    else:
        forget_hidden_files()
    file.write_text(json.dumps(old))
    said = grow(capsys, "--classes", *CLASSES, "--coco", "detect/labels.json")
    assert (
        "6 images are done already" if has_hidden_files else "1 added, 0 redone, 6 kept"
    ) in said
    new = json.loads(file.read_text())
    assert new["annotations"][: len(old["annotations"])] == old["annotations"]
    assert [(i["id"], i["file_name"]) for i in new["images"]] == [
        *((i["id"], i["file_name"]) for i in old["images"]),
        (7, "06.png"),
    ]
    marks = [sample.model_labelled for sample in read_dataset(file).samples]
    assert marks.count(False) == has_hidden_files and not list(stored.rglob("*.bak"))


@pytest.mark.parametrize("has_hidden_files", [True, False])
def test_a_corrected_yolo_dataset_goes_on_growing(stored, capsys, has_hidden_files):
    for name in "03", "04", "05":
        (stored / f"few/{name}.png").unlink()
    (stored / "04.webp").rename("few/04.webp")
    (stored / "yolo/labels/train/01.txt").write_text("0 .5 .5 .1 .1")
    (stored / "yolo/images/train/00.png").unlink() if has_hidden_files else forget_hidden_files()
    words = "--classes", *CLASSES[:2], "--yolo", "yolo"
    said = grow(capsys, *words)
    assert f"1 added, 0 redone, {4 - has_hidden_files} kept" in said
    assert ("4 images are done already" in said) == has_hidden_files
    grow(capsys, *words, "--min-score", "1")
    assert (stored / "yolo/labels/train/01.txt").read_text() == "0 .5 .5 .1 .1"
    assert bool((stored / "yolo/labels/train/02.txt").read_text()) != has_hidden_files
    assert len(read_dataset("yolo")) == 5 - has_hidden_files


@lengthy
def test_the_evaluation_run_resumes_with_its_own_settings(stored):
    assert main(["evaluate", *EXACT_DEMO, "--limit", "10", "--output", "evaluation"]) == 0
    lines = read_jsonl(stored / "evaluation/predictions.jsonl")
    assert_holds(lines[:8], read_jsonl(STORED / "evaluation/predictions.jsonl"))
    settings = json.loads((stored / "evaluation/metrics.json").read_text())["settings"]
    assert (len(lines), settings["ask_for"], settings["classes_per_query"]) == (10, "present", None)
    assert compare(STORED / "evaluation", "evaluation", resamples=2).pictures == 8


def test_the_training_run_is_asked_as_it_was_trained(stored):
    assert open_checkpoint("finetune").config.classes_per_query == 10


@lengthy
def test_the_training_run_resumes_with_its_own_rate_and_images(stored):
    released = open_checkpoint("finetune/best").adapters
    recipe = "--rank 2 --steps 4 --batch-size 2 --save-every 2 --validation scenes/instances.json"
    assert main(["finetune", *EXACT_DEMO, *recipe.split(), "--output", "finetune"]) == 0
    resumed = open_checkpoint("finetune/checkpoints/4").adapters
    assert max(relative_error(resumed[path][1], b) for path, (_, b) in released.items()) < 1e-2
