"""Forward mode and second derivatives, through packed weights and fused attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import la_jax
from benchmarks.errors import relative_error
from tests.support import slow, small_gguf


@pytest.fixture(scope="module")
def functions():
    """One logit as a function of three numbers that scale parts of the model's input."""
    config, params, _ = la_jax.load(small_gguf("small-q4_k.gguf"))
    pixels = np.random.default_rng(0).normal(size=(28, 28, 3)).astype(np.float32)
    ids = np.array([5, config.tokens.image, 9, 11])

    def logit(config, params):
        model = la_jax.LocateAnything(config)
        return lambda scales: model.apply({"params": params}, pixels * scales, ids)[7]

    return logit(config, params), logit(config.with_backend("reference"), la_jax.unpack(params))


AT, DIRECTION = jnp.array([1.0, 0.5, -0.7]), jnp.array([0.3, -1.0, 0.6])


@slow
def test_forward_mode_agrees_with_reverse_mode_and_with_finite_differences(functions):
    packed, plain = functions
    gradient = jax.jit(jax.grad(plain))(AT)
    assert relative_error(jax.jit(jax.jacfwd(plain))(AT), gradient) < 1e-5
    # Each mode has kernels of its own, which round differently: both err by about 2e-3.
    forward, reverse = (jax.jit(mode(packed))(AT) for mode in (jax.jacfwd, jax.grad))
    assert max(relative_error(forward, gradient), relative_error(reverse, gradient)) < 4e-3
    ahead, behind = jax.jit(jax.vmap(plain))(AT + 0.01 * jnp.stack([DIRECTION, -DIRECTION]))
    assert float(forward @ DIRECTION) == pytest.approx(float(ahead - behind) / 0.02, rel=0.03)


@slow
def test_the_hessian_agrees_with_differences_of_the_gradient(functions):
    packed, plain = functions
    hessian = jax.jit(jax.hessian(packed))(AT)
    steps = 0.003 * jnp.concatenate([jnp.eye(3), -jnp.eye(3)])
    ahead, behind = jax.jit(jax.vmap(jax.grad(plain)))(AT + steps).reshape(2, 3, 3)
    assert relative_error(hessian, (ahead - behind) / 0.006) < 0.03


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_a_recomputed_function_has_the_same_second_derivatives_in_any_order(outer, inner):
    from la_jax.ops.derivatives import recomputed

    def layer(x, weights, count):
        return {"x": jnp.tanh(weights @ x) * count, "side": x.sum() ** 3}

    def through(call):
        def function(x):
            out = jax.vmap(lambda w: call(layer, x, w * x, 2))(
                jnp.arange(18.0).reshape(2, 3, 3) / 9
            )
            return out["x"].sum() * out["side"].sum()

        return jax.jit(outer(inner(function)))(AT)

    assert relative_error(through(recomputed), through(lambda f, *x: f(*x))) < 1e-5
