"""Which files the detect command reads and writes, all settled before the model loads."""

import argparse
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from la_jax import demo
from la_jax.errors import OptionError, OutputError
from la_jax.files import check_writable
from la_jax.processing.images import SUFFIXES, find_images

_STDOUT = ("-", "/dev/stdout")


@dataclass(frozen=True)
class Places:
    images: list[Path]
    names: list[str]  # of each image, relative to the folder that holds all the inputs
    lone: bool  # one image, named outright
    annotated: list[Path]  # one for each image, or none
    output: Path | None
    coco: Path | None
    attention: Path | None


def add_place_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("images and results").add_argument
    add(
        "--input",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="images or folders; demo is a sample image, and the default with --model demo",
    )
    add("--output", metavar="FILE", help="write the JSON lines here instead of to stdout")
    add("--annotated", metavar="PATH", help="draw the results: an image, or a folder for several")
    add("--coco", metavar="FILE", help="also write the boxes as COCO annotations")
    add("--attention", metavar="FILE", help="draw where the model looked, for one image")


def read_places(args: argparse.Namespace) -> Places:
    if not args.input and args.model != demo.NAME:
        raise OptionError("No image to look at: give images or a folder with --input.")
    for flag in "input", "output", "annotated", "coco", "attention":
        # Most likely an unset shell variable. As a path it would mean the current folder.
        value = getattr(args, flag)
        if "" in (value if isinstance(value, list) else [value]):
            raise OptionError(f"--{flag} is empty: give it a path.")
    inputs = [demo.resolve(path, demo.SAMPLE) for path in args.input or [demo.SAMPLE]]
    images = find_images(inputs)
    lone = images == inputs[:1]
    names = _relative_names(images, inputs)
    places = Places(
        images,
        names,
        lone,
        annotated=[] if args.annotated is None else _annotated_paths(args.annotated, names, lone),
        output=None if args.output in (None, *_STDOUT) else Path(args.output),
        coco=None if args.coco is None else Path(args.coco),
        attention=None if args.attention is None else Path(args.attention),
    )
    outputs = [path for path in (places.output, places.coco, places.attention) if path]
    model_files = [Path(path) for path in (args.model, args.mmproj) if path]
    _check_distinct([*outputs, *places.annotated], [*images, *model_files])
    for path in *outputs, *{path.parent: path for path in places.annotated}.values():
        check_writable(path)
    return places


def _relative_names(images: list[Path], inputs: list[Path]) -> list[str]:
    folders = [path if path.is_dir() else path.parent for path in inputs]
    # Not resolved: a dataset of links is known by the names of the links.
    root = os.path.commonpath([os.path.abspath(folder) for folder in folders])  # noqa: PTH100
    return [Path(os.path.relpath(image, root)).as_posix() for image in images]


def _annotated_paths(given: str, names: list[str], lone: bool) -> list[Path]:
    target = Path(given)
    if not (given.endswith(("/", os.sep)) or target.is_dir()):
        if lone:
            return [target]
        if target.suffix.lower() in SUFFIXES or target.exists():
            raise OptionError(f"--annotated {given} is one file: give a folder for several images.")
    paths, used = [], set()
    for name in names:
        # Folded, because many file systems take a.png and A.png for the same file.
        free = next(option for option in _output_names(name) if option.casefold() not in used)
        used.add(free.casefold())
        paths.append(target / free)
    return paths


def _output_names(name: str) -> Iterator[str]:
    """Names for an image's annotated copy, best first. All but JPEGs and PNGs become PNGs."""
    suffix = Path(name).suffix
    if suffix.lower() in (".jpg", ".jpeg", ".png"):
        name = name.removesuffix(suffix)
    else:
        suffix = ".png"
    yield name + suffix
    yield from (f"{name}-{number}{suffix}" for number in itertools.count(2))


def _check_distinct(outputs: list[Path], inputs: list[Path]) -> None:
    read = {_identity(path) for path in inputs} if outputs else set()
    written = set()
    for path in outputs:
        identity = _identity(path)
        if identity in read:
            raise OutputError(f"{path} is an input: write the results somewhere else.")
        if identity in written and not path.is_char_device():
            raise OutputError(f"Two outputs would both be {path}: give each its own name.")
        written.add(identity)


def _identity(path: Path) -> object:
    """The same for all the names of one file, whether or not it exists yet."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
