"""Hugging Face's rows, in JSONL or Parquet: an image, and `objects` with boxes and classes."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from la_jax.data import fields
from la_jax.data.classes import (
    AnnotatedImage,
    Names,
    as_names,
    class_dataset,
    given_names,
    name_of,
    nearby_names,
)
from la_jax.data.context import ReadContext, is_split_name
from la_jax.data.dataset import Dataset, Target
from la_jax.data.fields import BoxFormat, Invalid, Record
from la_jax.data.text_files import Records, has_key, parse_yaml, read_text
from la_jax.errors import DatasetError, install_extra
from la_jax.files import atomic, cache_folder, content_digest

_BOX_KEYS = ("bbox", "bboxes", "boxes")
_CLASS_KEYS = (
    *("category_name", "category", "categories", "label", "labels"),
    *("category_id", "class", "classes", "name"),
)
_COLUMNS = ("image", "file_name", "image_id", "width", "height", "objects")
_ROWS_AT_ONCE = 64  # each may hold a photo
_MOST_ROWS = 2_000_000  # in a file: more than Objects365 has images
_FREE_BYTES = 2**26  # that any file may unpack to, however small
_SHARD = re.compile(r"(?P<split>.+)-\d{5}-of-(?P<count>\d{5})")


def is_rows(records: Records) -> bool:
    return has_key(records, "objects")


def read_rows(
    records: Records, context: ReadContext, folder: Path | None = None, features: Any = None
) -> Dataset:
    """`features` is the description of the columns that a Parquet file carries."""
    rows: list[tuple[str, AnnotatedImage, list[Record]]] = []
    for place, value in records:
        with context.left_out.at(place):
            record = fields.mapping(value, "the record")
            named = record.get("file_name") or record.get("image_file_name") or record.get("image")
            image = AnnotatedImage(
                fields.file_name(named, "file_name"), context.size(record, place)
            )
            with contextlib.suppress(Invalid):
                image.id = fields.identifier(record.get("image_id"), "image_id")
            rows.append((place, image, _objects(record.get("objects"))))
    objects = [each for _, _, found in rows for each in found]
    is_numbered = any(_is_number(_first(each, _CLASS_KEYS)) for each in objects)
    names = _names(context, features) if is_numbered else given_names(context)
    box_format = context.boxes_are(_likely_format(objects, context))

    for row, image, found in rows:
        for number, record in enumerate(found, 1):
            with context.left_out.at(place := f"{row} object {number}"):
                _add_object(image, record, names, box_format, context, place)
    context.drawn_upright = True  # the datasets library applies EXIF rotation
    return class_dataset([image for _, image, _ in rows], names, folder or context.folder, context)


def _objects(objects: Any) -> list[Record]:
    """From a list of objects, or from a list for each of their fields."""
    if not objects or isinstance(objects, list):
        return [each if isinstance(each, dict) else {} for each in objects or []]
    columns = {k: v for k, v in fields.mapping(objects, "objects").items() if isinstance(v, list)}
    count = len(_first(columns, _BOX_KEYS) or [])
    if len(_first(columns, _CLASS_KEYS) or []) != count:
        raise Invalid("objects has not one class for each bbox")
    whole = {name: values for name, values in columns.items() if len(values) == count}
    return [{name: values[at] for name, values in whole.items()} for at in range(count)]


def _add_object(
    image: AnnotatedImage,
    record: Record,
    names: Names | None,
    box_format: BoxFormat,
    context: ReadContext,
    place: str,
) -> None:
    label = _first(record, _CLASS_KEYS)
    is_number = _is_number(label) or (
        str(label).isdecimal() and label not in (names or {}).values()
    )
    name = name_of(label, names) if names and is_number else fields.label(label, "category")
    try:
        crowd = fields.flag(_first(record, ("iscrowd", "is_crowd")), "iscrowd")
        difficult = not crowd and fields.flag(record.get("difficult"), "difficult")
        outline = record.get("segmentation")
        box = context.box(_first(record, _BOX_KEYS), box_format, place, outline=outline)
    except Invalid:
        image.doubtful.add(name)
        raise
    image.objects.append(
        (name, Target(box, crowd or difficult, _area(record), difficult=difficult))
    )


def _likely_format(objects: list[Record], context: ReadContext) -> BoxFormat:
    """The documentation has COCO's boxes, but many datasets have corners. Areas can tell."""
    as_sizes = as_corners = 0
    for record in objects:
        with contextlib.suppress(Invalid):
            x, y, third, fourth = fields.numbers(_first(record, _BOX_KEYS), "bbox", (4,))
            if third < x or fourth < y:
                return "xywh"
            area = _area(record) or math.nan
            as_sizes += math.isclose(area, third * fourth, rel_tol=0.02)
            as_corners += math.isclose(area, (third - x) * (fourth - y), rel_tol=0.02)
    if context.box_format or not objects:
        return "xywh"
    if max(as_sizes, as_corners) < len(objects) / 2 or as_sizes == as_corners:
        doubt = "Boxes are read as [x, y, width, height], but all could be corners"
        context.notes.add(f"{doubt}; if they are, give --box-format xyxy", context.path.name)
    elif as_corners > as_sizes:
        context.notes.add("Boxes are read as corners, which their areas show", context.path.name)
        return "xyxy"
    return "xywh"


