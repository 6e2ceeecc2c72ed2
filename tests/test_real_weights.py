"""The published answer of the real model. See "Checking the rest yourself" in the README."""

import os

import numpy as np
import pytest

from la_jax import Locator

MODEL, IMAGE = os.environ.get("LA_JAX_REAL_MODEL"), os.environ.get("LA_JAX_CATS")

# As jacobsparts/locate-anything-rs reports them for q8_0, converted from pixels to thousandths.
PUBLISHED = [
    ("cat", (7, 113, 495, 990)),
    ("cat", (540, 52, 998, 775)),
    ("remote", (62, 154, 274, 245)),
    ("remote", (521, 160, 578, 389)),
]


@pytest.mark.skipif(
    not (MODEL and IMAGE),
    reason="set LA_JAX_REAL_MODEL to the real weights and LA_JAX_CATS to the cats image",
)
@pytest.mark.parametrize("precision", ["tuned", "exact"])
def test_the_cats_and_the_remotes(precision):
    result = Locator.load(MODEL, precision=precision).detect(IMAGE, ["cat", "remote"], mode="slow")
    assert result.labels == [label for label, _ in PUBLISHED]
    thousandths = (result.xyxy / np.tile(result.size, 2) * 1000).round()
    np.testing.assert_allclose(thousandths, [box for _, box in PUBLISHED], atol=2, rtol=0)
