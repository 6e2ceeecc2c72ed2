"""Prefixes, logits processors and sampling."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import la_jax
from la_jax import LaJaxError
from la_jax.decoding import steps
from la_jax.runtime.engine import Engine
from tests.research.conftest import IMAGE, QUERY
from tests.support import lengthy, slow

MODES = [
    "hybrid",
    pytest.param("verified", marks=lengthy),
    *(pytest.param(m, marks=slow) for m in ("fast", "slow")),
]


@pytest.mark.parametrize("mode", MODES)
def test_an_answer_goes_on_from_any_of_its_tokens(exact_locator, scene, answer, mode):
    for length in range(1, len(answer.token_ids)):
        prefix = answer.token_ids[:length]
        result = exact_locator.ask(scene, QUERY, prefix=prefix, mode=mode)
        assert result.token_ids[:length] == prefix and result.labels == answer.labels
        np.testing.assert_allclose(result.xyxy, answer.xyxy, atol=4)
        np.testing.assert_allclose(result.confidence, answer.confidence, atol=0.15)


def test_a_prefix_is_text_or_a_result(exact_locator, scene, answer):
    first = answer.answer.partition("</box>")[0] + "</box>"
    assert len(answer) > 1
    assert exact_locator.ask(scene, QUERY, prefix=first, mode="slow").answer == answer.answer
    assert exact_locator.ask(scene, QUERY, prefix=answer, mode="slow").answer == answer.answer
    moved = exact_locator.ask(scene, QUERY, prefix="<ref>red square</ref><box><7><8>")
    assert (
        moved.answer.startswith("<ref>red square</ref><box><7><8><") and moved.confidence[0] < 0.3
    )


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"prefix": "<ref>cat</ref>"}, "cannot start an answer"),
        ({"prefix": "<ref>red square</ref>" + "<box><1><1><5><5></box>" * 2}, "repeats a box"),
        ({"prefix": "<ref>red square</ref><|im_end|>"}, "ends the answer"),
        ({"prefix": "<ref>", "tile": (56, 56)}, "leave out tile"),
        ({"logits_processor": 3}, "no function"),
    ],
)
def test_refusals(exact_locator, scene, keywords, words):
    with pytest.raises(LaJaxError, match=words):
        exact_locator.ask(scene, QUERY, **keywords)


def on_a_grid(ids, step):
    def process(logits, answer, place):
        value = jnp.arange(len(logits)) - ids.coord_start
        return jnp.where((value >= 0) & (value <= 1000) & (value % step[0] > 0), -jnp.inf, logits)

    return process


def coordinates(result, ids):
    values = np.array(result.token_ids) - ids.coord_start
    return values[(values >= 0) & (values <= 1000)]


@pytest.mark.parametrize("mode", MODES)
@lengthy
def test_a_processor_steers_every_mode_and_the_score(exact_locator, scene, answer, mode):
    ids, step = exact_locator.config.tokens, [7]
    options = {"mode": mode, "logits_processor": on_a_grid(ids, step), "max_new_tokens": 60}
    for step[0] in 7, 11:
        result = exact_locator.ask(scene, QUERY, **options)
        assert len(result) and not (coordinates(result, ids) % step[0]).any()
    scored = exact_locator.score(scene, QUERY, result, **options)
    np.testing.assert_allclose(scored.result.confidence, result.confidence, atol=1e-3)
    assert exact_locator.score(scene, QUERY, answer, **options).total == -np.inf


@lengthy
def test_a_processor_sees_the_answer_so_far_in_any_step(exact_locator, core, scene, monkeypatch):
    ids = exact_locator.config.tokens

    def one_box(logits, answer, place):
        is_over = (answer == ids.box_end).any() & (answer[place - 1] == ids.box_end)
        return jnp.where(is_over & (jnp.arange(len(logits)) != ids.end), -jnp.inf, logits)

    def own_step(model, method, sampling, state):
        hidden, fed = steps.forward(model, state, steps.uncached_inputs(state, 1))
        rows = state.length[None], jnp.array([False])
        _, (token,) = steps.choose(model.language.logits(hidden), state, *rows, sampling)
        commit = steps.rules.commit_token(token, ids, falls_back=False)
        return steps.append(method, fed.updated(cached=state.length), commit, *jnp.ones((2, 6)))

    monkeypatch.setitem(
        la_jax.MODES, "own", la_jax.Mode(step=own_step, blocks=False, fallback=None)
    )
    for mode in "verified", "own":
        result = exact_locator.ask(scene, QUERY, mode=mode, logits_processor=one_box, guard=False)
        assert result.answer.count("</box>") == 1
    options = la_jax.Options(mode="slow", logits_processor=one_box, max_new_tokens=40)
    out = la_jax.generate(*core[:2], *la_jax.prepare(core[0], core[2], IMAGE, QUERY), options)
    assert out.token_ids[: out.length].tolist() == result.token_ids


@lengthy
def test_frequencies_fit_the_scores(exact_locator, scene):
    pixels = np.array(scene.image)
    pixels[(pixels > 195).all(axis=2)] = 70  # on which the model is unsure
    scene = exact_locator.encode(pixels)
    query, options = la_jax.prompts.detect("red square"), {"temperature": 1.3, "max_new_tokens": 9}
    counts = Counter(
        tuple(r.token_ids) for r in exact_locator.sample(scene, query, 1000, **options)
    )
    common = [ids for ids, _ in counts.most_common(30)]
    p = np.exp([exact_locator.score(scene, query, ids, **options).total for ids in common])
    seen = np.array([counts[ids] for ids in common])[p > 0.008]
    seen, p = np.append(seen, 1000 - seen.sum()), np.append(p[p > 0.008], 1 - p[p > 0.008].sum())
    chi_squared, freedom = ((seen - 1000 * p) ** 2 / (1000 * p)).sum(), len(p) - 1
    assert freedom >= 3 and chi_squared < freedom + 4 * (2 * freedom) ** 0.5


@lengthy
def test_samples_share_one_prefill_and_are_slows(exact_locator, core, monkeypatch):
    query, calls = la_jax.prompts.ground("the red square " * 12), []
    options = {"temperature": 1.5, "max_new_tokens": 12, "seed": 3}
    expected = exact_locator.ask_many([(IMAGE, query)] * 3, mode="slow", guard=False, **options)
    expected = [result.token_ids for result in expected]
    for name in "encode", "prefill":
        real = getattr(Engine, name)
        monkeypatch.setattr(Engine, name, lambda *a, f=real: calls.append(f.__name__) or f(*a))
    drawn = exact_locator.sample(IMAGE, query, 3, **options)
    assert [result.token_ids for result in drawn] == expected and calls == ["encode", "prefill"]

    inputs = *la_jax.prepare(core[0], core[2], IMAGE, query), np.array(expected[0])
    pure = jax.jit(lambda p: la_jax.score(core[0], p, *inputs, la_jax.Options(**options)))(core[1])
    scored = exact_locator.score(IMAGE, query, drawn[0], **options)
    np.testing.assert_allclose(pure, scored.log_probabilities, atol=1e-3)
