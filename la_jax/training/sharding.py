"""Where a run's arrays lie: each device takes a part of the batch, and with `shard` of the weights.

Only the layout is stated here. XLA works out what the devices must send to each other.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from la_jax.config import Backend, Config
from la_jax.errors import OptionError
from la_jax.ops.devices import Devices
from la_jax.runs.processes import Team

COPIES, SHARDS = "copies", "shards"
BY_EXAMPLE = PartitionSpec((COPIES, SHARDS))

# XLA cannot split a foreign kernel's work, so every device would do all of it.
_SPLITTABLE: dict[Backend, Backend] = {
    "native": "reference",
    "int8": "reference",
    "cudnn": "bfloat16",
}


@dataclass(frozen=True)
class Placement:
    devices: Devices  # of all processes
    shard: bool = False

    @classmethod
    def of(cls, team: Team, own: Devices, shard: bool) -> "Placement":
        if team.count == 1:
            return cls(own, shard)
        if len(own) < jax.local_device_count(own[0].platform):
            raise OptionError("Several processes use all their devices: drop the device's number.")
        devices = sorted(jax.devices(own[0].platform), key=lambda each: each.process_index)
        return cls(tuple(devices), shard)

    @property
    def shards(self) -> int:
        """The largest power of two among the devices, because nothing else divides the widths."""
        return len(self.devices) & -len(self.devices) if self.shard else 1

    @property
    def is_sharded(self) -> bool:
        return self.shards > 1

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices).reshape(-1, self.shards), (COPIES, SHARDS))

    @property
    def own_devices(self) -> Devices:
        return tuple(each for each in self.devices if each.process_index == jax.process_index())

    def sharding(self, shape: tuple[int, ...]) -> Sharding:
        """A matrix is cut along its first axis that divides evenly. Vectors are small."""
        if len(self.devices) == 1:
            return SingleDeviceSharding(self.devices[0])
        even = [axis for axis, size in enumerate(shape) if size % self.shards == 0]
        is_cut = self.is_sharded and len(shape) > 1 and even
        spec = PartitionSpec(*[None] * even[0], SHARDS) if is_cut else PartitionSpec()
        return NamedSharding(self.mesh, spec)

    def numbers_on_a_device(self, shape: tuple[int, ...]) -> int:
        return math.prod(self.sharding(shape).shard_shape(shape))

    def put(self, array: Any) -> jax.Array:
        """A parameter or its like, which every process has whole."""
        if len(self.devices) == 1:
            return jax.device_put(array, self.devices[0])
        sharding = self.sharding(array.shape)
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)

    def put_examples(self, own: np.ndarray) -> np.ndarray | jax.Array:
        if len(self.devices) == 1:
            return own
        return jax.make_array_from_process_local_data(NamedSharding(self.mesh, BY_EXAMPLE), own)

    def in_this_process(self, array: jax.Array, dtype: Any) -> jax.Array:
        """All of a parameter, on its own devices. Shards from others come in `dtype`, and every
        process must ask for them."""
        if not self.is_sharded:
            return array.addressable_data(0)
        if array.is_fully_addressable:
            return array
        whole = jax.jit(_as_type, static_argnums=1, out_shardings=self.sharding(()))(array, dtype)
        own = replace(self, devices=self.own_devices)
        return jax.device_put(whole.addressable_data(0), own.sharding(array.shape))

    def with_backends(self, config: Config) -> Config:
        if not self.is_sharded:
            return config
        backends = config.language.backend, config.vision.backend
        return config.with_backend(*(_SPLITTABLE.get(each, each) for each in backends))


def _as_type(array: jax.Array, dtype: Any) -> jax.Array:
    return array.astype(dtype)
