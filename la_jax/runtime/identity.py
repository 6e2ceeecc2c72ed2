"""What identifies a model, so that stored answers are never taken for another model's."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from la_jax.config import Options
from la_jax.decoding.generate import generate_with
from la_jax.files import content_digest
from la_jax.model.composite import LocateAnything
from la_jax.modes import MODES, SHIPPED_MODES, Mode
from la_jax.ops.weights import Packed, Params
from la_jax.runtime.definition import program
from la_jax.runtime.engine import Engine


def model_digest(engine: Engine, files: Sequence[Path], options: Options) -> str:
    """Of the weights, and of any edit in this process. `source.py` tells of the source files.

    `files` must hold the engine's parameters. They count by content, so they may be moved.
    """
    engine, options = engine.processing(options)
    digest = content_digest(files) if files else _params_digest(engine)
    definition = engine.definition
    if definition.is_edited or definition.hooks or MODES[options.mode] not in SHIPPED_MODES:
        digest = hashlib.sha256((digest + _program_text(engine, options)).encode()).hexdigest()
    return digest


def _params_digest(engine: Engine) -> str:
    digest = hashlib.sha256(repr(engine.config).encode())
    for leaf in jax.tree.leaves(engine.params, is_leaf=lambda leaf: isinstance(leaf, Packed)):
        # What lies before a packed matrix depends on where it was put in memory.
        array = np.asarray(leaf.data)[leaf.skip :] if isinstance(leaf, Packed) else np.asarray(leaf)
        digest.update(array.ravel().view(np.uint8).data)
    return digest.hexdigest()


def _program_text(engine: Engine, options: Options) -> str:
    """The whole job as XLA gets it, which holds every edit and every value that an edit reads."""
    side = engine.config.vision.patch_size * engine.config.vision.merge_size
    inputs = np.zeros((side, side, 3), np.float32), np.zeros(8, np.int32)
    definition, arguments = (
        engine.definition,
        (engine.params, options, MODES[options.mode], *inputs),
    )
    if not (wiring := definition.wiring(_generate, *arguments)):
        return definition.jitted(_generate).lower(*arguments).as_text()
    values = (hashlib.sha256(np.asarray(x).tobytes()).hexdigest() for x in jax.tree.leaves(wiring))
    lowered = definition.jitted_with_hooks(_generate).lower(wiring, *arguments)
    return lowered.as_text() + "".join(values)


@program(static=["options", "_mode"])
def _generate(
    model: LocateAnything, params: Params, options: Options, _mode: Mode, *inputs: Any
) -> Any:
    """The mode is an argument because its name may come to mean another."""
    return generate_with(model, params, inputs[0], inputs[1], options)