def _names(context: ReadContext, features: Any) -> Names:
    """From the flag, the file's own ClassLabel, the dataset card's, or a file nearby."""
    if names := given_names(context):
        return names
    path = context.path.absolute()
    folders = [path, path.parent] if path.is_dir() else list(path.parents[:2])
    for described in _descriptions(features, folders):
        if found := next(_class_labels(described, set()), None):
            return as_names(found, context.path)
    return nearby_names(context, folders)


def _descriptions(features: Any, folders: list[Path]) -> Iterator[Any]:
    yield features
    for card in (folder / "README.md" for folder in folders):
        if card.is_file() and (text := read_text(card)).startswith("---\n"):
            yield parse_yaml(text[4:].partition("\n---")[0], card)


def _class_labels(node: Any, seen: set[int], within: tuple[Any, ...] = ()) -> Iterator[Any]:
    """The `names` of the objects' class, in a schema's JSON or in a card's YAML."""
    if id(node) in seen or len(within) > 20:  # YAML's aliases can repeat a node without end
        return
    seen.add(id(node))
    if isinstance(node, dict):
        if "names" in node and "objects" in within and any(key in within for key in _CLASS_KEYS):
            yield node["names"]
        for key, child in node.items():
            yield from _class_labels(child, seen, (*within, node.get("name", key)))
    elif isinstance(node, list):
        for child in node:
            yield from _class_labels(child, seen, (*within, None))


def _area(record: Record) -> float | None:
    area = record.get("area")
    return float(area) if isinstance(area, int | float) and 0 < area < fields.MAX_NUMBER else None


def _first(record: Record, keys: tuple[str, ...]) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


def _is_number(label: Any) -> bool:
    return isinstance(label, int | float)


# Parquet. The images inside the files are unpacked into the cache folder.


def is_parquet(path: Path, start: bytes) -> bool:
    return start.startswith(b"PAR1") or path.suffix.lower() == ".parquet"


def read_parquet(context: ReadContext) -> Dataset:
    if not find_spec("pyarrow"):
        raise DatasetError(f"{context.path} is Parquet: {install_extra('parquet')}.")
    import pyarrow
    import pyarrow.parquet

    paths = _shards(context)
    try:
        schema = pyarrow.parquet.read_schema(paths[0])
        if "objects" not in schema.names:
            raise DatasetError(
                f"{paths[0]} has no column named objects: give a dataset for object detection."
            )
        features = json.loads((schema.metadata or {}).get(b"huggingface", "null"))
        unpacked = cache_folder() / "datasets" / content_digest(paths)[:32]
        if unpacked.exists():
            records = _records(paths, None)
        else:
            with atomic(unpacked, _move_unless_there) as draft:
                draft.mkdir()
                records = _records(paths, draft)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise _damaged(paths[0], error) from error
    folder = unpacked if any(unpacked.iterdir()) else context.images or paths[0].parent
    return read_rows(records, context, folder, features)


