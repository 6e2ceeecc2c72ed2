"""Ultralytics' YOLO layout: data.yaml, and a file of labels for each image."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice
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
from la_jax.data.context import ReadContext, UnknownFormat, is_split_name, split_key
from la_jax.data.dataset import Box, Dataset, Size, Target, boxes_digest
from la_jax.data.fields import Invalid, Record
from la_jax.data.images import Finder, parts_of, read_header
from la_jax.data.text_files import YAML_SUFFIXES, parse_yaml, read_lines, read_text
from la_jax.data.writer import Labels, NewImage, Writer, files_below, image_key
from la_jax.errors import DatasetError, ImageError
from la_jax.processing.folders import SUFFIXES, find_images
from la_jax.runs import history

_UNKNOWN_SIZE = 1000, 1000  # of a missing image, whose objects still count as misses
_FARTHEST = 1.5  # a fraction of a side; more than this is in pixels
_NOT_LABELS = ("classes.txt", "labels.txt", "train.txt", "val.txt", "valid.txt", "test.txt")
_TRAILING = "a line ends in a score or a track's number"
_NOTHING = ("", "null", "~", "None")
OLD_MARK = "# Model-labelled by la-jax"  # in a data.yaml of 0.1, which stands for every image


def is_yolo(path: Path, start: bytes) -> bool:
    return path.suffix.lower() in (*YAML_SUFFIXES, ".txt")


def read_yolo(context: ReadContext) -> Dataset:
    is_config = context.path.suffix.lower() in YAML_SUFFIXES
    return _read_config(context) if is_config else read_yolo_labels(context)


def _read_config(context: ReadContext) -> Dataset:
    path = context.path
    config = parse_yaml(text := read_text(path), path)
    if not isinstance(config, dict):
        raise UnknownFormat
    images, root = _split_images(config, context)
    names = given_names(context)
    if names is None and config.get("names"):
        names = as_names(config["names"], path)
    # Images that are kept elsewhere leave their labels beside data.yaml.
    spare = [path.parent / "labels" / str(context.split), path.parent / "labels"]
    labels = {image: _label_file(image, root, spare) for image in images}
    names = names or nearby_names(context, [path.parent])
    dataset = _read(labels, root, names, context, has_keypoints="kpt_shape" in config)
    if not context.read_history(path.parent / history.NAME).rows and text.startswith(OLD_MARK):
        marked = (replace(sample, model_labelled=True) for sample in dataset.samples)
        return replace(dataset, samples=tuple(marked))
    rows = {name: context.rows.get(name.rpartition("/")[2]) for name in dataset.by_image}
    context.rows = {name: row for name, row in rows.items() if row}
    return dataset


def read_yolo_labels(context: ReadContext) -> Dataset:
    """Without data.yaml: a folder of label files, one such file, or a list of images."""
    path = context.path.absolute()
    folder = path if path.is_dir() else path.parent
    labels: dict[Path, Path | None]
    if not path.is_dir() and (images := listed_images(path)):
        root = Path(os.path.commonpath([image.parent for image in images]))
        labels = {image: _label_file(image, root, []) for image in images}
    elif not has_yolo_labels(path):
        raise UnknownFormat
    else:
        root = context.images or counterpart(folder, "labels", "images") or folder
        if folder.name != root.name and (root / folder.name).is_dir():  # labels/val, in images/
            root = root / folder.name
        root = root.absolute()
        if path.is_dir():
            labels = {
                image: _first_with(image, [folder / image.parent.relative_to(root)])
                for image in _images_in(root)
            }
        else:
            match = Finder(root).match(path.stem)
            labels = {match.path if match else root / path.stem: path}
            context.notes.add("One image's labels were read; for all, give their folder", path.name)
    near = [folder, *folder.parents[:3]][: 4 if folder.parent.name == "labels" else 3]
    names = given_names(context) or nearby_names(context, near)
    configs = (file for each in near for file in each.glob("data*.y*ml") if file.is_file())
    has_keypoints = any(re.search(r"(?m)^kpt_shape\s*:", read_text(file)) for file in configs)
    return _read(labels, root, names, context, has_keypoints)


def _read(
    labels: dict[Path, Path | None],
    root: Path,
    names: Names,
    context: ReadContext,
    has_keypoints: bool = False,
) -> Dataset:
    if not any(labels.values()):
        raise DatasetError(
            f"No image in {root} has a label file: put those in a folder named labels, beside "
            "the one named images."
        )
    is_elsewhere = context.images and not root.resolve().is_relative_to(context.images.resolve())
    folder = context.images if context.images and is_elsewhere else root
    if not has_keypoints and (has_keypoints := _show_keypoints(filter(None, labels.values()))):
        context.notes.add("Lines are read as a box and its keypoints", context.path.name)
    finder, images = Finder(folder), []
    for path, label_file in labels.items():
        name = path.relative_to(root).as_posix()
        match = finder.match(name)
        header = match and read_header(match.path)
        # Ultralytics applies EXIF rotation, so its fractions are those of the upright image.
        is_stored = context.orientation == "stored"
        size = (header.stored if is_stored else header.upright) if header else _UNKNOWN_SIZE
        images.append(AnnotatedImage(name, size, orientation="stored" if is_stored else "upright"))
        if label_file:
            _add_objects(images[-1], size, label_file, names, context, has_keypoints)
        else:
            context.notes.add("Images without a label file count as having no objects", name)
    if len(labels) > 1:
        _note_spare_labels(set(filter(None, labels.values())), context)
    return class_dataset(images, names, folder, context)


# Label files.


def has_yolo_labels(path: Path) -> bool:
    return any(map(_looks_like_labels, _label_files(path) if path.is_dir() else [path]))


def _add_objects(
    image: AnnotatedImage,
    size: Size,
    path: Path,
    names: Names,
    context: ReadContext,
    has_keypoints: bool,
) -> None:
    seen = set()
    for number, line in enumerate(read_lines(path), 1):
        if not (words := words_of(line)):
            continue
        place = f"{path.name} line {number}"
        with context.left_out.at(place):
            first, *values = (fields.number(word, "a value") for word in words)
            name = name_of(first, names)
            if (first, *values) in seen:
                context.repaired.add("a line repeats an earlier one", place)
                continue
            seen.add((first, *values))
            try:
                x1, y1, x2, y2 = _box(values[:4] if has_keypoints else values, context, place)
            except Invalid:
                image.doubtful.add(name)
                raise
            box = x1 * size[0], y1 * size[1], x2 * size[0], y2 * size[1]
            left, top, right, bottom = (round(value, 6) for value in box)
            image.objects.append((name, Target((left, top, right, bottom))))


def words_of(line: str) -> list[str]:
    """Commas separate values if nothing else does. Otherwise they are decimal points."""
    words = line.partition("#")[0].replace(";", " ").split()
    if len(words) < 5:
        return " ".join(words).replace(",", " ").split()
    return [word.rstrip(",").replace(",", ".") for word in words]


def _box(values: list[float], context: ReadContext, place: str) -> Box:
    """In fractions of the sides, from a centre and a size, or from a polygon's corners."""
    if len(values) > 5 and values[-1].is_integer() and (len(values) % 2 or values[-1] > _FARTHEST):
        context.repaired.add(_TRAILING, place)
        values = values[:-1]
    if len(values) == 9:  # an oriented box and its score
        context.repaired.add(_TRAILING, place)
        values = values[:8]
    is_polygon = len(values) >= 6 and len(values) % 2 == 0
    if not is_polygon and len(values) not in (4, 5):
        raise Invalid("a line is neither a box nor a polygon")
    if max(map(abs, values if is_polygon else values[:4])) > _FARTHEST:
        raise Invalid("a line's values are not fractions of the image's sides")
    if is_polygon:
        return fields.bounds(values[::2], values[1::2])
    x, y, width, height, *more = values
    corner = [x - width / 2, y - height / 2, width, height]
    box = context.box(corner, "xywh", place, "a box")
    if more:
        context.repaired.add(_TRAILING, place)
    return box


