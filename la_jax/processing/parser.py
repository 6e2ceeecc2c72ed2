"""Reading boxes and points from the tokens of an answer."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
from PIL import Image

from la_jax.config import TokenIds
from la_jax.processing.tokenizer import Tokenizer
from la_jax.prompts import BOX, COORDINATE_SCALE, POINT, Prompt, Query, classes_of, label_key
from la_jax.result import Found, Result, columns_of

log = logging.getLogger("la_jax.result")


def parse_answer(
    token_ids: Sequence[int] | np.ndarray,
    probabilities: Sequence[float] | np.ndarray,
    *,
    tokenizer: Tokenizer,
    tokens: TokenIds,
    image: Image.Image,
    path: str | os.PathLike[str] | None,
    prompt: Prompt,
    steps: int,
    stop_reason: str,
    timings: Mapping[str, float],
    guard: bool = True,
) -> Result:
    """Read the whole boxes and points of an answer, given each of its tokens' probability."""
    ids = [int(token) for token in token_ids]
    likelihoods = np.nan_to_num(np.asarray(probabilities, np.float64)).clip(0, 1)
    query = prompt if guard and isinstance(prompt, Query) else Query(())
    found, answered = [], set()
    for start, label, bins in _scan(ids, tokens, tokenizer):
        if len(query.labels) == 1 and label_key(label) in ("", label_key(query.labels[0])):
            label = query.labels[0]
        answered.add(label_key(label))
        # A grammar leaves no place of another kind, but for those in an answer that was given.
        if not bins or (not query.has_grammar and query.coordinates not in (0, len(bins))):
            continue
        corners = np.reshape(bins, (-1, 2)) / COORDINATE_SCALE * image.size
        own = likelihoods[start : start + 1 + len(bins)]
        # Sorted, because the model now and then names a box's corners the other way round.
        place = np.sort(corners, axis=0).ravel()
        found.append(Found(place, label, own.prod() ** (1 / len(own)), start))
    if stop_reason == "length":
        log.warning(
            "The answer%s was cut short at %d tokens; its whole boxes are kept. "
            "Raise --max-new-tokens (max_new_tokens in Python) to get the rest.",
            "" if path is None else f" for {path}",
            len(ids),
        )
    return Result(
        **columns_of(found, classes := classes_of(prompt)),
        unanswered=tuple(name for name in classes if label_key(name) not in answered),
        answer=tokenizer.decode(ids),
        token_ids=ids,
        steps=int(steps),
        stop_reason=stop_reason,
        timings={stage: float(seconds) for stage, seconds in timings.items()},
        path=None if path is None else os.fspath(path),
        image=image,
    )


def _scan(
    ids: list[int], tokens: TokenIds, tokenizer: Tokenizer
) -> Iterator[tuple[int, str, list[int]]]:
    """Where each whole box or point starts, its label, and its coordinates from 0 to 1000.

    A `None` has no coordinates.
    """
    structure = {tokens.ref_start, tokens.ref_end, tokens.box_start, tokens.box_end, tokens.end}
    marks = [place for place, token in enumerate(ids) if token in structure]
    label = ""
    for start, stop in pairwise(marks):
        inside = ids[start + 1 : stop]
        if ids[start] == tokens.ref_start:
            label = tokenizer.decode([token for token in inside if token != tokens.null]).strip()
        elif (ids[start], ids[stop]) == (tokens.box_start, tokens.box_end):
            bins = [token - tokens.coord_start for token in inside]
            if len(bins) in (POINT, BOX) and all(0 <= value <= COORDINATE_SCALE for value in bins):
                yield start, label, bins
            elif len(inside) == 1 and inside[0] in tokens.nones:
                yield start, label, []
