"""Experiments on one box of an answer, made from hooks, image tokens and scores.

Each takes a `Locator` first, and gives an object with arrays and a `plot()`.
"""

from la_jax.analysis.gathering import gather_activations
from la_jax.analysis.heads import rank_heads
from la_jax.analysis.lens import coordinate_lens, image_lens
from la_jax.analysis.maps import deletion_curves, gradient_map, occlusion_map
from la_jax.analysis.sweeps import knock_out_attention, patch_activations

__all__ = [
    "coordinate_lens",
    "deletion_curves",
    "gather_activations",
    "gradient_map",
    "image_lens",
    "knock_out_attention",
    "occlusion_map",
    "patch_activations",
    "rank_heads",
]
