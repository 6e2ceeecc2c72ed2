"""Every class gets an answer, of the kind that was asked for."""

from dataclasses import replace

import pytest

from benchmarks.answers import Script, script_of_boxes, scripted
from benchmarks.compilations import counting_compilations
from la_jax import LaJaxError, demo, prompts
from la_jax.evaluation import evaluate, read_dataset
from tests.support import lengthy

DATASET = read_dataset("demo")
CLASSES = list(DATASET.classes)
SCENES = sorted(demo.SCENES.glob("*.png"))


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize(
    "mode", ["hybrid", *(pytest.param(m, marks=lengthy) for m in ("fast", "slow"))]
)
def test_four_classes_are_found(tuned_locator, size, mode):
    found = evaluate(tuned_locator, DATASET, classes_per_query=size, mode=mode).metrics
    assert found["settings"]["classes_per_query"] == (size or 3)
    assert found["strict"]["f1@0.5"] >= 0.98
    assert found["counts"]["unknown_labels"] == found["counts"]["unanswered_classes"] == 0


@lengthy
def test_a_class_that_is_left_out_is_named_by_ask_and_asked_again_by_detect(tuned_locator):
    once = list(tuned_locator.ask_many((scene, prompts.detect(CLASSES)) for scene in SCENES))
    results = tuned_locator.detect(SCENES, CLASSES, classes_per_query=4)
    assert sum(bool(first.unanswered) for first in once) > 10
    for first, result in zip(once, results, strict=True):
        assert first.to_dict().get("unanswered", []) == list(first.unanswered)
        assert not set(first.unanswered) & set(first.labels)
        assert result.unanswered == () and result.answer.startswith(first.answer)
        assert result.answer.count("<|im_end|>") == 1 + bool(first.unanswered)
        assert all(f"<ref>{name}</ref>" in result.answer for name in CLASSES)


def test_a_class_that_never_gets_an_answer_is_not_taken_for_absent(tuned_locator):
    result = tuned_locator.detect(SCENES[0], CLASSES, max_new_tokens=1, mode="slow")
    assert result.unanswered == tuple(CLASSES) and "unanswered=4" in repr(result)


@pytest.mark.parametrize("mode", ["hybrid", pytest.param("fast", marks=lengthy)])
def test_no_question_for_points_gives_a_box(tuned_locator, mode):
    results = [r for name in CLASSES for r in tuned_locator.point(SCENES, name, mode=mode)]
    assert sum(len(result.xyxy) for result in results) == 0
    assert sum(len(result.points) for result in results) > 50


def test_new_classes_compile_nothing(tuned_locator):
    tuned_locator.detect("demo", ["red square"], max_new_tokens=20)
    with counting_compilations() as compiled:
        tuned_locator.detect("demo", ["cat", "dog"], max_new_tokens=20)
        tuned_locator.point("demo", "hen", max_new_tokens=20)
    assert compiled == []


def test_a_list_of_images_gives_a_list_of_results(exact_locator):
    results = exact_locator.detect(SCENES[:3], CLASSES)
    assert [result.path for result in results] == list(map(str, SCENES[:3]))
    for scene, result in zip(SCENES, results, strict=False):
        assert result.xyxy.tolist() == exact_locator.detect(scene, CLASSES).xyxy.tolist()
    assert exact_locator.ground([], "red square") == []
    assert [one.path for one in exact_locator.point(SCENES[:1], "red square")] == [str(SCENES[0])]


def test_an_unknown_keyword_is_refused_by_name(exact_locator):
    with pytest.raises(LaJaxError, match="conf"):
        exact_locator.detect("demo", CLASSES, conf=0.25)


def test_supervision_gets_only_ids_that_index_the_classes(exact_locator):
    supervision = pytest.importorskip("supervision")
    result = exact_locator.detect("demo", CLASSES[:2])
    stranger = replace(result, labels=["stranger", *result.labels[1:]]).to_supervision()
    assert [CLASSES[at] for at in stranger.class_id] == result.labels[1:]
    supervision.DetectionDataset(CLASSES[:2], ["a.png"], {"a.png": stranger})
    assert exact_locator.ground("demo", "red square").to_supervision().class_id.tolist() == [0]


@lengthy
def test_verified_drafts_absent_classes_from_the_question(tuned_locator):
    query = prompts.detect(
        ["red square", "blue square", "green circle", "red circle", "blue triangle", "green square"]
    )
    with scripted(tuned_locator, [script_of_boxes(tuned_locator, query, {"green circle": 2})]):
        slow, hybrid, verified = (
            tuned_locator.ask("demo", query, mode=mode) for mode in ("slow", "hybrid", "verified")
        )
    assert verified.token_ids == slow.token_ids == hybrid.token_ids and len(slow) == 2
    assert verified.steps <= hybrid.steps + 2  # and most of them feed six tokens, not twelve


@lengthy
def test_a_wrong_draft_from_the_question_changes_no_token(exact_locator):
    query = prompts.detect([*CLASSES, "red circle", "blue square"])
    for name in "27", "08", "03":
        image = demo.SCENES / f"{name}.png"
        slow = exact_locator.ask(image, query, mode="slow", max_new_tokens=96)
        explanation = exact_locator.explain(image, query, mode="verified", max_new_tokens=96)
        assert explanation.result.token_ids == slow.token_ids
    logits = explanation.activations("language/logits", answer=True)["language/logits"]
    assert (logits.argmax(axis=1) == slow.token_ids).mean() > 0.7


@lengthy
def test_a_box_that_single_tokens_fill_is_closed_without_a_step(exact_locator):
    query, ids = prompts.detect("red square"), exact_locator.config.tokens
    answer = script_of_boxes(exact_locator, query, {"red square": 2}).answer
    first, second = (at for at, token in enumerate(answer) if token == ids.box_end)
    doubts = first - 2, second - 1  # at the third coordinate, and at the fourth
    budgets = 64, first, first + 1
    with scripted(exact_locator, [Script(query, answer, doubts, budget) for budget in budgets]):
        official = exact_locator.ask("demo", query, guard=False, max_new_tokens=64)
        explanation = exact_locator.explain("demo", query, max_new_tokens=64)
        cut = [exact_locator.ask("demo", query, max_new_tokens=budget) for budget in budgets[1:]]
        singly = [step.text for step in explanation.steps if step.kind == "token"]
        assert explanation.token(first).distributions().shape[0] == 1
    assert explanation.result.token_ids == official.token_ids == answer
    assert explanation.result.steps == official.steps - 2
    assert singly == ["<50>", "<70></box>", "<71></box>"]
    assert [result.token_ids for result in cut] == [answer[:first], answer[: first + 1]]
    assert (
        explanation._replay.source(first).position == explanation._replay.prompt_length + first - 1
    )
