"""Compile a step of full training, sharded, with one example of 448x448 on each device."""

import argparse
import logging
import math
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.sharding import NamedSharding

from benchmarks import seeded
from benchmarks.compile import targets
from benchmarks.tables import print_table
from la_jax.checkpoints.names import tensor_table
from la_jax.model.composite import LocateAnything
from la_jax.ops import cudnn
from la_jax.ops.devices import choose_backends, describe
from la_jax.runtime.definition import Definition
from la_jax.training import step
from la_jax.training.data import TrainingBatch
from la_jax.training.sequence import TrainingSequence
from la_jax.training.sharding import BY_EXAMPLE, Placement

LIMIT = 16 * 10**9
PATCHES, TOKENS = 1024, 384  # with four boxes


def report(name: str, args: argparse.Namespace) -> bool:
    """Print what one device holds, and say whether that is within the limit."""
    logging.getLogger("la_jax").setLevel(logging.ERROR)
    count = args.training
    placement = Placement(tuple(targets.devices(targets.TARGETS[name], count)), shard=True)
    with mock.patch.object(cudnn, "works", return_value=False):  # its trial needs a card
        config = choose_backends(seeded.real_config(), placement.devices[0], "tuned", "tuned")

    def shaped(*shape: int, dtype: Any = np.float32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=placement.sharding(shape))

    def each(*shape: int, dtype: Any = np.int32) -> Any:
        sharding = NamedSharding(placement.mesh, BY_EXAMPLE)
        return jax.ShapeDtypeStruct((count, *shape), dtype, sharding=sharding)

    shapes = step.state_shapes({entry.path: entry.shape for entry in tensor_table(config)})
    weights, optimizer = jax.tree.map(lambda x: shaped(*x.shape, dtype=x.dtype), shapes)
    sequence = TrainingSequence(each(TOKENS), each(TOKENS), each(TOKENS, 3), each(TOKENS))
    patches = each(PATCHES, 3 * config.vision.patch_size**2, dtype=np.float32)
    batch = TrainingBatch(patches, each(2), sequence)

    gradient = Definition.of(LocateAnything(config)).jitted(step.step_gradient)
    state, summed = _on_a_device((weights, optimizer)), _on_a_device(weights)
    programs = {
        "gradient": gradient.lower(placement, False, None, {}, weights, batch, shaped()),
        "update": step.update.lower(weights, optimizer, weights, *[shaped()] * 3),
    }
    print(
        f"{name}: {describe(config, placement.devices)}. Each holds {state / 1e9:.2f} GB of "
        f"weights and optimizer, and {summed / 1e9:.2f} GB of summed gradients.\n"
    )
    rows, peaks = [], []
    for title, lowered in programs.items():
        memory = lowered.compile().memory_analysis()
        sizes = memory.temp_size_in_bytes, memory.output_size_in_bytes - memory.alias_size_in_bytes
        peaks.append(state + summed + _on_a_device(batch) + sum(sizes))
        rows.append([title, *(f"{size / 1e9:.2f}" for size in (*sizes, peaks[-1]))])
    print_table(["Program", "Temporaries, GB", "Results, GB", "Peak, GB"], rows)
    return max(peaks) <= LIMIT


def _on_a_device(tree: Any) -> int:
    shards = ((x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(tree))
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shards)
