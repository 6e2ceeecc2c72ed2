"""The loss: cross-entropy on the answer's tokens and on its blocks, in one pass."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from la_jax.config import Config
from la_jax.model.composite import LocateAnything
from la_jax.model.qwen2 import Hidden
from la_jax.ops.weights import Params
from la_jax.training.sequence import NO_TARGET, Rows

_LOGIT_ROWS = 128  # at a time; for the real vocabulary that is 78 MB


class Batch(NamedTuple):
    patches: Float[np.ndarray, "*batch patches pixels"]
    grid: Int[np.ndarray, "*batch 2"]
    rows: Rows


def summed_loss(config: Config, params: Params, batch: Batch) -> Float[Array, ""]:
    """The sum over all targets, so that the parts of a batch add up however it is split."""

    def read(patches: Array, grid: Array, rows: Any) -> Hidden:
        model = LocateAnything(config).bind({"params": params})
        x = model.embed(rows.token_ids, model.see(patches, grid))
        return model.language(x, positions=rows.positions, visible=rows.visible)[0]

    hidden = jax.vmap(read)(*jax.tree.map(jnp.asarray, batch))
    targets = jnp.ravel(batch.rows.targets)
    return _cross_entropy(config, params, hidden.reshape(len(targets), -1), targets)


def _cross_entropy(
    config: Config, params: Params, hidden: Hidden, targets: Int[Array, " rows"]
) -> Float[Array, ""]:
    """Most rows are the picture's, and have no target. Those that have are moved to the front, and
    logits are made a chunk at a time, for the chunks that hold any."""
    rows = len(targets)
    padded = -(-rows // _LOGIT_ROWS) * _LOGIT_ROWS
    (order,) = jnp.nonzero(targets != NO_TARGET, size=padded, fill_value=rows)
    order = order.reshape(-1, _LOGIT_ROWS)
    hidden = jnp.take(hidden, order, axis=0, fill_value=0)
    targets = jnp.take(targets, order, fill_value=NO_TARGET)

    def loss(hidden: Hidden, targets: Array) -> Array:
        logits = LocateAnything(config).bind({"params": params}).language.logits(hidden)
        each = optax.softmax_cross_entropy_with_integer_labels(logits, targets.clip(0))
        return each.sum(where=targets != NO_TARGET)

    @jax.checkpoint
    def loss_if_any(chunk: tuple[Hidden, Array]) -> Array:
        return lax.cond(chunk[1][0] != NO_TARGET, loss, lambda *_: jnp.zeros(()), *chunk)

    return lax.map(loss_if_any, (hidden, targets)).sum()
