"""Answers that decode together, each in an entry that the next one takes over."""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from la_jax.config import Options
from la_jax.decoding.loop import has_room
from la_jax.decoding.sampling import Sampling
from la_jax.decoding.state import STEP_SLOTS, State, Stop
from la_jax.runtime import buckets, programs
from la_jax.runtime.engine import Engine

Owner = TypeVar("Owner")
Watch = Callable[[State], None]

_CHUNK_SECONDS = 0.5  # the loop returns this often, so that Ctrl-C is heard
_MOST_STEPS = 512


class Batch(Generic[Owner]):
    """A batch of one holds a state without a batch axis, which compiles and runs faster.

    `watch` gets the state at the start and after every step, and must copy what it keeps.
    """

    def __init__(
        self, engine: Engine, options: Options, size: int, watch: Watch | None = None
    ) -> None:
        self.owners: dict[int, Owner] = {}  # by entry
        self._engine, self._size, self._watch = engine, size, watch
        self._method = engine.method(options)
        self._sampling = Sampling.of(options)
        self._state: State | None = None
        self._slots: dict[int, int] = {}  # that each entry needs
        self._steps = 8

    @property
    def free_entries(self) -> int:
        return self._size - len(self.owners)

    def add(self, owner: Owner, state: State) -> None:
        devices = len(self._engine.devices) if self._spread else 1
        in_turn = np.arange(self._size).reshape(devices, -1).T.ravel()
        entry = next(int(entry) for entry in in_turn if entry not in self.owners)
        self.owners[entry], self._slots[entry] = owner, state.slots
        if self._size == 1:
            self._state = state
            if self._watch:
                self._watch(state)
            return
        state = jax.device_put(state, self._placement(PartitionSpec()))
        if self._state is None:
            ended = jax.device_put(np.int32(Stop.END), state.stop.sharding)
            self._state = self._shared_out(programs.repeated(state.updated(stop=ended), self._size))
        slots = max(map(self._slots.__getitem__, self.owners))  # shrinks after a long answer
        batch = programs.put_entry(_resized(self._state, slots), entry, _resized(state, slots))
        self._state = self._shared_out(batch)

    def shrink(self) -> None:
        """Go on alone if only one answer is left: idle entries cost as much as busy ones."""
        if self._size > 1 and len(self.owners) == 1:
            (entry, owner), self._size = self.owners.popitem(), 1
            state = programs.take_entry(self._state, entry)
            self.add(owner, jax.device_put(state, self._placement()))

    def advance(self) -> list[tuple[Owner, State]]:
        """Take a chunk of steps. Give the finished answers, on the host and without caches."""
        assert self._state is not None
        began, engine = time.perf_counter(), self._engine
        if self._spread:
            mesh, params = engine.mesh, engine.params_on_mesh
        else:
            mesh, params = None, engine.params_on(self._state.length.device)
        steps_before, most = (
            np.array(self._state.steps),
            np.int32(1 if self._watch else self._steps),
        )
        self._state = state = programs.decode(
            engine.definition, params, self._method, mesh, self._sampling, self._state, most
        )
        if self._watch:
            self._watch(state)
        seen = jax.tree.map(np.array, state.updated(cache=()))  # copies: the next chunk donates
        step_seconds = (time.perf_counter() - began) / max((seen.steps - steps_before).max(), 1)
        self._steps = int(np.clip(_CHUNK_SECONDS / step_seconds, 1, _MOST_STEPS))

        entries = {entry: _entry(seen, entry) for entry in self.owners}
        for entry, at in entries.items():
            if at.running and at.length + STEP_SLOTS > self._slots[entry]:
                self._slots[entry] = buckets.cache_slots(int(at.length))
        if not has_room(seen):
            self._state = _resized(state, max(self._slots[entry] for entry in entries))
        return [(self.owners.pop(entry), at) for entry, at in entries.items() if not at.running]

    @property
    def _spread(self) -> bool:
        return self._size > 1 and len(self._engine.devices) > 1

    def _placement(self, spec: PartitionSpec | None = None) -> NamedSharding | jax.Device:
        if self._spread:
            return NamedSharding(self._engine.mesh, spec or PartitionSpec())
        return self._engine.everywhere or self._engine.devices[0]

    def _shared_out(self, batch: State) -> State:
        return jax.device_put(batch, self._placement(PartitionSpec(programs.BATCH_AXIS)))


def _resized(state: State, slots: int) -> State:
    if slots == state.slots:
        return state
    by_slot = {"cache": state.cache, "record": state.record, "guard": state.guard}
    return state.updated(**programs.with_slots(by_slot, slots, state.length.ndim))


def _entry(state: State, entry: int) -> State:
    return jax.tree.map(lambda field: field[entry], state) if state.length.ndim else state
