"""What a job asks about each image, and the record that it makes of the answers."""

import hashlib
import itertools
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from la_jax import prompts
from la_jax.config import check_choice
from la_jax.data.classes import first_spellings, names_in
from la_jax.data.dataset import Target
from la_jax.data.text_files import YAML_SUFFIXES
from la_jax.data.writer import Labels
from la_jax.errors import OptionError, PromptError
from la_jax.files import decode_text
from la_jax.filters import Filters
from la_jax.processing.images import read_image
from la_jax.processing.visual_prompts import VisualPrompt
from la_jax.prompts import Prompt
from la_jax.result import Result, merge_results

log = logging.getLogger(__name__)

_MOST_BYTES = 4 * prompts.MAX_CHARACTERS  # of a file of classes

# How other tools take a list: "a, b", "a . b .", "a. b.", "a; b", "a|b" or "[a, b]".
_LIST_HABITS = re.compile(r"[,;|\n，、]|\s\.|\.\s*$|^\s*[\[{]|\]\s*$|[a-z]{4}\. ")

Record = dict[str, Any]  # a line of the output


class Words(NamedTuple):
    """What to look for, as the flags of these names give it."""

    classes: Sequence[str] | None = None
    classes_file: str | os.PathLike[str] | None = None
    query: Sequence[str] | None = None
    prompt: Sequence[Prompt] | None = None
    task: str | None = None
    classes_per_query: int | None = None


@dataclass(frozen=True)
class Questions:
    """Prompts for one image: each a question of its own, or the groups of one class list."""

    prompts: tuple[Prompt, ...]
    split_classes: tuple[str, ...] = ()
    visual: VisualPrompt | None = None  # that goes with each prompt; its examples have been read
    classes_per_query: int | None = None  # None leaves it to the model

    @classmethod
    def of(cls, words: "Words", options: Mapping[str, Any]) -> "Questions":
        """`options` may hold a visual prompt."""
        if options.get("visual_prompt_box_format") and options.get("visual_prompt_box") is None:
            raise OptionError(
                "--visual-prompt-box-format describes a box: give --visual-prompt-box."
            )
        if (visual := VisualPrompt.of(options)) is None:
            return _in_words(words)
        if any(isinstance(example, str) and not example for example in visual.examples):
            raise OptionError("--visual-prompt is empty: give it a path.")
        questions = cls((prompts.category_set(),)) if words == Words() else _in_words(words)
        for prompt in questions.prompts:
            visual.message(prompt)  # to refuse it before the model loads
        examples = tuple(map(read_image, visual.examples))
        return replace(questions, visual=replace(visual, examples=examples))

    def in_groups(self, usual: int) -> "Questions":
        """With its class list split, once the model is known."""
        if not self.split_classes:
            return self
        groups = prompts.detect_in_groups(self._named, self.classes_per_query or usual)
        return replace(self, prompts=groups)

    @property
    def classes(self) -> tuple[str, ...]:
        """Empty with a visual prompt, whose class only the answer names."""
        return () if self.visual else self._named

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes or the phrases, as a dataset has them. Empty if the model chooses any."""
        each = [getattr(p, "labels", ()) or prompts.classes_of(p) for p in self.prompts]
        is_fixed = all(each) and not self.visual
        return (
            tuple(dict.fromkeys(first_spellings(itertools.chain(*each)).values()))
            if is_fixed
            else ()
        )

    @property
    def _named(self) -> tuple[str, ...]:
        names = (name for prompt in self.prompts for name in prompts.classes_of(prompt))
        return tuple(dict.fromkeys(names))

    def visual_identity(self) -> dict[str, Any]:
        """For a job's settings. The examples count by their pixels, so they may be moved."""
        if self.visual is None:
            return {}
        examples = [(e.size, hashlib.sha256(e.tobytes()).hexdigest()) for e in self.visual.examples]
        return self.visual.keywords() | {"visual_prompt": examples}

    def combine(self, answers: Sequence[Result]) -> Record:
        """The answer to each prompt, as one record."""
        record = merge_results(answers, self.classes).to_dict()
        if len(answers) > 1 and not self.split_classes:
            parts = [answer.to_dict() for answer in answers]
            for kind in "detections", "points":
                record[kind] = [
                    entry | {"query": index}
                    for index, part in enumerate(parts)
                    for entry in part[kind]
                ]
            record["queries"] = [
                {"prompt": str(prompt), "answer": answer.answer, "stop_reason": answer.stop_reason}
                for prompt, answer in zip(self.prompts, answers, strict=True)
            ]
        return record


