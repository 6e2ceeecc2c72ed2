"""Reading any activation by its name, and comparing two models' activations layer by layer."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from la_jax.errors import OptionError
from la_jax.explain import capture
from la_jax.explain.capture import Stage, Weights, encode_image, on_host, stack_weights
from la_jax.explain.figures import LINE_COLOURS, RULE, Figure, legend, sheet, tidy
from la_jax.explain.replay import Replay, prefill
from la_jax.runtime.definition import program
from la_jax.runtime.hooks.names import LOGITS, SCORES, WEIGHTS, in_order, layer_of, matching

# The residual stream from end to end: what a port is compared on.
STAGES = (
    *("vision/embedded", "vision/block_*", "vision/final_norm", "projector"),
    *("language/layer_*", "language/final_norm"),
)

_Part = tuple[tuple[Any, ...], slice | list[int]]  # a stage with its inputs, and the tokens to keep


def names(replay: Replay) -> list[str]:
    """Those that hooks take, and what an edit only sows, which can be read but not hooked."""

    def per_token(stage: Stage, *inputs: Any, counts: Sequence[int]) -> list[str]:
        program = replay.definition.jitted(capture.activations)
        shapes = program.eval_shape(replay.params, stage, None, *inputs)
        return [name for name, each in shapes.items() if each.shape and each.shape[0] in counts]

    patches, image_tokens = replay.tower.padded_patches, len(replay.image_inputs[1])
    found = per_token(encode_image, *replay.tower.inputs, counts=(patches, image_tokens))
    found += per_token(prefill, *replay.query_inputs, counts=[len(replay.query_inputs[1])])
    return in_order({*found, *replay.engine.activation_names()} - {"vision", "language"})


def collect(replay: Replay, patterns: Sequence[str], answer: bool) -> dict[str, np.ndarray]:
    wanted = matching(names(replay), patterns)
    readers = {name: _reader_of(name) for name in wanted}
    found: dict[str, np.ndarray] = {}
    for read in dict.fromkeys(readers.values()):
        alike = tuple(name for name in wanted if readers[name] is read)
        found |= zip(alike, read(replay, alike, answer), strict=True)
    return {name: found[name] for name in wanted}


def _reader_of(name: str) -> Callable[[Replay, tuple[str, ...], bool], Iterator[np.ndarray]]:
    in_language = name.startswith("language/")
    if name.endswith(f"/heads/{WEIGHTS}"):
        return _language_weights if in_language else _vision_weights
    if name.endswith(f"/heads/{SCORES}"):
        return _language_scores if in_language else _vision_scores
    return _logits if name == LOGITS else _language if in_language else _vision


def _logits(replay: Replay, _: tuple[str, ...], answer: bool) -> Iterator[np.ndarray]:
    if answer:
        yield replay.logits(map(replay.source, range(len(replay.result.token_ids))))
    else:
        (hidden,) = _language(replay, ("language/final_norm",), answer)
        yield replay.logits_of(hidden, 1 + np.arange(len(hidden)), np.full(len(hidden), -1))


def _vision_scores(replay: Replay, wanted: tuple[str, ...], _: bool) -> Iterator[np.ndarray]:
    tower, count = replay.tower, math.prod(replay.tower.grid)
    found = capture.scores(tower.definition, tower.params, encode_image, wanted, *tower.inputs)
    return (on_host(found[name])[:count, :, :count].copy() for name in wanted)


def _language_scores(replay: Replay, wanted: tuple[str, ...], answer: bool) -> Iterator[np.ndarray]:
    """By the key's position, with -inf past the keys that a token sees."""
    rows: dict[str, list[np.ndarray]] = {name: [] for name in wanted}
    for (stage, *inputs), kept in _answer_parts(replay) if answer else _prompt_parts(replay):
        found = capture.scores(replay.definition, replay.params, stage, wanted, *inputs)
        for name in wanted:
            rows[name] += [row[:, ~np.isnan(row[0])] for row in on_host(found[name])[kept]]
    for each in rows.values():
        scores = np.full((len(each), len(each[0]), max(x.shape[1] for x in each)), -np.inf, "f")
        for filled, row in zip(scores, each, strict=True):
            filled[:, : row.shape[1]] = row
        yield scores


def _vision(replay: Replay, wanted: tuple[str, ...], _: bool) -> Iterator[np.ndarray]:
    tower = replay.tower
    found = capture.activations(tower.definition, tower.params, encode_image, wanted, *tower.inputs)
    for name in wanted:
        grid = tower.grid if len(found[name]) == tower.padded_patches else replay.grid
        yield on_host(found[name])[: math.prod(grid)].copy()


def _vision_weights(replay: Replay, wanted: tuple[str, ...], _: bool) -> Iterator[np.ndarray]:
    layers: Any = tuple(map(layer_of, wanted))
    count = math.prod(replay.tower.grid)
    for weights in replay.tower.attention(layers).values():
        whole = on_host(_all_weights(replay.definition.unhooked, weights))
        yield whole[:, :count, :count].swapaxes(0, 1)


@program()
def _all_weights(_: object, weights: Weights) -> Array:
    return weights.of(jnp.arange(weights.tokens))