def _label_file(image: Path, root: Path, spare: list[Path]) -> Path | None:
    """Where ultralytics looks, then beside the image as Darknet does, then in `spare`."""
    below = image.parent.relative_to(root)
    usual = counterpart(image.parent, "images", "labels")
    return _first_with(image, [usual, image.parent, *(folder / below for folder in spare)])


def _first_with(image: Path, folders: list[Path | None]) -> Path | None:
    files = (folder / f"{image.stem}.txt" for folder in folders if folder)
    return next((file for file in files if os.path.isfile(file)), None)  # noqa: PTH113


def _label_files(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.glob("[!.]*.txt"))
        if path.name not in _NOT_LABELS and not path.name.lower().startswith("readme")
    ]


def _looks_like_labels(path: Path) -> bool:
    words = words_of(next(filter(words_of, read_lines(path)), ""))
    return len(words) >= 5 and words[0].replace(".", "").isdecimal()


def _show_keypoints(paths: Iterable[Path]) -> bool:
    """Whether each line has a box and then as many triples as the others, of x, y and 0, 1 or 2."""
    counts = set()
    for words in (words_of(line) for path in paths for line in read_lines(path)):
        if words:
            counts.add(len(words))
            flags = [re.fullmatch(r"[012](\.0*)?", word) for word in words[7::3]]
            if len(counts) > 1 or len(words) % 3 != 2 or not flags or not all(flags):
                return False
    return bool(counts)


