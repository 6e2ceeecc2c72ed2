"""What a run learns from, what it is judged on, and what the tuned model remembers of that."""

import json
import shutil

import pytest
from PIL import Image

from la_jax import Locator, convert
from la_jax.checkpoints import open_checkpoint
from la_jax.config import Config
from la_jax.evaluation import evaluate, read_dataset
from la_jax.training import Recipe, draw_shapes, read_training_set, train
from la_jax.training.split import split
from tests.evaluation.helpers import command as evaluate_command
from tests.evaluation.helpers import refusal
from tests.support import slow


def edited(folder, change):
    path = draw_shapes(folder, 8)
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
    return read_training_set(path)


def test_images_that_were_cut_short_are_left_out(tmp_path, caplog):
    dataset = edited(tmp_path, lambda content: content["images"][2].update(cut_short=True))
    kept = split(dataset, None, Recipe(holdout=2))
    assert len(kept.training) == 5 and "0003.png" not in kept.validation.by_image
    assert "0003.png" not in kept.training.by_image and "1 images marked cut_short" in caplog.text


def test_unasked_categories_are_left_out(tmp_path, caplog):
    dataset = edited(tmp_path, lambda content: content["categories"][4].update(unasked=True))
    assert any("cross" in sample.truth for sample in dataset.samples)
    kept = split(dataset, None, Recipe()).training
    assert "cross" not in kept.classes and not any("cross" in s.truth for s in kept.samples)
    assert "1 categories marked unasked" in caplog.text


def test_an_unanswered_class_is_not_taught_as_absent(tmp_path):
    def mark(content):
        content["annotations"] = [each for each in content["annotations"] if each["image_id"] > 1]
        content["images"][0]["unanswered"] = ["cross"]

    assert edited(tmp_path, mark).samples[0].doubtful == {"cross"}


def test_a_copy_of_a_validation_image_is_not_trained_on(tmp_path, caplog):
    dataset = read_training_set(draw_shapes(tmp_path / "train", 8))
    validation = read_training_set(draw_shapes(tmp_path / "val", 3, seed=1))
    Image.open(tmp_path / "train/0005.png").save(tmp_path / "val/0002.png", "BMP")
    kept = split(dataset, validation, Recipe())
    assert dataset.by_image.keys() - kept.training.by_image.keys() == {"0005.png"}
    assert len(kept.validation) == 3 and "also validation images (0005.png)" in caplog.text


def test_the_training_set_as_validation_set_gives_way_to_held_out_images(tmp_path, caplog):
    dataset = read_training_set(draw_shapes(tmp_path, 20))
    kept = split(dataset, dataset, Recipe())
    assert (len(kept.training), len(kept.validation)) == (19, 1) and "not used" in caplog.text


@slow
def test_evaluate_takes_the_images_that_a_run_held_out(short, command, tmp_path, capsys):
    assert command(*short.words, "--holdout", 3, "--steps", 1, "--output", "run").status == 0
    held_out = json.loads((tmp_path / "run/split.json").read_text())["held_out"]
    flags = "--annotations", short.dataset, "--max-new-tokens", 6
    clean = evaluate_command(tmp_path / "clean", "--model", "run", "--held-out", *flags)
    assert clean["counts"]["pictures"] == len(held_out) == 3
    assert not any("was trained on" in note for note in clean["notes"])
    whole = evaluate_command(tmp_path / "whole", "--model", "run", *flags)
    assert any("was trained on 7 of these images" in note for note in whole["notes"])
    shutil.copytree(short.run, "unvalidated")
    flags = *flags, "--held-out", "unvalidated", "--output", "none"
    assert "no held-out images" in refusal(capsys, *flags)


@pytest.mark.parametrize("target", ["hf", "m.gguf --type f32", "m.orbax", "lora --layout peft"])
def test_a_runs_group_size_survives_converting(short, tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)
    assert convert.main([str(short.run), *target.split()]) == 0
    models = short.base, short.run, target.split()[0]
    assert [open_checkpoint(model).config.classes_per_query for model in models] == [3, 1, 1]


def test_the_real_model_gets_the_official_recipe():
    recipe = Recipe().for_base(Config.locate_anything_3b())
    assert (recipe.learning_rate, recipe.classes_per_query) == (2e-5, 10)
    recipe = Recipe(classes_per_query=5).for_base(open_checkpoint("demo").config)
    assert (recipe.learning_rate, recipe.classes_per_query) == (1e-3, 5)


@slow
def test_the_default_recipe_improves_the_demo_model(tmp_path):
    dataset = read_training_set(draw_shapes(tmp_path / "train", 260, seed=1))
    fresh = read_dataset(draw_shapes(tmp_path / "fresh", 100, seed=2))
    tuned = train("demo", dataset, tmp_path / "run")
    assert evaluate(tuned, fresh).score > evaluate(Locator.load("demo"), fresh).score + 0.04