def _language(replay: Replay, wanted: tuple[str, ...], answer: bool) -> Iterator[np.ndarray]:
    pieces = []
    for (stage, *inputs), kept in _answer_parts(replay) if answer else _prompt_parts(replay):
        found = capture.activations(replay.definition, replay.params, stage, wanted, *inputs)
        pieces.append([on_host(found[name])[kept] for name in wanted])
    return map(np.concatenate, zip(*pieces, strict=True))


def _language_weights(
    replay: Replay, wanted: tuple[str, ...], answer: bool
) -> Iterator[np.ndarray]:
    layers: Any = tuple(map(layer_of, wanted))
    if answer:
        sources = map(replay.source, range(len(replay.result.token_ids)))
        by_token = [replay.weights(source)[list(layers)] for source in sources]
    else:
        by_token = []
        for (stage, *inputs), kept in _prompt_parts(replay):
            found, _, _ = capture.language_attention(
                replay.definition, replay.params, stage, None, layers, *inputs
            )
            rows = [on_host(found[at]).swapaxes(0, 1)[kept] for at in layers]
            by_token.extend(np.stack(rows, axis=1)[..., : replay.prompt_length])
    return iter(stack_weights(by_token).swapaxes(0, 1))


def _prompt_parts(replay: Replay) -> Iterator[_Part]:
    for inputs in replay.image_inputs, replay.query_inputs:
        *_, first_slot, end = inputs
        yield (prefill, *inputs), slice(end - first_slot)
    yield replay.step_inputs(0), [0]  # the first step feeds the prompt's last token


def _answer_parts(replay: Replay) -> Iterator[_Part]:
    sources = map(replay.source, range(len(replay.result.token_ids)))
    for step, group in groupby(sources, lambda source: source.step):
        yield replay.step_inputs(step), [source.first + source.offset for source in group]


class LayerMatch(NamedTuple):
    name: str
    cosine: float  # of the whole arrays
    worst_row: float  # the lowest cosine of any one patch or token
    error: float  # ‖other − reference‖ / ‖reference‖, which also sees a wrong scale

    def __str__(self) -> str:
        return (
            f"{self.name:24} cosine {self.cosine:9.6f}   worst row {self.worst_row:9.6f}   "
            f"error {self.error:.1e}"
        )


def compare_layers(reference: Mapping[str, Any], other: Mapping[str, Any]) -> list[LayerMatch]:
    """Compare the arrays that have the same name in both, in the order of `reference`.

    Each side is `Explanation.activations()`, an open .npz file, or any mapping to arrays whose
    first axis is the patches or tokens. A leading batch axis of 1 is ignored.
    """
    names = [name for name in reference if name in other]
    if not names:
        examples = " and ".join(repr(next(iter(side), "nothing")) for side in (reference, other))
        raise OptionError(f"The two share no name (they begin with {examples}): rename one side.")
    return [
        _match(name, _flattened(name, reference[name]), _flattened(name, other[name]))
        for name in names
    ]


def _flattened(name: str, values: Any) -> np.ndarray:
    try:
        array = np.atleast_2d(np.asarray(values, np.float64))
    except (TypeError, ValueError) as error:
        raise OptionError(f"{name} is no array of numbers: leave it out.") from error
    array = array[0] if array.ndim > 2 and len(array) == 1 else array
    return array.reshape(len(array), -1)


def _match(name: str, reference: np.ndarray, other: np.ndarray) -> LayerMatch:
    if reference.shape != other.shape:
        raise OptionError(
            f"{name} has the shapes {reference.shape} and {other.shape}: "
            "give both the same image and prompt, and cut off any padding."
        )
    with np.errstate(all="ignore"):  # a NaN or an infinity in a dump shows in the result
        distance = np.linalg.norm(other - reference)
        error = distance / np.linalg.norm(reference) if distance else 0
        whole = _cosines(reference.reshape(1, -1), other.reshape(1, -1))[0]
        return LayerMatch(name, float(whole), float(_cosines(reference, other).min()), float(error))


def _cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return np.where(lengths == 0, (a == b).all(axis=1), (a * b).sum(axis=1) / lengths)


def plot_comparison(comparisons: Mapping[str, Sequence[LayerMatch]]) -> Figure:
    """Cosine and error along the model: a line for each named result of `compare_layers`."""
    every = [match for matches in comparisons.values() for match in matches]
    stages = list(dict.fromkeys(match.name for match in every))
    if not stages:
        raise OptionError("There is nothing to plot: give {name: compare_layers(...)}.")
    figure = sheet(10, 3.6)
    left, right = figure.subplots(1, 2)
    for number, matches in enumerate(comparisons.values()):
        x = [stages.index(match.name) for match in matches]
        colour = LINE_COLOURS[number % len(LINE_COLOURS)]
        left.plot(x, [match.cosine for match in matches], ".-", color=colour)
        right.plot(x, [match.error or np.nan for match in matches], ".-", color=colour)
    if any(match.error > 0 for match in every):
        right.set_yscale("log")
    left.ticklabel_format(axis="y", useOffset=False)
    ticks = range(0, len(stages), math.ceil(len(stages) / 14))
    for axes, measure in (left, "cosine similarity"), (right, "relative error"):
        axes.set_xticks(ticks, stages[:: ticks.step], rotation=35, ha="right", parse_math=False)
        axes.set(ylabel=measure, xlim=(-0.4, len(stages) - 0.6))
        axes.grid(axis="y", color=RULE, linewidth=0.5)
        tidy(axes)
    legend(left, comparisons, figure, loc="outside upper center", ncols=4)
    return figure
