"""Which heads look at the box, over many images."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from la_jax.analysis.probe import progress
from la_jax.errors import ImageError, OptionError
from la_jax.explain.figures import INK, LINE_COLOURS, PERCENT, Figure, sheet, tidy
from la_jax.explain.heads import HeadScore, ranked
from la_jax.locator import Locator

log = logging.getLogger(__name__)

_BEST_HEADS = 10  # in a figure


@dataclass(frozen=True, eq=False, repr=False)
class HeadRanking:
    """Shares of each head's whole attention, as means over each question's boxes and points."""

    inside: Float[np.ndarray, "questions layers heads"]  # in the box
    in_image: Float[np.ndarray, "questions layers heads"]
    questions: list[int]  # the places of those that had an image, and a box or a point

    @property
    def ranking(self) -> list[HeadScore]:
        """Best first, in the form that `without_heads` takes."""
        return ranked(self.inside.mean(axis=0), self.in_image.mean(axis=0))

    def plot(self) -> Figure:
        """Every head's mean, and the spread of the best heads over the questions."""
        mean, best = self.inside.mean(axis=0), self.ranking[:_BEST_HEADS]
        figure = sheet(9, max(3, 0.13 * len(mean) + 1))
        left, right = figure.subplots(1, 2)
        cells = left.imshow(mean, cmap="plasma", vmin=0, vmax=max(mean.max(), 0.25), aspect="auto")
        tidy(figure.colorbar(cells, ax=left, format=PERCENT).ax)
        left.set(xlabel="head", ylabel="layer")
        left.locator_params(integer=True)
        tidy(left, f"Attention inside the box, over {len(self.questions)} questions")
        for place, score in enumerate(best):
            each = self.inside[:, score.layer, score.head]
            right.plot(each, np.full(len(each), place), ".", color=LINE_COLOURS[0], alpha=0.4)
            right.plot(score.inside, place, "|", color=INK, markersize=12)
        right.set_yticks(range(len(best)), [f"layer {s.layer}, head {s.head}" for s in best])
        right.set(xlim=(0, 1), ylim=(len(best) - 0.5, -0.5), xlabel="a dot for each question")
        right.xaxis.set_major_formatter(PERCENT)
        tidy(right, "The best heads")
        return figure

    def __repr__(self) -> str:
        return f"<HeadRanking over {len(self.questions)} questions: best is {self.ranking[0]}>"


def rank_heads(locator: Locator, questions: Iterable[Sequence[Any]], **options: Any) -> HeadRanking:
    """Each question is (image, prompt), or (image, prompt, answer) to use that answer's boxes."""
    shares = {}
    for number, question in enumerate(progress(questions, "Heads", "question")):
        if not isinstance(question, tuple | list) or len(question) not in (2, 3):
            raise OptionError(
                f"Item {number} is no question: give (image, prompt) or (image, prompt, answer)."
            )
        image, prompt = question[:2]
        answer = question[2] if len(question) == 3 else None
        try:
            explanation = locator.explain(image, prompt, answer=answer, **options)
        except ImageError as error:
            log.warning("Question %d is left out. %s", number, error)
            continue
        if len(explanation.result):
            shares[number] = explanation._head_shares()
    if not shares:
        raise OptionError("No answer has a box or a point: ask about things that the images show.")
    inside, in_image = np.stack(list(shares.values()), axis=1, dtype=float)
    return HeadRanking(inside, in_image, list(shares))
