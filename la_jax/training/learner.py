"""The trainable parameters and their optimizer, on one device or on several."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from la_jax.config import Config
from la_jax.model.composite import LocateAnything
from la_jax.ops.devices import Devices
from la_jax.ops.weights import Params
from la_jax.runtime.definition import Definition, program
from la_jax.runtime.programs import BATCH_AXIS
from la_jax.training.objective import Batch, summed_loss
from la_jax.training.parameters import Trainable, join
from la_jax.training.recipe import Recipe
from la_jax.training.sequence import NO_TARGET


class Gradient(NamedTuple):
    """Of the mean loss over one step's targets."""

    values: Trainable
    loss: float
    norm: float


class Learner:
    """Every device holds all the parameters, and takes its share of each batch."""

    def __init__(
        self,
        config: Config,
        frozen: Params,
        trainable: Trainable,
        optimizer_state: Any,
        recipe: Recipe,
        devices: Devices,
    ) -> None:
        self._definition = Definition.of(LocateAnything(config))
        self._recipe, self._first_device = recipe, devices[0]
        self._mesh = Mesh(np.array(devices), (BATCH_AXIS,)) if devices[1:] else None
        everywhere = NamedSharding(self._mesh, PartitionSpec()) if self._mesh else devices[0]
        self._frozen, self.trainable, self.optimizer_state = jax.device_put(
            (frozen, trainable, optimizer_state), everywhere
        )

    def gradient(self, micro_batches: Sequence[Batch]) -> Gradient:
        share = np.float32(
            1 / sum((batch.sequence.targets != NO_TARGET).sum() for batch in micro_batches)
        )
        total = None
        for batch in micro_batches:
            part = _gradient(
                self._definition, self._mesh, self._frozen, self.trainable, batch, share
            )
            # Waiting keeps the micro-batches from piling up, each with a gradient of its own.
            total = jax.block_until_ready(part if total is None else _add(total, part))
        assert total is not None
        loss, values = total
        return Gradient(values, float(loss), float(_norm(values)))

    def apply(self, gradient: Gradient, learning_rate: float) -> None:
        settings = learning_rate, self._recipe.weight_decay, self._recipe.clip_norm
        self.trainable, self.optimizer_state = _update(
            self.trainable, self.optimizer_state, gradient.values, *map(np.float32, settings)
        )

    def params(self) -> Params:
        """The whole model on one device. The next `apply` takes its arrays away."""
        return join(*jax.device_put((self._frozen, self.trainable), self._first_device))


def learning_rates(recipe: Recipe, steps: int) -> np.ndarray:
    """One for each step: a linear rise, then half a cosine. The zeros at both ends are left out."""
    rise = min(max(round(recipe.warmup * steps), 1), steps)
    schedule = optax.warmup_cosine_decay_schedule(0, recipe.learning_rate, rise, steps + 1)
    return np.asarray(jax.jit(schedule)(np.arange(1, steps + 1)))


def fresh_optimizer_state(trainable: Trainable) -> Any:
    shapes = jax.eval_shape(_optimizer(0, 0, 1).init, trainable)
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def _optimizer(learning_rate: Any, weight_decay: Any, clip_norm: Any) -> Any:
    matrices = partial(jax.tree.map, lambda leaf: leaf.ndim > 1)  # biases and norms don't decay
    return optax.chain(
        optax.clip_by_global_norm(clip_norm),
        optax.adamw(learning_rate, weight_decay=weight_decay, mask=matrices),
    )


@program(static=["mesh"])
def _gradient(
    model: LocateAnything,
    mesh: Mesh | None,
    frozen: Params,
    trainable: Trainable,
    batch: Batch,
    share: Array,
) -> tuple[Array, Trainable]:
    def on_one_device(frozen: Params, trainable: Trainable, batch: Batch, share: Array) -> Any:
        def loss(trainable: Trainable) -> Array:
            return share * summed_loss(model, join(frozen, trainable), batch)

        own = jax.value_and_grad(loss)(trainable)
        return own if mesh is None else jax.lax.psum(own, BATCH_AXIS)

    run = on_one_device
    if mesh is not None:
        shared, split = PartitionSpec(), PartitionSpec(BATCH_AXIS)
        specs = shared, shared, split, shared
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=shared, check_vma=False)
    return run(frozen, trainable, batch, share)


@jax.jit(donate_argnums=0)
def _add(total: Any, part: Any) -> Any:
    return jax.tree.map(jnp.add, total, part)


_norm = jax.jit(optax.tree.norm)


@jax.jit(donate_argnums=(0, 1))
def _update(
    trainable: Trainable, state: Any, gradient: Trainable, *settings: Array
) -> tuple[Trainable, Any]:
    updates, state = _optimizer(*settings).update(gradient, state, trainable)
    return optax.apply_updates(trainable, updates), state
