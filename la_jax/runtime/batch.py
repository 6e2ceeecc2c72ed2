"""Answers that decode together, each in an entry that the next one takes over; and how many fit."""

import math
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Generic, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from la_jax.config import Config, Options, check_count
from la_jax.decoding.loop import has_fallen_back
from la_jax.decoding.sampling import Sampling
from la_jax.decoding.state import STEP_SLOTS, Method, State, Stop
from la_jax.model.qwen2 import empty_cache
from la_jax.ops.devices import Devices
from la_jax.runtime import buckets, programs
from la_jax.runtime.engine import Engine

Owner = TypeVar("Owner")

_CHUNK_SECONDS = 0.1  # the loop returns this often, so that Ctrl-C and new requests are heard
_MOST_STEPS = 512
_BATCH_PER_DEVICE = {"cpu": 4}
_BATCH_PER_CARD = 16
_TILE_BYTES = 2**29  # for the tiles of decoded weights and of attention's scores
_LOGIT_COPIES = 4  # that sampling makes


class Batch(Generic[Owner]):
    """A batch of one holds a state without a batch axis, which compiles and runs faster."""

    def __init__(self, engine: Engine, method: Method) -> None:
        self.owners: dict[int, Owner] = {}  # by entry
        self.size = 1
        self.state: State | None = None
        self._engine, self._method = engine, method
        self._options: dict[int, Options] = {}
        self._slots: dict[int, int] = {}  # that each entry needs
        self._steps = 1

    def make_room(self, count: int, limit: int, more_may_come: bool) -> None:
        """For this many answers. Idle entries cost as much as busy ones, but each size compiles."""
        if count <= self.size <= limit and (count > 1 or more_may_come):
            return
        devices = len(self._engine.devices)
        size = 1 if count == 1 else min(buckets.answers(-(-count // devices)) * devices, limit)
        if size != self.size:
            kept = [(o, self._take(at), self._options[at]) for at, o in self.owners.items()]
            before, self.owners, self.size, self.state = self.owners, {}, size, None
            try:
                for owner, state, options in kept:
                    self.add(owner, jax.device_put(state, self._placement()), options)
            except Exception:  # so that the scheduler knows whose answers it must start again
                self.owners = before
                raise

    def add(self, owner: Owner, state: State, options: Options) -> None:
        devices = len(self._engine.devices) if self._spread else 1
        in_turn = np.arange(self.size).reshape(devices, -1).T.ravel()
        entry = next(int(entry) for entry in in_turn if entry not in self.owners)
        self.owners[entry], self._options[entry], self._slots[entry] = owner, options, state.slots
        if self.size == 1:
            self.state = state
            return
        state = jax.device_put(state, self._placement())
        if self.state is None:
            ended = jax.device_put(np.int32(Stop.END), state.stop.sharding)
            self.state = self._shared_out(programs.repeated(state.updated(stop=ended), self.size))
        slots = max(map(self._slots.__getitem__, self.owners))  # shrinks after a long answer
        batch = programs.put_entry(_resized(self.state, slots), entry, _resized(state, slots))
        self.state = self._shared_out(batch)

    def drop(self, is_unwanted: Callable[[Owner], bool]) -> None:
        """End these answers where they stand."""
        if entries := [entry for entry, owner in self.owners.items() if is_unwanted(owner)]:
            self.owners = {at: owner for at, owner in self.owners.items() if at not in entries}
            if not self.owners:
                self.state = None
            elif self.state is not None:
                stop = np.array(self.state.stop)
                stop[entries] = Stop.END
                self.state = self.state.updated(stop=jax.device_put(stop, self.state.stop.sharding))

    def advance(self, by_steps: bool = False) -> list[tuple[Owner, State]]:
        """Take a chunk of steps, or one. Give each answer's state, on the host and with no cache.

        Those that have finished leave the batch.
        """
        assert self.state is not None
        began, engine = time.perf_counter(), self._engine
        before = jax.tree.map(np.array, self.state.updated(cache=(), record=(), guard=None))
        if self._spread:
            mesh, params = engine.mesh, engine.params_on_mesh
        else:
            mesh, params = None, engine.params_on(self.state.length.device)
        fell_back, steps = (
            has_fallen_back(self._method.mode, before),
            1 if by_steps else self._steps,
        )
        arguments = fell_back, self._sampling(), self.state, engine.at_most(steps)
        self.state = programs.decode(engine.definition, params, self._method, mesh, *arguments)
        seen = jax.tree.map(np.array, self.state.updated(cache=(), guard=None))  # copies
        step_seconds = (time.perf_counter() - began) / max((seen.steps - before.steps).max(), 1)
        self._steps = int(np.clip(_CHUNK_SECONDS / step_seconds, 1, _MOST_STEPS))

        states = {entry: _entry(seen, entry) for entry in self.owners}
        found = [(self.owners[entry], state) for entry, state in states.items()]
        for entry, state in states.items():
            if not state.running:
                del self.owners[entry]
            elif state.length + STEP_SLOTS > self._slots[entry]:
                self._slots[entry] = buckets.cache_slots(int(state.length))
        if (slots := max(map(self._slots.__getitem__, self.owners), default=0)) > seen.slots:
            self.state = _resized(self.state, slots)
        return found

    def _sampling(self) -> Sampling:
        """An idle entry has every filter off, so that it makes no other pay for one."""
        each = (self._options[at] if at in self.owners else Options() for at in range(self.size))
        first, *others = map(Sampling.of, each)
        return jax.tree.map(lambda *values: np.array(values), first, *others) if others else first

    def _take(self, entry: int) -> State:
        assert self.state is not None
        state = programs.take_entry(self.state, entry) if self.size > 1 else self.state
        return _resized(state, self._slots[entry])

    @property
    def _spread(self) -> bool:
        return self.size > 1 and len(self._engine.devices) > 1

    def _placement(self, *axes: str) -> NamedSharding | jax.Device:
        if self._spread:
            return NamedSharding(self._engine.mesh, PartitionSpec(*axes))
        return self._engine.everywhere or self._engine.devices[0]

    def _shared_out(self, batch: State) -> State:
        return jax.device_put(batch, self._placement(programs.BATCH_AXIS))


def batch_size_for(devices: Devices, wanted: int | None) -> int:
    """One, or the same number for each device."""
    if wanted is None:
        return len(devices) * _BATCH_PER_DEVICE.get(devices[0].platform, _BATCH_PER_CARD)
    check_count("batch_size", wanted)
    return 1 if wanted == 1 else -(-int(wanted) // len(devices)) * len(devices)


def size_that_fits(config: Config, slots: int, free: int) -> int:
    """For one device, which may be 0. `benchmarks.compile` holds it against the compilers."""
    vision, language, cache = config.vision, config.language, cache_bytes(config, slots)
    # While the batch waits, the next image is encoded, into a scene and then a cache of its own.
    tower = vision.merge_size**2 * (2 * vision.mlp_width + 2 * vision.width)
    joining = 4 * slots * max(tower, 3 * language.mlp_width) + _TILE_BYTES + 2 * cache
    # A batch is copied when its cache changes size, and a scene waits for a second question.
    each = 3 * cache + 4 * _LOGIT_COPIES * STEP_SLOTS * language.vocab_size
    sizes = map(buckets.answers, range(1, _BATCH_PER_CARD + 1))
    return max((size for size in sizes if joining + size * each <= free), default=0)


@lru_cache(maxsize=64)
def cache_bytes(config: Config, slots: int) -> int:
    shapes = jax.tree.leaves(jax.eval_shape(lambda: empty_cache(config.language, slots)))
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in shapes)


def _resized(state: State, slots: int) -> State:
    if slots == state.slots:
        return state
    by_slot = {"cache": state.cache, "record": state.record, "guard": state.guard}
    return state.updated(**programs.with_slots(by_slot, slots, state.length.ndim))


def _entry(state: State, entry: int) -> State:
    return jax.tree.map(lambda field: field[entry], state) if state.length.ndim else state