def _note_spare_labels(used: set[Path], context: ReadContext) -> None:
    for folder in sorted({path.parent for path in used}):
        for path in _label_files(folder):
            if path not in used:
                context.notes.add(
                    "Label files with no image in this split were not read", path.name
                )


# Where the images are, also after the dataset has moved to another machine.


def split_places(config: Record, path: Path) -> tuple[dict[str, list[str]], list[Path]]:
    """What each split names, and the folders that this may be relative to."""
    home, stated = path.absolute().parent, config.get("path", "")
    splits = {
        name: value if isinstance(value, list) else [value]
        for name, value in config.items()
        if value and value not in _NOTHING
    }
    if not isinstance(stated, str):
        raise DatasetError(f"In {path}, path is not a path: mend it.")
    stated = stated.replace("\\", "/")
    own = [home] if (home / history.NAME).exists() else []  # `path` may name another copy
    return splits, [*own, home / stated, home, home.parent / stated]


def _split_images(config: Record, context: ReadContext) -> tuple[list[Path], Path]:
    """The images of the chosen split, and the folder that holds them all."""
    places, bases = split_places(config, context.path)
    splits = {k: v for k, v in places.items() if is_split_name(k) or k == context.split}
    if not splits:
        raise UnknownFormat
    home = context.path.absolute().parent

    def is_empty(entries: list[str]) -> bool:
        with contextlib.suppress(OSError, TypeError):
            return not any(any((home / entry).iterdir()) for entry in entries)
        return False

    filled = [name for name in splits if name == context.split or not is_empty(splits[name])]
    entries = splits[split := context.choose_split(filled or splits)]
    if not all(isinstance(entry, str) for entry in entries):
        raise DatasetError(f"In {context.path}, {split} is not a path: mend it.")

    images: list[Path] = []
    folders = []
    for entry in dict.fromkeys(entries):
        place = locate(entry, bases, home)
        if place is None and Path(entry).suffix.lower() in SUFFIXES:  # it counts as missing
            place = home.joinpath(*parts_of(entry))
        place = place or _given_folder(context, split)
        if place is None:
            raise DatasetError(
                f"{context.path} has its {split} images in {entry!r}, which is not there: mend "
                "that path, or give their folder with --images."
            )
        if place.is_dir():
            found = _images_in(place)
        else:
            found = [place] if place.suffix.lower() in SUFFIXES else listed_images(place, bases)
        folders += [place] if place.is_dir() else [image.parent for image in found]
        images += found
    if not images:
        raise DatasetError(f"{context.path} lists no images in {split}: give another --split.")
    return list(dict.fromkeys(images)), Path(os.path.commonpath(folders))


def _images_in(folder: Path) -> list[Path]:
    try:
        return find_images([folder], with_ours=True) if folder.is_dir() else []
    except ImageError as error:
        raise DatasetError(f"{folder} holds no images: give their folder with --images.") from error


