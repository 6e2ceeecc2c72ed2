"""Around a Locator, an edit takes effect or is refused, and nothing outlives its scope."""

import argparse
import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import ModuleType
from unittest import mock

import flax.linen as nn
import jax
import numpy as np
import pytest

import la_jax
from la_jax import LaJaxError, Locator
from la_jax.model import qwen2
from tests.edits.helpers import MLP, QUESTION, SHORT, answer, same, scaling, with_mlp_scaled
from tests.support import lengthy, slow


def test_an_outer_interceptor_is_refused_and_leaves_nothing_behind(tuned_locator, plain):
    lazy, explanation = tuned_locator.ask_many([QUESTION]), tuned_locator.explain(*QUESTION)
    calls = [
        lambda: answer(tuned_locator),
        lambda: answer(Locator.load("demo")),
        lambda: tuned_locator.encode(QUESTION[0]),
        lambda: tuned_locator.ask_many([QUESTION]),
        lambda: next(lazy),
        explanation.heatmap,
    ]
    with nn.intercept_methods(scaling(MLP, 0)):
        for call in calls:
            with pytest.raises(LaJaxError, match="with_interceptor"):
                call()
    assert same(answer(Locator.load("demo")), plain)


@lengthy
def test_with_interceptor_changes_the_new_locator_alone(tuned_locator, plain, without_mlp):
    interceptor = scaling(MLP, 0)
    hooked = tuned_locator.with_interceptor(interceptor)
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(answer, [hooked, tuned_locator]))
    assert same(found[0], without_mlp) and same(found[1], plain)
    batch = hooked.ask_many([(QUESTION[0], QUESTION[1].text)] * 2, 2, **SHORT)
    assert [result.token_ids for result in batch] == [without_mlp[0]] * 2

    gone = weakref.ref(interceptor)
    del interceptor, hooked, batch
    gc.collect()
    assert gone() is None


@slow
def test_a_value_that_an_interceptor_reads_may_change(tuned_locator, plain, without_mlp):
    settings, calls = argparse.Namespace(factor=0), []

    def interceptor(call, args, kwargs, context):
        calls.append(context.method_name)
        return scaling(MLP, settings.factor)(call, args, kwargs, context)

    hooked = tuned_locator.with_interceptor(interceptor)
    explanation, traced = hooked.explain(*QUESTION, **SHORT), len(calls)
    assert same(answer(hooked), without_mlp) and len(calls) == traced
    settings.factor = 1
    assert same(answer(hooked), plain)
    with pytest.raises(LaJaxError, match="has changed since"):
        explanation.token(0).maps()


def test_a_patch_reaches_a_used_locator_and_its_scenes(
    tuned_locator, plain, without_mlp, monkeypatch
):
    original, before = qwen2.MLP.__call__, tuned_locator.encode(QUESTION[0])
    with monkeypatch.context() as patch:
        patch.setattr(qwen2.MLP, "__call__", lambda m, x: original(m, x) * (m.path != MLP))
        during = tuned_locator.encode(QUESTION[0])
        assert same(answer(tuned_locator, before), without_mlp)
    assert same(answer(tuned_locator, during), plain)


def test_edited_parameters_reach_scenes_but_not_earlier_explanations(plain, without_mlp):
    locator = Locator.load("demo")
    scene, explanation = locator.encode(QUESTION[0]), locator.explain(*QUESTION)
    expected = locator.explain(*QUESTION).heatmap()
    down = locator.params["language"]["layer_1"]["mlp"]["down"]
    packed, down["weight"] = down["weight"], np.array(la_jax.unpack(down["weight"]))
    assert same(answer(locator, scene), plain)
    scene = locator.encode(QUESTION[0])
    down["weight"][:] = 0
    assert same(answer(locator, scene), without_mlp) and locator.files == ()
    np.testing.assert_array_equal(explanation.heatmap(), expected)
    down["weight"] = packed
    assert same(answer(locator, scene), plain) and locator.files


@lengthy
def test_a_subclass_is_the_model_that_answers(tuned_locator, plain):
    class Mirrored(la_jax.LocateAnything):
        def encode_image(self, patches, grid):
            return -super().encode_image(patches, grid)

    parts = tuned_locator.config, tuned_locator.params, tuned_locator.tokenizer
    tokens, _ = answer(Locator(*parts, model_class=Mirrored), mode="slow")
    inputs, options = (
        la_jax.prepare(parts[0], parts[2], *QUESTION),
        la_jax.Options(mode="slow", **SHORT),
    )
    out = jax.jit(lambda p: la_jax.generate(parts[0], p, *inputs, options, model_class=Mirrored))(
        parts[1]
    )
    assert out.token_ids[: out.length].tolist() == tokens != plain[0][: len(tokens)]


