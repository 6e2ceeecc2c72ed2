"""From a prompt in the cache to an answer, as pure functions that run inside one loop."""

from la_jax import edits
from la_jax.decoding import forcing as forcing  # and with it, all that a step uses

edits.watch(__name__)
