"""Teaching visual prompts, and records with several images."""

import json
import shutil
from contextlib import closing

import jax
import numpy as np
import pytest

from la_jax import LocateAnything, demo, prompts
from la_jax.checkpoints import open_checkpoint
from la_jax.data.images import find_files
from la_jax.data.read import read_dataset
from la_jax.errors import DatasetError
from la_jax.training import Recipe, draw_shapes, read_log, read_training_set
from la_jax.training.data import Loader, micro_batches
from la_jax.training.objective import summed_loss
from la_jax.training.sequence import NO_TARGET
from la_jax.training.validation import validate, visual_prompt_score
from tests.evaluation.helpers import Scripted, write_json, write_jsonl
from tests.support import DATA, DEMO, SCENES, read_jsonl, slow
from tests.training.conftest import write_tiny_model

BASE = open_checkpoint(demo.MODEL)
CASES = {run["case"]: run for run in read_jsonl(DATA / "small" / "several_pictures.jsonl")}
ANSWER = "<ref>cat</ref><box><0><50><400><350></box><box><500><500><600><600></box>"
ASKED = prompts.category_set("cat").text


def record(question, answer=ANSWER, **images):
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    return {"conversations": turns, **images}


def read(folder, *records):
    return read_training_set(write_jsonl(folder / "set.jsonl", records), DEMO, strict=True)


def examples(dataset, count=1, **recipe):
    files = find_files(dataset.with_further_images())
    loader = Loader(dataset, files, BASE.config, BASE.tokenizer, Recipe(batch_size=count, **recipe))
    with closing(loader.steps(0)) as steps:
        return next(steps)[0]


def prompt_ids(example):
    sequence = example.sequence
    return sequence.token_ids[: np.argmax(sequence.targets != NO_TARGET) + 1].tolist()


@pytest.mark.parametrize(
    ("case", "key", "before"),
    [
        ("two_worker", "image_list", ""),
        ("two_worker", "images", "<image><image>"),
        ("out_of_order_worker", "image", ""),
    ],
)
def test_several_images_give_the_official_prompt(tmp_path, case, key, before):
    run = CASES[case]
    (example,) = examples(read(tmp_path, record(before + run["prompt"], **{key: run["images"]})))
    assert prompt_ids(example) == run["prompt_ids"]


def test_an_image_among_the_parts_of_a_turn_keeps_its_place(tmp_path):
    run = CASES["mid_sentence_worker"]
    first, second = ({"type": "image", "image": name} for name in run["images"])
    before, after = ({"type": "text", "text": text} for text in run["prompt"].split("<image-2>"))
    user = {"role": "user", "content": [first, before, second, after]}
    dataset = read(tmp_path, {"messages": [user, {"role": "assistant", "content": ANSWER}]})
    assert prompt_ids(examples(dataset)[0]) == run["prompt_ids"]


def test_the_first_box_of_a_lone_class_replaces_its_name(tmp_path):
    run, dataset = CASES["crop_worker"], read(tmp_path, record(ASKED, image="scenes/08.png"))
    (named,), (shown,) = examples(dataset), examples(dataset, visual_prompts=1, template="jinja")
    assert prompt_ids(shown) == run["prompt_ids"] and named.further is None
    assert shown.further.grids.tolist() == run["grids"][1:]
    targets = [each.sequence.targets for each in (named, shown)]
    assert np.array_equal(*(each[each != NO_TARGET] for each in targets))


def test_other_questions_keep_their_words(tmp_path):
    questions = [
        (ASKED, "<ref>cat</ref><box>none</box>"),
        (prompts.category_set("cat</c>dog").text, ANSWER),
        (prompts.detect("cat").text, ANSWER),
    ]
    dataset = read(tmp_path, *(record(*pair, image="scenes/08.png") for pair in questions))
    assert [each.further for each in examples(dataset, 3, visual_prompts=1)] == [None] * 3


def test_a_share_of_the_questions_about_annotations_show_a_class():
    found = examples(read_training_set("demo"), 40, visual_prompts=0.5)
    shown = [BASE.tokenizer.decode(each.sequence.token_ids) for each in found if each.further]
    assert 10 < len(shown) < 30
    for text in shown:
        question, answer = text.split("assistant\n")
        assert "category set: <image 2><img>" in question
        assert answer.count("<ref>") >= 1 and "None" not in answer


def test_bad_records_are_named(tmp_path):
    two = {"image": ["scenes/01.png", "scenes/02.png"]}
    elsewhere = {"objects": {"ref": [], "bbox": [[1, 1, 5, 5]], "image_id": [1]}}
    records = record("<image-3>Cat?", **two), record("Cat?", "<bbox>", **two, **elsewhere)
    with pytest.raises(DatasetError, match=r"does not have \(line 1\).*further image.*\(line 2\)"):
        read(tmp_path, *records)
    with pytest.raises(DatasetError, match="only finetune takes"):
        read_dataset(write_jsonl(tmp_path / "set.jsonl", [record("Cat?", **two)]), DEMO)