def listed_images(path: Path, bases: Sequence[Path] = ()) -> list[Path]:
    """The images that a text file names, one to a line. A missing one stays in the list."""
    lines = [line.strip('"').replace("\\", "/") for line in read_lines(path) if line[:1] != "#"]
    home = path.parent

    @cache
    def located(folder: str) -> Path:
        return locate(folder, [home, *bases], home) or home.joinpath(*parts_of(folder))

    named = (Path(line) for line in dict.fromkeys(lines))
    return [located(str(p.parent)) / p.name for p in named if p.suffix.lower() in SUFFIXES]


def counterpart(folder: Path, name: str, other: str) -> Path | None:
    """With the last folder called `name` replaced, as in images/val and labels/val."""
    parts = list(folder.parts)
    for at in reversed(range(len(parts))):
        if parts[at].lower() == name:
            parts[at] = other.title() if parts[at].istitle() else other
            return Path(*parts)
    return None


def locate(entry: str, bases: Sequence[Path], home: Path) -> Path | None:
    """As written, or else under `home` without the exporting machine's leading folders."""
    entry = entry.replace("\\", "/")
    parts = parts_of(entry)[-32:]
    # Without the folder that names its split, a path could lead to another split's images.
    last = max((at for at, part in enumerate(parts) if is_split_name(part)), default=len(parts) - 1)
    tails = (home.joinpath(*parts[start:]) for start in range(last + 1))
    for place in (*(base / entry for base in bases), *tails):
        if os.path.exists(place):  # noqa: PTH110 (Path.exists raises on an overlong name)
            return Path(os.path.normpath(place))
    return None


def _given_folder(context: ReadContext, split: str) -> Path | None:
    """That of --images, unless it holds other splits and not this one."""
    if context.images is None:
        return None
    folder = context.images.absolute()
    if (folder / split).is_dir():
        return folder / split
    has_others = any(is_split_name(path.name) for path in folder.glob("*/"))
    return folder if folder.is_dir() and not has_others else None


# Writing.

VAL_SHARE = 0.2


