import json
from functools import reduce
from operator import getitem
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from la_jax import Locator, detect, prompts
from la_jax.evaluation import evaluate, read_dataset
from la_jax.ops import devices, native
from la_jax.ops.api import matmul
from la_jax.runtime import engine, programs
from tests.edits.helpers import QUESTION
from tests.support import SCENES, slow

pytestmark = pytest.mark.skipif(bool(native.support().obstacle), reason="no native kernels")


@pytest.fixture(scope="module")
def int8_locator():
    return Locator.load("demo", precision="int8")


@slow
def test_int8_keeps_the_demos_ap50(int8_locator, tuned_locator):
    int8, tuned = (
        evaluate(each, read_dataset(SCENES / "instances.json"), batch_size=1).metrics["coco"][
            "AP50"
        ]
        for each in (int8_locator, tuned_locator)
    )
    print(f"AP50: int8 {int8:.4f}, tuned {tuned:.4f}")
    assert tuned > 0.9 and abs(int8 - tuned) <= 0.01


def test_int8_is_near_tuned_and_says_what_it_is(int8_locator, tuned_locator):
    int8, tuned = (each.encode(QUESTION[0]).image_tokens for each in (int8_locator, tuned_locator))
    error = np.linalg.norm(int8 - tuned) / np.linalg.norm(tuned)
    assert 0 < error < 0.05
    assert "int8" in int8_locator.backend and "int8" not in tuned_locator.backend


def test_int8_rounds_floats_only_in_the_towers_blocks(int8_locator):
    def rounds(*path):
        weight = reduce(getitem, (*path, "weight"), int8_locator.params)
        x = np.random.default_rng(0).standard_normal((64, weight.shape[1]), np.float32)
        return not np.array_equal(matmul(x, weight, "int8"), matmul(x, weight, "native"))

    assert rounds("vision", "block_0", "fc0") and not rounds("language", "layer_0", "mlp", "up")
    assert not rounds("vision", "patch_embed")  # whose error every block would magnify


def test_int8_runs_as_tuned_where_there_are_no_kernels(monkeypatch, caplog, tuned_locator):
    monkeypatch.setattr(devices, "_tuned", lambda *_: "cudnn")
    config = devices.choose_backends(tuned_locator.config, None, "exact", "int8")
    assert (config.language.backend, config.vision.backend) == ("reference", "cudnn")
    assert "runs as tuned" in caplog.text


def test_a_job_does_not_resume_in_another_precision(tmp_path):
    def run(precision):
        flags = ["--model", "demo", "--classes", "red square", "--precision", precision]
        assert detect.main([*flags, "--output", str(tmp_path / "found.jsonl")]) == 0
        return json.loads((tmp_path / "found.jsonl").read_text())["timings"]

    assert run("tuned") == run("tuned") != run("int8")


@pytest.mark.parametrize("classes", [["red square"], ["red square", *"abcdefghijklmn"]])
def test_a_query_in_the_images_pass_gives_a_scenes_answer(tuned_locator, classes):
    query, other = prompts.detect(classes), prompts.point("blue triangle")
    scene, options = tuned_locator.encode(QUESTION[0]), {"max_new_tokens": 12}
    joined = tuned_locator.ask_many([(QUESTION[0], query), (QUESTION[0], other)], 1, **options)
    for found, prompt in zip(joined, (query, other), strict=True):
        expected = tuned_locator.ask(scene, prompt, **options)
        assert found.token_ids == expected.token_ids
        np.testing.assert_allclose(found.confidence, expected.confidence, atol=1e-5)


@pytest.mark.parametrize("template", ["jinja", "worker"])
def test_the_tokens_before_an_image_are_read_once(tuned_locator, monkeypatch, template):
    locator = Locator(tuned_locator.config, tuned_locator.params, tuned_locator.tokenizer)
    real, known = programs.prefill_image, []

    def noting(*arguments):
        known.append(int(arguments[-1].length))
        return real(*arguments)

    monkeypatch.setattr(
        engine, "programs", SimpleNamespace(**vars(programs) | {"prefill_image": noting})
    )
    images = QUESTION[0], SCENES / "03.png", QUESTION[0]
    first, _, again = (locator.encode(image, template=template) for image in images)
    before = first._token_ids.index(locator.config.tokens.image)
    assert known == [0, before, before] and before > 0
    jax.tree.map(np.testing.assert_array_equal, first._cache, again._cache)
