"""The detect command's own flags: what it looks for, and which files it reads and writes."""

import argparse
import codecs
import io
import itertools
import logging
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from la_jax import demo, prompts
from la_jax.cli.flags import GROUP_HELP, count
from la_jax.errors import OptionError, OutputError, PromptError
from la_jax.feeds import polled
from la_jax.files import check_writable, decode_text
from la_jax.labelling.outputs import drawing_paths
from la_jax.labelling.plan import InputFile, InputFiles, Questions, Reading
from la_jax.processing.folders import SUFFIXES
from la_jax.processing.frames import WRITTEN_SUFFIXES, is_video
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


_PATHS_AHEAD = 4096
_LIST_SECONDS = 1  # a list that ends sooner is checked as a whole, before the model loads
_STDOUT = ("-", "/dev/stdout")
_PATH_FLAGS = "input", "output", "annotated", "coco", "yolo", "attention"


def add_place_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("inputs").add_argument
    add(
        "--input",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="images, folders or videos; - reads paths from stdin; demo is a sample image, "
        "and the default with --model demo",
    )
    add("--all-frames", action="store_true", help="do every page of a TIFF, or frame of a GIF")
    add("--every", type=count(), default=1, metavar="N", help="do every Nth frame or page")
    add("--allow-truncated", action="store_true", help="read an image whose end is missing")

    add = parser.add_argument_group("results").add_argument
    add("--output", metavar="FILE", help="write the JSON lines here instead of to stdout")
    add("--annotated", metavar="PATH", help="draw the results: an image, a video, or a folder")
    add("--coco", metavar="FILE", help="also write the boxes as COCO annotations")
    add("--yolo", metavar="DIR", help="also write the images and boxes as a YOLO dataset")
    add(
        "--attention",
        metavar="FILE",
        help="where the model looked in one image: a figure, or the explorer as .html",
    )
    add(
        "--restart", action="store_true", help="do all again, where a repeated command would resume"
    )
    add("--quiet", action="store_true", help="print only warnings and errors on stderr")


def read_places(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of a `Plan` that are about files."""
    if not args.input and args.model != demo.NAME:
        raise OptionError("No image to look at: give images or a folder with --input.")
    for flag in _PATH_FLAGS:
        # Most likely an unset shell variable. As a path it would mean the current folder.
        value = getattr(args, flag)
        if "" in (value if isinstance(value, list) else [value]):
            raise OptionError(f"--{flag} is empty: give it a path.")
    # Those files are named from the folder that holds all the inputs.
    sources = _sources(args.input or [demo.SAMPLE], args.annotated or args.yolo or args.attention)
    reading = Reading(args.all_frames, args.every, args.allow_truncated)
    if args.every > 1 and not (sources.arriving or any(map(reading.has_frames, sources))):
        raise OptionError("--every chooses among frames: give a video, or --all-frames.")
    files = {
        flag: getattr(args, flag) and Path(getattr(args, flag))
        for flag in ("output", "coco", "attention")
    }
    files["output"] = None if args.output in _STDOUT else files["output"]
    folder, annotated = _annotated(args.annotated, sources) if args.annotated else (None, [])
    yolo = args.yolo and Path(args.yolo)

    folders = (source.path.parent for source in sources)
    if yolo and _identity(yolo / "images" / "train") in map(_identity, set(folders)):
        raise OutputError(f"{yolo}/images/train holds inputs: give --yolo another folder.")

    outputs = [*filter(None, files.values()), *([yolo / "data.yaml"] if yolo else [])]
    others = [Path(p) for p in (args.model, args.mmproj, args.base, args.classes_file) if p]
    others += map(Path, args.visual_prompt or ())
    check_distinct([*outputs, *annotated], [*(source.path for source in sources), *others])
    for path in *outputs, *{path.parent: path for path in annotated}.values():
        check_writable(path)
    return files | {
        "sources": sources,
        "reading": reading,
        "yolo": yolo,
        "annotated": annotated,
        "annotated_folder": folder,
    }


def check_distinct(outputs: list[Path], inputs: Iterable[Path]) -> None:
    read = set(map(_identity, inputs)) if outputs else set()
    written = set()
    for path in outputs:
        identity = _identity(path)
        if identity in read:
            raise OutputError(f"{path} is an input: write the results somewhere else.")
        if identity in written and not path.is_char_device():
            raise OutputError(f"Two outputs would both be {path}: give each its own name.")
        written.add(identity)


def _sources(given: list[str], needs_all: bool) -> InputFiles:
    """The paths on stdin are taken as they come, unless the job `needs_all` before it starts."""
    if "-" not in given or Path("-").exists():
        return InputFiles(given)
    place, listed = given.index("-"), []
    before, after = given[:place], [path for path in given[place:] if path != "-"]
    arriving = polled(_from_stdin(), ahead=_PATHS_AHEAD)
    deadline = time.monotonic() + _LIST_SECONDS
    for path in arriving:
        listed += [path] if path else []
        if listed and not needs_all and (path is None or time.monotonic() > deadline):
            sources = InputFiles([*before, *listed])
            sources.arriving = itertools.chain(arriving, after)
            return sources
    if not listed:
        raise OptionError("--input - found no paths on stdin: give one on each line.")
    return InputFiles([*before, *listed, *after])


def _from_stdin() -> Iterator[str]:
    """One on each line, or separated by zero bytes as `find -print0` gives them."""
    # Unbuffered, since Python cannot end while a thread waits on a buffer.
    stream = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer) if sys.stdin else io.BytesIO()
    rest, has_zeros = b"", False
    for data in itertools.chain(iter(lambda: stream.read(2**16), b""), [None]):
        has_zeros |= b"\0" in (data or b"")
        *lines, rest = re.split(b"\0" if has_zeros else b"[\r\n]", rest + (data or b""))
        for line in filter(bytes.strip, lines if data else [rest]):
            yield os.fsdecode(line.removeprefix(codecs.BOM_UTF8))


def _annotated(given: str, sources: list[InputFile]) -> tuple[Path, list[Path]]:
    """The folder of the drawings, and each source's."""
    target = Path(given)
    if not (given.endswith(("/", os.sep)) or target.is_dir()):
        if len(sources) == 1 and sources[0].is_named:
            if is_video(sources[0].path) and target.suffix.lower() not in WRITTEN_SUFFIXES:
                raise OptionError(
                    f"--annotated {given} is not the name of a video: end it in .mp4."
                )
            if is_video(target) and not is_video(sources[0].path):
                raise OptionError(
                    f"--annotated {given} names a video, but the input is none: use .png."
                )
            return target.parent, [target]
        if target.suffix.lower() in SUFFIXES or is_video(target) or target.exists():
            raise OptionError(f"--annotated {given} is one file: give a folder for several inputs.")
    return target, drawing_paths(target, sources)


def _identity(path: Path) -> object:
    """The same for all the names of one file, whether or not it exists yet."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
