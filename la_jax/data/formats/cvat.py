"""CVAT's own XML, as "CVAT for images" and "CVAT for video" export it."""

from pathlib import Path
from typing import TYPE_CHECKING

from la_jax.data import fields
from la_jax.data.classes import AnnotatedImage, as_names, class_dataset, given_names
from la_jax.data.context import ROTATED, ReadContext
from la_jax.data.dataset import Dataset, Target
from la_jax.data.fields import Invalid
from la_jax.data.formats.voc import parse_xml
from la_jax.errors import DatasetError

if TYPE_CHECKING:
    from lxml.etree import _Element as Element

_MOST_FRAMES = 10**6


def is_cvat(path: Path, start: bytes) -> bool:
    return start.startswith(b"<") and b"<annotations>" in start[:400] and b"<object" not in start


def read_cvat(context: ReadContext) -> Dataset:
    try:
        root = parse_xml(context.path)
    except Invalid as error:
        raise DatasetError(f"Cannot read {context.path} ({error}): export it again.") from error
    context.drawn_upright = True
    elements, folder = root.findall("image"), context.images or context.path.parent
    subset = next(iter(subsets := dict.fromkeys(e.get("subset", "") for e in elements)), "")
    if len(subsets) > 1:
        subset = context.choose_split(subsets)
    if not context.images:
        places = folder / "images" / (subset or context.path.stem), folder / "images"
        folder = next((place for place in places if place.is_dir()), folder)
    images = []
    for element in (each for each in elements if each.get("subset", "") == subset):
        with context.left_out.at(place := f"image {element.get('id')}"):
            name = fields.file_name(element.get("name"), "name")
            images.append(AnnotatedImage(name, context.size(dict(element.attrib), place)))
            for shape in element:
                _add_shape(images[-1], shape, shape.get("label"), context, place)
    labels = [each.text for each in root.iterfind("meta//labels/label/name") if each.text]
    names = given_names(context) or (as_names(labels, context.path) if labels else None)
    return class_dataset(images or _frames(root, context), names, folder, context)


def _frames(root: "Element", context: ReadContext) -> list[AnnotatedImage]:
    """An export of tracks has every frame's box, also between its keyframes."""
    sides = {side: root.findtext(f"meta//original_size/{side}") for side in ("width", "height")}
    size, frames = context.size(sides, "original_size"), dict[int, AnnotatedImage]()

    def frame(number: int) -> AnnotatedImage:
        return frames.setdefault(number, AnnotatedImage(f"frame_{number:06}", size))

    with context.repaired.at("meta"):
        count = int(fields.number(root.findtext("meta/*/size") or 0, "size"))
        if not root.findtext("meta/*/frame_filter") and root.findtext("meta/*/start_frame") in (
            None,
            "0",
        ):
            for number in range(min(count, _MOST_FRAMES)):
                frame(number)
    for track in root.iterfind("track"):
        for shape in (each for each in track if each.get("outside") != "1"):
            with context.left_out.at(place := f"track {track.get('id')}"):
                image = frame(int(fields.number(shape.get("frame"), "frame")))
                _add_shape(image, shape, track.get("label"), context, place)
    return [frames[number] for number in sorted(frames)]


def _add_shape(
    image: AnnotatedImage, shape: "Element", label: str | None, context: ReadContext, place: str
) -> None:
    def numbers(*names: str) -> list[float]:
        return [fields.number(shape.get(name), name) for name in names]

    with context.left_out.at(place):
        match shape.tag:
            case "box":
                box = context.box(numbers("xtl", "ytl", "xbr", "ybr"), "xyxy", place, "box")
            case "mask":
                box = fields.xywh(numbers("left", "top", "width", "height"), "mask")
            case "ellipse":
                x, y, across, down = numbers("cx", "cy", "rx", "ry")
                box = fields.bounds((x - across, x + across), (y - down, y + down))
            case "polygon":
                points = shape.get("points", "").split(";")
                box = fields.bounds_of_points([point.split(",") for point in points])
            case _:
                context.notes.add("Tags, points and lines are no boxes, and were skipped", place)
                return
        if (degrees := fields.number(shape.get("rotation") or 0, "rotation")) % 180:
            box = fields.rotated_bounds(box, degrees)
            context.notes.add(ROTATED, place)
        image.objects.append((fields.label(label, "label"), Target(box)))
