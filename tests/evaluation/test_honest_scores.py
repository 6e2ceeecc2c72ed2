"""`evaluate` measures what `detect` would do, and `compare` announces no false win."""

import json
from dataclasses import replace

import pytest
from PIL import Image

from la_jax.errors import OutputError
from la_jax.evaluation import compare, evaluate, read_dataset
from la_jax.evaluation.outcomes import Outcome
from tests.evaluation.helpers import Scripted, coco, command, results, scored, write_json

CAT_BOX, IMAGES = [10, 20, 40, 80], 14
PLACE = "<box><100><200><500><1000></box>"
NAMES = ["cat", "dog", "hen", "owl"]


def on_disk(folder, **of_each_image):
    content = coco([(n, 1, CAT_BOX) for n in range(1, IMAGES + 1)], NAMES, IMAGES)
    for image in content["images"]:
        Image.new("RGB", (100, 100), image["id"]).save(folder / image["file_name"])
        image |= of_each_image
    return read_dataset(write_json(folder / "set.json", content))


def credulous():
    """It finds whatever it is asked for."""
    return Scripted(lambda text: "".join(f"<ref>{n}</ref>{PLACE}" for n in NAMES if n in text[60:]))


def asked(model):
    return [prompt.classes for _, prompt, _ in model.asked]


def test_by_default_every_class_is_asked_for_in_the_models_groups(tmp_path):
    model = credulous()
    found = evaluate(model, on_disk(tmp_path), limit=1)
    assert asked(model) == [("cat", "dog", "hen"), ("owl",)]
    assert found.metrics["strict"]["precision@0.5"] == pytest.approx(1 / 4)


def test_the_papers_protocol_asks_for_the_present_classes(tmp_path):
    evaluate(model := credulous(), on_disk(tmp_path), limit=1, protocol="paper")
    assert asked(model) == [("cat",)]


def test_lvis_is_asked_for_the_classes_that_were_checked(tmp_path):
    evaluate(model := credulous(), on_disk(tmp_path, neg_category_ids=[4]), limit=1)
    assert asked(model) == [("cat", "owl")]


def test_a_stored_run_keeps_its_own_questions(tmp_path):
    dataset, run = on_disk(tmp_path), tmp_path / "run"
    evaluate(credulous(), dataset, run, limit=1, ask_for="present")
    evaluate(model := credulous(), dataset, run, limit=2)
    assert asked(model) == [("cat",)]
    with pytest.raises(OutputError, match="ask_for present, not all"):
        evaluate(model, dataset, run, ask_for="all")


def test_filters_change_the_score_and_redo_no_answer(tmp_path):
    dataset, run = on_disk(tmp_path), tmp_path / "run"
    plain = evaluate(credulous(), dataset, run, classes_per_query=4)
    for filters in {"nms": 0.5, "class_agnostic": True}, {"min_score": 0.8}:
        filtered = evaluate(model := credulous(), dataset, run, **filters)
        assert (asked(model), filtered.score, filtered.metrics["filters"]) == ([], 1, filters)
    assert plain.score < 0.5
    assert evaluate(credulous(), dataset, run).score == plain.score


def test_the_command_filters_predictions_made_elsewhere(tmp_path):
    annotations = write_json(tmp_path / "set.json", coco([(1, 1, CAT_BOX)], images=1))
    found = write_json(tmp_path / "found.json", results((1, 1, CAT_BOX, 0.9), (1, 2, CAT_BOX, 0.1)))
    flags = "--annotations", annotations, "--predictions", found, "--min-score", 0.5
    assert command(tmp_path / "run", *flags)["strict"]["precision@0.5"] == 1


@pytest.mark.parametrize("objects", [100, 120])
def test_the_cap_of_coco_is_told_if_it_lowered_a_score(tmp_path, objects):
    rows = [(1, 1, [8 * (n % 12), 8 * (n // 12), 6, 6]) for n in range(objects)]
    found = scored(tmp_path, coco(rows, images=1), results(*((*row, 0.5) for row in rows))).metrics
    is_told = any("100" in note and "lowered" in note for note in found["notes"])
    assert is_told == (found["coco"]["AP"] < 0.99) == (objects > 100)


def is_clear(comparison):
    return any(line.endswith(" yes") for line in str(comparison).splitlines())


def test_samples_that_one_run_could_not_read_are_not_judged(tmp_path):
    whole = evaluate(credulous(), on_disk(tmp_path))
    broken = replace(whole, outcomes=[Outcome(error="unreadable")] * 6 + whole.outcomes[6:])
    comparison = compare(broken, whole, resamples=20)
    assert comparison.pictures == 8 and comparison.figures["coco"]["AP"]["difference"] == 0
    assert not is_clear(comparison) and "6 of the first run's 14" in comparison.notes[0]


def test_runs_with_other_questions_are_named_and_have_no_winner(tmp_path):
    dataset = on_disk(tmp_path)
    for ask_for in "all", "present":
        evaluate(credulous(), dataset, tmp_path / f"asked-{ask_for}", ask_for=ask_for)
    comparison = compare(tmp_path / "asked-all", tmp_path / "asked-present", resamples=20)
    assert comparison.figures["strict"]["f1@0.5"]["low"] > 0 and not is_clear(comparison)
    assert comparison.settings == {"ask_for": ["all", "present"]}
    assert "asked-all" in str(comparison) and "asked-present" in str(comparison)


def test_a_true_win_is_clear_and_images_whose_fit_changed_are_shown(tmp_path):
    dataset = on_disk(tmp_path)
    loose, tight = (
        evaluate(Scripted(lambda _, x=x: f"<ref>cat</ref>{PLACE.replace('500', x)}"), dataset)
        for x in ("400", "500")
    )
    comparison = compare(loose, tight, resamples=20)
    assert is_clear(comparison) and len(comparison.changed) == IMAGES
    assert (comparison.changed[0]["difference"], comparison.changed[0]["iou"]) == (0, [0.75, 1])
    comparison.save(tmp_path)
    assert json.loads((tmp_path / "comparison.json").read_text())["can_be_clear"] is True
