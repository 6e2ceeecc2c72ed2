"""The loss: cross-entropy on the answer's tokens and on its blocks, in one forward pass."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from la_jax.errors import OptionError
from la_jax.model.composite import ImageTokens, LocateAnything, encoded
from la_jax.model.qwen2 import Hidden
from la_jax.ops.hook_points import reading
from la_jax.ops.recomputing import recomputing_layers
from la_jax.ops.weights import Params
from la_jax.training.data import TrainingBatch
from la_jax.training.sequence import NO_TARGET

Loss = Callable[[Float[Array, "tokens vocabulary"], Int[Array, " tokens"]], Array]  # for each token

_LOGIT_TOKENS = 128  # at a time; for the real vocabulary that is 78 MB


def summed_loss(
    model: LocateAnything,
    params: Params,
    batch: TrainingBatch,
    has_features: bool = False,
    loss: Loss | None = None,
) -> Float[Array, ""]:
    """The sum over all targets, so that the parts of a batch add up however it is split.

    With `has_features`, the batch holds what the tower gives for its patches.
    """

    def encode(image: tuple[Array, Array]) -> ImageTokens:
        bound = model.bind({"params": params})
        return bound.projector(*image) if has_features else encoded(bound, *image)

    def read(patches: Array, grid: Array, sequence: Any, further: Any) -> Hidden:
        bound, tokens = model.bind({"params": params}), encode((patches, grid))
        if further is not None:
            others = lax.map(encode, (further.patches, further.grids))
            image, cell = further.sources.T
            index = jnp.where(image == 0, 0, len(tokens) + (image - 1) * others.shape[1]) + cell
            tokens = jnp.concatenate([tokens, others.reshape(-1, others.shape[2])])[index]
        x = bound.embed(sequence.token_ids, tokens)
        with reading(sequence.token_ids, (sequence.targets != NO_TARGET).argmax() + 1):
            return bound.language(x, None, 0, sequence.positions, sequence.mask)[0]

    with recomputing_layers():
        hidden = jax.vmap(read)(*jax.tree.map(jnp.asarray, batch))
    targets = jnp.ravel(batch.sequence.targets)
    loss = loss or optax.softmax_cross_entropy_with_integer_labels
    return _over_targets(model, params, hidden.reshape(len(targets), -1), targets, loss)


def _over_targets(
    model: LocateAnything, params: Params, hidden: Hidden, targets: Array, of_tokens: Loss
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
        if jnp.shape(each := of_tokens(logits, targets.clip(0))) != targets.shape:
            raise OptionError("The loss must give a number for each token: leave out its mean.")
        return each.sum(where=targets != NO_TARGET)

    @jax.checkpoint
    def loss_if_any(chunk: tuple[Hidden, Array]) -> Array:
        return lax.cond(chunk[1][0] != NO_TARGET, loss, lambda *_: jnp.zeros(()), *chunk)

    return lax.map(loss_if_any, (hidden, targets)).sum()