def parquet_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.parquet")) or sorted(folder.glob("data/[!.]*.parquet"))


def _shards(context: ReadContext) -> list[Path]:
    if not context.path.is_dir():
        if (shard := _SHARD.match(context.path.stem)) and int(shard["count"]) > 1:
            note = "One of several shards was read; for all, give their folder"
            context.notes.add(note, context.path.name)
        return [context.path]
    splits: dict[str, list[Path]] = {}
    for path in parquet_files(context.path):
        shard, words = _SHARD.match(path.stem), re.split(r"[-_.]", path.stem)
        split = shard["split"] if shard else next(filter(is_split_name, words), "")
        splits.setdefault(split, []).append(path)
    return splits[""] if list(splits) == [""] else splits[context.choose_split(splits)]


def _records(paths: list[Path], folder: Path | None) -> Records:
    """Each image that a row holds gets a name of its own, and is written into `folder`."""
    records: Records = []
    taken: set[str] = set()
    for number, row in enumerate(_rows(paths), 1):
        image = row.get("image")
        content, path = image, row.get("file_name")
        if isinstance(image, dict):
            content, path = image.get("bytes"), image.get("path") or path
            row["image"] = path
        if isinstance(content, bytes):
            name = re.sub(r"[^\w.+ -]", "_", re.split(r"[/\\]", str(path or number))[-1])
            name = name[-60:].strip(". ")
            while not name or name.casefold() in taken:
                name = f"{number}-{name}"
            taken.add(name.casefold())
            row["file_name"] = row["image"] = name
            if folder:
                (folder / name).write_bytes(content)
        records.append((f"row {number}", row))
    return records


def _rows(paths: list[Path]) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    for path in paths:
        try:
            with pyarrow.parquet.ParquetFile(path) as file:
                columns = [name for name in _COLUMNS if name in file.schema_arrow.names]
                at_once, room = _limits(file.metadata, columns, path)
                for batch in file.iter_batches(at_once, columns=columns):
                    if (room := room - batch.nbytes) < 0:
                        raise _too_large(path, "unpacks to many times its size")
                    yield from batch.to_pylist()
        except (pyarrow.ArrowException, OSError) as error:  # not to be taken for a full disk
            raise _damaged(path, error) from error


def _limits(metadata: Any, columns: list[str], path: Path) -> tuple[int, int]:
    """How many rows to read at once, and the bytes that all may take. Rows can share one value."""
    size = path.stat().st_size
    if metadata.num_rows > _MOST_ROWS:
        raise _too_large(path, f"has over {_MOST_ROWS:,} rows")
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(at) for group in groups for at in range(group.num_columns)]
    chunks = [chunk for chunk in chunks if chunk.path_in_schema.partition(".")[0] in columns]
    unpacked, values = (
        sum(c.total_uncompressed_size for c in chunks),
        sum(c.num_values for c in chunks),
    )
    if unpacked > _FREE_BYTES // 4 + 200 * size or values > _FREE_BYTES // 64 + 10 * size:
        raise _too_large(path, "unpacks to many times its size")
    largest = max((chunk.total_uncompressed_size for chunk in chunks), default=0)
    return max(min(_FREE_BYTES // (largest + 1), _ROWS_AT_ONCE), 1), _FREE_BYTES + 20 * unpacked


def _too_large(path: Path, cause: str) -> DatasetError:
    return DatasetError(f"{path} {cause}: save it in smaller shards, or with its images as files.")


def _move_unless_there(draft: Path, target: Path) -> None:
    """Another process of the same run may have been quicker."""
    with contextlib.suppress(OSError):
        draft.rename(target)
    target.stat()


def _damaged(path: Path, error: Exception) -> DatasetError:
    cause = " ".join(str(error).split())[:200]
    return DatasetError(f"Cannot read {path} as Parquet ({cause}): download it again.")