def test_an_edit_of_a_method_that_a_locator_never_calls_is_refused(tuned_locator, monkeypatch):
    class Hot(la_jax.LocateAnything):
        def __call__(self, pixels, token_ids):
            return super().__call__(pixels, token_ids) / 2

    with pytest.raises(LaJaxError, match="never calls"):
        Locator(
            tuned_locator.config, tuned_locator.params, tuned_locator.tokenizer, model_class=Hot
        )
    monkeypatch.setattr(la_jax.LocateAnything, "__call__", lambda *_: 0)
    with pytest.raises(LaJaxError, match="never calls"):
        answer(tuned_locator)


def test_an_attribute_added_to_a_class_is_a_patch(tuned_locator, monkeypatch):
    before = tuned_locator._current_engine()
    monkeypatch.setattr(qwen2.MLP, "alpha", 1.0, raising=False)
    first = tuned_locator._current_engine()
    monkeypatch.setattr(qwen2.MLP, "alpha", 0.0)
    assert len({id(before), id(first), id(tuned_locator._current_engine())}) == 3


def test_edits_that_cannot_take_effect_are_named(tuned_locator, monkeypatch, caplog):
    params = with_mlp_scaled(tuned_locator.params, 1)
    params["language"]["layer_1"]["mlp"]["down"]["bias"] = np.ones(256, np.float32)
    tuned_locator.with_params(params)._current_engine()
    assert "never reads the parameter language/layer_1/mlp/down/bias." in caplog.text
    monkeypatch.setattr("la_jax.model.layers.RMSNorm", object)
    tuned_locator.with_params(params)._current_engine()
    assert "la_jax.model.qwen2 has imported the original" in caplog.text


FACTORS = {"mlp": 1}


@dataclass(slots=True)
class Slotted:
    factor: float = 1


class WithProperty:
    @property
    def factor(self):
        return FACTORS["mlp"]

    @factor.setter
    def factor(self, value):
        FACTORS["mlp"] = value


class InTheEnvironment:
    factor = property(
        lambda _: float(os.environ["FACTOR"]), lambda _, value: os.environ.update(FACTOR=str(value))
    )


@pytest.mark.parametrize("kind", [Slotted, WithProperty, InTheEnvironment])
@lengthy
def test_whatever_a_hook_reads_may_change(tuned_locator, plain, without_mlp, monkeypatch, kind):
    monkeypatch.setenv("FACTOR", "1")
    (settings := kind()).factor = 1
    hooked = tuned_locator.with_hooks({"/".join(MLP): lambda x, at: x * settings.factor})
    scene, digest = hooked.encode(QUESTION[0]), hooked.digest(la_jax.Options(mode="slow"))
    assert same(answer(hooked, scene), plain)
    settings.factor = 0
    assert same(answer(hooked, scene), without_mlp)
    assert hooked.digest(la_jax.Options(mode="slow")) != digest


@pytest.mark.parametrize("kind", [Slotted, WithProperty])
def test_an_interceptor_may_read_a_slot_or_a_property(tuned_locator, kind):
    (settings := kind()).factor = 1
    edited = tuned_locator.with_interceptor(
        lambda *each: scaling(("projector",), settings.factor)(*each)
    )
    assert np.any(edited.encode(QUESTION[0]).image_tokens)
    settings.factor = 0
    assert not np.any(edited.encode(QUESTION[0]).image_tokens)


def test_the_same_function_in_another_place_is_another_patch(tuned_locator):
    def engine_with(name):
        with mock.patch(name, jax.nn.relu):
            return tuned_locator._current_engine()

    assert engine_with("jax.nn.silu") is not engine_with("jax.nn.gelu")


def test_a_value_in_a_package_of_ones_own_may_change(tuned_locator):
    package = ModuleType("mine")
    package.settings = ModuleType("mine.settings")
    package.settings.FACTOR = 1
    edited = tuned_locator.with_interceptor(lambda *each: package.settings.FACTOR)
    before = edited._current_engine()
    assert edited._current_engine() is before
    package.settings.FACTOR = 0
    assert edited._current_engine() is not before
