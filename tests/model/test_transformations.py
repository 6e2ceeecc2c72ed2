"""JAX's transformations on the functional core, over packed weights."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import la_jax
from benchmarks.errors import relative_error
from la_jax.checkpoints.names import tensor_table
from la_jax.formats import Format
from la_jax.ops.api import matmul
from la_jax.ops.masks import causal
from la_jax.ops.weights import Packed
from tests.ops.cases import random_tensor
from tests.support import DATA, DEMO, lengthy, read_jsonl, slow, small_gguf

RUN = next(
    run
    for run in read_jsonl(DATA / "small" / "answers.jsonl")
    if run["weights"] == "gguf/small-q4_k.gguf" and run["mode"] == "hybrid"
)
PRECISIONS = pytest.mark.parametrize("precision", ["exact", "tuned"])


@cache
def job(precision):
    config, params, tokenizer = la_jax.load(small_gguf("small-q4_k.gguf"), precision=precision)
    inputs = la_jax.prepare(config, tokenizer, DEMO / RUN["image"], RUN["prompt"], RUN["template"])
    return config, params, inputs


@cache
def coordinate_logit_and_gradient(precision):
    """For the first coordinate of the golden answer, on the image and on its mirror image."""
    config, _, (pixels, prompt) = job(precision)
    place = RUN["token_ids"].index(config.tokens.box_start) + 1
    tokens = np.array([*prompt, *RUN["token_ids"][:place]])

    def logit(pixels, params):
        logits = la_jax.LocateAnything(config).apply({"params": params}, pixels, tokens)
        return logits[RUN["token_ids"][place]]

    both = jax.jit(jax.vmap(jax.value_and_grad(logit), in_axes=(0, None)))
    return both, np.stack([pixels, pixels[:, ::-1]])


@PRECISIONS
@lengthy
def test_generate_under_jit_and_vmap_gives_the_golden_answer(precision):
    config, params, (pixels, prompt) = job(precision)
    options = la_jax.Options(max_new_tokens=RUN["max_new_tokens"])

    def answer(params, pixels):
        return la_jax.generate(config, params, pixels, prompt, options)

    out = jax.jit(jax.vmap(answer, in_axes=(None, 0)))(params, np.stack([-pixels[::-1], pixels]))
    assert out.token_ids[1, : out.length[1]].tolist() == RUN["token_ids"]
    assert out.steps[1] == RUN["steps"]
    assert (out.token_ids[1, out.length[1] :] == -1).all()
    assert out.token_ids[0].tolist() != out.token_ids[1].tolist()


@slow
def test_the_pixel_gradient_matches_finite_differences():
    both, images = coordinate_logit_and_gradient("exact")
    params = job("exact")[1]
    _, gradients = both(images, params)
    lengths = np.linalg.norm(gradients.reshape(2, -1), axis=1)
    step = 0.02 * gradients / lengths[:, None, None, None]
    slopes = (both(images + step, params)[0] - both(images - step, params)[0]) / 0.04
    np.testing.assert_allclose(slopes, lengths, rtol=0.02)


@lengthy
def test_the_tuned_pixel_gradient_matches_the_exact_one():
    gradients = {}
    for precision in "exact", "tuned":
        both, images = coordinate_logit_and_gradient(precision)
        gradients[precision] = both(images, job(precision)[1])[1]
    assert relative_error(gradients["tuned"], gradients["exact"]) < 0.05


@PRECISIONS
def test_a_gradient_keeps_only_the_packed_weight(precision):
    backend = job(precision)[0].language.backend
    weight = Packed.of(random_tensor(Format.Q4_K, 512, 512), jax.devices()[0])
    pull_back = jax.eval_shape(
        lambda x, weight: jax.vjp(lambda x: matmul(x, weight, backend), x)[1],
        jnp.ones((3, 512)),
        weight,
    )
    kept = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pull_back))
    assert kept == weight.data.size


@PRECISIONS
def test_vmap_over_packed_weights(precision):
    backend, x = job(precision)[0].language.backend, np.ones((2, 64), np.float32)
    tensors = [random_tensor(Format.Q8_0, 3, 64, seed) for seed in (0, 1)]
    weights = Packed(jnp.stack([tensor.data for tensor in tensors]), Format.Q8_0, (3, 64))
    out = jax.vmap(lambda weight: matmul(x, weight, backend))(weights)
    assert relative_error(out, [x @ tensor.values().T for tensor in tensors]) < 2e-3


@PRECISIONS
def test_padding_changes_no_other_token_and_reaches_the_kernels_as_zeros(precision):
    config, params, (_, prompt) = job(precision)
    model = la_jax.Qwen2(config.language).bind({"params": params["language"]})
    x, slots = model.embed(jnp.asarray(prompt[:12])), jnp.arange(12)
    run = jax.jit(lambda end: model(x, visible=causal(slots, end))[0])
    np.testing.assert_array_equal(run(7)[:7], run(12)[:7])
    assert np.isfinite(run(7)).all()
    if config.language.backend == "native":
        assert not run(7)[7:].any()


def test_init_makes_the_parameters_that_checkpoints_hold():
    config, params, inputs = job("exact")
    made = jax.eval_shape(la_jax.LocateAnything(config).init, jax.random.key(0), *inputs)["params"]
    expected = {entry.path: entry.shape for entry in tensor_table(config)}
    for tree in made, jax.eval_shape(la_jax.unpack, params):
        assert {path: leaf.shape for path, leaf in flatten_dict(tree, sep="/").items()} == expected
