"""Whole answers against the official code's."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import la_jax
from benchmarks.golden import GUARDED, RUNS, options, question, share_kept
from la_jax import Locator
from tests.environment import as_a_user_has_it
from tests.support import ROOT, lengthy, slow, small_gguf

LLAMA = "small-llama-Q4_K_M.gguf"
FILES = [
    *((f"small-{kind}.gguf", None) for kind in ("f16", "q8_0", "q6_k", "q5_k", "q4_k")),
    (LLAMA, "mmproj-small-fused.gguf"),
    (LLAMA, "mmproj-small-split.gguf"),
]
# tests/ops checks every format. CI runs a whole model in the two that are most used.
IN_CI = ("small-q8_0.gguf", None), ("small-q4_k.gguf", None), FILES[-2]
CASES = [pytest.param(*each, marks=() if each in IN_CI else slow) for each in FILES]
SLOW = [run for run in GUARDED if run["mode"] == "slow"]


def runs_of(name):
    return [run for run in RUNS if run["weights"].endswith(name)]


def assert_golden(locator, runs):
    assert runs
    for run in runs:
        result = locator.ask(*question(run), **options(run))
        assert (result.answer, result.steps) == (run["answer"], run["steps"]), run
        assert result.token_ids == run["token_ids"]


def test_exact_gives_every_run_of_the_hugging_face_folder(exact_locator):
    assert_golden(exact_locator, runs_of("hf"))


@slow
def test_the_golden_tokens_hold_with_xlas_default_optimizations():
    script = """
from la_jax import Locator
from tests.runtime import test_answers as answers
exact = Locator.load("demo", precision="exact")
answers.test_exact_gives_every_run_of_the_hugging_face_folder(exact)
answers.test_tuned_keeps_the_guarded_runs(Locator.load("demo"))
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=as_a_user_has_it(), check=True)


@pytest.mark.parametrize(("name", "mmproj"), CASES)
@lengthy
def test_exact_gives_every_run_of_a_gguf(name, mmproj):
    locator = Locator.load(small_gguf(name), mmproj and small_gguf(mmproj), "exact")
    assert_golden(locator, runs_of(name))


def test_tuned_keeps_the_guarded_runs(tuned_locator):
    assert share_kept(tuned_locator, GUARDED) >= 0.98


@pytest.mark.parametrize(("name", "mmproj"), CASES[:-1])
@lengthy
def test_tuned_keeps_the_runs_of_a_gguf(name, mmproj):
    locator = Locator.load(small_gguf(name), mmproj and small_gguf(mmproj))
    assert share_kept(locator, runs_of(name)) >= 0.98


@lengthy
def test_the_gpu_arithmetic_keeps_the_guarded_runs(exact_locator):
    params = la_jax.unpack(exact_locator.params, jax.numpy.bfloat16)
    locator = Locator(
        exact_locator.config.with_backend("bfloat16"), params, exact_locator.tokenizer
    )
    assert share_kept(locator, GUARDED) >= 0.97


def test_verified_equals_slow_in_at_most_half_the_steps(exact_locator):
    results = [
        exact_locator.ask(*question(run), **options(run) | {"mode": "verified"}) for run in SLOW
    ]
    assert [result.token_ids for result in results] == [run["token_ids"] for run in SLOW]
    plain = [
        (result.steps, run["steps"])
        for result, run in zip(results, SLOW, strict=True)
        if "repetition_penalty" not in run and run["max_new_tokens"] == 64
    ]
    verified, slow = np.sum(plain, axis=0)
    assert verified <= slow / 2


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_p": 0.9, "seed": 3}])
@lengthy
def test_verified_equals_slow_on_a_random_model(random_locator, sampling):
    settings = {"max_new_tokens": 40, **sampling}
    slow, verified = (
        random_locator.ask(*question(SLOW[0]), mode=mode, **settings)
        for mode in ("slow", "verified")
    )
    assert len(set(slow.token_ids)) > 10
    assert verified.token_ids == slow.token_ids
    assert verified.steps > 35


def test_sampling_follows_the_seed(exact_locator):
    def sample(seed):
        settings = {"temperature": 3.0, "top_k": 50, "seed": seed, "max_new_tokens": 20}
        return exact_locator.ask(*question(SLOW[0]), mode="slow", **settings).token_ids

    assert sample(1) == sample(1) != sample(2)


@slow
def test_a_long_answer_outgrows_its_cache_and_loses_nothing(random_locator):
    config, params, tokenizer = (
        random_locator.config,
        random_locator.params,
        random_locator.tokenizer,
    )
    settings = {"mode": "slow", "max_new_tokens": 230}
    result = random_locator.ask(*question(SLOW[0]), **settings)
    inputs = la_jax.prepare(config, tokenizer, *question(SLOW[0]))
    generate = jax.jit(la_jax.generate, static_argnums=(0, 4))
    whole = generate(config, params, *inputs, la_jax.Options(**settings))
    assert result.stop_reason == "length"
    assert result.token_ids == whole.token_ids[:230].tolist()
