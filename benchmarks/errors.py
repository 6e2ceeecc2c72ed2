"""How arrays are compared, here and in the tests: as `la-jax check` does it."""

from la_jax.checking.arithmetic import relative_error

__all__ = ["relative_error"]
