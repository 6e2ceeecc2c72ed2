"""An evaluation's folder never gives one model's scores for another."""

from dataclasses import replace

import pytest

import la_jax
from la_jax import LaJaxError, Locator, unpack
from la_jax.evaluation import evaluate, read_dataset
from la_jax.model import qwen2
from tests.edits.helpers import MLP, scaling
from tests.support import lengthy


def run(locator, folder, **options):
    return evaluate(
        locator, read_dataset("demo"), folder, limit=1, batch_size=1, max_new_tokens=12, **options
    )


def test_edited_parameters_are_another_model(tmp_path):
    locator = Locator.load("demo")
    run(locator, tmp_path)
    norm = locator.params["language"]["final_norm"]
    original, norm["weight"] = norm["weight"], -unpack(norm["weight"])
    with pytest.raises(LaJaxError, match="another model"):
        run(locator, tmp_path)
    norm["weight"] = original
    assert run(locator, tmp_path).score == 1


@lengthy
def test_edited_code_is_another_model_and_the_same_edit_resumes(
    tuned_locator, tmp_path, monkeypatch
):
    first = run(tuned_locator.with_interceptor(scaling(MLP, 0.5)), tmp_path / "hooked")
    again = run(tuned_locator.with_interceptor(scaling(MLP, 0.5)), tmp_path / "hooked")
    assert again.outcomes == first.outcomes
    for other in tuned_locator, tuned_locator.with_interceptor(scaling(MLP, 0.51)):
        with pytest.raises(LaJaxError, match="another model"):
            run(other, tmp_path / "hooked")

    run(tuned_locator, tmp_path / "plain")
    monkeypatch.setattr(qwen2, "rotate_halves", lambda x, rope: x)
    with pytest.raises(LaJaxError, match="another model"):
        run(tuned_locator, tmp_path / "plain")


@lengthy
def test_a_mode_that_is_defined_anew_is_another_model(tuned_locator, tmp_path, monkeypatch):
    monkeypatch.setitem(la_jax.MODES, "x", replace(la_jax.MODES["slow"]))
    run(tuned_locator, tmp_path, mode="x")
    monkeypatch.setitem(la_jax.MODES, "x", replace(la_jax.MODES["fast"]))
    with pytest.raises(LaJaxError, match="another model"):
        run(tuned_locator, tmp_path, mode="x")
