"""On the functional core, Flax's tools work as Flax documents them, layer by layer."""

from functools import cache

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import la_jax
from benchmarks.errors import relative_error
from la_jax import LocateAnything
from la_jax.model import moonvit, qwen2
from tests.edits.helpers import MLP, QUESTION, scaling, with_mlp_scaled
from tests.support import lengthy, slow


@cache
def job():
    config, params, tokenizer = la_jax.load("demo")
    return config, params, la_jax.prepare(config, tokenizer, *QUESTION)


def logits(params=None, model_class=LocateAnything):
    config, own, inputs = job()
    return jax.jit(lambda p: model_class(config).apply({"params": p}, *inputs))(params or own)


@pytest.fixture(scope="module")
def unedited():
    return logits()


@pytest.fixture(scope="module")
def halved(unedited):
    found = logits(with_mlp_scaled(job()[1], 0.5))
    assert relative_error(found, unedited) > 0.02
    return found


@lengthy
def test_an_interceptor_acts_on_one_layer_of_a_model_that_has_run_and_then_is_gone(
    unedited, halved
):
    with nn.intercept_methods(scaling(MLP, 0.5)):
        assert relative_error(logits(), halved) < 2e-3
    np.testing.assert_array_equal(logits(), unedited)


@slow
def test_without_jit_an_interceptor_sees_real_values_under_each_layers_path():
    config, params, inputs = job()
    seen = {}

    def note(call, args, kwargs, context):
        out = call(*args, **kwargs)
        if isinstance(context.module, qwen2.MLP | moonvit.Block):
            seen["/".join(context.module.path)] = float(out.std())
        return out

    with nn.intercept_methods(note):
        LocateAnything(config).apply({"params": params}, *inputs)
    layers = [f"language/layer_{index}/mlp" for index in range(3)]
    assert list(seen) == ["vision/block_0", "vision/block_1", *layers]
    assert len(set(seen.values())) == 5


@lengthy
def test_generate_shows_an_interceptor_the_same_paths_while_decoding():
    config, params, inputs = job()
    paths = []

    def note(call, args, kwargs, context):
        if isinstance(context.module, qwen2.MLP):
            paths.append((context.module.path, len(args[0])))
        return call(*args, **kwargs)

    with nn.intercept_methods(note):
        jax.eval_shape(lambda p: la_jax.generate(config, p, *inputs), params)
    assert {count for path, count in paths if path == MLP} == {len(inputs[1]) - 1, 12, 1}


def test_a_patch_acts_on_one_layer_and_then_is_gone(unedited, halved, monkeypatch):
    original = qwen2.MLP.__call__
    with monkeypatch.context() as patch:
        patch.setattr(
            qwen2.MLP, "__call__", lambda m, x: original(m, x) * (0.5 if m.path == MLP else 1)
        )
        assert relative_error(logits(), halved) < 2e-3
    np.testing.assert_array_equal(logits(), unedited)


@lengthy
def test_a_subclass_sows_and_is_perturbed_under_its_own_path(unedited):
    class Probed(qwen2.Layer):
        def __call__(self, x, past, at):
            x, past = super().__call__(x, past, at)
            self.sow("probes", "size", x.std())
            return self.perturb("output", x), past

    class Language(qwen2.Qwen2):
        def make_layer(self, index, name):
            return (Probed if index else qwen2.Layer)(self.config, name=name)

    class Model(LocateAnything):
        def setup(self):
            self.vision = la_jax.MoonViT(self.config.vision)
            self.projector = la_jax.Projector(self.config)
            self.language = Language(self.config.language)

    config, params, inputs = job()
    model, collections = Model(config), ["probes", "perturbations"]
    out, state = jax.jit(lambda p: model.apply({"params": p}, *inputs, mutable=collections))(params)
    assert relative_error(out, unedited) < 1e-3
    assert list(flatten_dict(state["probes"], sep="/")) == [
        "language/layer_1/size",
        "language/layer_2/size",
    ]

    def best(perturbations, params):
        return model.apply({"params": params, "perturbations": perturbations}, *inputs).max()

    gradients = jax.jit(jax.grad(best))(state["perturbations"], params)["language"]
    assert gradients["layer_1"]["output"][:-1].any()
    assert (
        gradients["layer_2"]["output"][-1].any() and not gradients["layer_2"]["output"][:-1].any()
    )


@pytest.mark.parametrize("change", [-1, 1, "all"])
@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_a_wrong_number_of_image_tokens_raises(change, kind):
    config, params, (pixels, ids) = job()
    first = ids.tolist().index(config.tokens.image)
    wrong = {-1: np.delete(ids, first), 1: np.insert(ids, first, ids[first]), "all": ids[:first]}
    ids, model = kind(wrong[change]), LocateAnything(config)
    calls = [
        lambda: model.apply({"params": params}, pixels, ids),
        lambda: la_jax.generate(config, params, pixels, ids),
    ]
    if change != "all":
        vectors = np.zeros((28, config.language.width), np.float32)
        calls.append(lambda: model.apply({"params": params}, ids, vectors, method="embed"))
    for call in calls:
        with pytest.raises(la_jax.LaJaxError, match=r"has \d+ <IMG_CONTEXT> .* gives 28"):
            jax.eval_shape(call)


def test_a_wrong_number_of_traced_image_tokens_gives_nan():
    config, params, (pixels, ids) = job()
    apply, first = jax.jit(LocateAnything(config).apply), ids.tolist().index(config.tokens.image)
    assert np.isfinite(apply({"params": params}, pixels, ids)).all()
    for place, token in (first, 7), (first - 1, config.tokens.image):
        assert np.isnan(
            apply({"params": params}, pixels, jnp.asarray(ids).at[place].set(token))
        ).all()


def test_an_edited_layer_keeps_its_path_and_its_gradient_when_it_is_recomputed():
    from la_jax.ops.recomputing import recomputing_layers

    config, params, _ = job()
    x = np.random.default_rng(0).normal(size=(3, config.language.width)).astype(np.float32)

    def size(x, params):
        return la_jax.Qwen2(config.language).apply({"params": params["language"]}, x)[0][:, 0].sum()

    expected = jax.jit(jax.grad(size))(x, with_mlp_scaled(params, 0.5))
    with nn.intercept_methods(scaling(MLP[1:], 0.5)), recomputing_layers():
        assert (
            relative_error(jax.jit(jax.grad(lambda *each: size(*each)))(x, params), expected) < 5e-3
        )
