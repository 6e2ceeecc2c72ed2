"""One step of training: which parameters learn, their gradient, and the optimizer's update.

Arrays pass through the host one at a time, so that a sharded state is never whole anywhere.
"""

import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import PartitionSpec
from jaxtyping import Array

from la_jax.checkpoints import Checkpoint
from la_jax.checkpoints.containers import release
from la_jax.checkpoints.finetuned import LORA_A, LORA_B
from la_jax.checkpoints.names import EMBEDDING, HEAD
from la_jax.config import Config
from la_jax.errors import TrainingError
from la_jax.files import in_bytes
from la_jax.loading import place, widened_type
from la_jax.lora import Shapes, adapter_shapes, initial_adapters, with_lora
from la_jax.model.composite import LocateAnything
from la_jax.ops.devices import free_bytes
from la_jax.ops.weights import Params
from la_jax.runs.processes import Team
from la_jax.runtime import buckets
from la_jax.runtime.definition import Definition, Interceptor, program
from la_jax.runtime.edited import TRACED_WITH, changes_tower, digest_of, edits_of
from la_jax.training.checkpoints import Arrays, TrainingFolder
from la_jax.training.data import TrainingBatch, micro_batches
from la_jax.training.objective import Loss, summed_loss
from la_jax.training.recipe import Recipe
from la_jax.training.sequence import NO_TARGET
from la_jax.training.sharding import BY_EXAMPLE, Placement

_BYTES_PER_WEIGHT = 20  # five floats: itself, Adam's two, a micro-batch's gradient and the step's

# By parameter path. An adapter's halves have their weight's path and one more name.
Trainable = dict[str, Any]


CACHE_BYTES = 2 * 2**30  # 450 images of 448×448


class Gradient(NamedTuple):
    """Of the mean loss over one step's targets."""

    values: Trainable
    loss: float
    norm: float


@dataclass(frozen=True)
class Own:
    """The user's code that a run is made with."""

    model_class: type[LocateAnything] = LocateAnything
    interceptors: tuple[Interceptor, ...] = ()  # as a `Definition` orders them
    loss: Loss | None = None
    optimizer: Any = None

    def definition(self, config: Config) -> Definition:
        return Definition.of(self.model_class(config), self.interceptors)

    def digests(self, base: Checkpoint, recipe: Recipe) -> dict[str, str | None]:
        """For a run's identity. Each starts with the versions under which it can be compared."""
        edits = edits_of(self.definition(base.config), base)
        found = {"edits": edits and edits.program, "loss": None, "optimizer": None}
        if self.loss:
            logits = jax.ShapeDtypeStruct((2, base.config.language.vocab_size), np.float32)
            found["loss"] = digest_of(jax.jit(partial(self.loss)), logits, np.zeros(2, np.int32))
        if self.optimizer:
            trainable, state = state_shapes(trainable_shapes(base, recipe), self.optimizer)
            step = jax.jit(partial(_updated, self.optimizer))
            found["optimizer"] = digest_of(step, trainable, state, trainable)
        versions = f"{TRACED_WITH}, optax {optax.__version__}"
        return {name: digest and f"{versions}: {digest}" for name, digest in found.items()}


