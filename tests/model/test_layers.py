"""The modules against the official code's arrays, stage by stage."""

import jax.numpy as jnp
import numpy as np
import pytest

import la_jax
from benchmarks.errors import relative_error
from benchmarks.first_step import first_step
from la_jax.ops.bicubic import resized_table
from la_jax.processing.patches import to_patches
from tests.support import DATA, SCENES, lengthy

INPUTS = {"prompt", "prompt_ids", "patches", "grid"}
ATTENTION = {"vision_attention", "lm_attention"}  # checked where they are captured, in explain/


@pytest.fixture(scope="module")
def model():
    return la_jax.load("demo", precision="exact")


@pytest.mark.parametrize("scene", ["01", "03"])
def test_every_stage_of_the_first_step(model, scene):
    config, params, tokenizer = model
    golden = np.load(DATA / "small" / f"layers_{scene}.npz")
    inputs = la_jax.prepare(config, tokenizer, SCENES / f"{scene}.png", str(golden["prompt"]))
    patches, grid = to_patches(inputs.pixels, config.vision)
    assert inputs.token_ids.tolist() == golden["prompt_ids"].tolist()
    assert list(grid) == golden["grid"].tolist()
    assert relative_error(patches, golden["patches"].reshape(len(patches), -1)) < 1e-6

    stages = first_step(config, params, inputs)
    errors = {
        name: relative_error(stages[name], golden[name])
        for name in set(golden) - INPUTS - ATTENTION
    }
    assert len(errors) == 11
    assert max(errors.values()) < 2e-5, errors


@pytest.mark.parametrize("size", ["32x32", "64x64", "2x2", "36x46", "78x58", "2x510"])
@lengthy
def test_the_position_table_is_resized_as_pytorch_does(size):
    golden = np.load(DATA / "rules" / "position_table.npz")
    grid = np.array(golden[size].shape[:2])
    row, column = np.divmod(np.arange(grid.prod()), grid[1])
    resized = resized_table(golden["table"], jnp.asarray(grid), row, column)
    np.testing.assert_allclose(resized.reshape(golden[size].shape), golden[size], atol=5e-5, rtol=0)


def test_layer_norms_use_an_epsilon_of_1e_minus_5(model):
    """The golden arrays can't tell: only inputs with a tiny variance show the epsilon."""
    config, params, _ = model
    tiny = 1e-3 * np.random.default_rng(0).normal(size=(4, config.vision.width)).astype(np.float32)
    _, state = la_jax.Projector(config).apply(
        {"params": params["projector"]}, tiny, jnp.array([2, 2]), capture_intermediates=True
    )
    norm, merged = params["projector"]["norm"], tiny.reshape(1, -1)
    expected = (merged - merged.mean()) / np.sqrt(merged.var() + 1e-5) * norm["weight"] + norm[
        "bias"
    ]
    assert relative_error(state["intermediates"]["norm"]["__call__"][0], expected) < 1e-5
    assert config.vision.norm_eps == 1e-5