class YoloWriter(Writer):
    """An image is known by its file name, in whichever split it is."""

    def __init__(self, folder: Path, classes: Sequence[str], restart: bool = False) -> None:
        found = (path for path in folder.glob("[!.]*.y*ml") if path.suffix in YAML_SUFFIXES)
        others = [path for path in found if re.search(rb"(?m)^names\s*:", path.read_bytes())]
        is_named_otherwise = len(others) == 1 and not (folder / "data.yaml").exists()
        self.config = others[0] if is_named_otherwise else folder / "data.yaml"
        super().__init__(folder, folder, folder / history.NAME, classes, restart)

    def file_of(self, name: str) -> Path:
        return Path(self.entries.get(name) or self._planned[name])

    def content(self, name: str) -> Any:
        image = self.file_of(name)
        with contextlib.suppress(Invalid, DatasetError):
            if image.exists():
                lines = map(str.split, filter(None, read_lines(labels_file(image))))
                rows = ([fields.number(word, "") for word in words] for words in lines)
                return [[name_of(first, self._names), *values] for first, *values in rows]
        return None

    def render(self, labels: Labels) -> Any:
        (width, height), lines = labels.size, []
        for name, target in labels.objects:
            if not target.crowd or target.difficult:  # as ultralytics converts them
                x1, y1, x2, y2 = (
                    min(max(value / side, 0), 1)
                    for value, side in zip(target.box, 2 * (width, height), strict=True)
                )
                place = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
                lines.append([self.spelling(name), *(round(value, 6) for value in place)])
        return lines

    def boxes_now(self, name: str) -> str:
        content = self.content(name)
        is_plain = content is not None and all(len(line) == 5 for line in content)
        return _boxes_digest(content) if is_plain else ""

    def boxes_digest(self, labels: Labels, content: Any) -> str:
        return _boxes_digest(content)

    def remark(self) -> str:
        if self.history.facts.get("val") and set(self._sides.values()) == {"train"}:
            return f"{self.path} has no val images yet: add another image or video before training."
        return ""

    def _can_hold(self, labels: Labels) -> bool:
        """A label file cannot say that it is unfinished: what it lacks is taught as absent."""
        return labels.is_whole

    def _clear(self) -> None:
        self.entries, self.declared, self._names = {}, [], Names()
        self._planned: dict[str, Path] = {}
        self._splits: dict[str, str] = {}  # by an image's folder
        self._folders: dict[str, Path] = {}  # where each split's new images go
        self._lists: dict[str, Path] = {}  # of the splits that a text file gives

    def _load(self) -> None:
        if self.config.is_file() and (text := read_text(self.config)).strip():
            config = parse_yaml(text, self.config)
            if not isinstance(config, dict) or "kpt_shape" in config:
                raise self._not_for_boxes()
            self._names = as_names(config.get("names"), self.config)
            self._find_splits(config)
        self._add_entries(_files_in(self.folder / "images"))
        if self.entries and not self._names:
            self._names = nearby_names(ReadContext(self.folder), [self.folder])
        if self._names:
            self.history.read()
        self.declared = list(self._names.values())
        theirs = (name for name in self.entries if name not in self.history.rows)
        if any(len(line) > 6 for name in islice(theirs, 20) for line in self.content(name) or ()):
            raise self._not_for_boxes()

    def _not_for_boxes(self) -> DatasetError:
        return DatasetError(f"{self.folder} is no YOLO dataset of boxes: name another folder.")

    def _find_splits(self, config: Record) -> None:
        places, bases = split_places(config, self.config)
        bases.insert(0, home := self.folder.absolute())  # `path` may name another copy
        for name in sorted(filter(is_split_name, places), key=lambda name: name != "train"):
            for entry in map(str, places[name]):
                split = split_key(name)
                place = locate(entry, bases, home) or home.joinpath(*parts_of(entry))
                if place.suffix.lower() in SUFFIXES:
                    raise DatasetError(
                        f"{self.config} lists its images one by one, so none can be added: "
                        "convert it with la-jax dataset."
                    )
                is_list = place.suffix == ".txt"
                if is_list:
                    images = listed_images(place, bases) if place.exists() else []
                    self._lists.setdefault(split, place)
                    self._add_entries(str(image) for image in images if image.exists())
                    place = images[0].parent if images else home / "images" / split
                else:
                    self._add_entries(_files_in(place))
                if self._splits.setdefault(str(place), split) == split or is_list:
                    self._folders.setdefault(split, place)

    def _add_entries(self, files: Iterable[str]) -> None:
        for file in files:
            if self.entries.setdefault(file.rpartition(os.sep)[2], file) != file:
                self.entries[file] = file  # a namesake in another folder

    def _split_of(self, name: str) -> str:
        folder = self.file_of(name).parent
        return self._splits.get(str(folder), folder.name)

    def _begin(self) -> None:
        if not self._names or not self._folders:
            self.history.facts["val"] = 0 if self.entries else VAL_SHARE
            for split in "train", "val":
                self._folders[split] = self.folder.absolute() / "images" / split
                self._splits[str(self._folders[split])] = split
        self._describe()

    def _name_of_copy(self, image: NewImage, file_name: str, content: Any) -> str | None:
        split = image.split or self._split_for(image)
        file = self._folders.get(split, self.folder.absolute() / "images" / split) / file_name
        # One that the owner left behind must not pass to this image. A killed run leaves our own.
        labels = labels_file(file)
        if labels.exists() and labels.read_bytes() != self._text(content).encode():
            return None
        self._planned[file_name] = file
        return file_name

    def _split_for(self, image: NewImage) -> str:
        """By the file's content, so a video's frames and an image's copies stay together."""
        sides, digest = self._sides, image_key(image.digest, None)
        if digest not in sides:
            share = self.history.facts.get("val", 0) if "val" in self._folders else 0
            is_due = bool(share and sides and "val" not in sides.values())  # a tiny one has both
            is_drawn = bool(sides) and int(digest[:8], 16) < share * 16**8
            sides[digest] = "val" if is_due or is_drawn else "train"
        return sides[digest]

    @cached_property
    def _sides(self) -> dict[str, str]:
        rows = (row for row in self.history.rows.values() if row.name in self.entries)
        return {row.image.partition("#")[0]: self._split_of(row.name) for row in rows}

    def _write(self, name: str, content: Any, image: NewImage) -> None:
        """The image comes last, since without its labels it would count as empty."""
        file, text = self.file_of(name), self._text(content)
        if name in self.entries and self.content(name) == content:
            return
        if (split := self._split_of(name)) not in self._folders:
            self._folders[split] = file.parent
            self._describe()
        self._write_text(labels_file(file), text)
        if name not in self.entries:
            if listing := self._lists.get(split):
                lines = filter(None, read_lines(listing)) if listing.exists() else ()
                way = f"./{Path(os.path.relpath(file, listing.parent)).as_posix()}"
                self._write_text(listing, "".join(f"{n}\n" for n in dict.fromkeys([*lines, way])))
            self._copy(name, image)
            self.entries[name] = str(file)

    def _text(self, content: Any) -> str:
        if len(self._names) < len(self.declared):
            self._describe()
        numbers = {name: number for number, name in reversed(self._names.items())}
        return "".join(
            f"{numbers[name]} {' '.join(f'{v:.6f}' for v in values)}\n" for name, *values in content
        )

    def _describe(self) -> None:
        """Add to data.yaml what it lacks. All else in it stays as its owner wrote it."""
        old = text = read_text(self.config) if self.config.is_file() else ""
        config = parse_yaml(text, self.config) or {}
        names = as_names(config["names"], self.config) if config.get("names") else dict(self._names)
        new = [name for name in self.declared or ["unlabelled"] if name not in names.values()]
        self._names = names | dict(enumerate(new, max(map(int, names), default=-1) + 1))
        for split, folder in self._folders.items():
            if split not in map(split_key, config):
                text = f"{text.rstrip()}\n{split}: images/{split}\n".lstrip("\n")
                for each in folder, labels_file(folder / "_").parent:
                    each.mkdir(parents=True, exist_ok=True)
        if new or not config.get("names"):
            text = _with_names(text, self._names)
        if text != old:
            self._write_text(self.config, text)

    def _parts(self) -> Iterable[Path]:
        """The folder may be a whole project's, so only what has the dataset's layout."""
        if not (self.config.exists() or (self.folder / "labels").exists()):
            return []
        text = read_text(self.config) if self.config.exists() else ""
        folders = [self.folder / "images", self.folder / "labels"]
        folders += [p.parent for p in self.folder.glob("*/labels/") if is_split_name(p.parent.name)]
        inputs = {
            above
            for folder in {path.parent for path in self.inputs}
            for above in (folder.resolve(), *folder.resolve().parents)
        }
        lists = [
            path
            for path in self.folder.glob("*.txt")
            if is_split_name(path.stem) and path.name in text
        ]
        kept = (folder for folder in folders if folder.resolve() not in inputs)
        return [*kept, *lists, self.config, self.folder / history.NAME]


