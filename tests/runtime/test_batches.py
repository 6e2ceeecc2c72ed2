"""Scenes and batches give what single runs give."""

import itertools
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np
import pytest

from benchmarks.compilations import counting_compilations
from benchmarks.golden import GUARDED, by_options, options, question
from la_jax import Locator, prompts
from la_jax.errors import ImageError, OptionError, PromptError
from la_jax.processing.images import read_image
from tests.support import ROOT, SCENES, lengthy, slow

HYBRID = max(by_options(run for run in GUARDED if run["mode"] == "hybrid"), key=lambda g: len(g[1]))
SHAPES = ["red square", "green circle", "blue triangle"]


def tokens(results):
    return [result.token_ids for result in results]


def golden(runs):
    return [run["token_ids"] for run in runs]


@lengthy
def test_scenes_give_the_golden_tokens_under_either_template(exact_locator):
    scenes = {}
    for run in GUARDED:
        path, prompt = question(run)
        scene = scenes[path] = scenes.get(path) or exact_locator.encode(path)
        result = exact_locator.ask(scene, prompt, **options(run))
        assert result.token_ids == run["token_ids"]
        assert (list(scene.grid), result.path, result.timings["vision"]) == (
            run["grid"],
            str(path),
            0,
        )


@pytest.mark.parametrize(("size", "modes"), [(4, ("slow", "hybrid", "fast")), (7, ("hybrid",))])
@lengthy
def test_batches_give_the_golden_tokens_and_steps_in_any_order(exact_locator, size, modes):
    for settings, runs in by_options(run for run in GUARDED if run["mode"] in modes):
        runs = runs * -(-size // len(runs))  # a smaller batch would be one more compilation
        random.Random(size).shuffle(runs)
        results = list(exact_locator.ask_many(map(question, runs), size, **settings))
        assert tokens(results) == golden(runs)
        assert [result.steps for result in results] == [run["steps"] for run in runs]


def test_a_bad_item_fails_alone(exact_locator, tmp_path):
    settings, runs = HYBRID
    good = [question(run) for run in runs[:3]]
    bad = [
        (tmp_path / "gone.png", "a"),
        (good[0][0], " "),
        (np.zeros(3), "a"),
        (good[0][0], "a " * 40000),
    ]
    answers = list(exact_locator.ask_many([bad[0], good[0], *bad[1:], *good[1:]], 4, **settings))
    assert [type(answers[i]) for i in (0, 2, 3, 4)] == [
        ImageError,
        PromptError,
        ImageError,
        PromptError,
    ]
    assert "context" in str(answers[4])
    assert tokens(answers[i] for i in (1, 5, 6)) == golden(runs[:3])


def test_an_iterable_that_raises_loses_no_earlier_answer(exact_locator):
    settings, runs = HYBRID

    def items():
        yield from map(question, runs[:2])
        raise KeyError("the caller's own")

    answers = exact_locator.ask_many(items(), 1, **settings)
    assert tokens(itertools.islice(answers, 2)) == golden(runs[:2])
    with pytest.raises(KeyError):
        next(answers)


@pytest.mark.parametrize("option", [{"temperature": "1"}, {"top_p": None}, {"guard": "no"}])
def test_an_option_of_the_wrong_type_is_refused(exact_locator, option):
    with pytest.raises(OptionError, match=next(iter(option))):
        exact_locator.ask("demo", "a", **option)


def test_64_bit_mode_is_refused(exact_locator):
    with jax.enable_x64(True), pytest.raises(OptionError, match="jax_enable_x64"):
        exact_locator.ask("demo", "a")


def test_items_are_taken_lazily(exact_locator):
    settings, runs = HYBRID
    taken = itertools.count()
    endless = (question(runs[next(taken) % len(runs)]) for _ in itertools.count())
    first = list(itertools.islice(exact_locator.ask_many(endless, 4, **settings), 3))
    assert tokens(first) == golden(runs[:3])
    assert next(taken) < 24


@slow
def test_answers_of_unlike_lengths_share_a_batch_as_its_cache_grows(random_locator):
    settings = {"mode": "slow", "max_new_tokens": 215}
    items = [(SCENES / f"0{n}.png", "find it " * (30 if n == 4 else 1)) for n in range(6)]
    alone = [random_locator.ask(*item, **settings) for item in items]
    assert tokens(random_locator.ask_many(items, 4, **settings)) == tokens(alone)


def test_sampling_follows_the_index_and_not_the_entry(exact_locator):
    settings = {"mode": "slow", "temperature": 3.0, "max_new_tokens": 12}
    items = [question(GUARDED[0])] * 5
    single = tokens(exact_locator.ask_many(items, 1, **settings))
    numbered = [(*item, index) for index, item in enumerate(items)]
    assert len({tuple(ids) for ids in single}) == 5
    assert tokens(exact_locator.ask_many(numbered[::-1], 4, **settings)) == single[::-1]
    assert exact_locator.ask(*items[0], **settings).token_ids == single[0]


def test_neighbours_share_an_encoding_unless_their_buffer_changed(exact_locator):
    frame = np.array(read_image("demo"))

    def video():
        yield from [(frame, prompts.detect(SHAPES))] * 2
        frame[:] = frame[:, ::-1].copy()
        yield frame, prompts.detect(SHAPES)

    first, second, mirrored = exact_locator.ask_many(video(), 1)
    assert [result.timings["vision"] > 0 for result in (first, second, mirrored)] == [
        True,
        False,
        True,
    ]
    assert first.token_ids == second.token_ids != mirrored.token_ids


def test_classes_in_groups_are_merged(exact_locator):
    scene, classes = exact_locator.encode("demo"), [*SHAPES, "yellow ring with a hole in it"]
    merged = exact_locator.detect(scene, classes, classes_per_query=1)
    alone = [exact_locator.detect(scene, name) for name in classes]
    assert merged.labels == [label for result in alone for label in result.labels] != []
    assert [classes[index] for index in merged.class_id] == merged.labels
    np.testing.assert_array_equal(merged.xyxy, np.concatenate([result.xyxy for result in alone]))


def test_a_scene_of_another_model_is_refused(exact_locator, random_locator):
    with pytest.raises(OptionError, match="another Locator"):
        random_locator.ask(exact_locator.encode("demo"), "a")


@lengthy
def test_an_answer_ends_with_the_context(random_locator):
    config = random_locator.config
    config = replace(config, language=replace(config.language, max_positions=60))
    short = Locator(config, random_locator.params, random_locator.tokenizer)
    result = short.ask(*question(GUARDED[0]), mode="slow")
    assert (len(result.token_ids), result.stop_reason) == (
        60 - GUARDED[0]["prompt_length"],
        "length",
    )


def test_threads_share_one_locator(tuned_locator):
    settings, runs = HYBRID
    alone = [tuned_locator.ask(*question(run), **settings) for run in runs]
    with ThreadPoolExecutor(4) as pool:
        together = pool.map(lambda run: tuned_locator.ask(*question(run), **settings), runs)
    assert tokens(together) == tokens(alone)


def test_a_second_round_compiles_nothing(exact_locator):
    settings, runs = HYBRID
    list(exact_locator.ask_many([*map(question, runs)], 4, **settings))
    exact_locator.ask(*question(runs[0]), **settings)
    changed = settings | {"max_new_tokens": 33, "temperature": 0.1, "top_k": 3, "seed": 9}
    with counting_compilations() as compiled:
        list(exact_locator.ask_many([*map(question, runs[::-1])], 4, **changed))
    assert not [name for name in compiled if "decode" in name or "prefill" in name]


@lengthy
def test_two_devices_give_the_golden_tokens():
    script = """
from la_jax import Locator
from tests.runtime.test_batches import HYBRID, golden, question, tokens
locator, (settings, runs) = Locator.load("demo", precision="exact"), HYBRID
assert tokens(locator.ask_many(map(question, runs), 4, **settings)) == golden(runs)
print(locator.backend)
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.stdout == "float32 on 2 x cpu\n", done.stderr
