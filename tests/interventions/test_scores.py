import jax
import numpy as np
import pytest

import la_jax
from la_jax import Fallback, LaJaxError, Mode, Options
from la_jax.decoding import steps
from tests.edits.helpers import QUESTION
from tests.support import SCENES, lengthy, slow

IMAGE, QUERY = QUESTION
MISSED = "<ref>red square</ref><box><100><200><300><400></box><|im_end|>"


@pytest.fixture
def wary(monkeypatch):
    """A mode that falls back often."""
    mode = Mode(step="block_step", blocks=True, fallback=Fallback(0.999, 1))
    monkeypatch.setitem(la_jax.MODES, "wary", mode)


def decoded_probabilities(explanation):
    return explanation._replay.record.probability[explanation._replay.prompt_length :]


@pytest.mark.usefixtures("wary")
@pytest.mark.parametrize(
    "options",
    [
        *({"mode": mode} for mode in ("slow", "hybrid", "fast", "verified", "wary")),
        {"temperature": 2.0, "seed": 1, "max_new_tokens": 20},
        {"temperature": 3.0, "seed": 2, "max_new_tokens": 20, "mode": "fast"},
    ],
    ids=str,
)
@lengthy
def test_scores_are_decodings_probabilities(exact_locator, options):
    for name in "27", "03", "15":
        scene = exact_locator.encode(SCENES / f"{name}.png")
        decoded = exact_locator.explain(scene, QUERY, **options)
        if "temperature" in options:  # with which score gives those of sample
            forced = exact_locator.explain(scene, QUERY, answer=decoded.result, **options)
            score, found = forced, decoded_probabilities(forced)
        else:
            score = exact_locator.score(scene, QUERY, decoded.result, **options)
            found = np.exp(score.log_probabilities)
        np.testing.assert_allclose(found, decoded_probabilities(decoded), atol=1e-4)
        np.testing.assert_allclose(score.result.confidence, decoded.result.confidence, atol=1e-4)
        assert score.tokens == decoded.tokens
        if options.get("mode") != "verified" and decoded.result.stop_reason != "repetition":
            assert score.result.steps == decoded.result.steps


def test_text_tokens_and_a_result_are_one_answer(tuned_locator):
    result = tuned_locator.ask(*QUESTION)
    given = result, result.answer, result.token_ids, np.array(result.token_ids)
    first, *others = (tuned_locator.score(*QUESTION, each).log_probabilities for each in given)
    assert len(first) == len(result.token_ids) and all((first == each).all() for each in others)
    assert tuned_locator.score(*QUESTION, MISSED).total < first.sum() - 10


@pytest.mark.usefixtures("wary")
@pytest.mark.parametrize("mode", ["slow", "wary"])
@slow
def test_the_pure_function_agrees_and_has_a_gradient(exact_locator, mode):
    config, params = exact_locator.config, exact_locator.params
    pixels, ids = la_jax.prepare(config, exact_locator.tokenizer, *QUESTION)
    expected = exact_locator.score(*QUESTION, MISSED, mode=mode)

    @jax.jit
    def total(image, answer_ids):
        each = la_jax.score(config, params, image, ids, answer_ids, Options(mode=mode))
        return each.sum(), each

    answer_ids = np.array(expected.result.token_ids)
    np.testing.assert_allclose(total(pixels, answer_ids)[1], expected.log_probabilities, atol=1e-3)
    scene = exact_locator.encode(IMAGE)
    gradient, _ = jax.grad(total, has_aux=True)(scene.image_tokens, answer_ids)
    step = 1e-2 * gradient / np.linalg.norm(gradient)
    up, down = (
        exact_locator.score(scene.with_image_tokens(tokens), QUERY, MISSED, mode=mode).total
        for tokens in (scene.image_tokens + step, scene.image_tokens - step)
    )
    assert (up - down) / 2 == pytest.approx(np.vdot(gradient, step), rel=0.05)


@pytest.mark.usefixtures("wary")
@pytest.mark.parametrize("mode", ["slow", "wary"])
@lengthy
def test_forcing_the_models_own_answer_explains_the_same(exact_locator, mode):
    free = exact_locator.explain(*QUESTION, mode=mode)
    forced = exact_locator.explain(*QUESTION, answer=free.result, mode=mode)
    assert [(s.kind, s.tokens) for s in forced.steps] == [(s.kind, s.tokens) for s in free.steps]
    assert mode == "slow" or any(step.fallback for step in forced.steps)
    for index in range(len(free.tokens)):
        np.testing.assert_allclose(forced.token(index).maps(), free.token(index).maps(), atol=1e-4)


@pytest.mark.parametrize("mode", ["hybrid", "slow", "verified"])
def test_an_answer_that_the_model_did_not_give_is_explained(tuned_locator, mode):
    explanation = tuned_locator.explain(*QUESTION, answer=MISSED, mode=mode)
    result = explanation.result
    assert (result.answer, result.stop_reason) == (MISSED, "forced")
    np.testing.assert_allclose(result.xyxy[0], np.array([0.1, 0.2, 0.3, 0.4]) * (result.size * 2))
    # The steps, run again one by one, meet the probabilities of the single pass.
    found = explanation.box(0).distributions()[range(4), [100, 200, 300, 400]]
    expected = tuned_locator.score(*QUESTION, MISSED, mode=mode).log_probabilities[-6:-2]
    np.testing.assert_allclose(np.log(found), expected, atol=0.05)
    assert explanation.heatmap(0).sum() == pytest.approx(1, abs=1e-4) and explanation.steps


def test_any_tokens_can_be_scored(tuned_locator):
    marks, random = tuned_locator.config.tokens, np.random.default_rng(0)
    pool = [marks.box_start, marks.box_end, marks.ref_start, marks.ref_end, marks.null, marks.none]
    pool += [marks.coord_start + 5, marks.coord_start + 900, 40]
    scene = tuned_locator.encode(IMAGE)
    for length in random.integers(1, 12, 12):
        found = tuned_locator.score(scene, QUERY, random.choice(pool, length)).log_probabilities
        assert found.shape == (length,) and np.isfinite(found).all() and (found <= 0).all()


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("", "empty"),
        ([1.5], "no answer"),
        ([10**7], "no answer"),
        (None, "no answer"),
        (MISSED * 2, "after its end"),
        ([5] * 40_000, "context"),
    ],
    ids=range(6),
)
def test_bad_answers_are_refused(tuned_locator, answer, message):
    with pytest.raises(LaJaxError, match=message):
        tuned_locator.score(*QUESTION, answer)


def test_steps_that_one_pass_cannot_follow_are_refused(tuned_locator, monkeypatch):
    scene, original = tuned_locator.encode(IMAGE), steps.token_step
    mode = Mode(step=lambda *inputs: original(*inputs), blocks=False, fallback=None)
    monkeypatch.setitem(la_jax.MODES, "mine", mode)
    with pytest.raises(LaJaxError, match="step of your own"):
        tuned_locator.score(scene, QUERY, MISSED, mode="mine")
    monkeypatch.setattr(steps, "token_step", mode.step)
    with pytest.raises(LaJaxError, match="steps were changed"):
        tuned_locator.score(scene, QUERY, MISSED, mode="slow")
