import numpy as np
import pytest

from benchmarks.errors import relative_error
from la_jax.conversion import kquants
from la_jax.formats import Format, Tensor

# With an even grid over a group of normal weights, each further bit halves the error.
BOUNDS = {Format.Q4_K: 0.075, Format.Q5_K: 0.038, Format.Q6_K: 0.018}

pytestmark = [pytest.mark.parametrize("kind", BOUNDS), pytest.mark.filterwarnings("error")]


def round_trip(kind, values):
    """Decoded by the gguf package, which knows nothing of our encoders."""
    values = np.asarray(values, np.float32)
    data = getattr(kquants, f"encode_{kind.name.lower()}")(values)
    return Tensor(kind, values.shape, data).values()


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_error_at_any_scale(kind, scale):
    values = np.random.default_rng(0).normal(size=(64, 512)) * scale
    assert relative_error(round_trip(kind, values), values) < BOUNDS[kind]


def test_groups_of_unlike_sizes_keep_their_own_scales(kind):
    rng = np.random.default_rng(1)
    values = rng.normal(size=(512, 32)) * rng.uniform(0.2, 1, size=(512, 1))
    decoded = round_trip(kind, values.reshape(-1, 256)).reshape(values.shape)
    assert max(map(relative_error, decoded, values)) < 2 * BOUNDS[kind]


def test_degenerate_blocks(kind):
    spike = np.eye(1, 256, 77)[0]
    for values in (np.ones(256), -np.ones(256), spike, -spike, np.full(256, 65504)):
        assert relative_error(round_trip(kind, values), values) < 0.01
    assert not round_trip(kind, np.zeros(256)).any()
    for tiny in (1e-42, 1e-20):
        assert np.abs(round_trip(kind, np.linspace(-tiny, tiny, 256))).max() <= 2 * tiny
