"""What a training loop of one's own needs: padding, ties, adapters, and hooks that learn."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import la_jax
from la_jax import LaJaxError, analysis
from tests.research.conftest import IMAGE, QUERY
from tests.support import lengthy

SLOW = la_jax.Options(mode="slow", max_new_tokens=48)


@pytest.fixture(scope="module")
def inputs(core, scene, answer):
    ids = la_jax.prepare(core[0], core[2], IMAGE, QUERY).token_ids
    return scene.image_tokens, ids, np.array(answer.token_ids)


@pytest.mark.parametrize("mode", ["slow", pytest.param("hybrid", marks=lengthy)])
def test_padding_counts_for_nothing(exact_locator, core, scene, answer, inputs, mode):
    config, params, _ = core
    score = jax.jit(partial(la_jax.score, config, options=la_jax.Options(mode=mode)))
    expected = exact_locator.score(scene, QUERY, answer, mode=mode).log_probabilities
    for filler in -1, 0, config.tokens.pad:
        padded = (np.pad(ids, (0, 9), constant_values=filler) for ids in inputs[1:])
        found = score(params, inputs[0], *padded)
        np.testing.assert_allclose(found[:-9], expected, atol=1e-4)
        assert not found[-9:].any()
    on_the_left = np.pad(inputs[1], (9, 0), constant_values=-1), np.pad(inputs[2], (0, 9))
    assert np.isnan(score(params, inputs[0], *on_the_left)).all()
    with pytest.raises(LaJaxError, match="pad it on the right"):
        la_jax.score(config, params, inputs[0], *on_the_left)


@lengthy
def test_a_batch_of_unequal_prompts_gives_each_its_own_result(exact_locator, core):
    config, params, tokenizer = core
    queries = [QUERY, la_jax.prompts.point("red square")]
    batch = la_jax.stack([la_jax.prepare(config, tokenizer, IMAGE, q) for q in queries])
    grammars = la_jax.stack([la_jax.Grammar.of(config, tokenizer, q) for q in queries])

    def one(inputs, grammar):
        return la_jax.generate(config, params, *inputs, SLOW, grammar=grammar)

    out = jax.jit(jax.vmap(one))(batch, grammars)
    for index, query in enumerate(queries):
        result = la_jax.parse(config, tokenizer, IMAGE, query, out)[index]
        expected = exact_locator.ask(IMAGE, query, mode="slow")
        assert (result.answer, result.labels) == (expected.answer, expected.labels)
        np.testing.assert_allclose(result.confidence, expected.confidence, atol=1e-4)


@lengthy
def test_tied_embeddings_are_one_leaf_and_adapters_learn(core, inputs):
    config, params, _ = core
    assert "head" not in params["language"]
    plain, lora = la_jax.unpack(params), la_jax.lora_parameters(params, rank=2)

    def loss(params, lora):
        return -la_jax.score(config, la_jax.with_lora(params, lora), *inputs, SLOW).sum()

    step = jax.jit(jax.value_and_grad(loss, (0, 1)))
    before, (of_params, of_lora) = step(plain, lora)
    unseen = np.setdiff1d(np.arange(config.language.vocab_size), np.concatenate(inputs[1:]))
    assert of_params["language"]["embedding"][unseen].any()  # only the head reads those rows
    assert step(plain, jax.tree.map(lambda w, g: w - 1e-3 * g, lora, of_lora))[0] < before


@lengthy
def test_a_gradient_through_a_hook_matches_finite_differences(core, inputs):
    config, params, _ = core

    @jax.jit
    def total(vector):
        hooks = {"language/layer_1": lambda x, at: x + at.is_answer[:, None] * vector}
        return la_jax.score(config, params, *inputs, SLOW, hooks=hooks).sum()

    vector, direction = 2 * np.random.default_rng(0).normal(size=(2, config.language.width))
    slope = jax.grad(total)(vector) @ direction
    difference = (total(vector + 0.003 * direction) - total(vector - 0.003 * direction)) / 0.006
    assert abs(slope) > 0.01 and float(difference) == pytest.approx(float(slope), rel=0.02)


def test_a_locator_says_where_to_differentiate(exact_locator, core, scene, answer, inputs):
    def total(gain):
        hooked = exact_locator.with_hooks({"language/layer_1": lambda x, at: gain * x})
        return hooked.score(scene, QUERY, answer).total

    with pytest.raises(LaJaxError, match=r"la_jax.score\(..., hooks"):
        jax.grad(total)(1.0)
    misspelt = partial(la_jax.score, core[0], hooks={"language/layer_9": lambda x, at: x})
    with pytest.raises(LaJaxError, match="No activation is called"):
        jax.eval_shape(misspelt, core[1], *inputs)


@lengthy
def test_a_hook_passes_a_value_to_a_later_one(exact_locator, core, scene, answer, inputs):
    kept = {}
    hooks = {
        "language/layer_0": lambda x, at: kept.update(x=x) or x,
        "language/layer_1": lambda x, at: kept["x"],
    }
    zeroed = {f"language/layer_1/{part}": lambda x, at: 0 * x for part in ("attention", "mlp")}
    expected = exact_locator.with_hooks(zeroed).score(scene, QUERY, answer, mode="slow")
    assert expected.total < -5
    linked = exact_locator.with_hooks(hooks)
    for _ in range(2):
        total = linked.score(scene, QUERY, answer, mode="slow").total
        assert total == pytest.approx(expected.total, rel=1e-4)
    pure = jax.jit(partial(la_jax.score, core[0], options=SLOW, hooks=hooks))(core[1], *inputs)
    assert pure.sum() == pytest.approx(expected.total, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "hook"),
    [
        ("projector", lambda x, at: x.at[-1].add(5.0)),
        ("projector", lambda x, at: x - x.mean(axis=0)),
        ("language/layer_1", lambda x, at: x.at[-1].add(5.0)),
        ("language/layer_1", lambda x, at: x.at[0].set(0)),
    ],
)
def test_a_hook_that_would_meet_padding_is_refused(exact_locator, name, hook):
    with pytest.raises(LaJaxError, match="by their place in x"):
        exact_locator.with_hooks({name: hook}).encode(IMAGE)


@lengthy
def test_the_further_names(exact_locator, scene, answer):
    layer = "language/layer_1/"
    names = [layer + part for part in ("attention/heads/scores", "attention/heads/weights")]
    names += [layer + "attention/keys", layer + "mlp/gated", "language/logits"]
    explanation = exact_locator.explain(scene, QUERY)
    for of_answer in False, True:
        found = explanation.activations(*names, answer=of_answer)
        scores, weights, keys, _, logits = map(found.get, names)
        np.testing.assert_allclose(jax.nn.softmax(scores), weights, atol=1e-5)
        assert keys.shape[1:] == (2, 32) and len(logits) == len(keys)
    assert (logits.argmax(axis=1) == explanation.result.token_ids).mean() > 0.8

    def total(name, hook):
        return exact_locator.with_hooks({name: hook}).score(scene, QUERY, answer, mode="slow").total

    even = total(names[0], lambda x, at: 0 * x)
    assert even < -2 and total(names[2], lambda x, at: 0 * x) == pytest.approx(even, rel=1e-3)
    without_mlp = total(layer + "mlp", lambda x, at: 0 * x)
    assert total(names[3], lambda x, at: 0 * x) == pytest.approx(without_mlp, rel=1e-3)
    flat = -len(answer.token_ids) * np.log(exact_locator.config.language.vocab_size)
    assert total(names[4], lambda x, at: jnp.zeros_like(x)) == pytest.approx(flat, rel=1e-4)


@lengthy
def test_gathering_gives_explains_activations(exact_locator, answer):
    names = "vision/block_1", "projector", "language/layer_1/mlp", "language/logits"
    other = la_jax.demo.SCENES / "08.png", la_jax.prompts.point("blue triangle")
    questions = [(IMAGE, QUERY, answer), other, (IMAGE, other[1])]
    gathered = list(analysis.gather_activations(exact_locator, questions, *names))
    for each, question in zip(gathered, questions, strict=True):
        for name, expected in exact_locator.explain(*question[:2]).activations(*names).items():
            own = each[name][each.kinds != "answer"] if "language" in name else each[name]
            np.testing.assert_allclose(own, expected, atol=2e-3)
        assert (each.kinds == "image").sum() == len(each["projector"])
    assert gathered[0].token_ids[gathered[0].kinds == "answer"].tolist() == answer.token_ids
