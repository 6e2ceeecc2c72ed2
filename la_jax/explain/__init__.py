"""Where the model looked, and what else went on inside it. Start from `Locator.explain`."""

from la_jax.explain.activations import LayerMatch, compare_layers, plot_comparison
from la_jax.explain.explanation import Explanation
from la_jax.explain.gaze import Gaze
from la_jax.explain.heads import HeadScore, without_heads
from la_jax.explain.steps import Step
from la_jax.explain.vision import VisionAttention

__all__ = [
    "Explanation",
    "Gaze",
    "HeadScore",
    "LayerMatch",
    "Step",
    "VisionAttention",
    "compare_layers",
    "plot_comparison",
    "without_heads",
]
