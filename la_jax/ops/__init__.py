"""The heavy operations on each back end, and the only code that knows how weights are stored.

Axis names in the shape annotations, here and in `model/`:

    tokens    the sequence that goes through a layer      slots     places in the key/value cache
    patches   the same, in the vision tower               heads     query heads
    width     channels of the residual stream             kv_heads  key/value heads
    inputs    channels into a matmul                      size      channels of one head
    outputs   channels out of a matmul                    pixels    the values of one patch
"""

from la_jax import edits
from la_jax.ops import api as api
from la_jax.ops import bicubic as bicubic

edits.watch(__name__)
