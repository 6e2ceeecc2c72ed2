"""Fine-tuning with the official block objective. Importing this loads no JAX."""

from la_jax.data.read import read_training_set
from la_jax.data.shapes import draw_shapes
from la_jax.training.checkpoints import read_log
from la_jax.training.recipe import Recipe
from la_jax.training.start import train

__all__ = ["Recipe", "draw_shapes", "read_log", "read_training_set", "train"]
