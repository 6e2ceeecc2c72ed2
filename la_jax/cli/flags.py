"""The flags that mean the same in every command."""

import argparse
import dataclasses
import logging
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, get_args

from la_jax import __version__
from la_jax.config import CLASSES_PER_QUERY, DEFAULT_MODEL, Options, Precision, Template
from la_jax.data.dataset import Orientation
from la_jax.data.fields import BoxFormat
from la_jax.filters import Filters
from la_jax.modes import MODES
from la_jax.processing.tiles import OVERLAP, Tiling

if TYPE_CHECKING:
    from la_jax.locator import Locator


log = logging.getLogger(__name__)


GROUP_HELP = (
    f"ask for classes in groups of N (default: as the checkpoint says, or else {CLASSES_PER_QUERY})"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {' '.join(message.split())}. See {self.prog} --help.\n")


def new_parser(command: str, description: str) -> argparse.ArgumentParser:
    """A parser for `la-jax COMMAND` that knows --version and reports misuse in one line."""
    parser = _Parser(
        prog=f"la-jax {command}".strip(),
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # an abbreviation that works today would break with the next flag
    )
    parser.add_argument("--version", action="version", version=f"la-jax {__version__}")
    return parser


def count(least: int = 1) -> Callable[[str], int]:
    """An argparse type for whole numbers from `least` up."""

    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 10 and int(text) >= least):
            raise argparse.ArgumentTypeError(f"use a whole number from {least} up, not {text!r}")
        return int(text)

    return parse


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    precisions = get_args(Precision)
    add(
        "--model",
        default=DEFAULT_MODEL,
        help="a Hugging Face folder, a GGUF file, a Hub id (owner/name[:quantization or file]), "
        "or demo (default: %(default)s)",
    )
    add("--mmproj", metavar="FILE", help="the vision half of a llama.cpp pair of files")
    add(
        "--base", metavar="MODEL", help="the model under a PEFT adapter (default: the one it names)"
    )
    add("--revision", help="the branch, tag or commit of a Hub model")
    add(
        "--precision",
        choices=precisions,
        default="tuned",
        help="tuned is fast, int8 is faster on a CPU and errs about as much as bfloat16, "
        "exact is float32 throughout (default: %(default)s)",
    )
    add("--vision-precision", choices=precisions, help="the same for the vision tower alone")
    add("--device", default="auto", help="auto, cpu, gpu or tpu (default: %(default)s)")
    add("--threads", type=count(0), default=0, metavar="N", help="CPU threads (default: 0, all)")
    add(
        "--max-patches",
        type=count(),
        metavar="N",
        help="shrink images to about N patches of 14x14 pixels (default: the model's limit)",
    )
    add("--max-side", type=count(), metavar="PIXELS", help="shrink images to this longer side")


def add_tile_flags(parser: argparse.ArgumentParser) -> None:
    def size(text: str) -> tuple[int, int]:
        if not (sides := re.fullmatch(r"([0-9]{1,9})(?:[x×]([0-9]{1,9}))?", text.lower())):
            raise argparse.ArgumentTypeError(f"use WIDTHxHEIGHT, such as 896x672, not {text!r}")
        return int(sides[1]), int(sides[2] or sides[1])

    add = parser.add_argument_group("small objects").add_argument
    add("--tile", type=size, metavar="WxH", help="search each image in tiles of this many pixels")
    add(
        "--tile-overlap",
        type=float,
        metavar="SHARE",
        help=f"of a side that neighbouring tiles share (default: {OVERLAP})",
    )


def tile_options(args: argparse.Namespace) -> dict[str, Any]:
    """The flags for tiles, checked, as keywords for `Locator.ask`."""
    tiling = Tiling.of(args.tile, args.tile_overlap)
    return {"tile": tiling.size, "tile_overlap": tiling.overlap} if tiling else {}


def add_filter_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("filters (changing them redoes no image)").add_argument
    add("--min-score", type=float, default=0, metavar="S", help="drop what scores below S")
    add("--nms", type=float, metavar="IOU", help="drop a box that overlaps a better one by more")
    add("--class-agnostic", action="store_true", help="let --nms compare boxes of any labels")
    add("--drop-unasked", action="store_true", help="drop labels that are none of the classes")