def test_a_mixture_repeats_its_files_and_chooses_for_each(tmp_path):
    for folder, scene in ("a", "08.png"), ("b", "01.png"):
        (tmp_path / folder).mkdir()
        shutil.copy(SCENES / scene, tmp_path / folder / "1.png")
        write_jsonl(tmp_path / f"{folder}.jsonl", [record(ASKED, image="1.png")] * 2)
    parts = {
        "shown": {"annotation": "a.jsonl", "root": "a", "repeat_time": 0.5, "visual_prompt": True},
        "named": {
            "annotation": ["b.jsonl"] * 2,
            "root": "b",
            "repeat_time": 2,
            "data_augment": True,
        },
    }
    dataset = read_training_set(write_json(tmp_path / "recipe.json", parts))
    assert {name: len(at) for name, at in dataset.by_image.items()} == {"a/1.png": 1, "b/1.png": 8}
    found = examples(dataset, 9)
    assert [prompt_ids(e) for e in found if e.further] == [CASES["crop_worker"]["prompt_ids"]]
    assert len({tuple(each.grid) for each in found if not each.further}) > 1
    parts["named"]["root"] = "c"
    with pytest.raises(DatasetError, match=r"In 'named' of .*root is 'c', which does not exist"):
        read_training_set(write_json(tmp_path / "recipe.json", parts))


def test_validation_shows_what_training_does(tmp_path):
    records = record(ASKED, image="scenes/08.png"), record("Cat?", image=["scenes/01.png"] * 2)
    dataset, model = read(tmp_path, *records), Scripted(lambda _: ANSWER)
    assert validate(model, dataset, Recipe()).score == 1
    assert (len(model.asked[-1][0]), model.options["template"]) == (2, "worker")
    assert visual_prompt_score(model, dataset, Recipe()) is None
    assert visual_prompt_score(model, dataset, Recipe(visual_prompts=0.1)) == 1
    images, prompt, _ = model.asked[-1]
    assert [list(image.size) for image in images] == CASES["crop_worker"]["sizes"]
    assert prompt == prompts.category_set("<image-2>").text


def test_nothing_to_show_is_refused_before_the_model_loads(command, tmp_path):
    path = write_jsonl(tmp_path / "set.jsonl", [record("Cat?", image="scenes/08.png")])
    words = "--model", "none", "--annotations", path, "--images", DEMO, "--output", "run"
    assert "can become a visual prompt" in command(*words, "--visual-prompts", 1).error
    assert "from 0 to 1" in command(*words, "--visual-prompts", 2).error
    write_jsonl(path, [record("Cat?", image=["scenes/08.png", "none.png"])])
    assert "lacks an image" in command(*words).error


@slow
def test_the_loss_of_a_mixed_batch_is_what_score_gives(tmp_path, exact_locator):
    """Of the answer's first token, which is the same with and without blocks."""
    runs = CASES["out_of_order_worker"], CASES["mid_sentence_worker"]
    questions = [(run["images"], run["prompt"]) for run in runs] + [(["scenes/01.png"], "Cat?")]
    dataset = read(tmp_path, *(record(text, "a", image=names) for names, text in questions))
    found = examples(dataset, 3)
    for example in found:
        example.sequence.targets[len(prompt_ids(example)) :] = NO_TARGET
    (batch,) = micro_batches(found, BASE.config, 1, 3)
    model = LocateAnything(exact_locator.config)
    loss = jax.jit(summed_loss, static_argnums=0)(model, exact_locator.params, batch)
    scores = (
        exact_locator.score(
            [DEMO / name for name in names], text, "a", mode="slow", template="worker"
        )
        for names, text in questions
    )
    assert loss == pytest.approx(-sum(score.total for score in scores), rel=1e-5)


@slow
def test_a_run_teaches_visual_prompts_and_resumes_only_with_them(command, tmp_path):
    write_tiny_model(tmp_path / "base")
    annotations = draw_shapes(tmp_path / "set", 1)
    words = "--model", "base", "--annotations", annotations, "--output", "run", "--holdout", 0
    words += "--steps", 3, "--batch-size", 1, "--rank", 2, "--vision-rank", 2, "--max-side", 56
    assert command(*words, "--visual-prompts", 1).status == 0
    assert all(0 < entry["gradient_norm"] < np.inf for entry in read_log("run"))
    assert json.loads((tmp_path / "run/finetune.json").read_text())["identity"]["visual_prompts"]
    assert "visual_prompts 1.0, not 0.0" in command(*words).error
