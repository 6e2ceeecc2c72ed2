"""Find things in images. Prints one line of JSON for each image.

examples:
  la-jax detect --model demo --classes "red square" "green circle" --annotated annotated.png
  la-jax detect --input photos/ --classes cat remote --coco labels.json
  la-jax detect --input screen.png --task gui --query "the search button"
  la-jax detect --input clip.mp4 --every 10 --classes car --output cars.jsonl --annotated cars.mp4

Repeat a command that writes --output or a dataset to resume it, or to add new images.
"""

from la_jax.runs import signals

if __name__ == "__main__":
    signals.exit_when_interrupted()  # before the slow imports

import argparse
import logging
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from la_jax import demo, prompts
from la_jax.cli import flags
from la_jax.cli.console import leave, progress, run
from la_jax.cli.processes import add_process_flags, check_process_flags, find_processes, join
from la_jax.errors import OptionError
from la_jax.files.paths import public_name
from la_jax.labelling.job import PLACES, LateModel, label
from la_jax.labelling.questions import Words
from la_jax.processing.visual_prompts import BOX_FORMAT, KEYWORDS, BoxFormat

if TYPE_CHECKING:
    from la_jax.locator import Locator

log = logging.getLogger("la_jax")

_SETTINGS = (
    *(*Words._fields, *KEYWORDS, *PLACES, "tile", "tile_overlap", "batch_size"),
    *("all_frames", "every", "allow_truncated", "restart", "images"),
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = flags.new_parser("detect", __doc__ or "")
    parser.usage = "%(prog)s --input PATH... (--classes | --query | --prompt) TEXT... [flags]"
    _add_question_flags(parser)
    _add_place_flags(parser)
    flags.add_filter_flags(parser)
    flags.add_tile_flags(parser)
    flags.add_model_flags(parser)
    flags.add_decoding_flags(parser)
    add_process_flags(parser)
    args = parser.parse_args(argv)
    check_process_flags(parser, args)
    return run(lambda: _detect(args), quiet=args.quiet, also_on=[signal.SIGTERM])


def _detect(args: argparse.Namespace) -> int:
    if not args.input and args.model != demo.NAME:
        raise OptionError("No image to look at: give images or a folder with --input.")
    given = {name: value for name in _SETTINGS if (value := getattr(args, name)) is not None}
    given.setdefault("output", "-")
    processes = find_processes(args, str([given.get(name) for name in PLACES]))

    def load() -> "Locator":
        join(processes, args)
        return flags.load_locator(args)

    files = [Path(each) for each in (args.model, args.mmproj, args.base) if each]
    summary = label(
        LateModel(public_name(args.model), files, load),
        args.input or demo.SAMPLE,
        **given | flags.filter_options(args) | flags.decoding_options(args),
        progress=progress,
        processes=processes,
    )
    if processes.index == 0:
        log.info("%s", summary)
    return 1 if summary.failed else 0


def _add_question_flags(parser: argparse.ArgumentParser) -> None:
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
        type=flags.count(),
        metavar="N",
        help=flags.GROUP_HELP,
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


def _add_place_flags(parser: argparse.ArgumentParser) -> None:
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
    add("--every", type=flags.count(), default=1, metavar="N", help="do every Nth frame or page")
    add("--allow-truncated", action="store_true", help="read an image whose end is missing")

    add = parser.add_argument_group("results").add_argument
    add("--output", metavar="FILE", help="write the JSON lines here instead of to stdout")
    add("--annotated", metavar="PATH", help="draw the results: an image, a video, or a folder")
    add(
        "--attention",
        metavar="FILE",
        help="where the model looked in one image: a figure, or the explorer as .html",
    )
    add("--restart", action="store_true", help="do all again; a dataset is kept as a backup")
    add("--quiet", action="store_true", help="print only warnings and errors on stderr")

    add = parser.add_argument_group("datasets (only added to: corrections stay)").add_argument
    add("--coco", metavar="FILE", help="COCO annotations")
    add("--images", metavar="DIR", help="that its names start from (default: the inputs' folder)")
    add("--yolo", metavar="DIR", help="images and labels for ultralytics")
    add("--labelme", metavar="DIR", help="images and JSON files for LabelMe and X-AnyLabeling")
    add("--label-studio", metavar="DIR", help="images, tasks and a label config for Label Studio")


if __name__ == "__main__":
    leave(main())
