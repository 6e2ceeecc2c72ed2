"""The cost of answers that the standard job never gives: many classes, many boxes, and fallbacks.

    python -m benchmarks.answers [--model M --image P --log FILE]

The stand-in answers noise, so its choices are scripted. It still does all the arithmetic.
A log has a line of JSON for each answer of the real model, with its `answer`, `steps` and
`fallbacks`. To replay one, the model needs the real vocabulary.
"""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import seeded
from benchmarks.limits import least_seconds
from benchmarks.tables import print_table
from la_jax import Locator, Options, Result, Scene, prompts
from la_jax.config import TokenIds
from la_jax.decoding import rules, steps
from la_jax.decoding.state import BLOCK, State
from la_jax.processing.chat import answer_ids, query_ids

_NAMES = """
person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light,
fire hydrant, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant,
bear, zebra, giraffe, backpack, umbrella, handbag, tie, suitcase, frisbee, skis, snowboard,
sports ball, kite, baseball bat, baseball glove, skateboard, surfboard, tennis racket,
bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange,
broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed,
dining table, toilet, tv, laptop, mouse, remote, keyboard, cell phone, microwave, oven,
toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear, hair drier, toothbrush
"""
COCO = [name.strip() for name in _NAMES.split(",")]
PRESENT = {"cat": 2, "couch": 1, "bed": 1, "remote": 2}
_TAIL = 12  # tokens at a prompt's end, which tell the questions apart


class Script(NamedTuple):
    """What the model is sure of when it is asked this, with this `max_new_tokens`."""

    query: prompts.Query
    answer: list[int]
    doubts: Sequence[int] = ()  # places at which a block gives up its box
    budget: int = Options.max_new_tokens


def scripted(locator: Locator, scripts: Sequence[Script]) -> AbstractContextManager[Any]:
    """In blocks and in single tokens."""
    room = max(len(script.answer) for script in scripts) + 2 * BLOCK
    ids = locator.config.tokens
    blocks = np.array([_blocks(script, room, ids) for script in scripts])
    marks = np.array([[*query_ids(locator.tokenizer, s.query)[-_TAIL:], s.budget] for s in scripts])
    real = steps.predict

    def predict(model: Any, hidden: Any, state: State, known: Any, is_block: Any) -> jax.Array:
        logits = real(model, hidden, state, known, is_block)
        tail = state.record.token[state.prompt_length - _TAIL + jnp.arange(_TAIL)]
        mark = jnp.append(tail, state.limit - state.prompt_length)
        own = jnp.asarray(blocks)[(marks == mark).all(axis=1).argmax()]
        tokens = own[known - state.prompt_length, is_block * (jnp.arange(len(known)) % BLOCK)]
        # No coordinate is a runner-up, or the official rules would read any block as a box.
        others = 1e-6 * logits - rules.is_coordinate(jnp.arange(logits.shape[1]), ids)
        return others + 30 * jax.nn.one_hot(tokens, logits.shape[1])

    return mock.patch.object(steps, "predict", predict)


def _blocks(script: Script, room: int, ids: TokenIds) -> np.ndarray:
    """The block that starts at each place."""
    padded = np.array(script.answer + [ids.end] * (room - len(script.answer)))
    blocks = np.lib.stride_tricks.sliding_window_view(padded, BLOCK)
    lengths = np.apply_along_axis(rules.unit_length, -1, blocks, ids)
    for place in script.doubts:
        start = np.flatnonzero(padded[:place] == ids.box_start)[-1]
        lengths[start] = place - start
    return np.where(np.arange(BLOCK) < lengths[:, None], blocks, ids.null)


def script_of_boxes(locator: Locator, query: prompts.Query, boxes: Mapping[str, int]) -> Script:
    def of(name: str) -> str:
        each = (f"<box><{n}><{n}><{n + 50}><{n + 70}></box>" for n in range(boxes.get(name, 0)))
        return f"<ref>{name}</ref>" + ("".join(each) or "<box>None</box>")

    text = "".join(map(of, query.classes))
    return Script(query, [*answer_ids(locator.tokenizer, text, []), locator.config.tokens.end])


def script_of_logged(locator: Locator, logged: Mapping[str, Any], budget: int) -> Script:
    """A log does not say where its blocks gave up, so its fallbacks share the further steps."""
    ids, label = locator.config.tokens, logged["answer"].removeprefix("<ref>").split("</ref>")[0]
    text = logged["answer"].removesuffix("<|im_end|>")
    answer = [*answer_ids(locator.tokenizer, text, []), ids.end]
    units = list(rules.units(answer, ids))
    boxes = [unit for unit in units if answer[unit.start] == ids.box_start]
    further, count = logged["steps"] - len(units), logged["fallbacks"]
    doubts = [box.stop - (further + at) // count for at, box in enumerate(boxes[:count])]
    return Script(prompts.detect(label.strip()), answer, doubts, budget)


def replay(locator: Locator, scene: Scene, log: Path) -> list[list[str]]:
    """Without the guard, decoding takes the steps of the official code."""
    logged = list(map(json.loads, log.read_text().splitlines()))
    scripts = [script_of_logged(locator, each, 100 + at) for at, each in enumerate(logged)]

    def ask(script: Script, guard: bool) -> Result:
        return locator.ask(scene, script.query, max_new_tokens=script.budget, guard=guard)

    rows = []
    with scripted(locator, scripts):
        for guard in False, True:
            ask(max(scripts, key=lambda script: len(script.doubts)), guard)  # which compiles
            began = time.perf_counter()
            results = [ask(script, guard) for script in scripts]
            seconds, taken = time.perf_counter() - began, [result.steps for result in results]
            if [result.token_ids for result in results] != [script.answer for script in scripts]:
                raise SystemExit("The log's answers were not given.")
            if not guard and taken != [each["steps"] for each in logged]:
                raise SystemExit("The log's steps were not taken: use the real vocabulary.")
            title = f"{len(logged)} logged answers" + ", with no guard" * (not guard)
            rows.append([title, "hybrid", f"{seconds:.1f}", str(sum(taken))])
    return rows


def main() -> None:
    parser = seeded.parser_for(__doc__)
    parser.add_argument("--log", type=Path)
    args = parser.parse_args()
    locator, image, count = seeded.from_arguments(args)
    rows = replay(locator, locator.encode(image), args.log) if args.log else []

    def run(title: str, classes: list[str], size: int, boxes: Mapping[str, int], mode: str) -> None:
        def job() -> Result:
            return locator.detect(image, classes, classes_per_query=size, mode=mode)

        queries = prompts.detect_in_groups(classes, size)
        scripts = [script_of_boxes(locator, query, boxes) for query in queries]
        with scripted(locator, scripts):
            result = job()  # which compiles
            seconds = least_seconds(job, tries=count)
        if result.token_ids != [token for script in scripts for token in script.answer]:
            raise SystemExit(f"{title} in {mode} did not give the scripted answer.")
        rows.append([title, mode, f"{seconds:.1f}", str(result.steps)])

    for mode in "hybrid", "verified":
        run("80 classes in groups of 10", COCO, 10, PRESENT, mode)
    run("80 classes in one question", COCO, 80, PRESENT, "hybrid")
    run("100 boxes of one class", ["cat"], 1, {"cat": 100}, "hybrid")
    print_table(["Warm job", "Mode", "Seconds", "Steps"], rows)


if __name__ == "__main__":
    main()
