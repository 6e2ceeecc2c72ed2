"""The sentences that the model was trained on.

Their grammar is the training data's, slips included.
"""

import logging
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from la_jax.config import check_count
from la_jax.errors import PromptError

log = logging.getLogger(__name__)

__all__ = [
    "Prompt",
    "Query",
    "detect",
    "find_text",
    "ground",
    "ground_one",
    "gui",
    "point",
    "read_text",
]

SEPARATOR = "</c>"
VISUAL_PROMPT = "<visual_prompt>"  # where an example stands, if the question has one
COORDINATE_SCALE = 1000  # the token <1000> is the image's far edge
BOX, POINT = 4, 2  # coordinates

MAX_CHARACTERS = 1_000_000  # far past any context, and refused without tokenizing

_DETECT = "Locate all the instances that matches the following description: "
_CATEGORY_SET = "Detect all the objects in the image that belong to the category set: "


@dataclass(frozen=True)
class Query:
    """A question: `pieces` of plain text with a separator token between each two.

    The other fields say what a valid answer is.
    """

    pieces: tuple[str, ...]
    classes: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()  # the classes, or the phrase. Without any, labels are free.
    coordinates: int = 0  # of each place: 4 for a box, 2 for a point, 0 for either
    has_grammar: bool = False  # whether the guard holds the decoder to those two
    asks_again: bool = False  # once, for the classes that its answer leaves out

    @property
    def text(self) -> str:
        return SEPARATOR.join(self.pieces)

    def __str__(self) -> str:
        return self.text


Prompt = str | Query


def detect(classes: str | Iterable[str]) -> Query:
    """Every instance of each class. A lone string is one class."""
    given = [classes] if isinstance(classes, str) else classes
    names = tuple(_checked(name, "A class name").strip() for name in given)
    if not names:
        raise PromptError("The list of classes is empty: name at least one.")
    pieces = list(names)
    pieces[0] = _DETECT + pieces[0]
    pieces[-1] += "."
    return Query(tuple(pieces), names, names, BOX, has_grammar=True)


def ground(phrase: str) -> Query:
    """Everything that fits a description."""
    return _about("Locate all the instances that match the following description: ", phrase)


def ground_one(phrase: str) -> Query:
    """The one thing that fits a description."""
    return _about("Locate a single instance that matches the following description: ", phrase)


def find_text(phrase: str) -> Query:
    """Where some words are written."""
    return _about("Please locate the text referred as ", phrase)


def read_text() -> Query:
    """All the writing, each box labelled with its words."""
    return Query(("Detect all the text in box format.",), coordinates=BOX, has_grammar=True)


def gui(phrase: str) -> Query:
    """A region of a user interface."""
    return _about("Locate the region that matches the following description: ", phrase)


def point(phrase: str) -> Query:
    """Points in place of boxes."""
    return _about("Point to: ", phrase, POINT)


def category_set(name: str = VISUAL_PROMPT) -> Query:
    """The sentence with which visual prompts are taught. Its answers keep the official tokens."""
    return replace(_about(_CATEGORY_SET, name), labels=(), has_grammar=False)


TASKS: dict[str, Callable[..., Query]] = {
    task.__name__: task for task in (detect, ground, ground_one, find_text, read_text, gui, point)
}


def detect_in_groups(classes: str | Iterable[str], size: int) -> tuple[Query, ...]:
    """Queries of at most `size` classes, each of which asks again for those that it misses."""
    check_count("classes_per_query", size)
    names = distinct_classes(classes)
    groups = (names[start : start + size] for start in range(0, len(names), size))
    return tuple(replace(detect(group), asks_again=True) for group in groups)


def distinct_classes(classes: str | Iterable[str]) -> tuple[str, ...]:
    first: dict[str, str] = {}
    for name in detect(classes).classes:
        if label_key(name) in first:
            log.warning("The class %r is named more than once, and is asked for once.", name)
        first.setdefault(label_key(name), name)
    return tuple(first.values())


@lru_cache(maxsize=2**14)
def label_key(label: str) -> str:
    """A label for comparing: without regard to case, spaces or underscores."""
    return "".join(unicodedata.normalize("NFKC", label).casefold().replace("_", " ").split())


def check_prompt(prompt: Prompt) -> None:
    _checked(prompt.text if isinstance(prompt, Query) else prompt, "The prompt")


def classes_of(prompt: Prompt) -> tuple[str, ...]:
    """The classes that a prompt asks for, also when the detect sentence was typed out."""
    if isinstance(prompt, Query):
        return prompt.classes
    sentence = prompt.strip()
    if not sentence.startswith(_DETECT):
        return ()
    names = sentence.removeprefix(_DETECT).removesuffix(".").split(SEPARATOR)
    return tuple(name.strip() for name in names if name.strip())


def _about(opening: str, phrase: str, coordinates: int = BOX) -> Query:
    phrase = _checked(phrase, "The query").strip()
    return Query((f"{opening}{phrase}.",), (), (phrase,), coordinates, has_grammar=True)


def _checked(words: object, name: str) -> str:
    if not isinstance(words, str):
        raise PromptError(f"{name} is of type {type(words).__name__}: give it as text.")
    if not words.strip():
        raise PromptError(f"{name} is empty: say what to look for.")
    if len(words) > MAX_CHARACTERS:
        raise PromptError(f"{name} has over {MAX_CHARACTERS:,} characters: shorten it.")
    if re.search("[\ud800-\udfff]", words):  # how Python holds bytes that it could not decode
        raise PromptError(f"{name} is not valid Unicode: give it as UTF-8.")
    return words
