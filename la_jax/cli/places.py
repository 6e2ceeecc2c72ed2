"""The flags that say which files the detect command reads and writes."""

import argparse
import codecs
import io
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from la_jax import demo
from la_jax.cli.flags import count
from la_jax.detection.drawings import drawing_paths
from la_jax.detection.sources import Reading, Source, Sources
from la_jax.errors import OptionError, OutputError
from la_jax.feeds import polled
from la_jax.files import check_writable
from la_jax.processing.folders import SUFFIXES
from la_jax.processing.video import WRITTEN_SUFFIXES, is_video

_PATHS_AHEAD = 4096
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


def _sources(given: list[str], needs_all: bool) -> Sources:
    """The paths on stdin are taken as they come, unless the job `needs_all` before it starts."""
    if "-" not in given or Path("-").exists():
        return Sources(given)
    place, listed = given.index("-"), []
    before, after = given[:place], [path for path in given[place:] if path != "-"]
    arriving = polled(_from_stdin(), ahead=_PATHS_AHEAD)
    for path in arriving:
        if path is not None:
            listed.append(path)
        elif listed and not needs_all:
            sources = Sources([*before, *listed])
            sources.arriving = itertools.chain(arriving, after)
            return sources
    if not listed:
        raise OptionError("--input - found no paths on stdin: give one on each line.")
    return Sources([*before, *listed, *after])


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


def _annotated(given: str, sources: list[Source]) -> tuple[Path, list[Path]]:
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
