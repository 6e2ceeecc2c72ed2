"""The loss: cross-entropy on the answer's tokens and on its blocks, in one forward pass."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from la_jax.model.composite import ImageTokens, LocateAnything
from la_jax.model.qwen2 import Hidden
from la_jax.ops.recomputing import recomputing_layers
from la_jax.ops.weights import Params
from la_jax.training.data import TrainingBatch
from la_jax.training.sequence import NO_TARGET

_LOGIT_TOKENS = 128  # at a time; for the real vocabulary that is 78 MB


def summed_loss(
    model: LocateAnything, params: Params, batch: TrainingBatch, has_features: bool = False
) -> Float[Array, ""]:
    """The sum over all targets, so that the parts of a batch add up however it is split.

    With `has_features`, the batch holds what the tower gives for its patches.
    """

    def encode(image: tuple[Array, Array]) -> ImageTokens:
        bound = model.bind({"params": params})
        return bound.projector(*image) if has_features else bound.encode_image(*image)

    def read(patches: Array, grid: Array, sequence: Any, further: Any) -> Hidden:
        bound, tokens = model.bind({"params": params}), encode((patches, grid))
        if further is not None:
            others = lax.map(encode, (further.patches, further.grids))
            image, cell = further.sources.T
            index = jnp.where(image == 0, 0, len(tokens) + (image - 1) * others.shape[1]) + cell
            tokens = jnp.concatenate([tokens, others.reshape(-1, others.shape[2])])[index]
        x = bound.embed(sequence.token_ids, tokens)
        return bound.language(x, None, 0, sequence.positions, sequence.mask)[0]

    with recomputing_layers():
        hidden = jax.vmap(read)(*jax.tree.map(jnp.asarray, batch))
    targets = jnp.ravel(batch.sequence.targets)
    return _cross_entropy(model, params, hidden.reshape(len(targets), -1), targets)


def _cross_entropy(
    model: LocateAnything, params: Params, hidden: Hidden, targets: Int[Array, " tokens"]
) -> Float[Array, ""]:
    """Most tokens are the image's, and have no target. Those that have are moved to the front, and
    logits are made a chunk at a time, for the chunks that hold any."""
    tokens = len(targets)
    padded = -(-tokens // _LOGIT_TOKENS) * _LOGIT_TOKENS
    (order,) = jnp.nonzero(targets != NO_TARGET, size=padded, fill_value=tokens)
    order = order.reshape(-1, _LOGIT_TOKENS)
    hidden = jnp.take(hidden, order, axis=0, fill_value=0)
    targets = jnp.take(targets, order, fill_value=NO_TARGET)

    def loss(hidden: Hidden, targets: Array) -> Array:
        logits = model.bind({"params": params}).language.logits(hidden)
        each = optax.softmax_cross_entropy_with_integer_labels(logits, targets.clip(0))
        return each.sum(where=targets != NO_TARGET)

    @jax.checkpoint
    def loss_if_any(chunk: tuple[Hidden, Array]) -> Array:
        return lax.cond(chunk[1][0] != NO_TARGET, loss, lambda *_: jnp.zeros(()), *chunk)

    return lax.map(loss_if_any, (hidden, targets)).sum()