def labels_file(image: Path) -> Path:
    beside = image.with_suffix(".txt")
    usual = counterpart(image.parent, "images", "labels")
    return beside if usual is None or beside.exists() else usual / beside.name


def _files_in(folder: Path) -> list[str]:
    top = str(folder.absolute())
    return [os.path.normpath(f"{top}/{name}") for name in files_below(folder, tuple(SUFFIXES))]


def _boxes_digest(lines: list[list[Any]]) -> str:
    boxes = ((n, (x - w / 2, y - h / 2, x + w / 2, y + h / 2)) for n, x, y, w, h in lines)
    return boxes_digest(boxes, (1, 1))


def _with_names(text: str, names: Names) -> str:
    """The YAML with other values for `names` and `nc`."""
    import yaml

    values = {"names": "".join(f"\n  {key}: {_quoted(name)}" for key, name in names.items())}
    values["nc"] = f" {len(names)}"
    root: Any = yaml.compose(text, yaml.BaseLoader)
    for key, node in reversed(root.value):
        if key.value in values:
            while isinstance(node.value, list) and not node.flow_style:  # a block has no end mark
                node = node.value[-1][1] if isinstance(node.value[-1], tuple) else node.value[-1]
            start, end = key.end_mark.index, node.end_mark.index
            text = f"{text[:start]}:{values.pop(key.value)}{text[end:]}"
    return f"{text.rstrip()}\nnames:{values['names']}\n" if "names" in values else text


def _quoted(text: str) -> str:
    """A JSON string is a YAML one, in which any label stays text."""
    escaped = json.dumps(text, ensure_ascii=False)
    return "".join(
        letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in escaped
    )
