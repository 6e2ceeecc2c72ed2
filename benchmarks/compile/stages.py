"""Compile each stage for one target, with the choices that la_jax makes there by default."""

import argparse
import logging
from collections.abc import Iterator
from types import SimpleNamespace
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
from la_jax.ops.weights import Packed, Params, unpack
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
    params, forms, widened = _placed(config, target, Format[args.format.upper()], args.weights)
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
    chosen = _stages(stages, widened, weights, cache_bytes(config, slots), size)
    peaks = []

    def row(title: str, stage: Stage) -> list[str]:
        sizes = _, peak, _ = _measured(stage, device)
        peaks.append(peak)
        return [title, *(f"{x / 1e9:.2f}" for x in sizes), "yes" if peak <= target.usable else "NO"]

    rows = (row(title, stage) for title, stage in chosen if title in args.stages)
    print_table(["Stage", "Temporaries, GB", "Peak, GB", "Moved, GB", "Fits"], rows)
    return max(peaks, default=0) <= target.usable


def _placed(
    config: Config, target: targets.Target, kind: Format, weights: str
) -> tuple[Params, set[loading.Form], list[tuple[Packed, Any]]]:
    """The parameters as `loading.place` leaves them, their forms, and those widened there."""
    sizes: Any = [
        (SimpleNamespace(shape=entry.shape), loading.widened_type(config, entry.path))
        for entry in tensor_table(config)
    ]
    widen = weights != "packed" and loading.has_room_to_widen(sizes, target.usable)
    forms, widened = set(), []

    def matrix(entry: Entry) -> Any:
        packed = shapes.packed_shape(entry, kind, narrowed=True)
        dtype = loading.widened_type(config, entry.path)
        fuse = weights == "fused" and loading.may_fuse(config, entry.path)
        forms.add(form := loading.form_of(packed.format, dtype, target.platform, widen, fuse))
        if form == "widened":
            widened.append((packed, dtype))
        if form in ("packed", "fused"):
            return packed.fusing() if form == "fused" else packed
        return shapes.Shape(entry.shape, FLOAT_TYPES[packed.format] if form == "plain" else dtype)

    return shapes.shapes_with(config, matrix), forms, widened


def _stages(
    stages: dict[str, tuple[Any, Any]],
    widened: list[tuple[Packed, Any]],
    weights: int,
    cache: int,
    size: int,
) -> Iterator[tuple[str, Stage]]:
    if widened:  # otherwise loading only copies, and compiles nothing
        largest, dtype = max(widened, key=lambda pair: _bytes(pair[0]))
        yield "load", Stage(jax.jit(lambda weight: unpack(weight, dtype)), (largest,), weights)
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
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree) if hasattr(x, "shape"))
