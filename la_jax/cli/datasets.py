"""The flags that say which dataset to read, and how. `evaluate` and `finetune` share them."""

import argparse
from typing import Any, get_args

from la_jax.data.dataset import Orientation
from la_jax.data.fields import BoxFormat

READING_FLAGS = ("split", "strict", "orientation", "class_names", "box_format")


def add_dataset_flags(parser: argparse.ArgumentParser, required: bool = False) -> None:
    add = parser.add_argument_group("dataset").add_argument
    add(
        "--annotations",
        required=required,
        metavar="PATH",
        help="a file or folder of COCO, LVIS, MDETR, RefCOCO, YOLO, Pascal VOC, Hugging Face, "
        "ODVG, chat-message or the paper's annotations, or demo",
    )
    add("--images", metavar="DIR", help="the images' folder (default: where the format has them)")
    add(
        "--split",
        metavar="NAME",
        help="of a dataset that has several (default: val to evaluate, train to fine-tune)",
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
