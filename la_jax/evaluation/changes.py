"""The images on which two runs differ."""

from typing import Any

import numpy as np

from la_jax.data.dataset import Box
from la_jax.evaluation.diagnosis.verdicts import Judgement, judge
from la_jax.evaluation.scorers.matching import overlaps
from la_jax.evaluation.scores import Scores
from la_jax.files.paths import public_name

RUNS = ("first", "second")
MOST_CHANGES = 24
_LEAST_MOVE = 0.005  # in IoU


def changed_images(first: Scores, second: Scores) -> list[dict[str, Any]]:
    """The samples whose mistakes changed most, for better or for worse, and then their boxes' fit.

    Both runs must be on the same samples. `difference` is above 0 if the second has more mistakes.
    `iou` has each run's mean over the objects that both found, if there are any.
    """
    mistakes = np.array([first.mistakes(), second.mistakes()])  # runs, not found or false, samples
    change = mistakes[1] - mistakes[0]
    size = np.abs(change).sum(axis=0)
    fits = [
        np.reshape([(one[at], other[at]) for at in one.keys() & other.keys()], (-1, 2))
        for one, other in zip(map(_fits, judge(first)), map(_fits, judge(second)), strict=True)
    ]
    moved = np.array([np.abs(np.diff(each)).sum() for each in fits])
    return [
        {
            "id": first.dataset.samples[position].id,
            "image": public_name(first.dataset.samples[position].file_name),
            **{
                run: {"not_found": unfound, "false": false}
                for run, (unfound, false) in zip(
                    RUNS, mistakes[..., position].tolist(), strict=True
                )
            },
            "difference": int(change[:, position].sum()),
            "iou": fits[position].mean(axis=0).tolist() if len(fits[position]) else None,
        }
        for position in np.lexsort((-moved, -size))[:MOST_CHANGES].tolist()
        if size[position] or moved[position] >= _LEAST_MOVE
    ]


def _fits(judgement: Judgement) -> dict[tuple[str, Box], float]:
    """The IoU with which each object was found."""
    return {
        (found.label, found.target.box): overlaps([box], [found.target]).item()
        for box, _, verdict, at in judgement.predictions
        if verdict == "right" and box.is_box and at >= 0 and (found := judgement.objects[at])
    }


def swapped_images(first: Scores, second: Scores) -> list[str]:
    """The names under which the two runs were shown different files."""
    names = (
        sample.file_name
        for sample, *both in zip(
            first.dataset.samples, first.outcomes, second.outcomes, strict=True
        )
        if len({outcome.image_digest for outcome in both} - {""}) > 1
    )
    return list(dict.fromkeys(names))
