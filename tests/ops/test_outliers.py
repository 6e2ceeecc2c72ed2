"""The kernels on what trained Qwen2.5 models have and random weights lack: huge channels."""

from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

from benchmarks.accuracy.schemes import int8_blocks, pack, rounding_inputs
from benchmarks.accuracy.stepping import logits_in_steps
from benchmarks.errors import relative_error
from la_jax.config import LanguageConfig
from la_jax.conversion.stream import encode
from la_jax.formats import Format, Tensor
from la_jax.ops import native

CONFIG = LanguageConfig(
    layers=1,
    width=1024,
    mlp_width=1024,
    heads=2,
    kv_heads=1,
    head_size=128,
    vocab_size=128,
    max_positions=64,
    rope_base=1e6,
    norm_eps=1e-6,
)
TOKENS = 48
OUTLIERS, OUTLIER_SIZE = [7, 700], 2000  # channels, and how many times larger than the others
KEY_BIAS = 300
BOUND = 0.05  # on the logits' relative error; ggml's scheme is near 0.4 on these weights

pytestmark = pytest.mark.skipif(bool(native.support().obstacle), reason="no native kernels")

INPUTS = np.random.default_rng(0).standard_normal((TOKENS, CONFIG.width), np.float32)


@cache
def weights():
    """Norms and `up` make the outliers. Their readers all but ignore them, as trained ones do."""
    random = np.random.default_rng(1)
    gains = np.ones(CONFIG.width, np.float32)
    gains[OUTLIERS] = OUTLIER_SIZE
    queries, keys = CONFIG.heads * CONFIG.head_size, CONFIG.head_size

    def matrix(outputs, input_sizes=gains):
        values = random.standard_normal((outputs, len(input_sizes)), np.float32)
        return values / input_sizes / len(input_sizes) ** 0.5

    # In the pairs that rotate slowest, so it adds much the same to all of a query's scores.
    key_bias = np.zeros(keys, np.float32)
    key_bias[[keys // 2 - 1, keys - 2, keys - 1]] = KEY_BIAS
    layer = {
        "attention_norm/weight": gains,
        "attention/q/weight": matrix(queries),
        "attention/k/weight": matrix(keys),
        "attention/v/weight": matrix(keys),
        "attention/q/bias": random.standard_normal(queries, np.float32),
        "attention/k/bias": key_bias,
        "attention/v/bias": np.zeros(keys, np.float32),
        "attention/o/weight": matrix(CONFIG.width, np.full(queries, 0.25, np.float32)),
        "mlp_norm/weight": gains,
        "mlp/gate/weight": matrix(CONFIG.mlp_width),
        "mlp/up/weight": matrix(CONFIG.mlp_width) * gains[:, None],
        "mlp/down/weight": matrix(CONFIG.width),
    }
    return {
        "layer_0": unflatten_dict(layer, sep="/"),
        "final_norm": {"weight": gains},
        "head": {"weight": matrix(CONFIG.vocab_size)},
    }


@cache
def stored(format):
    """The weights packed in `format`, and the values that those bytes stand for."""

    def each_matrix(convert):
        return jax.tree.map(lambda w: convert(w) if w.ndim == 2 else w, weights())

    return (
        each_matrix(lambda w: pack(w, format)),
        each_matrix(lambda w: Tensor(format, w.shape, encode(w, format)).values()),
    )


def error(params, plain, backend, rows=TOKENS):
    actual = logits_in_steps(replace(CONFIG, backend=backend), params, INPUTS, rows)
    return relative_error(actual, logits_in_steps(CONFIG, plain, INPUTS, TOKENS))


@pytest.mark.parametrize(
    ("format", "rows"),
    [(Format.Q8_0, TOKENS), (Format.Q8_0, 1), (Format.Q4_K, 12), (Format.BF16, TOKENS)],
)
def test_the_kernels_keep_small_channels_beside_huge_ones(format, rows):
    assert 0 < error(*stored(format), "native", rows) < BOUND


def int8_rows(x):
    return int8_blocks(x, x.shape[-1])


@pytest.mark.parametrize("format", [Format.Q8_0, Format.Q4_K, Format.BF16])
def test_one_int8_scale_per_row_would_break_the_bound(format):
    _, plain = stored(format)
    with rounding_inputs(plain, int8_rows) as params:
        assert error(params, plain, "reference") > 5 * BOUND


def test_keys_in_bfloat16_would_break_the_bound_because_of_their_bias():
    _, plain = stored(Format.BF16)
    unbiased = jax.tree.map(np.copy, plain)
    unbiased["layer_0"]["attention"]["k"]["bias"][:] = 0
    assert error(unbiased, unbiased, "bfloat16") < BOUND < error(plain, plain, "bfloat16")
