"""Which heads look at the box, over many images."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from la_jax.analysis.showing import plots, progress
from la_jax.errors import ImageError, OptionError
from la_jax.explain.heads import HeadScore, ranked
from la_jax.locator import Locator

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)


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

    def plot(self) -> "Figure":
        """Every head's mean, and the spread of the best heads over the questions."""
        return plots().heads(self)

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
