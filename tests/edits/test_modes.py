"""A mode is one entry in one table."""

import jax
import pytest

import la_jax
from la_jax.__main__ import main
from tests.edits.helpers import QUESTION
from tests.support import lengthy


@lengthy
def test_a_new_entry_is_a_mode_everywhere(tuned_locator, monkeypatch, capsys):
    wary = la_jax.Mode(step="block_step", blocks=True, fallback=la_jax.Fallback(1.1, -1))
    monkeypatch.setitem(la_jax.MODES, "wary", wary)
    slow, hybrid = (tuned_locator.ask(*QUESTION, mode=mode) for mode in ("slow", "hybrid"))
    explanation = tuned_locator.explain(*QUESTION, mode="wary")
    assert explanation.result.token_ids == slow.token_ids
    assert hybrid.steps < explanation.result.steps < slow.steps
    assert sum(bool(step.fallback) for step in explanation.steps) == len(slow.xyxy) == 3
    assert main(["detect", "--model", "demo", "--classes", "red square", "--mode", "wary"]) == 0


def test_a_mode_may_bring_its_own_step(tuned_locator, monkeypatch):
    from la_jax.decoding.steps import token_step

    def one_step_only(model, method, sampling, state):
        return token_step(model, method, sampling, state.updated(limit=state.length))

    mode = la_jax.Mode(step=one_step_only, blocks=False, fallback=None)
    monkeypatch.setitem(la_jax.MODES, "brief", mode)
    explanation = tuned_locator.explain(*QUESTION, mode="brief")
    assert [(step.kind, step.text) for step in explanation.steps] == [("token", "<ref>")]


@pytest.mark.parametrize(
    ("step", "blocks", "falls_back", "words"),
    [
        ("block_step", False, False, "blocks is False"),
        ("verified_step", True, True, "never falls back"),
        ("token_step", False, True, "never falls back"),
    ],
)
def test_a_mode_that_could_not_do_what_it_says_is_refused(step, blocks, falls_back, words):
    with pytest.raises(la_jax.LaJaxError, match=words):
        la_jax.Mode(step=step, blocks=blocks, fallback=la_jax.Fallback() if falls_back else None)


def test_a_step_that_is_not_there_is_refused(tuned_locator, monkeypatch):
    monkeypatch.setitem(la_jax.MODES, "x", la_jax.Mode(step="leap", blocks=True, fallback=None))
    with pytest.raises(la_jax.LaJaxError, match="has no 'leap'"):
        tuned_locator.ask(*QUESTION, mode="x")


def test_a_step_of_ones_own_also_runs_after_a_fallback(tuned_locator, monkeypatch):
    from la_jax.decoding.steps import block_step

    def give_up(model, method, sampling, state):
        limit = state.limit * state.in_blocks
        return block_step(model, method, sampling, state.updated(limit=limit))

    mode = la_jax.Mode(step=give_up, blocks=True, fallback=la_jax.Fallback(1.1, -1))
    monkeypatch.setitem(la_jax.MODES, "x", mode)
    assert len(tuned_locator.ask(*QUESTION, mode="x").xyxy) == 0


def twice(model, method, sampling, state):
    from la_jax.decoding import steps

    steps.forward(model, state, steps.uncached_inputs(state, 1))
    return steps.token_step(model, method, sampling, state)


def forgetful(model, method, sampling, state):
    from la_jax.decoding import steps

    cache = jax.tree.map(lambda x: x.at[3].set(0), state.cache)
    return steps.token_step(model, method, sampling, state.updated(cache=cache))


@pytest.mark.parametrize(
    ("step", "words"), [(twice, "more than once"), (forgetful, "changed the cache")]
)
@lengthy
def test_a_step_that_explain_cannot_replay_is_refused(tuned_locator, monkeypatch, step, words):
    monkeypatch.setitem(la_jax.MODES, "x", la_jax.Mode(step=step, blocks=False, fallback=None))
    with pytest.raises(la_jax.LaJaxError, match=words):
        tuned_locator.explain(*QUESTION, mode="x", max_new_tokens=2).token(0).maps()
