"""Repacked weights, run on the CPU, and the trial that chooses them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.errors import relative_error
from la_jax import Locator
from la_jax.formats import FLOAT_TYPES, Format
from la_jax.loading import checkpoint_of
from la_jax.ops import api, trial
from la_jax.ops.weights import Packed, Repacked, has_repacked, take_rows, unpack
from tests.edits.helpers import QUESTION
from tests.ops.cases import matmul_case
from tests.support import lengthy, small_gguf

CPU = jax.devices("cpu")[0]


@pytest.mark.parametrize("format", [each for each in Format if each not in FLOAT_TYPES], ids=str)
def test_each_format_keeps_its_values_to_bfloat16(format):
    x, tensor, expected = matmul_case(format, (3, 5, 512))
    weight, values = Repacked.of(Packed.of(tensor, CPU)), tensor.values()
    assert weight.shape == tensor.shape and weight.codes.ndim == 3

    @jax.jit
    def uses(weight):
        return (
            unpack(weight),
            take_rows(weight, np.array([4, 0])),
            api.matmul(x, weight, "bfloat16"),
        )

    for found, wanted in zip(uses(weight), (values, values[[4, 0]], expected), strict=True):
        assert relative_error(found, wanted) < 8e-3


@pytest.mark.parametrize("shape", [(70, 5, 256), (3, 300, 256)], ids=["many tokens", "not cut"])
def test_vmap_and_gradients(shape):
    x, tensor, expected = matmul_case(Format.Q4_K, shape)
    weight = Repacked.of(Packed.of(tensor, CPU))

    def product(x):
        return api.matmul(x, weight, "bfloat16")

    assert relative_error(jax.jit(jax.vmap(product))(x), expected) < 8e-3
    gradient = jax.jit(jax.grad(lambda x: product(x).sum()))(x)
    assert relative_error(gradient[0], tensor.values().sum(axis=0)) < 2e-2


@lengthy
def test_a_repacked_model_answers_a_step_at_a_time_and_can_be_saved():
    plain = Locator.load(small_gguf("small-q4_k.gguf"))

    def repacked(leaf):
        is_quantized = isinstance(leaf, Packed) and leaf.format not in FLOAT_TYPES
        return Repacked.of(leaf) if is_quantized else leaf

    params = jax.tree.map(repacked, plain.params, is_leaf=lambda leaf: isinstance(leaf, Packed))
    locator = Locator(plain.config, params, plain.tokenizer)
    assert has_repacked(params) and not has_repacked(plain.params)
    expected = plain.ask(*QUESTION)
    for found in locator.ask(*QUESTION), *locator.ask_many([QUESTION] * 2):
        assert (found.token_ids, found.steps) == (expected.token_ids, expected.steps)
    saved = checkpoint_of(plain.config, params, plain.tokenizer)
    assert saved.tensors["language/layer_0/mlp/up/weight"].format == Format.BF16


def refuse(*_, **__):
    raise NotImplementedError("no such kernel\nfor this card")


@pytest.mark.parametrize(
    ("fused", "product", "said"),
    [
        (True, api.matmul, None),
        (False, api.matmul, "does not fuse"),
        (True, lambda x, w, backend: 1.1 * x @ unpack(w).T, "wrong"),
        (True, lambda x, w, backend: jnp.nan * x @ unpack(w).T, "wrong"),
        (True, refuse, "no such kernel."),
    ],
    ids=["works", "not fused", "wrong", "not finite", "refused"],
)
def test_the_trial_wants_them_fused_and_right(monkeypatch, caplog, fused, product, said):
    monkeypatch.setattr(trial, "_MATRICES", [(Format.Q4_K, (512, 512))])
    monkeypatch.setattr(trial, "_compiled", trial._compiled.__wrapped__)
    monkeypatch.setattr(trial, "api", type("Api", (), {"matmul": staticmethod(product)}))
    if fused:  # which the CPU's compiler never does
        monkeypatch.setattr(trial, "is_fused", lambda _: True)
    with caplog.at_level("INFO", "la_jax"):
        assert trial.repacking_works.__wrapped__(CPU) == (said is None)
    assert said is None or said in caplog.text
