"""What is captured, against the official code's own attention and activations."""

import numpy as np
import pytest

from benchmarks.errors import relative_error
from la_jax.explain import compare_layers
from tests.support import DATA, SCENES

BOUND = 2e-5

STAGES = {
    "vision/embedded": "vision_embed",
    "vision/block_0": "vision_block_0",
    "vision/block_1": "vision_block_1",
    "vision/final_norm": "vision_final",
    "projector": "projected",
    "language/layer_0": "lm_layer_0",
    "language/layer_1": "lm_layer_1",
    "language/layer_2": "lm_layer_2",
    "language/final_norm": "lm_final",
}


@pytest.fixture(scope="module", params=["01", "03"])
def case(request, exact_locator):
    golden = dict(np.load(DATA / "small" / f"layers_{request.param}.npz"))
    question = SCENES / f"{request.param}.png", str(golden["prompt"])
    return golden, question, exact_locator.explain(*question)


def test_a_blocks_rows_attend_as_in_the_official_code(case):
    golden, _, explanation = case
    # The official keys include the original of the last token, which a block does not see.
    expected = np.delete(golden["lm_attention"][:, :, 1:], len(golden["prompt_ids"]) - 1, axis=-1)
    assert relative_error(explanation.step(0).weights().transpose(1, 2, 0, 3), expected) < BOUND


def test_a_causal_row_attends_as_in_the_official_code(case, exact_locator):
    golden, question, _ = case
    (actual,) = exact_locator.explain(*question, mode="slow", max_new_tokens=1).token(0).weights()
    assert relative_error(actual, golden["lm_attention"][:, :, 0, :-6]) < BOUND


def test_patches_attend_as_in_the_official_code(case):
    golden, _, explanation = case
    actual = np.stack([explanation.vision.maps((0, column)) for column in range(8)], axis=2)
    expected = golden["vision_attention"]
    assert relative_error(actual.reshape(expected.shape), expected) < BOUND


def test_every_stage_matches_the_official_dump(case):
    golden, _, explanation = case
    length = len(golden["prompt_ids"])
    theirs = {
        ours: golden[name][:length] if name.startswith("lm_") else golden[name]
        for ours, name in STAGES.items()
    }
    matches = compare_layers(theirs, explanation.activations())
    assert [match.name for match in matches] == list(STAGES)
    assert max(match.error for match in matches) < BOUND


def test_an_answers_activations_are_the_rows_that_chose_it(case):
    golden, _, explanation = case
    (actual,) = explanation.activations("language/layer_1", answer=True).values()
    kept = len(explanation.steps[0].tokens)
    assert len(actual) == len(explanation.tokens)
    assert relative_error(actual[:kept], golden["lm_layer_1"][-6:][:kept]) < BOUND
