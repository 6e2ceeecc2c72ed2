"""The cost of answers that the standard job never gives: many classes, and many boxes.

python -m benchmarks.answers [--model M --image P]

The stand-in answers noise, so its choices are scripted. It still does all the arithmetic.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import seeded
from benchmarks.limits import least_seconds
from benchmarks.tables import print_table
from la_jax import Locator, Result, prompts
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


def scripted(
    locator: Locator, queries: list[prompts.Query], boxes: Mapping[str, int]
) -> AbstractContextManager[Any]:
    """The model is then sure of this many boxes for each class, in blocks and in single tokens."""
    ids, tokenizer = locator.config.tokens, locator.tokenizer

    def answer(query: prompts.Query) -> list[int]:
        def of(name: str) -> str:
            each = (f"<box><{n}><{n}><{n + 50}><{n + 70}></box>" for n in range(boxes.get(name, 0)))
            return f"<ref>{name}</ref>" + ("".join(each) or "<box>None</box>")

        return [*answer_ids(tokenizer, "".join(map(of, query.classes)), []), ids.end]

    answers = list(map(answer, queries))
    room = max(map(len, answers)) + 2 * BLOCK
    padded = np.array([each + [ids.end] * (room - len(each)) for each in answers])
    blocks = np.lib.stride_tricks.sliding_window_view(padded, BLOCK, axis=1)
    lengths = np.apply_along_axis(rules.unit_length, -1, blocks, ids)
    blocks = np.where(np.arange(BLOCK) < lengths[..., None], blocks, ids.null)
    tails = np.array([query_ids(tokenizer, query)[-_TAIL:] for query in queries])
    real = steps.predict

    def predict(model: Any, hidden: Any, state: State, known: Any, is_block: Any) -> jax.Array:
        logits = real(model, hidden, state, known, is_block)
        tail = state.record.token[state.prompt_length - _TAIL + jnp.arange(_TAIL)]
        own = jnp.asarray(blocks)[(tails == tail).all(axis=1).argmax()]
        tokens = own[known - state.prompt_length, is_block * (jnp.arange(len(known)) % BLOCK)]
        return 1e-6 * logits + 30 * jax.nn.one_hot(tokens, logits.shape[1])

    return mock.patch.object(steps, "predict", predict)


def main() -> None:
    locator, image, count = seeded.from_flags(__doc__)
    rows = []

    def run(title: str, classes: list[str], size: int, boxes: Mapping[str, int], mode: str) -> None:
        def job() -> Result:
            return locator.detect(image, classes, classes_per_query=size, mode=mode)

        with scripted(locator, list(prompts.detect_in_groups(classes, size)), boxes):
            result = job()  # which compiles
            seconds = least_seconds(job, tries=count)
        if len(result) != sum(boxes.values()) or result.unanswered:
            raise SystemExit(f"{title} in {mode} did not give the scripted answer.")
        rows.append([title, mode, f"{seconds:.1f}", str(result.steps)])

    run("80 classes in one question", COCO, 80, PRESENT, "hybrid")
    for mode in "hybrid", "verified":
        run("80 classes in groups of 10", COCO, 10, PRESENT, mode)
    run("100 boxes of one class", ["cat"], 1, {"cat": 100}, "hybrid")
    print_table(["Warm job", "Mode", "Seconds", "Steps"], rows)


if __name__ == "__main__":
    main()