class TrainingState:
    """All that changes as a run goes on. It starts as the base, or as that step of `folder`."""

    def __init__(
        self,
        base: Checkpoint,
        config: Config,
        recipe: Recipe,
        placement: Placement,
        folder: TrainingFolder | None = None,
        step: int = 0,
        own: Own = Own(),
    ) -> None:
        self.placement, self.step, self.position = placement, step, 0
        self._config, self._recipe = config, recipe
        self.own, self._definition = own, own.definition(config)
        # New objects, or a program would be kept for a function that now reads other values.
        self._loss = own.loss and partial(own.loss)
        self._own_update = own.optimizer and jax.jit(
            partial(_updated, own.optimizer), donate_argnums=(0, 1)
        )
        shapes, put = trainable_shapes(base, recipe), placement.put
        _check_memory(shapes, placement)
        trainable, optimizer = state_shapes(shapes, own.optimizer)
        if folder and step:
            expected = _named(optimizer, 0)
            self.trainable, rest = folder.load(step, trainable, expected, put)
            self.trainable = {path: x if x.ndim else put(x) for path, x in self.trainable.items()}
            *leaves, position = (rest[path] for path in expected)
            leaves = [leaf if leaf.ndim else put(leaf) for leaf in leaves]
            self.optimizer = jax.tree.unflatten(jax.tree.structure(optimizer), leaves)
            self.position = int(position)
        else:
            self.trainable = {path: put(x) for path, x in initial_values(base, shapes, recipe.seed)}
            self.optimizer = jax.tree.map(lambda x: put(np.zeros(x.shape, x.dtype)), optimizer)
            if own.optimizer:  # its state need not start as zeros
                layout = jax.tree.map(lambda x: x.sharding, self.optimizer)
                self.optimizer = jax.jit(own.optimizer.init, out_shardings=layout)(self.trainable)
        self._frozen = placed_frozen_part(base, config, shapes, placement)
        self._tower = None
        whole = jax.eval_shape(join, self._frozen, self.trainable)
        self._changes_tower = changes_tower(self._definition, whole)
        tower_learns = any(path.startswith("vision/") for path in shapes)
        if not (tower_learns or placement.is_sharded or self._changes_tower):
            self._tower = FrozenTower(self._definition, self._frozen["vision"], placement)

    def gradient(
        self, examples: list[TrainingBatch], team: Team, micro_batch_size: int | None = None
    ) -> Gradient:
        """Over the examples of all processes, of which these are this one's."""
        targets = sum(int((each.sequence.targets != NO_TARGET).sum()) for each in examples)
        share, devices = np.float32(1 / sum(team.gather(targets))), len(self.placement.own_devices)
        examples = self._tower.encoded(examples) if self._tower else examples
        fixed = self.placement, bool(self._tower), self._loss, self._frozen, self.trainable
        groups = [examples]
        if self._changes_tower and team.count == 1:  # without padding, each size goes alone
            sizes = sorted({len(each.patches) for each in examples})
            groups = [[each for each in examples if len(each.patches) == size] for size in sizes]
        how = self._config, devices, micro_batch_size, team.largest, not self._changes_tower
        total = None
        for own in (batch for group in groups for batch in micro_batches(group, *how)):
            batch = jax.tree.map(self.placement.put_examples, own)
            part = step_gradient(self._definition, *fixed, batch, share)
            # Waiting keeps the micro-batches from piling up, each with a gradient of its own.
            total = jax.block_until_ready(part if total is None else _add(total, part))
            del part
        assert total is not None
        loss, values = total
        return Gradient(values, float(loss), float(_norm(values)))

    def advance(self, gradient: Gradient, learning_rate: float, position: int) -> None:
        settings = learning_rate, self._recipe.weight_decay, self._recipe.clip_norm
        inputs = self.trainable, self.optimizer, gradient.values
        self.trainable, self.optimizer = (
            self._own_update(*inputs)
            if self._own_update
            else update(*inputs, *map(np.float32, settings))
        )
        self.step, self.position = self.step + 1, position

    def is_finite(self) -> bool:
        return all(jnp.isfinite(array).all() for array in self.trainable.values())

    def params(self) -> Params:
        """The whole model on this process's devices. The next `advance` takes its arrays away."""

        def own(path: str, array: Array) -> Array:
            dtype = widened_type(self._config, path) if array.ndim == 2 else array.dtype
            return self.placement.in_this_process(array, dtype)

        frozen, trainable = (
            {path: jax.tree.map(partial(own, path), flat[path]) for path in sorted(flat)}
            for flat in (flatten_dict(self._frozen, sep="/"), self.trainable)
        )
        return join(unflatten_dict(frozen, sep="/"), trainable)

    def weights(self) -> Arrays:
        return self._for_saving(self.trainable)

    def rest(self) -> Arrays:
        """What resuming needs beside the weights."""
        return self._for_saving(_named(self.optimizer, self.position))

    def _for_saving(self, arrays: Arrays) -> Arrays:
        return arrays if self.placement.is_sharded else jax.device_get(arrays)


