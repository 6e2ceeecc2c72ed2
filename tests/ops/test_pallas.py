"""The Pallas kernel, interpreted on the CPU, and the trial that chooses it."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.errors import relative_error
from la_jax.formats import Format
from la_jax.ops import reference, trial
from la_jax.ops.api import matmul
from la_jax.ops.weights import Packed
from tests.ops.cases import matmul_case, random_tensor
from tests.support import ROOT, lengthy

pallas = pytest.importorskip(
    "la_jax.ops.pallas", reason="this JAX has no Triton back end for Pallas", exc_type=ImportError
)

CPU = jax.devices("cpu")[0]


def rounded(values):
    return np.asarray(values).astype(jnp.bfloat16).astype(np.float64)


def case(format=Format.Q8_0, shape=(3, 5, 64)):
    x, tensor, _ = matmul_case(format, shape)
    return x, Packed.of(tensor, CPU).fusing(), rounded(tensor.values())


def launches(function, *arguments):
    """How many of the kernel the program for a card holds."""
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    return sum("custom_call" in line and "triton" in line for line in lowered.as_text().split("\n"))


@pytest.mark.parametrize("format", pallas.DECODERS, ids=lambda format: format.name)
@lengthy
def test_each_format_gives_the_product_of_rounded_operands(format):
    # Tokens and rows end inside their second tile. Q8_0's 25 blocks are summed in uneven parts.
    x, weight, values = case(format, (70, 101, 800))
    assert relative_error(matmul(x, weight, "bfloat16"), rounded(x) @ values.T) < 1e-5


def test_it_serves_few_tokens_in_bfloat16_and_a_batch_in_one_launch():
    x, weight, _ = case()

    def product(x, weight=weight, backend="cudnn"):
        return matmul(x, weight, backend)

    assert launches(product, x) == launches(jax.vmap(product), np.stack([x] * 16)) == 1
    assert launches(jax.vmap(product), np.stack([x] * 100)) == 0
    assert launches(lambda x: product(x, backend="reference"), x) == 0
    assert launches(lambda x: product(x, weight.replace(fused=False)), x) == 0


def test_vmap_and_derivatives():
    x, weight, values = case()
    xs, weights = np.stack([x, -2 * x]), weight.replace(data=jnp.stack([weight.data] * 2))

    def product(x, weight=weight):
        return matmul(x, weight, "bfloat16")

    @jax.jit
    def transformed(x):
        return (
            jax.vmap(product)(xs),
            jax.vmap(product)(xs, weights),
            jax.jvp(product, [x], [3 * x])[1],
            jax.grad(lambda x: product(x).sum())(x)[0],
        )

    expected = [rounded(xs) @ values.T] * 2 + [rounded(3 * x) @ values.T, values.sum(axis=0)]
    for found, wanted in zip(transformed(x), expected, strict=True):
        assert relative_error(found, wanted) < 1e-5


def test_an_edited_reference_runs_in_its_place(monkeypatch):
    x, weight, _ = case()
    monkeypatch.setattr(reference, "matmul", lambda x, w, _: jnp.full((len(x), w.shape[0]), 7.0))
    assert (matmul(x, weight, "bfloat16") == 7).all()
    monkeypatch.setattr(trial, "_obstacle", lambda *_: None)
    assert not trial.formats_to_fuse([random_tensor(Format.Q8_0, 5, 64)], CPU, widened=True)


def refuse(*_):
    raise NotImplementedError("no Triton\nfor this card")


@pytest.mark.parametrize(
    ("kernel", "seconds", "said"),
    [
        (None, [1, 2, 1, 2], "Q8_0 uses the Pallas kernel"),
        (None, [1, 2, 3, 2], "1.50 times as long for 192 tokens"),
        (lambda x, w: 1.01 * reference.matmul(x, w, jnp.bfloat16), [1, 2, 1, 2], "wrong"),
        (lambda x, w: jnp.full((len(x), w.shape[0]), jnp.nan), [1, 2, 1, 2], "wrong"),
        (refuse, [1, 2, 1, 2], "no Triton for this card"),
    ],
    ids=["faster", "slower in a batch", "wrong", "not finite", "refused"],
)
def test_the_trial_wants_it_right_and_faster(monkeypatch, caplog, request, kernel, seconds, said):
    outputs = 7
    if kernel:  # with a shape of its own, because a trace is kept
        monkeypatch.setattr(pallas, "matmul", kernel)
        outputs += len(request.node.name)
    times, timed = iter(seconds), trial._seconds
    monkeypatch.setattr(trial, "_seconds", lambda step: timed(step) and next(times))
    tensors = [random_tensor(each, outputs, 32) for each in (Format.Q8_0, Format.Q2_K, Format.F32)]
    with caplog.at_level("INFO", "la_jax"):
        chosen = trial.formats_to_fuse(tensors, CPU, widened=True)
    assert chosen == ({Format.Q8_0} if "uses" in said else set())
    assert said in caplog.text


def test_loading_does_not_import_pallas():
    script = "import sys, la_jax.locator; sys.exit('jax.experimental.pallas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
