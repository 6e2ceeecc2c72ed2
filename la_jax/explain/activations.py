"""Any intermediate activation, by the name of the module that gives it."""

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial

import jax
import numpy as np

from la_jax.errors import OptionError
from la_jax.explain.capture import Rows, Tower, on_host, vision_block, vision_end
from la_jax.explain.replay import Replay

# The residual stream from end to end: what a port is compared on.
STAGES = (
    *("vision/embedded", "vision/block_*", "vision/final_norm", "projector"),
    *("language/layer_*", "language/final_norm"),
)

Arrays = Iterator[tuple[str, np.ndarray]]


def names(replay: Replay, tower: Tower) -> list[str]:
    """All of them, stage by stage, with a module's output after those of its parts."""
    config, params, x = replay.config, replay.params, tower.stem["embedded"]
    block = jax.eval_shape(
        partial(vision_block, config.vision, None), params["vision"]["block_0"], x, tower.grid
    )
    _, projector = jax.eval_shape(partial(_end, replay, tower), x)
    layer, *_ = next(replay.layers(next(replay.causal_chunks(0, 1))))

    def below(module: str, parts: Iterable[str]) -> list[str]:
        found = [_joined(module, part) for part in parts]
        return sorted(found, key=lambda name: [*name.split("/"), "~"])

    return [
        *("vision/patch_embed", "vision/embedded"),
        *(name for i in range(config.vision.layers) for name in below(f"vision/block_{i}", block)),
        "vision/final_norm",
        *below("projector", projector),
        "language/embedded",
        *(n for i in range(config.language.layers) for n in below(f"language/layer_{i}", layer)),
        "language/final_norm",
    ]


def collect(
    replay: Replay, tower: Tower, patterns: Sequence[str], answer: bool
) -> dict[str, np.ndarray]:
    known = names(replay, tower)
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in known):
            raise OptionError(f"No activation is called {pattern!r}: see `activation_names()`.")
    wanted = [name for name in known if any(_matches(name, pattern) for pattern in patterns)]
    of_language = {name for name in wanted if name.startswith("language/")}
    found = _language(replay, of_language, answer) if of_language else {}
    if of_vision := set(wanted) - of_language:
        arrays = _vision(replay, tower, of_vision)
        found |= {name: array.copy() for name, array in arrays if name in of_vision}
    return {name: found[name] for name in wanted}


def _matches(name: str, pattern: object) -> bool:
    """As with file names, `*` stops at a slash."""
    parts, wanted = name.split("/"), str(pattern).split("/")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))


def _joined(module: str, part: str) -> str:
    return f"{module}/{part}" if part else module


def _end(replay: Replay, tower: Tower, x: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
    norm, projector = replay.params["vision"]["final_norm"], replay.params["projector"]
    return vision_end(replay.config, norm, projector, x, tower.grid)


def _vision(replay: Replay, tower: Tower, wanted: set[str]) -> Arrays:
    patches, tokens = tower.grid.prod(), replay.grid[0] * replay.grid[1]
    for part, array in tower.stem.items():
        yield f"vision/{part}", on_host(array)[:patches]
    if wanted <= {f"vision/{part}" for part in tower.stem}:
        return
    inner = {name.split("/")[2] for name in wanted if name.count("/") == 2}
    for index, named in enumerate(tower.blocks(0, tower.stem["embedded"], tuple(sorted(inner)))):
        for part, array in named.items():
            yield _joined(f"vision/block_{index}", part), on_host(array)[:patches]
    features, projector = _end(replay, tower, named[""])
    yield "vision/final_norm", on_host(features)[:patches]
    for part, array in projector.items():
        yield _joined("projector", part), on_host(array)[:tokens]


def _language(replay: Replay, wanted: set[str], answer: bool) -> dict[str, np.ndarray]:
    parts: dict[str, list[np.ndarray]] = {name: [] for name in wanted}
    for rows, kept in _answer_rows(replay) if answer else _prompt_rows(replay):
        found = {"language/embedded": rows.x}
        for index, (named, _, normalised) in enumerate(replay.layers(rows)):
            found |= {_joined(f"language/layer_{index}", part): named[part] for part in named}
            found = {name: found[name] for name in wanted & found.keys()}
            found["language/final_norm"] = normalised
        for name in wanted:
            parts[name].append(on_host(found[name])[kept])
    return {name: np.concatenate(chunks) for name, chunks in parts.items()}


def _prompt_rows(replay: Replay) -> Iterator[tuple[Rows, list[int]]]:
    for rows in replay.causal_chunks(0, replay.prompt_length):
        yield rows, np.flatnonzero(np.asarray(rows.positions) < replay.prompt_length).tolist()


def _answer_rows(replay: Replay) -> Iterator[tuple[Rows, list[int]]]:
    sources = [replay.source(i) for i in range(len(replay.record.token) - replay.prompt_length)]
    segments = list(dict.fromkeys(segment for segment, _ in sources))
    for rows, starts in replay.segment_chunks(segments):
        yield rows, [starts[segment] + row for segment, row in sources if segment in starts]
