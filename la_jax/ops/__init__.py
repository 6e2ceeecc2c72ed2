"""The two heavy operations, and the only code that knows how weights are stored.

Axis names in the shape annotations, here and in `model/`:

    rows      tokens or patches going through a layer     slots     places in the key/value cache
    width     channels of the residual stream             heads     query heads
    inputs    channels into a matmul                      kv_heads  key/value heads
    outputs   channels out of it                          size      channels of one head
"""
