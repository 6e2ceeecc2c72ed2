from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import la_jax
from benchmarks.compilations import counting_compilations
from la_jax import LaJaxError, Locator
from la_jax.explain import without_heads
from la_jax.model import qwen2
from tests.edits.helpers import MLP, QUESTION, SHORT, answer, same, scaling, with_mlp_scaled
from tests.support import SCENES, lengthy, slow

NAME = "/".join(MLP)
WEIGHTS = "language/layer_*/attention/heads/weights"


def times(factor):
    return lambda x, at: factor * x


def blind(weights, at):
    """Nothing after the image attends to it."""
    kept = jnp.where(~at.is_image[:, None, None] & at.keys.is_image, 0, weights)
    return kept / kept.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("mode", ["hybrid", "slow", pytest.param("verified", marks=slow)])
@lengthy
def test_scaling_an_mlp_equals_scaling_its_weights(exact_locator, mode):
    found = answer(exact_locator.with_hooks({NAME: times(-0.5)}), mode=mode)
    edited = exact_locator.with_params(with_mlp_scaled(exact_locator.params, -0.5))
    expected = answer(edited, mode=mode)
    assert found[0] == expected[0]
    np.testing.assert_allclose(found[1], expected[1], atol=1e-4)
    assert not same(found, answer(exact_locator, mode=mode))


@lengthy
def test_an_identity_hook_on_everything_changes_nothing(tuned_locator, plain):
    hooks = dict.fromkeys(tuned_locator.activation_names(), lambda x, at: x)
    found = answer(tuned_locator.with_hooks(hooks))
    assert found[0] == plain[0] and (found[1] == plain[1]).all()


@lengthy
def test_weights_that_a_hook_passes_on_give_the_kernels_result(tuned_locator, plain):
    hooks = {WEIGHTS: times(1.0), "vision/block_*/heads/weights": times(1.0)}
    assert same(answer(tuned_locator.with_hooks(hooks)), plain)


@lengthy
def test_the_original_is_unaffected_in_any_thread(tuned_locator, plain, without_mlp):
    hooked = tuned_locator.with_hooks({NAME: times(0)})
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(answer, [hooked, tuned_locator] * 3))
    assert all(map(same, found, [without_mlp, plain] * 3))


@lengthy
def test_batches_are_hooked_entry_by_entry(tuned_locator):
    def quieter(x, at):
        return jnp.where((at.is_answer | at.is_block)[:, None], 0.5 * x, x)

    hooked = tuned_locator.with_hooks({NAME: quieter})
    pairs = [QUESTION, (SCENES / "03.png", la_jax.prompts.detect("red square"))]
    together = list(hooked.ask_many(pairs, batch_size=2, **SHORT))
    for pair, found in zip(pairs, together, strict=True):
        alone = hooked.ask(*pair, **SHORT)
        assert same((found.token_ids, found.confidence), (alone.token_ids, alone.confidence))
    assert not same((together[0].token_ids, together[0].confidence), answer(tuned_locator))


@lengthy
def test_a_heads_output_can_be_switched_off(tuned_locator, plain):
    hooks = {
        "language/layer_2/attention/heads": lambda x, at: x.at[:, 1].set(0),
        "vision/block_0/heads": lambda x, at: x.at[:, 2].set(0),
    }
    found = answer(tuned_locator.with_hooks(hooks))
    assert same(found, answer(without_heads(tuned_locator, [(2, 1)], vision=[(0, 2)])))
    assert not same(found, plain)


@lengthy
def test_knocking_out_the_edges_to_the_image_blinds_the_model(tuned_locator):
    hooked = tuned_locator.with_hooks({WEIGHTS: blind})
    scene = tuned_locator.encode(QUESTION[0])
    other = scene.with_image_tokens(scene.image_tokens[::-1])
    assert same(answer(hooked, scene), answer(hooked, other))
    assert not same(answer(tuned_locator, scene), answer(tuned_locator, other))
    shares = hooked.explain(scene, QUESTION[1], **SHORT).token(3).shares()
    assert shares["picture"] == 0 and sum(shares.values()) == pytest.approx(1, abs=1e-3)


@lengthy
def test_a_hook_cannot_show_a_token_what_its_mask_hides(tuned_locator):
    hooked = tuned_locator.with_hooks({WEIGHTS: lambda x, at: x + 0.001})
    result = hooked.ask(*QUESTION, mode="slow", **SHORT)
    forced = hooked.score(*QUESTION, result, mode="slow").result
    assert len(result) and np.allclose(forced.confidence, result.confidence, atol=2e-3)


