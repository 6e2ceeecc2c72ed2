import jax
import numpy as np
import pytest

from benchmarks.errors import relative_error
from la_jax.explain import VisionAttention, vision
from la_jax.explain.capture import Computed


@pytest.fixture(scope="module")
def dense(explanation):
    """(layers, heads, patches, patches), which the library itself never forms."""
    seen = explanation.vision
    return np.stack([seen.maps(patch).reshape(2, 4, -1) for patch in np.ndindex(seen.grid)], axis=2)


def test_rollout_is_the_product_of_the_layers(explanation, dense):
    first, second = (dense.mean(axis=1) + np.eye(8 * 14)) / 2
    expected = (second @ first)[3 * 14 + 9].reshape(8, 14)
    assert relative_error(explanation.vision.rollout((3, 9)), expected) < 1e-5


def test_mean_distance_is_in_patches(explanation, dense):
    places = np.array(list(np.ndindex(8, 14)))
    apart = np.linalg.norm(places[:, None] - places, axis=-1)
    expected = (dense * apart).sum(axis=-1).mean(axis=-1)
    assert relative_error(explanation.vision.distances(), expected) < 1e-5


def test_heatmaps_choose_or_average_layers_and_heads(explanation, dense):
    row, heatmap = dense[:, :, 14 + 2].reshape(2, 4, 8, 14), explanation.vision.heatmap
    assert np.array_equal(heatmap((1, 2), 1, 3), row[1, 3])
    assert relative_error(heatmap((1, 2), layer=0), row[0].mean(axis=0)) < 1e-6
    assert relative_error(heatmap((1, 2), head=2), row[:, 2].mean(axis=0)) < 1e-6


def test_pixels_and_patches_correspond(explanation):
    assert explanation.vision.patch_at(30, 100) == (7, 2)
    assert explanation.vision.patch_at(196, 112) == (7, 13)
    assert explanation.vision.place_of((7, 2)).tolist() == [28, 98, 42, 112]


def test_a_large_image_keeps_some_layers_and_gets_the_same_maps(explanation, monkeypatch):
    whole = explanation.vision
    rollout, maps = whole.rollout((4, 4)), whole.maps((4, 4))
    assert len(whole._kept) == 2
    monkeypatch.setattr(vision, "_KEPT_BYTES", 1)
    piecewise = VisionAttention(whole._tower)
    assert relative_error(piecewise.rollout((4, 4)), rollout) < 1e-6
    assert len(piecewise._kept) == 1
    assert relative_error(piecewise.maps((4, 4)), maps) < 1e-6


def test_4096_patches_never_take_a_patches_by_patches_array(tuned_locator):
    patches, jitted = 4096, tuned_locator._engine.definition.jitted
    heads = jax.ShapeDtypeStruct((patches, 16, 72), np.float32)
    weights = Computed(heads, heads, np.int32(patches), True, "native")
    for program, *rest in (
        (vision._from_patch, 0),
        (vision._drawn_from, patches, np.zeros(patches, np.float32)),
        (vision._mean_distance, np.array([64, 64])),
    ):
        memory = jitted(program).lower(weights, *rest).compile().memory_analysis()
        all_heads = 16 * patches**2 * 4
        assert memory.temp_size_in_bytes + memory.output_size_in_bytes < all_heads / 8