def filter_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `Filters`."""
    return {field.name: getattr(args, field.name) for field in dataclasses.fields(Filters)}


def add_decoding_flags(parser: argparse.ArgumentParser, with_batch_size: bool = True) -> None:
    """One flag for each field of `Options`, left None unless given, and --batch-size."""
    group = parser.add_argument_group("decoding")

    def add(flag: str, meaning: str, **details: Any) -> None:
        default = getattr(Options, flag.removeprefix("--").replace("-", "_"))
        group.add_argument(flag, help=f"{meaning} (default: {default})", **details)

    modes = "; ".join(f"{name} {mode.summary}" for name, mode in MODES.items())
    add("--mode", modes.replace("%", "%%"), choices=list(MODES))
    group.add_argument(
        "--no-guard",
        dest="guard",
        action="store_false",
        default=None,
        help="decode exactly as the official code does, invalid answers included",
    )
    add("--template", "the chat template", choices=get_args(Template))
    add("--max-new-tokens", "the longest answer", type=int, metavar="N")
    add("--temperature", "0 is greedy", type=float, metavar="T")
    add("--top-p", "sample from this much probability", type=float, metavar="P")
    add("--top-k", "sample from this many tokens; 0 is off", type=int, metavar="K")
    add("--repetition-penalty", "1 is off", type=float, metavar="R")
    add("--seed", "for sampling", type=int, metavar="N")
    if with_batch_size:
        meaning = "questions decoded together (default: chosen for the device)"
        group.add_argument("--batch-size", type=count(), metavar="N", help=meaning)


def decoding_options(args: argparse.Namespace) -> dict[str, Any]:
    """The decoding flags that were given, checked, as keywords for `Locator.ask`."""
    values = {name: getattr(args, name) for name in Options().plain()}
    given = {name: value for name, value in values.items() if value is not None}
    Options(**given)
    return given


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `Locator.load`, after the model."""
    names = "mmproj precision vision_precision device revision max_patches max_side base"
    return {name: getattr(args, name) for name in names.split()}


def load_locator(args: argparse.Namespace) -> "Locator":
    from la_jax.runtime.settings import limit_threads

    limit_threads(args.threads)  # before the next import starts JAX
    from la_jax.locator import Locator

    locator = Locator.load(args.model, **model_options(args))
    log.info("Back end: %s", locator.backend)
    return locator


READING_FLAGS = ("split", "strict", "orientation", "class_names", "box_format")


def add_dataset_flags(parser: argparse.ArgumentParser, required: bool = False) -> None:
    group = parser.add_argument_group("dataset")
    group.add_argument(
        "--annotations",
        required=required,
        metavar="PATH",
        help="a file or folder of COCO, LVIS, MDETR, RefCOCO, YOLO, Pascal VOC, LabelMe, "
        "Label Studio, CVAT, Hugging Face, ODVG, chat-message or the paper's annotations, or demo",
    )
    add_reading_flags(group, "val to evaluate, train to fine-tune")


def add_reading_flags(group: argparse._ArgumentGroup, usual_split: str) -> None:
    add = group.add_argument
    add("--images", metavar="DIR", help="the images' folder (default: where the format has them)")
    add(
        "--split",
        metavar="NAME",
        help=f"of a dataset that has several (default: {usual_split})",
    )
    add(
        "--strict",
        action="store_true",
        help="refuse a dataset with a bad annotation, rather than repair it or leave it out",
    )
    add(
        "--orientation",
        choices=get_args(Orientation),
        default="auto",
        help="whether boxes were drawn on photos after their EXIF rotation (upright) or before "
        "it (stored) (default: %(default)s, which goes by the evidence)",
    )
    add(
        "--class-names",
        metavar="FILE",
        help="names for classes that are only numbered: JSON, YAML, or one to a line "
        "(default: label_map.json, data.yaml or classes.txt near the annotations)",
    )
    add(
        "--box-format",
        choices=get_args(BoxFormat),
        help="what the four numbers of a bbox are (default: what the format prescribes)",
    )


def reading_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `read_dataset`."""
    return {name: getattr(args, name) for name in READING_FLAGS}
