"""What the detect command asks of each image, and how the answers become one line of JSON."""

import argparse
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from la_jax import prompts
from la_jax.cli.flags import count
from la_jax.errors import OptionError, PromptError
from la_jax.prompts import Prompt
from la_jax.result import Result, merge_results

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Questions:
    """Prompts for one image: each a question of its own, or the groups of one class list."""

    prompts: tuple[Prompt, ...]
    split_classes: tuple[str, ...] = ()

    @property
    def classes(self) -> tuple[str, ...]:
        names = (name for prompt in self.prompts for name in prompts.classes_of(prompt))
        return tuple(dict.fromkeys(names))

    def combine(self, answers: Sequence[Result]) -> tuple[Result, dict[str, Any]]:
        """The answer to each prompt, as one result to draw and one record to print."""
        merged = merge_results(answers, self.classes)
        record = merged.to_dict()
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
        return merged, record


def add_question_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to look for")
    one_of = group.add_mutually_exclusive_group()
    for flag, metavar, meaning in (
        ("--classes", "NAME", "find every instance of these classes"),
        ("--query", "TEXT", "phrases for --task, each asked on its own"),
        ("--prompt", "TEXT", "whole sentences, given to the model as they are"),
    ):
        one_of.add_argument(flag, nargs="+", action="extend", metavar=metavar, help=meaning)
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
        help="ask for a long class list in groups of N (default: all at once)",
    )


def read_questions(args: argparse.Namespace) -> Questions:
    task = args.task or ("detect" if args.classes else "ground")
    words = args.classes or args.query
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
    classes = args.classes or [name for text in words for name in text.split(prompts.SEPARATOR)]
    if len(classes) == 1 and "," in classes[0]:
        log.warning("%r is taken as one class. Separate classes with spaces.", classes[0])
    return Questions(prompts.detect_in_groups(classes, args.classes_per_query), tuple(classes))
