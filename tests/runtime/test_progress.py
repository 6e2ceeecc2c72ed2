import logging

import numpy as np
import pytest

from la_jax import Config
from la_jax.ops import native
from la_jax.runtime import progress
from la_jax.runtime.progress import ImageProgress, Stage
from tests.support import wait_until

REAL = Config.locate_anything_3b()


def test_the_estimate_comes_from_the_layers_so_far_and_not_from_compiling():
    stage = Stage("vision", layers=10, operations=100, later_operations=50, speed=None)
    stage.note(1, now=30)
    assert stage.describe(30) == "vision, layer 1 of 10"
    stage.note(3, now=38)
    assert stage.seconds_left(39) == pytest.approx(7 * 4 - 1 + 20)
    assert stage.describe(39) == "vision, layer 3 of 10: about 45 s left"
    stage.note(99, now=66)  # another thread's calls count too
    assert stage.seconds_left(80) == pytest.approx(20)


@pytest.fixture
def talkative(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_LOG_PAUSE", 0)
    monkeypatch.setattr(progress, "_warned", set())
    caplog.set_level(logging.INFO, "la_jax")


@pytest.mark.usefixtures("talkative")
def test_a_long_image_tells_its_layers_and_warns_by_the_measured_speed(monkeypatch, caplog):
    calls = [7]
    monkeypatch.setattr(native, "attention_calls", lambda: calls[0])
    monkeypatch.setattr(progress, "_LONG_SECONDS", 0.5)
    with ImageProgress(REAL.with_backend("native")).during("vision", (78, 138)):
        for layer in 1, 2:
            assert "--max-patches" not in caplog.text
            calls[0] += 1
            wait_until(lambda: f"vision, layer {calls[0] - 7} of 27" in caplog.text)
            assert ("left" in caplog.text) == (layer == 2)
    assert caplog.text.count("10,764 patches takes about") == 1


@pytest.mark.usefixtures("talkative")
@pytest.mark.parametrize(("side", "warns"), [(48, False), (160, True)])
def test_plain_jax_is_judged_before_any_layer(monkeypatch, caplog, side, warns):
    monkeypatch.setenv("NPROC", "4")
    with ImageProgress(REAL).during("vision", (side, side)):
        wait_until(lambda: "vision: about" in caplog.text)
    assert ("--max-patches" in caplog.text) == warns


@pytest.mark.skipif(bool(native.support().obstacle), reason="no native kernels")
def test_the_kernels_count_one_call_for_each_layer(tuned_locator):
    config, before = tuned_locator.config, native.attention_calls()
    tuned_locator.encode(np.zeros((56, 56, 3), np.uint8))
    # Nothing reads the last layer's output, so XLA leaves it out.
    assert native.attention_calls() - before == config.vision.layers + config.language.layers - 1
