"""Writing a checkpoint in another layout, and describing one."""

from la_jax.conversion.describing import describe
from la_jax.conversion.writing import convert

__all__ = ["convert", "describe"]