@slow
def test_every_name_can_be_read_and_takes_effect(tuned_locator):
    names = tuned_locator.activation_names()
    assert names == tuned_locator.explain(*QUESTION, **SHORT).activation_names()
    wanted = [name for name in names if "_1" not in name and "_2" not in name]
    hooks = dict.fromkeys(wanted, lambda x, at: jnp.full_like(x, 0.125))
    found = (
        tuned_locator.with_hooks(hooks).explain(*QUESTION, max_new_tokens=1).activations(*wanted)
    )
    for name in wanted:
        if not name.endswith("weights"):  # measured from the output, which is constant here
            assert (found[name] == 0.125).all(), name


@lengthy
def test_weights_are_read_as_hooks_leave_them(tuned_locator):
    explanation = tuned_locator.with_hooks({WEIGHTS: blind}).explain(*QUESTION, **SHORT)
    name, tower = WEIGHTS.replace("*", "1"), "vision/block_1/heads/weights"
    found = explanation.activations(name, tower)
    chosen = explanation.activations(name, answer=True)[name]
    image, patches = explanation._replay.image_slots, np.prod(explanation.vision.grid)
    assert found[tower].shape[::2] == (patches, patches)
    assert len(found[name]) == found[name].shape[2] and len(chosen) == len(explanation.tokens)
    for weights in found[name], found[tower], chosen:
        np.testing.assert_allclose(weights.sum(axis=-1), 1, atol=1e-3)
    assert not found[name][image.stop :, :, image].any() and not chosen[..., image].any()
    assert found[name][image, :, image].any()


@lengthy
def test_at_describes_each_token(tuned_locator):
    def describe(x, at):
        flags = at.is_image, at.is_prompt, at.is_answer, at.is_block
        columns = [at.positions, at.cells, jnp.full(len(x), at.layer), *flags]
        return x.at[:, :7].set(jnp.stack(columns, axis=1).astype(x.dtype))

    name, tower = "language/layer_2/mlp", "vision/block_1/fc1"
    hooked = tuned_locator.with_hooks({name: describe, tower: describe})
    scene, ids = (
        hooked.encode(QUESTION[0]),
        la_jax.prepare(hooked.config, hooked.tokenizer, *QUESTION)[1],
    )
    text, is_image = "<box><1><2><3><4></box>", ids == hooked.config.tokens.image
    blocks, single = (
        hooked.explain(scene, QUESTION[1], answer=text, mode=m) for m in ("fast", "slow")
    )

    prompt = single.activations(name)[name][:, :7].T
    assert prompt[0].tolist() == list(range(len(ids))) and (prompt[2] == 2).all()
    assert prompt[1, is_image].tolist() == list(range(len(scene.image_tokens)))
    assert (prompt[1, ~is_image] == -1).all() and not prompt[5:].any()
    assert (prompt[3] == is_image).all() and (prompt[4] == ~is_image).all()
    for explanation, flags in (blocks, [6] * 6), (single, [4, 5, 5, 5, 5, 5]):
        found = explanation.activations(name, answer=True)[name]
        assert found[:, 0].tolist() == list(range(len(ids) - 1, len(ids) + 5))
        assert (3 + np.argwhere(found[:, 3:7])[:, 1]).tolist() == flags
    cells = single.activations(tower)[tower][:, 1].reshape(scene.grid)
    expected = np.arange(len(scene.image_tokens)).reshape(scene.token_grid)
    assert (cells == expected.repeat(2, 0).repeat(2, 1)).all()


def test_sweeps_over_layers_heads_and_values_compile_nothing_more(tuned_locator):
    config, scene = tuned_locator.config.language, tuned_locator.encode(QUESTION[0])
    stored = jnp.asarray(np.random.default_rng(0).normal(size=(4, config.heads, config.head_size)))

    def total(layer, head, factor):
        def patch(x, at):
            return x.at[:, head].set(factor * x[:, head] + stored[at.layer, head])

        hooked = tuned_locator.with_hooks({f"language/layer_{layer}/attention/heads": patch})
        return hooked.score(scene, QUESTION[1], "<ref>red square</ref>").total

    first = total(0, 0, 0.5)
    with counting_compilations() as compiled:
        totals = [total(*each) for each in [(1, 0, 0.5), (2, 0, 0.5), (0, 2, 0.5), (0, 0, -2.0)]]
        assert total(0, 0, 0.5) == first
    assert not compiled and len({first, *totals}) == 5
    with counting_compilations() as compiled:
        jax.jit(lambda x: x + 1)(0)
    assert compiled


