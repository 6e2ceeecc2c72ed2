"""Another attention takes effect in the default precision, and `explain` shows that one."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.errors import relative_error
from la_jax import LaJaxError, ops
from la_jax.model import moonvit, qwen2
from tests.edits.helpers import QUESTION, SHORT, answer, same
from tests.support import lengthy, slow


def uniform(queries, keys, values, mask):
    """Every key that is seen gets the same weight. For padding that is 0 / 0."""
    seen = ops.masks.dense_mask(mask, len(queries), len(keys))
    mixed = jnp.einsum("ts,shd->thd", seen / seen.sum(axis=1, keepdims=True), values)
    return jnp.repeat(mixed, queries.shape[1] // keys.shape[1], axis=1)


def is_uniform(weights):
    return np.allclose(weights, weights.max(axis=-1, keepdims=True), rtol=1e-4)


@lengthy
def test_a_changed_reference_runs_in_place_of_the_kernels(
    tuned_locator, plain, monkeypatch, caplog
):
    reference = sys.modules.get("la_jax.ops.reference") or sys.modules["la_jax.ops.portable"]
    original = reference.attention_weights
    with monkeypatch.context() as patch:
        patch.setattr(reference, "attention_weights", lambda q, *rest: original(0 * q, *rest))
        explanation = tuned_locator.explain(*QUESTION, **SHORT)
        assert explanation.result.token_ids != plain[0]
        assert is_uniform(explanation.token(0).weights())
    assert ("reference attention was changed" in caplog.text) == ("native" in tuned_locator.backend)
    assert "matmul" not in caplog.text
    assert same(answer(tuned_locator), plain)


@pytest.mark.parametrize("operation", ["attention", "matmul"])
def test_the_kernels_are_pinned_to_the_present_reference(operation):
    from la_jax.ops import pins

    assert pins.digest(operation) == pins.PINS[operation]


@slow
def test_explain_shows_an_edit_of_how_the_layers_are_put_together(tuned_locator, monkeypatch):
    """Layer 2 alone may not look at the image."""
    original = qwen2.Layer.__call__

    def layer(self, x, past, at):
        if self.name == "layer_2":
            field = at._fields[1]
            prefix, start, end = getattr(at, field).T
            late = jnp.stack(
                [
                    jnp.minimum(prefix, 1),
                    jnp.where(end > 0, start, prefix - 1),
                    jnp.maximum(prefix, end),
                ],
                1,
            )
            at = at._replace(**{field: jnp.where(prefix[:, None] > 0, late, 0)})
        return original(self, x, past, at)

    monkeypatch.setattr(qwen2.Layer, "__call__", layer)
    maps = tuned_locator.explain(*QUESTION, **SHORT).token(1).maps()
    assert maps[1].any() and not maps[2].any()


@slow
def test_explain_measures_an_attention_of_any_formula(tuned_locator):
    def interceptor(call, args, kwargs, context):
        edited = [("language", "layer_1", "attention", "heads"), ("vision", "block_1", "heads")]
        return uniform(*args) if context.module.path in edited else call(*args, **kwargs)

    explanation = tuned_locator.with_interceptor(interceptor).explain(*QUESTION, **SHORT)
    weights = explanation.token(1).weights()[0]
    assert [is_uniform(layer) for layer in weights] == [False, True, False]
    np.testing.assert_allclose(weights.sum(axis=-1), 1, rtol=1e-5)

    vision, unedited = explanation.vision, tuned_locator.explain(*QUESTION).vision
    first, second = vision.maps((3, 4))
    assert relative_error(first, unedited.maps((3, 4))[0]) < 1e-4
    np.testing.assert_allclose(second, 1 / (8 * 14), rtol=1e-4)
    patches = np.array(list(np.ndindex(8, 14)))
    mean_distance = np.linalg.norm(patches[:, None] - patches, axis=-1).mean()
    np.testing.assert_allclose(vision.distances()[1], mean_distance, rtol=1e-4)
    heads = explanation.activations("vision/block_1/heads")["vision/block_1/heads"]
    assert relative_error(heads[5], heads[50]) < 1e-5


@lengthy
def test_an_attention_that_is_no_weighted_sum_is_named(tuned_locator, caplog):
    def interceptor(call, args, kwargs, context):
        if context.module.path != ("language", "layer_1", "attention", "heads"):
            return call(*args, **kwargs)
        return call(*args[:2], jnp.round(64 * args[2]) / 64, args[3])

    hooked = tuned_locator.with_interceptor(interceptor)
    hooked.explain(*QUESTION, mode="slow", max_new_tokens=1).token(0).maps()
    assert "In layer 1 of the language model, attention is no weighted sum" in caplog.text


@lengthy
def test_attention_that_explain_cannot_see_is_named(tuned_locator, caplog):
    def skipping(paths):
        def interceptor(call, args, kwargs, context):
            skip = isinstance(context.module, moonvit.Block) and context.module.name in paths
            return args[0] if skip else call(*args, **kwargs)

        hooked = tuned_locator.with_interceptor(interceptor)
        return hooked.explain(*QUESTION, max_new_tokens=1, mode="slow").vision

    maps = skipping(["block_0"]).maps((0, 0))
    assert not maps[0].any() and maps[1].any() and "in layer 0" in caplog.text
    with pytest.raises(LaJaxError, match="never calls DotProductAttention"):
        skipping(["block_0", "block_1"]).maps((0, 0))


@pytest.mark.parametrize("kv_heads", [1, 2, 6])
def test_measured_weights_equal_the_formulas_for_more_queries_than_channels(kv_heads):
    from la_jax.explain.capture import Measured

    q, k, v = np.random.default_rng(0).normal(size=(3, 9, 6, 4)).astype(np.float32)
    k, v, mask = k[:, :kv_heads], v[:, :kv_heads], ops.masks.causal(jnp.arange(9))

    @jax.jit
    def measure(tokens):
        return Measured.during(lambda *each: ops.api.attention(*each, "reference"), q, k, v, mask)[
            1
        ].of(tokens)

    tokens = np.array([8, 0, 3, 3, 5])
    expected = ops.reference.attention_weights(q[tokens], k, mask[tokens])
    assert relative_error(measure(tokens), expected) < 1e-6
