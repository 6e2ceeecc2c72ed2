"""The Flax modules. They see one image and one sequence; `jax.vmap` makes batches.

Start from `composite.py`. `ops/__init__.py` has the legend of the axis names.
"""

import jax

from la_jax import edits
from la_jax.model import dropping as dropping  # and with it, the rest

edits.watch(__name__, jax.nn, jax.numpy, jax.lax)