@lengthy
def test_each_layer_may_have_a_hook_of_its_own_form(tuned_locator, without_mlp):
    def by_layer(x, at):
        return [x + 0, x * 0, x - 0, x / 1][at.layer]

    assert same(answer(tuned_locator.with_hooks({"language/layer_*/mlp": by_layer})), without_mlp)


@lengthy
def test_a_changed_value_is_noticed_even_on_a_scene(tuned_locator, plain, without_mlp):
    factor = np.ones(1, np.float32)
    hooked = tuned_locator.with_hooks({NAME: lambda x, at: x * factor})
    scene = hooked.encode(QUESTION[0])
    explanation = hooked.explain(scene, QUESTION[1], **SHORT)
    assert same(answer(hooked, scene), plain)
    factor[0] = 0
    assert same(answer(hooked, scene), without_mlp)
    with pytest.raises(LaJaxError, match="a hook reads has changed"):
        explanation.heatmap(0)


@lengthy
def test_scenes_pass_between_a_locator_and_its_hooked_ones(tuned_locator, plain):
    scene = tuned_locator.encode(QUESTION[0])
    for name in NAME, "projector":
        hooked = tuned_locator.with_hooks({name: times(0.0)})
        assert same(answer(hooked, scene), answer(hooked)) and not same(answer(hooked), plain)
        assert same(answer(tuned_locator, hooked.encode(QUESTION[0])), plain)
    with pytest.raises(LaJaxError, match="would do nothing"):
        answer(hooked, scene.with_image_tokens(scene.image_tokens))


@slow
def test_hooks_combine_with_other_edits(tuned_locator, plain):
    shift = {NAME: lambda x, at: x + 1}
    expected = answer(tuned_locator.with_hooks({NAME: times(0.0)}).with_hooks(shift))
    hooked = tuned_locator.with_hooks(shift)
    assert same(answer(hooked.with_interceptor(scaling(MLP, 0))), expected)
    assert same(answer(hooked.with_params(with_mlp_scaled(hooked.params, 0))), expected)
    assert not same(expected, answer(hooked))


@slow
def test_a_subclass_that_calls_its_parent_is_hooked_once(tuned_locator, monkeypatch):
    expected = answer(tuned_locator.with_hooks({NAME: times(0.5)}))

    class Child(qwen2.MLP):
        def __call__(self, x):
            return super().__call__(x)

    monkeypatch.setattr(qwen2, "MLP", Child)
    locator = Locator(tuned_locator.config, tuned_locator.params, tuned_locator.tokenizer)
    assert same(answer(locator.with_hooks({NAME: times(0.5)})), expected)


@lengthy
def test_a_hook_may_record_values_as_they_are_computed(tuned_locator, plain):
    seen = []

    def record(x, at):
        jax.debug.callback(lambda count: seen.append(int(count)), at.is_block.sum())
        return x

    assert same(answer(tuned_locator.with_hooks({NAME: record})), plain)
    assert seen[0] == 0 and 6 in seen


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"language/layer_1/mpl": times(0)}, "nearest are language/layer_1/mlp,"),
        ({"language/*/mlp/*/*": times(0)}, "No activation is called"),
        ({NAME: 0}, "no hooks"),
        ([NAME], "no hooks"),
        (
            {NAME: lambda x, at: x[:, :3]},
            r"shape \(\d+, 3\), and the activation has \(\d+, \d\d+\)",
        ),
        ({NAME: lambda x, at: None}, "returns nothing"),
        ({NAME: lambda x, at: x if at.is_image[0] else 0 * x}, "jnp.where"),
        ({NAME: lambda x, at: np.zeros((999, 1))[at.positions] * x}, "jnp.asarray"),
    ],
)
def test_mistakes_get_one_line(tuned_locator, hooks, message):
    with pytest.raises(LaJaxError, match=message) as caught:
        answer(tuned_locator.with_hooks(hooks))
    assert "\n" not in str(caught.value)
