"""Pascal VOC: an XML file for each image, and lists of them for the splits."""

import math
import os
import re
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from la_jax.data import fields
from la_jax.data.classes import AnnotatedImage, class_dataset, given_names
from la_jax.data.context import ROTATED, ReadContext, UnknownFormat
from la_jax.data.dataset import Box, Dataset, Target
from la_jax.data.fields import Invalid
from la_jax.data.images import Finder
from la_jax.data.text_files import read_bytes, read_lines
from la_jax.errors import DatasetError
from la_jax.processing.folders import SUFFIXES

if TYPE_CHECKING:
    from lxml.etree import _Element as Element


_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def is_voc(path: Path, start: bytes) -> bool:
    return start.startswith(b"<") or path.absolute().parent.parent.name == "ImageSets"


def is_voc_folder(folder: Path) -> bool:
    has_lists = (folder / "ImageSets").is_dir() and (folder / "Annotations").is_dir()
    return has_lists or any(map(_has_xml, (folder, *folder.glob("[aA]nnotations"))))


def _has_xml(folder: Path) -> bool:
    return any(folder.glob("[!.]*.[xX][mM][lL]"))


def read_voc(context: ReadContext) -> Dataset:
    """From one XML file, a folder of them, the folder above Annotations, or a split's list."""
    folder, files = _files(context)
    finder = Finder(images := context.images or _images_folder(folder))
    stems = {path.stem for path in (*files, *folder.glob("*.[xX][mM][lL]"))}
    annotated = []
    for path in files:
        name = path.relative_to(folder).as_posix()
        with context.left_out.at(name):
            root = parse_xml(path)
            if root.tag != "annotation":
                if len(files) == 1:
                    raise UnknownFormat
                raise Invalid("an XML file is not Pascal VOC's")
            sides = {side: _text(root, f"size/{side}") for side in ("width", "height")}
            annotated.append(
                AnnotatedImage(_image_name(root, name, finder, stems), context.size(sides, name))
            )
            objects = *root.findall("object"), *root.findall("objects/object")
            for number, element in enumerate(objects, 1):
                with context.left_out.at(place := f"{name} object {number}"):
                    _add_object(annotated[-1], element, context, place)
    return class_dataset(annotated, given_names(context), images, context)


def _files(context: ReadContext) -> tuple[Path, list[Path]]:
    path = context.path.absolute()
    if path.parent.parent.name == "ImageSets":
        return _listed(path.parents[2] / "Annotations", path)
    if not path.is_dir():
        context.notes.add("One image's labels were read; for all, give their folder", path.name)
        return path.parent, [path]
    folder = path if _has_xml(path) else next(path.glob("[aA]nnotations"), path)
    # The lists with an underscore are for classification, one for each class.
    lists = {p.stem: p for p in folder.parent.glob("ImageSets/Main/[!.]*.txt") if "_" not in p.stem}
    if lists and (context.split or folder != path):
        return _listed(folder, lists[context.choose_split(lists)])
    below = (file for file in folder.rglob("*") if file.suffix.lower() == ".xml")
    return folder, sorted(
        file for file in below if "/." not in f"/{file.relative_to(folder).as_posix()}"
    )


def _listed(folder: Path, split: Path) -> tuple[Path, list[Path]]:
    def file(line: str) -> Path:
        """A line may have the image's suffix, or the mark of a class's list."""
        names = line, re.sub(r"\s+(-1|0|1)$", "", line), line.rpartition(".")[0]
        files = [folder / f"{name.lstrip('/')}.xml" for name in names]
        return next(filter(os.path.isfile, files), files[0])

    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in read_lines(split))
    return folder, list(dict.fromkeys(map(file, filter(None, lines))))


def _images_folder(annotations: Path) -> Path:
    if any(path.suffix.lower() in SUFFIXES for path in annotations.glob("*")):
        return annotations
    names = "JPEGImages", "images"
    beside = [annotations.parent / name for name in names]
    beside += [annotations.parent.parent / name / annotations.name for name in names]  # a split's
    return next((folder for folder in beside if folder.is_dir()), annotations)


def parse_xml(path: Path) -> "Element":
    from lxml import etree  # `detect` does without it

    if not path.exists():
        raise Invalid("a listed XML file is missing")
    parser = etree.XMLParser(
        resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True
    )
    try:
        root = etree.fromstring(read_bytes(path).lstrip().rstrip(b"\x1a"), parser)
    except etree.XMLSyntaxError as error:
        if error.code == etree.ErrorTypes.ERR_INVALID_ENCODING:
            raise Invalid("an XML file must be saved as UTF-8, or declare its encoding") from error
        raise Invalid("a file is not well-formed XML") from error
    doctype = root.getroottree().docinfo.internalDTD
    if doctype is not None and (doctype.entities() or list(root.iter(etree.Entity))):
        raise DatasetError(
            f"{path} declares XML entities, which are never expanded: write them out."
        )
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]  # without a namespace
    return root


def _image_name(root: "Element", xml_name: str, finder: Finder, stems: set[str]) -> str:
    """Renaming files leaves <filename> stale, so an image named like the XML file comes first."""
    own = PurePosixPath(xml_name).with_suffix("")
    written = PurePosixPath(fields.file_name(_text(root, "filename") or own.name, "filename"))
    if own.name in (written.stem, written.name):
        return str(own.parent / written.name)
    if match := finder.match(str(own)):
        return str(own.parent / match.path.name)
    return f"{own}{written.suffix}" if written.stem in stems else str(written)  # never another's


def _add_object(
    image: AnnotatedImage, element: "Element", context: ReadContext, place: str
) -> None:
    name = fields.label(_text(element, "name"), "name")
    try:
        difficult = fields.flag(_text(element, "difficult").replace("Unspecified", ""), "difficult")
        box, degrees = _box(element, context, place)
    except Invalid:
        image.doubtful.add(name)
        raise
    if degrees % 180:
        box = fields.rotated_bounds(box, degrees)
        context.notes.add(ROTATED, place)
    image.objects.append((name, Target(box, crowd=difficult, difficult=difficult)))


def _box(element: "Element", context: ReadContext, place: str) -> tuple[Box, float]:
    """With its rotation in degrees, as CVAT and roLabelImg write one."""
    if element.find("robndbox/cx") is not None:
        x, y, width, height, angle = (
            fields.number(_text(element, f"robndbox/{name}"), "robndbox")
            for name in ("cx", "cy", "w", "h", "angle")
        )
        corner = [x - width / 2, y - height / 2, width, height]
        return context.box(corner, "xywh", place, "robndbox"), math.degrees(angle)
    if element.find("bndbox") is None:
        corners = [*element.iterfind("polygon//*"), *element.iterfind("robndbox/*")]
        xs, ys = (
            [fields.number(each.text, "a corner") for each in corners if each.tag.startswith(axis)]
            for axis in "xy"
        )
        if xs and ys:
            return fields.bounds(xs, ys), 0
    values = [_text(element, f"bndbox/{name}").replace(",", ".") for name in _CORNERS]
    rotation = _text(element, "attributes/attribute[name='rotation']/value") or 0
    return context.box(values, "xyxy", place, "bndbox"), fields.number(rotation, "rotation")


def _text(element: "Element", path: str) -> str:
    return (element.findtext(path) or "").strip()