@program(static=["placement", "has_features", "of_tokens"])
def step_gradient(
    model: LocateAnything,
    placement: Placement,
    has_features: bool,
    of_tokens: Loss | None,
    frozen: Params,
    trainable: Trainable,
    batch: TrainingBatch,
    share: Array,
) -> tuple[Array, Trainable]:
    def of_batch(frozen: Params, trainable: Trainable, batch: TrainingBatch, share: Array) -> Any:
        def loss(trainable: Trainable) -> Array:
            return share * summed_loss(
                model, join(frozen, trainable), batch, has_features, of_tokens
            )

        return jax.value_and_grad(loss)(trainable)

    inputs = frozen, trainable, batch, share
    if len(placement.devices) == 1:
        return of_batch(*inputs)
    if placement.is_sharded:
        found = of_batch(*inputs)
        layout = jax.tree.map(lambda array: placement.sharding(array.shape), found)
        return jax.lax.with_sharding_constraint(found, layout)
    # Each device has all the weights, and runs its own examples through the fastest kernels.
    return jax.shard_map(
        lambda *own: jax.lax.psum(of_batch(*own), placement.mesh.axis_names),
        mesh=placement.mesh,
        in_specs=(PartitionSpec(), PartitionSpec(), BY_EXAMPLE, PartitionSpec()),
        out_specs=PartitionSpec(),
        check_vma=False,
    )(*inputs)


@jax.jit(donate_argnums=0)
def _add(total: Any, part: Any) -> Any:
    return jax.tree.map(jnp.add, total, part)


_norm = jax.jit(optax.tree.norm)


@jax.jit(donate_argnums=(0, 1))
def update(
    trainable: Trainable, state: Any, gradient: Trainable, *settings: Array
) -> tuple[Trainable, Any]:
    return _updated(_optimizer(*settings), trainable, state, gradient)


def _updated(optimizer: Any, trainable: Trainable, state: Any, gradient: Trainable) -> Any:
    updates, state = optimizer.update(gradient, state, trainable)
    return optax.apply_updates(trainable, updates), state


def state_shapes(shapes: Shapes, optimizer: Any = None) -> tuple[Trainable, Any]:
    """Of the trainable parameters, and of the optimizer's state. That of ours starts as zeros."""
    trainable = {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in shapes.items()}
    return trainable, jax.eval_shape((optimizer or _optimizer(0, 0, 1)).init, trainable)


def _optimizer(learning_rate: Any, weight_decay: Any, clip_norm: Any) -> Any:
    matrices = partial(jax.tree.map, lambda leaf: leaf.ndim > 1)  # biases and norms don't decay
    return optax.chain(
        optax.clip_by_global_norm(clip_norm),
        optax.adamw(learning_rate, weight_decay=weight_decay, mask=matrices),
    )


def _named(optimizer: Any, position: int) -> Arrays:
    """The optimizer's leaves, and then the position in the data."""
    named = {
        "optimizer/" + jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(optimizer)
    }
    return named | {"position": np.array(position, np.int64)}


def _check_memory(shapes: Shapes, placement: Placement) -> None:
    """The system would kill the process without a word."""
    devices = placement.own_devices
    room = free_bytes(devices[0])
    if devices[0].platform == "cpu" and hasattr(os, "sysconf"):
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // len(devices)
    needed = sum(map(placement.numbers_on_a_device, shapes.values())) * _BYTES_PER_WEIGHT
    if 0 < room < needed:
        raise TrainingError(
            f"Training {sum(map(math.prod, shapes.values())):,} weights takes over "
            f"{in_bytes(needed)}, and the device has {in_bytes(room)}: use the method lora, "
            "with a lower --rank if need be, or --shard over more devices."
        )


def trainable_shapes(base: Checkpoint, recipe: Recipe) -> Shapes:
    tied = base.tensors[HEAD] is base.tensors[EMBEDDING]
    whole, own = {path: tensor.shape for path, tensor in base.tensors.items()}, base.own_paths()
    if recipe.method == "full":
        return {path: shape for path, shape in whole.items() if not (tied and path == HEAD)}
    shapes = {p: shape for p, shape in whole.items() if p.startswith("projector/") or p in own}
    rest = {path: shape for path, shape in whole.items() if path not in shapes}
    return (
        adapter_shapes(rest, recipe.rank * (recipe.method == "lora"), recipe.vision_rank) | shapes
    )


def initial_values(base: Checkpoint, shapes: Shapes, seed: int) -> Iterator[tuple[str, np.ndarray]]:
    """Values with which the model is still the base."""
    yield from initial_adapters(shapes, seed)
    yield from ((path, _merged(base, path)) for path in sorted(shapes) if path in base.tensors)


