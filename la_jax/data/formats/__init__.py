"""The dataset formats, and telling which one a file or a folder has.

To add a format, write its file here and give it a row in `JSON_FORMATS` or `FILE_FORMATS`. The
first row that matches reads the file. `_read_folder` finds the file that a folder stands for.
"""

import itertools
from pathlib import Path

from la_jax.data.context import ReadContext, UnknownFormat, is_split_name
from la_jax.data.dataset import Dataset
from la_jax.data.fields import listed
from la_jax.data.formats import (
    chat,
    coco,
    cvat,
    huggingface,
    label_studio,
    labelme,
    odvg,
    paper,
    refcoco,
    voc,
    yolo,
)
from la_jax.data.text_files import COMPRESSED, YAML_SUFFIXES, has_key, read_records
from la_jax.errors import DatasetError

# Each row: the words for it in messages, whether a file's JSON records are in it, and its reader.
JSON_FORMATS = (
    ("the official trainer's mixture", chat.is_mixture, chat.read_mixture),
    ("Label Studio's tasks", label_studio.is_label_studio, label_studio.read_label_studio),
    ("LabelMe's JSON (with shapes)", labelme.is_labelme, labelme.read_labelme_file),
    ("COCO, LVIS or MDETR JSON (with images and annotations)", coco.is_coco, coco.read_coco),
    ("ODVG (with grounding or detection)", odvg.is_odvg, odvg.read_odvg),
    ("the paper's JSONL (with gt)", paper.is_paper, paper.read_paper),
    ("chat JSONL (with messages or conversations)", chat.is_chat, chat.read_chat),
    ("Hugging Face's metadata.jsonl (with objects)", huggingface.is_rows, huggingface.read_rows),
)

# Likewise, but known by the file's path and its first bytes.
FILE_FORMATS = (
    ("Hugging Face's Parquet", huggingface.is_parquet, huggingface.read_parquet),
    ("CVAT's XML", cvat.is_cvat, cvat.read_cvat),
    ("Pascal VOC's XML", voc.is_voc, voc.read_voc),
    ("RefCOCO's refs(*).p", refcoco.is_refcoco, refcoco.read_refcoco),
    ("YOLO's data.yaml", yolo.is_yolo, yolo.read_yolo),
)

# The file that stands for a folder. Roboflow writes the fourth, and Label Studio the fifth.
_MAIN_FILES = (
    *("data.yaml", "dataset.yaml", "metadata.jsonl", "_annotations.coco.json"),
    *("result.json", "refs(*).p", "[!.]*.yaml", "[!.]*.yml", label_studio.TASKS),
)
_PADDING = b"\xef\xbb\xbf\xff\xfe\x1a \t\r\n"  # byte-order marks and blanks


def read_any(context: ReadContext) -> Dataset:
    try:
        return _read_path(context)
    except UnknownFormat:
        *most, last = [words for words, _, _ in JSON_FORMATS + FILE_FORMATS]
        raise DatasetError(
            f"{context.path} is in no known layout: give {', '.join(most)} or {last}."
        ) from None
    except OSError as error:
        raise DatasetError(
            f"Cannot read {error.filename or context.path} ({error.strerror or error}): give "
            "annotations that are readable."
        ) from error


def _read_path(context: ReadContext) -> Dataset:
    return _read_folder(context) if context.path.is_dir() else _read_file(context)


def _read_file(context: ReadContext) -> Dataset:
    """JSON is known by its content, whatever its name."""
    path = context.path
    start, suffix = _start(path), path.suffix.lower()
    if start.startswith(b"version https://git-lfs"):
        raise DatasetError(f"{path} is a Git LFS pointer: fetch the file with git lfs pull.")
    if suffix in YAML_SUFFIXES:  # YAML has braces too
        is_json = start.startswith((b'{"', b"[", b"{\n"))
    else:  # reading it as JSON also says that a file is empty or compressed
        is_json = not start or start.startswith((b"{", b"[", *COMPRESSED))
    if not is_json:
        for _, matches, read in FILE_FORMATS:
            if matches(path, start):
                return read(context)
        if suffix not in (".json", ".jsonl"):
            raise UnknownFormat
    return _read_json(context)


