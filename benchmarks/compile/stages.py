"""Compile each stage for one target, with the choices that la_jax makes there by default."""

import argparse
import logging
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import jax
from PIL import Image

from benchmarks import seeded, shapes
from benchmarks.compile import targets
from benchmarks.compile.traffic import bytes_moved
from benchmarks.tables import print_table
from la_jax import loading
from la_jax.checkpoints.names import Entry, tensor_table
from la_jax.config import Config
from la_jax.formats import FLOAT_TYPES, Format
from la_jax.ops import cudnn
from la_jax.ops.devices import choose_backends, describe
from la_jax.ops.trial import is_fused
from la_jax.ops.weights import Packed, Params, Repacked, unpack
from la_jax.processing.patches import to_patches, to_pixels
from la_jax.runtime.batch import cache_bytes, size_that_fits


class Stage(NamedTuple):
    program: Any
    arguments: tuple[Any, ...]
    beside: int  # bytes that the device holds meanwhile, other than the arguments


def report(name: str, args: argparse.Namespace) -> bool:
    """Print a target's table, and say whether every stage fits."""
    logging.getLogger("la_jax").setLevel(logging.ERROR)
    target = targets.TARGETS[name]
    device = targets.devices(target)[0]
    with mock.patch.object(cudnn, "works", return_value=False):  # its trial needs a card
        config = choose_backends(seeded.real_config(), device, "tuned", "tuned")
    kind = Format[args.format.upper()]
    params, forms, converted = _placed(config, target, device, kind, args.weights)
    weights = _bytes(params)
    patches = len(
        to_patches(to_pixels(Image.new("RGB", args.image), config.vision), config.vision)[0]
    )
    stages = shapes.stages(config, params, patches)
    slots = stages["decode"][1][-2].slots
    size = max(size_that_fits(config, slots, target.usable - weights), 1)
    print(
        f"{name}: {describe(config, (device,))}, with {target.usable / 1e9:.2f} GB for JAX. "
        f"{args.format} takes {weights / 1e9:.2f} GB ({', '.join(sorted(forms))}). "
        f"An image has {patches:,} patches and {slots:,} slots, and the batch is {size}.\n"
    )
    chosen = _stages(stages, converted, weights, cache_bytes(config, slots), size)
    peaks = []

    def row(title: str, stage: Stage) -> list[str]:
        sizes = _, peak, _ = _measured(stage, device)
        peaks.append(peak)
        return [title, *(f"{x / 1e9:.2f}" for x in sizes), "yes" if peak <= target.usable else "NO"]

    rows = (row(title, stage) for title, stage in chosen if title in args.stages)
    print_table(["Stage", "Temporaries, GB", "Peak, GB", "Moved, GB", "Fits"], rows)
    return max(peaks, default=0) <= target.usable


def _placed(
    config: Config, target: targets.Target, device: jax.Device, kind: Format, weights: str
) -> tuple[Params, set[str], list[tuple[Packed, Any]]]:
    """The parameters as `loading.place` leaves them, their forms, and what converts them there."""
    entries = (entry for entry in tensor_table(config) if len(entry.shape) == 2)
    stored = {entry.path: shapes.packed_shape(entry, kind, narrowed=True) for entry in entries}
    repacks = bool(target.card) and config.language.backend != "reference" and is_fused(device)
    free = 0 if weights == "packed" else target.usable
    chosen = loading.choose_forms(config, stored, target.platform, free, repacks)
    forms: set[str] = set()
    converted: list[tuple[Packed, Any]] = []

    def matrix(entry: Entry) -> Any:
        packed, dtype = stored[entry.path], loading.widened_type(config, entry.path)
        is_plain = loading.is_plain(packed.format, dtype, target.platform)
        forms.add(form := "plain" if is_plain else chosen[entry.path])
        if form in ("widened", "repacked"):
            convert = Repacked.of if form == "repacked" else jax.jit(partial(unpack, dtype=dtype))
            converted.append((packed, convert))
        if form in ("packed", "repacked"):
            return jax.eval_shape(Repacked.of, packed) if form == "repacked" else packed
        return shapes.Shape(entry.shape, FLOAT_TYPES[packed.format] if is_plain else dtype)

    return shapes.shapes_with(config, matrix), forms, converted


def _stages(
    stages: dict[str, tuple[Any, Any]],
    converted: list[tuple[Packed, Any]],
    weights: int,
    cache: int,
    size: int,
) -> Iterator[tuple[str, Stage]]:
    if converted:  # otherwise loading only copies, and compiles nothing
        largest, convert = max(converted, key=lambda pair: _bytes(pair[0]))
        yield "load", Stage(convert, (largest,), weights)
    # While an image joins a batch, the device also holds the cache of the one that joined last.
    waiting = weights + (size + 1) * cache
    yield "vision", Stage(*stages["vision"], waiting)
    yield "image", Stage(*stages["image"], waiting)
    yield "query", Stage(*stages["query"], waiting + cache)  # and the scene
    program, (*fixed, sampling, state, steps) = stages["decode"]
    yield "step", Stage(program, (*fixed, sampling, state, steps), weights + cache)
    batch = jax.tree.map(lambda x: shapes.Shape((size, *x.shape), x.dtype), (sampling, state))
    yield "batch", Stage(program, (*fixed, *batch, steps), weights + cache)


def _measured(stage: Stage, device: jax.Device) -> tuple[int, int, int]:
    sharding = jax.sharding.SingleDeviceSharding(device)
    arguments = jax.tree.map(
        lambda x: shapes.Shape(x.shape, x.dtype, sharding=sharding) if hasattr(x, "shape") else x,
        stage.arguments,
    )
    compiled = stage.program.lower(*arguments).compile()
    memory = compiled.memory_analysis()
    inputs = _bytes([each for each in arguments if not isinstance(each, dict)])  # but the weights
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    peak = stage.beside + inputs + outputs + memory.temp_size_in_bytes
    return memory.temp_size_in_bytes, peak, bytes_moved(compiled.as_text())


def _bytes(tree: Any) -> int:
    arrays = (x for x in jax.tree.leaves(tree) if hasattr(x, "shape"))
    return sum(x.size * jax.dtypes.itemsize_bits(x.dtype) // 8 for x in arrays)
