"""Answers that decode together, each in a row that the next one takes over."""

import time
from typing import Generic, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from la_jax.config import Options
from la_jax.decoding.loop import has_room
from la_jax.decoding.sampling import Sampling
from la_jax.decoding.state import STEP_SLOTS, Method, State, Stop
from la_jax.runtime import buckets, programs
from la_jax.runtime.engine import Engine

Owner = TypeVar("Owner")

_SPELL_SECONDS = 0.5  # the loop returns this often, so that Ctrl-C is heard
_MOST_STEPS = 512


class Batch(Generic[Owner]):
    """A batch of one row holds a state without a batch axis, which compiles and runs faster."""

    def __init__(self, engine: Engine, options: Options, rows: int) -> None:
        self.owners: dict[int, Owner] = {}  # by row
        self._engine, self._rows = engine, rows
        self._method = Method(engine.config, options.mode, options.guard)
        self._sampling = Sampling.of(options)
        self._state: State | None = None
        self._slots: dict[int, int] = {}  # that each row needs
        self._steps = 8

    @property
    def free_rows(self) -> int:
        return self._rows - len(self.owners)

    def add(self, owner: Owner, state: State) -> None:
        devices = len(self._engine.devices) if self._spread else 1
        in_turn = np.arange(self._rows).reshape(devices, -1).T.ravel()
        row = next(int(row) for row in in_turn if row not in self.owners)
        self.owners[row], self._slots[row] = owner, state.slots
        if self._rows == 1:
            self._state = state
            return
        state = jax.device_put(state, self._placement(PartitionSpec()))
        if self._state is None:
            ended = jax.device_put(np.int32(Stop.END), state.stop.sharding)
            self._state = self._shared_out(programs.repeated(state.updated(stop=ended), self._rows))
        slots = max(self._slots[row] for row in self.owners)  # shrinks again after a long answer
        batch = programs.put_row(_resized(self._state, slots), row, _resized(state, slots))
        self._state = self._shared_out(batch)

    def narrow(self) -> None:
        """Go on with one row, if only one is in use: idle rows cost as much as busy ones."""
        if self._rows > 1 and len(self.owners) == 1:
            (row, owner), self._rows = self.owners.popitem(), 1
            self.add(owner, jax.device_put(programs.take_row(self._state, row), self._placement()))

    def advance(self) -> list[tuple[Owner, State]]:
        """Decode for a spell. Gives the answers that finished, on the host and without caches."""
        assert self._state is not None
        began, engine = time.perf_counter(), self._engine
        if self._spread:
            mesh, params = engine.mesh, engine.params_on_mesh
        else:
            mesh, params = None, engine.params_on(self._state.length.device)
        steps_before = np.array(self._state.steps)
        self._state = state = programs.decode(
            self._method, mesh, params, self._sampling, self._state, np.int32(self._steps)
        )
        seen = jax.tree.map(np.array, state.updated(cache=()))  # copies: the next spell donates
        step_seconds = (time.perf_counter() - began) / max((seen.steps - steps_before).max(), 1)
        self._steps = int(np.clip(_SPELL_SECONDS / step_seconds, 1, _MOST_STEPS))

        rows = {row: _row(seen, row) for row in self.owners}
        for row, at in rows.items():
            if at.running and at.length + STEP_SLOTS > self._slots[row]:
                self._slots[row] = buckets.cache_slots(int(at.length))
        if not has_room(seen):
            self._state = _resized(state, max(self._slots[row] for row in rows))
        return [(self.owners.pop(row), at) for row, at in rows.items() if not at.running]

    @property
    def _spread(self) -> bool:
        return self._rows > 1 and len(self._engine.devices) > 1

    def _placement(self, spec: PartitionSpec | None = None) -> NamedSharding | jax.Device:
        if self._spread:
            return NamedSharding(self._engine.mesh, spec or PartitionSpec())
        return self._engine.devices[0]

    def _shared_out(self, batch: State) -> State:
        return jax.device_put(batch, self._placement(PartitionSpec(programs.BATCH_AXIS)))


def _resized(state: State, slots: int) -> State:
    if slots == state.slots:
        return state
    cache, record = programs.with_slots((state.cache, state.record), slots, state.length.ndim)
    return state.updated(cache=cache, record=record)


def _row(state: State, row: int) -> State:
    return jax.tree.map(lambda field: field[row], state) if state.length.ndim else state