def _merged(base: Checkpoint, path: str) -> np.ndarray:
    """A copy, because steps overwrite it and the file may be mapped."""
    values = np.array(base.tensors[path].values())
    release(base.tensors[path].data)
    if path in base.adapters:
        a, b = base.adapters[path]
        values += b @ a
    return values


def placed_frozen_part(
    base: Checkpoint, config: Config, shapes: Shapes, placement: Placement
) -> Params:
    if not placement.is_sharded:
        frozen = frozen_part(place(base, config, placement.own_devices[0]), shapes)
        return jax.tree.map(placement.put, frozen)

    def widened(path: str) -> Any:  # packed bytes have no axes to cut along
        values = _merged(base, path)
        dtype = widened_type(config, path) if values.ndim == 2 else values.dtype
        return placement.put(values.astype(dtype, copy=False))

    placed = base.tensors.keys() - ({HEAD} if base.is_tied() else set())
    paths = unflatten_dict({path: path for path in placed}, sep="/")
    return jax.tree.map(widened, frozen_part(paths, shapes))


def frozen_part(params: Params, shapes: Shapes) -> Params:
    """`params` without what is trained whole. A head goes with its embedding."""
    replaced = {*shapes, HEAD} if EMBEDDING in shapes else shapes.keys()
    flat = flatten_dict(params, sep="/")
    return unflatten_dict({path: flat[path] for path in flat.keys() - replaced}, sep="/")


def join(frozen: Params, trainable: Trainable) -> Params:
    """The model's parameters."""
    flat = flatten_dict(frozen, sep="/")
    flat |= {path: v for path, v in trainable.items() if not path.endswith((LORA_A, LORA_B))}
    adapters = {path: values for path, values in trainable.items() if path not in flat}
    return with_lora(unflatten_dict(flat, sep="/"), adapters)


class FrozenTower:
    """A tower that does not learn gives the same features in every epoch, so they are kept.

    Each image is encoded alone, so its features are the same whether they were kept or not.
    The first images stay. With a shuffled order, replacing them would bring no more hits.
    """

    def __init__(self, definition: Definition, tower: Params, placement: Placement) -> None:
        self._definition = definition
        self._copies = [
            jax.tree.map(methodcaller("addressable_data", device), tower)
            for device in range(len(placement.own_devices))
        ]
        self._kept: dict[bytes, np.ndarray] = {}
        self._room = CACHE_BYTES

    def encoded(self, examples: Sequence[TrainingBatch]) -> list[TrainingBatch]:
        """The examples with the tower's features in place of their patches."""
        images = [[(_key(*image), image) for image in _images(each)] for each in examples]
        new = {key: image for each in images for key, image in each if key not in self._kept}
        # All are started before any is waited for, so that the devices work at once.
        started = [self._start(turn, *image) for turn, image in enumerate(new.values())]
        found = {}
        for (key, (patches, _)), padded in zip(new.items(), started, strict=True):
            found[key] = features = np.array(np.asarray(padded)[: len(patches)])
            if features.nbytes <= self._room:
                self._kept[key], self._room = features, self._room - features.nbytes
        return [
            _with_features(example, [found.get(key, self._kept.get(key)) for key, _ in own])
            for example, own in zip(examples, images, strict=True)
        ]

    def _start(self, turn: int, patches: np.ndarray, grid: np.ndarray) -> jax.Array:
        count = buckets.patches(len(patches), self._definition.model.config.vision.merge_size**2)
        params = self._copies[turn % len(self._copies)]
        return _features(self._definition, params, buckets.padded(patches, count), grid)


def _images(example: TrainingBatch) -> list[tuple[np.ndarray, np.ndarray]]:
    further = zip(*example.further[:2], strict=True) if example.further else ()
    return [(x[: grid.prod()], grid) for x, grid in [(example.patches, example.grid), *further]]


def _key(patches: np.ndarray, grid: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(patches).data).digest() + grid.tobytes()


def _with_features(example: TrainingBatch, features: list) -> TrainingBatch:
    if further := example.further:
        padded = [buckets.padded(each, further.patches.shape[1]) for each in features[1:]]
        further = further._replace(patches=np.stack(padded))
    return example._replace(patches=features[0], further=further)


@program()
def _features(model: LocateAnything, tower: Params, patches: Array, grid: Array) -> Array:
    return model.bind({"params": {"vision": tower}}).vision(patches, grid)