def _start(path: Path) -> bytes:
    if not path.is_file():  # a pipe can be read only once
        return b""
    with path.open("rb") as file:
        return file.read(4096).replace(b"\0", b"").lstrip(_PADDING)  # UTF-16 too


def _read_json(context: ReadContext) -> Dataset:
    records = read_records(context.path)
    if context.keep_conversations and has_key(records, "conversations"):
        return chat.read_chat(records, context)  # whatever other annotations it carries
    for _, matches, read in JSON_FORMATS:
        if matches(records):
            return read(records, context)
    if has_key(records, "image_id", "predictions"):
        raise DatasetError(
            f"{context.path} holds predictions without their truth: give it with --predictions, "
            "and the annotations with --annotations."
        )
    raise UnknownFormat


def _read_folder(context: ReadContext) -> Dataset:
    folder = context.path
    for pattern in _MAIN_FILES:
        if found := sorted(path for path in folder.glob(pattern) if path.is_file()):
            context.path = _only(found, folder)
            return _read_file(context)
    if huggingface.parquet_files(folder):
        return huggingface.read_parquet(context)
    if exports := _cvat_files(folder):
        has_splits = len(exports) > 1 or any(map(is_split_name, exports))
        context.path = exports[context.choose_split(exports) if has_splits else min(exports)]
        return cvat.read_cvat(context)
    if voc.is_voc_folder(folder):
        return voc.read_voc(context)
    splits = {p.name: p for p in folder.iterdir() if is_split_name(p.name) and p.is_dir()}
    is_coco = any(folder.glob("annotations/[!.]*.json"))  # whose split folders hold only images
    parts = {
        p.stem.partition("_")[2]: p for p in sorted(folder.glob("annotations/instances_*.json"))
    }
    if len(parts) > 1 or any(map(is_split_name, parts)):
        context.path = parts[context.choose_split(parts)]
        return _read_file(context)
    if splits and not is_coco and "split" not in context.used:
        context.path = splits[context.choose_split(splits)]
        return _read_folder(context)
    if labelme.is_labelme_folder(folder):
        return labelme.read_labelme(context)
    if (folder / "labels").is_dir():
        context.path = folder / "labels"
        return _read_folder(context)
    lists = {p.stem: p for p in folder.glob("*.txt") if is_split_name(p.stem)}
    if lists and "split" not in context.used:  # as Darknet and CVAT write them
        context.path = lists[context.choose_split(lists)]
    elif not yolo.has_yolo_labels(folder):
        return _read_inside(context)
    return yolo.read_yolo_labels(context)


def _read_inside(context: ReadContext) -> Dataset:
    """The one thing in a folder that may be a dataset, such as annotations/ or VOC2007/."""
    folder = context.path
    inner = [p for p in sorted(folder.iterdir()) if p.is_dir() and not p.is_symlink()]
    found = (
        sorted(folder.glob("[!.]*.json")) + sorted(folder.glob("[!.]*.jsonl"))
        or [p for p in inner if p.name.lower() == "annotations"]
        or [p for p in inner if p.name == "data" or voc.is_voc_folder(p) or _has_parquet(p)]
    )
    if not found:
        raise UnknownFormat
    context.path = _only(found, folder)
    return _read_path(context)


def _cvat_files(folder: Path) -> dict[str, Path]:
    """CVAT writes annotations.xml, and Datumaro a file for each split."""
    first = itertools.islice(folder.glob("[!.]*.xml"), 10)
    return {path.stem: path for path in sorted(first) if cvat.is_cvat(path, _start(path))}


def _has_parquet(folder: Path) -> bool:
    """As a configuration of a Hugging Face dataset has, perhaps in a folder for each split."""
    return any(map(huggingface.parquet_files, (folder, *folder.glob("[!.]*/"))))


def _only(found: list[Path], folder: Path) -> Path:
    if len(found) > 1:
        names = listed([path.name for path in found])
        raise DatasetError(f"{folder} holds several datasets ({names}): name one of them.")
    return found[0]
