"""The flags that say what the detect command looks for."""

import argparse
import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import get_args

from la_jax import prompts
from la_jax.cli.flags import GROUP_HELP, count
from la_jax.detection.questions import Questions
from la_jax.errors import OptionError, PromptError
from la_jax.files import decode_text
from la_jax.processing.images import read_image
from la_jax.processing.visual_prompts import BOX_FORMAT, BoxFormat, VisualPrompt

log = logging.getLogger(__name__)

_WORD_FLAGS = "classes", "classes_file", "query", "prompt", "task", "classes_per_query"
_MOST_BYTES = 4 * prompts.MAX_CHARACTERS  # of a file of classes

# How other tools take a list: "a, b", "a . b .", "a. b.", "a; b", "a|b" or "[a, b]".
_LIST_HABITS = re.compile(r"[,;|\n，、]|\s\.|\.\s*$|^\s*[\[{]|\]\s*$|[a-z]{4}\. ")


def add_question_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to look for")
    one_of = group.add_mutually_exclusive_group()
    for flag, metavar, meaning in (
        ("--classes", "NAME", "find every instance of these classes"),
        ("--query", "TEXT", "phrases for --task, each asked on its own"),
        ("--prompt", "TEXT", "whole sentences, given to the model as they are"),
    ):
        one_of.add_argument(flag, nargs="+", action="extend", metavar=metavar, help=meaning)
    one_of.add_argument("--classes-file", metavar="FILE", help="classes, one on each line")
    group.add_argument(
        "--task",
        type=lambda name: name.replace("-", "_"),
        choices=list(prompts.TASKS),
        metavar="TASK",
        help="%(choices)s (default: detect for --classes, ground for --query)",
    )
    group.add_argument(
        "--classes-per-query",
        type=count(),
        metavar="N",
        help=GROUP_HELP,
    )

    add = parser.add_argument_group(
        "visual prompt (the published weights were not trained for one: see finetune)"
    ).add_argument
    add(
        "--visual-prompt",
        nargs="+",
        action="extend",
        metavar="IMAGE",
        help="find what these examples show; no other question is needed",
    )
    add(
        "--visual-prompt-box",
        nargs=4,
        type=float,
        metavar=("X1", "Y1", "X2", "Y2"),
        help="cut the example out of each input",
    )
    add(
        "--visual-prompt-box-format",
        choices=get_args(BoxFormat),
        help=f"thousandths or fractions of the sides, or pixels (default: {BOX_FORMAT})",
    )
    add(
        "--replace-text",
        metavar="TEXT",
        help="the words of the question that the example replaces (default: <visual_prompt>)",
    )


def read_questions(args: argparse.Namespace) -> Questions:
    if args.visual_prompt_box_format and not args.visual_prompt_box:
        raise OptionError("--visual-prompt-box-format describes a box: give --visual-prompt-box.")
    if "" in (args.visual_prompt or ()):
        raise OptionError("--visual-prompt is empty: give it a path.")
    visual = VisualPrompt.of({name: v for name, v in vars(args).items() if v is not None})
    if visual is None:
        return _in_words(args)
    has_words = any(getattr(args, flag) is not None for flag in _WORD_FLAGS)
    questions = _in_words(args) if has_words else Questions((prompts.category_set(),))
    for prompt in questions.prompts:
        visual.message(prompt)  # to refuse it before the model loads
    examples = tuple(map(read_image, visual.examples))
    return replace(questions, visual=replace(visual, examples=examples))


def _in_words(args: argparse.Namespace) -> Questions:
    given = args.classes if args.classes_file is None else _read_classes(Path(args.classes_file))
    task = args.task or ("detect" if given else "ground")
    words = given or args.query
    if args.prompt and args.task:
        raise OptionError("--prompt is a whole sentence: leave out --task, or use --query.")
    if args.classes_per_query and task != "detect":
        raise OptionError("--classes-per-query splits a class list: give one with --classes.")
    if args.prompt:
        for prompt in args.prompt:
            prompts.check_prompt(prompt)
        return Questions(tuple(args.prompt))
    if task == "read_text":
        if words:
            raise OptionError("--task read_text takes no query: use find_text for given words.")
        return Questions((prompts.read_text(),))
    if not words:
        raise PromptError("Nothing to look for: give --classes, --query or --prompt.")
    if task != "detect":
        return Questions(tuple(prompts.TASKS[task](phrase) for phrase in words))
    classes = given or [name for text in words for name in text.split(prompts.SEPARATOR)]
    if args.classes_file is None:
        _warn_of_lists(classes)
    query = prompts.detect(prompts.distinct_classes(classes))
    return Questions((query,), query.classes, classes_per_query=args.classes_per_query)


def _warn_of_lists(classes: list[str]) -> None:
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
    text = decode_text(data, path) if len(data) <= _MOST_BYTES else None
    if text is None or "\0" in text:
        raise PromptError(
            f"{path} is not a text file of at most 4 MB: give one class on each line."
        )
    names = [
        name for line in text.splitlines() if (name := " ".join(line.strip("\ufeff\x1a").split()))
    ]
    if not names:
        raise PromptError(f"{path} names no class: give one on each line.")
    if path.suffix.lower() in (".yaml", ".yml", ".json", ".csv") or _LIST_HABITS.search(names[0]):
        log.warning(
            "%s is read as one class on each line: %s", path, ", ".join(map(repr, names[:3]))[:200]
        )
    return names
