"""Any intermediate activation, by the name of the module that gives it."""

import math
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from typing import Any

import numpy as np

from la_jax.errors import OptionError
from la_jax.explain import capture
from la_jax.explain.capture import Stage, on_host
from la_jax.explain.replay import Replay, prefill
from la_jax.explain.tower import encode_image

# The residual stream from end to end: what a port is compared on.
STAGES = (
    *("vision/embedded", "vision/block_*", "vision/final_norm", "projector"),
    *("language/layer_*", "language/final_norm"),
)

_TOWERS = ("vision", "projector", "language")
_ENDS = {"patch_embed": -2, "embedded": -1, "final_norm": math.inf}

# A stage and its inputs, and which of its tokens to keep.
_Part = tuple[tuple[Any, ...], slice | list[int]]


def names(replay: Replay) -> list[str]:
    """All of them, stage by stage, with a module's output after those of its parts."""

    def per_token(stage: Stage, *inputs: Any, counts: Sequence[int]) -> list[str]:
        program = replay.definition.jitted(capture.activations)
        shapes = program.eval_shape(replay.params, stage, None, *inputs)
        return [name for name, each in shapes.items() if each.shape and each.shape[0] in counts]

    patches, image_tokens = replay.tower.padded_patches, len(replay.image_inputs[1])
    found = per_token(encode_image, *replay.tower.inputs, counts=(patches, image_tokens))
    found += per_token(prefill, *replay.query_inputs, counts=[len(replay.query_inputs[0])])
    return sorted(set(found) - {"vision", "language"}, key=_order)


def collect(replay: Replay, patterns: Sequence[str], answer: bool) -> dict[str, np.ndarray]:
    known = names(replay)
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in known):
            raise OptionError(f"No activation is called {pattern!r}: see `activation_names()`.")
    wanted = [name for name in known if any(_matches(name, pattern) for pattern in patterns)]
    of_language = tuple(name for name in wanted if name.startswith("language/"))
    of_vision = tuple(name for name in wanted if name not in of_language)
    found = _vision(replay, of_vision) if of_vision else {}
    if of_language:
        parts = _answer_parts(replay) if answer else _prompt_parts(replay)
        found |= _language(replay, of_language, parts)
    return {name: found[name] for name in wanted}


def _order(name: str) -> tuple[Any, ...]:
    tower, *below = name.split("/")
    stage = "".join(below[:1])
    layer = re.fullmatch(r"(?:block|layer)_(\d+)", stage)
    place = int(layer[1]) if layer else _ENDS.get(stage, math.inf)
    return _TOWERS.index(tower) if tower in _TOWERS else len(_TOWERS), place, [*below, "~"]


def _matches(name: str, pattern: object) -> bool:
    """As with file names, `*` stops at a slash."""
    parts, wanted = name.split("/"), str(pattern).split("/")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))


def _vision(replay: Replay, wanted: tuple[str, ...]) -> dict[str, np.ndarray]:
    tower = replay.tower
    found = capture.activations(
        replay.definition, replay.params, encode_image, wanted, *tower.inputs
    )
    return {
        name: on_host(x)[
            : math.prod(tower.grid if len(x) == tower.padded_patches else replay.grid)
        ].copy()
        for name, x in found.items()
    }


def _language(
    replay: Replay, wanted: tuple[str, ...], parts: Iterator[_Part]
) -> dict[str, np.ndarray]:
    pieces: dict[str, list[np.ndarray]] = {name: [] for name in wanted}
    for (stage, *inputs), kept in parts:
        found = capture.activations(replay.definition, replay.params, stage, wanted, *inputs)
        for name in wanted:
            pieces[name].append(on_host(found[name])[kept])
    return {name: np.concatenate(each) for name, each in pieces.items()}


def _prompt_parts(replay: Replay) -> Iterator[_Part]:
    for inputs in replay.image_inputs, replay.query_inputs:
        *_, first_slot, end = inputs
        yield (prefill, *inputs), slice(end - first_slot)
    yield replay.step_inputs(0), [0]  # the first step feeds the prompt's last token


def _answer_parts(replay: Replay) -> Iterator[_Part]:
    sources = map(replay.source, range(len(replay.result.token_ids)))
    for step, group in groupby(sources, lambda source: source.step):
        yield replay.step_inputs(step), [source.first + source.offset for source in group]
