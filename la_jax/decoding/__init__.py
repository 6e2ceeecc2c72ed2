"""From a prompt in the cache to an answer, as pure functions that run inside one loop."""

from la_jax import edits
from la_jax.decoding import forcing, grammar, guard, loop, rules, sampling, state, steps

edits.watch(forcing, grammar, guard, loop, rules, sampling, state, steps)
