"""One reader per checkpoint layout, all giving the same `Checkpoint`. NumPy only."""

from la_jax.checkpoints.checkpoint import Checkpoint
from la_jax.checkpoints.layouts import open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