def filtered(record: Record, filters: Filters) -> Record:
    if filters == Filters() or "error" in record:
        return record
    record = dict(record)
    for kind, place in ("detections", "box"), ("points", "point"):
        found = record[kind]
        columns = (
            [each.get(key) for each in found] for key in (place, "label", "score", "unasked")
        )
        record[kind] = [
            each for each, kept in zip(found, filters.keep(*columns), strict=True) if kept
        ]
    return record


def labels_of(record: Record) -> Labels:
    """What a dataset keeps of it."""
    boxes, size = record["detections"], record["image"]
    marks = {key: record[key] for key in ("frame", "time", "unanswered") if key in record}
    return Labels(
        (size["width"], size["height"]),
        [(b["label"] or "unlabelled", Target(tuple(b["box"]), score=b["score"])) for b in boxes],
        marks=marks | ({"cut_short": True} if record["stop_reason"] == "length" else {}),
        unasked=frozenset(box["label"] or "unlabelled" for box in boxes if box.get("unasked")),
    )


def _in_words(asked: Words) -> Questions:
    if sum(each is not None for each in asked[:4]) > 1:
        raise OptionError("Give only one of classes, classes_file, query and prompt.")
    if asked.task:
        check_choice("task", asked.task, tuple(prompts.TASKS))
    given = asked.classes if asked.classes_file is None else _read_classes(Path(asked.classes_file))
    task = asked.task or ("detect" if given else "ground")
    words = given or asked.query
    if asked.prompt and asked.task:
        raise OptionError("--prompt is a whole sentence: leave out --task, or use --query.")
    if asked.classes_per_query and task != "detect":
        raise OptionError("--classes-per-query splits a class list: give one with --classes.")
    if asked.prompt:
        for prompt in asked.prompt:
            prompts.check_prompt(prompt)
        return Questions(tuple(asked.prompt))
    if task == "read_text":
        if words:
            raise OptionError("--task read_text takes no query: use find_text for given words.")
        return Questions((prompts.read_text(),))
    if not words:
        raise PromptError("Nothing to look for: give --classes, --query or --prompt.")
    if task != "detect":
        return Questions(tuple(prompts.TASKS[task](phrase) for phrase in words))
    classes = given or [name for text in words for name in text.split(prompts.SEPARATOR)]
    query = prompts.detect(prompts.distinct_classes(classes))
    return Questions((query,), query.classes, classes_per_query=asked.classes_per_query)


def warn_of_lists(classes: Sequence[str]) -> None:
    for name in classes:
        is_file = "." in name and os.path.isfile(name)  # noqa: PTH113 (Path.is_file may raise)
        if is_file or name.lower().endswith((".txt", ".names", ".yaml", ".json", ".csv")):
            log.warning("%r is taken as one class. To read a file, use --classes-file.", name)
            return
        if _LIST_HABITS.search(name):
            log.warning("%r is taken as one class. Separate classes with spaces.", name[:80])
            return


def _read_classes(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise PromptError(f"Cannot read {path} ({error.strerror}): give a text file.") from error
    text = decode_text(data, path) if len(data) <= _MOST_BYTES else "\0"
    if text is None and b"\0" not in data:
        raise PromptError(f"{path} is in an unknown encoding: save it as UTF-8.")
    if text is None or "\0" in text:
        raise PromptError(
            f"{path} is not a text file of at most 4 MB: give one class on each line."
        )
    if path.suffix.lower() in (*YAML_SUFFIXES, ".json") or re.search(r"(?m)^names:", text):
        return list(names_in(text, path).values())
    names = [
        name for line in text.splitlines() if (name := " ".join(line.strip("\ufeff\x1a").split()))
    ]
    if not names:
        raise PromptError(f"{path} names no class: give one on each line.")
    if path.suffix.lower() == ".csv" or _LIST_HABITS.search(names[0]):
        log.warning(
            "%s is read as one class on each line: %s", path, ", ".join(map(repr, names[:3]))[:200]
        )
    return names
