"""Reading a record's fields, from text to boxes, and gathering what is wrong into one message."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal

from la_jax.data.dataset import Box, Id, Mask, id_key
from la_jax.errors import DatasetError

Record = dict[str, Any]
BoxFormat = Literal["xywh", "xyxy"]

MAX_NUMBER = 1e15  # products of two stay finite

_PLACES_SHOWN = 10
_SURROGATE = re.compile("[\ud800-\udfff]")


class Invalid(Exception):
    """What is wrong with one field, in words that fit every other such field."""


class Findings:
    """Problems, or notes, grouped by kind, each with the places where it was met."""

    def __init__(self) -> None:
        self._places: dict[str, list[str]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._places.values()))

    def add(self, what: str, place: str) -> None:
        self._places.setdefault(what, []).append(place)

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        """Note an invalid field, and go on with the next record."""
        try:
            yield
        except Invalid as error:
            self.add(str(error), place)

    def lines(self) -> list[str]:
        return [f"{what} ({listed(places)})" for what, places in self._places.items()]

    def refuse_any(self, subject: object, remedy: str = "Mend or remove those.") -> None:
        if count := len(self):
            problems = "1 problem" if count == 1 else f"{count} problems"
            raise DatasetError(f"{subject} has {problems}: {'; '.join(self.lines())}. {remedy}")


def listed(places: Sequence[str]) -> str:
    shown = ", ".join(" ".join(place.split())[:120] for place in places[:_PLACES_SHOWN])
    more = len(places) - _PLACES_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown


def mapping(value: Any, name: str) -> Record:
    if not isinstance(value, dict):
        raise Invalid(f"{name} is missing or not a JSON object")
    return value


def sequence(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list):
        raise Invalid(f"{name} is missing or not a list")
    return value


def optional_sequence(record: Record, name: str) -> list[Any]:
    return sequence(record.get(name) or [], name)


def verbatim(value: Any, name: str) -> str:
    """Text that may be empty, such as a predicted label."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise Invalid(f"{name} is missing or not text")
    if isinstance(value, str) and value.isascii():
        return value
    return unicodedata.normalize("NFC", _SURROGATE.sub("\ufffd", str(value)))


def text(value: Any, name: str) -> str:
    if not (words := verbatim(value, name).strip()):
        raise Invalid(f"{name} is empty")
    return words


def label(value: Any, name: str) -> str:
    """Words for the model: on one line, without the padding and odd spaces of spreadsheets."""
    return text(" ".join(verbatim(value, name).replace("\0", " ").split()), name)


def file_name(value: Any, name: str) -> str:
    return text(value, name).replace("\\", "/")


def number(value: Any, name: str) -> float:
    try:
        if not isinstance(value, bool) and abs(result := float(value)) <= MAX_NUMBER:
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise Invalid(f"{name} is missing or not a finite number")


def numbers(value: Any, name: str, counts: tuple[int, ...]) -> tuple[float, ...]:
    try:
        if isinstance(value, list) and len(value) in counts:
            # Most values are plain, and a large dataset has millions.
            return tuple(
                [
                    item if type(item) is float and abs(item) <= MAX_NUMBER else number(item, name)
                    for item in value
                ]
            )
    except Invalid:
        pass
    raise Invalid(f"{name} is not {' or '.join(map(str, counts))} finite numbers")


def score(record: Record) -> float | None:
    value = record.get("score")
    return float(value) if isinstance(value, int | float) and 0 <= value <= 1 else None


def flag(value: Any, name: str) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "1.0", "true", "0", "0.0", "false", "none", ""):
        raise Invalid(f"{name} is not 0 or 1")
    return word in ("1", "1.0", "true")


def identifier(value: Any, name: str) -> Id:
    """An id as the file has it, which is how a results file must give it back."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise Invalid(f"{name} is missing, or neither a whole number nor text")
    return verbatim(value, name) if isinstance(value, str) else value


def key(value: Any, name: str = "id") -> Id:
    return value if type(value) is int else id_key(identifier(value, name))


def size(record: Record) -> tuple[int, int] | None:
    """The annotated (width, height). Some tools write 0 or -1 for "unknown"."""
    sides = [record.get("width"), record.get("height")]
    if any(side in (None, "") for side in sides):
        return None
    width, height = (round(number(side, "width or height")) for side in sides)
    return (width, height) if min(width, height) > 0 else None


# Boxes and outlines.


def xyxy(value: Any, name: str) -> Box:
    x1, y1, x2, y2 = numbers(value, name, (4,))
    if x2 < x1 or y2 < y1:
        raise Invalid(f"{name} ends before it starts, but must be [x1, y1, x2, y2]")
    return x1, y1, x2, y2


def xywh(value: Any, name: str) -> Box:
    x, y, width, height = numbers(value, name, (4,))
    if width < 0 or height < 0:
        raise Invalid(f"{name} has a negative width or height")
    return x, y, x + width, y + height


def mask(record: Record) -> Mask:
    height, width = numbers(record.get("size"), "a mask's size", (2,))
    try:
        return Mask.decode(int(height), int(width), record.get("counts", ""))
    except (ValueError, TypeError, OverflowError) as error:
        raise Invalid("a mask is empty, or its counts do not match its size") from error


def repaired_box(value: Any, box_format: BoxFormat) -> Box | None:
    if isinstance(value, str):  # a list that has been through a spreadsheet
        value = re.split(r"[\s,;]+", value.strip("[]() "))
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    try:
        x1, y1, x2, y2, *more = numbers(value, "", (4, 5))
    except Invalid:
        return None
    if box_format == "xywh":
        x2, y2 = x1 + x2, y1 + y2
    box = bounds((x1, x2), (y1, y2))
    # A fifth value may be an angle or a score, unless it is 0. Four -1s stand for "no box".
    return box if not any(more) and has_area(box) and min(box[2:]) > 0 else None


def bounds(xs: Sequence[float], ys: Sequence[float]) -> Box:
    return min(xs), min(ys), max(xs), max(ys)


def has_area(box: Box) -> bool:
    return box[0] < box[2] and box[1] < box[3]


def rotated_bounds(box: Box, degrees: float) -> Box:
    """Of the box turned about its centre."""
    x1, y1, x2, y2 = box
    # Rounded, so that a quarter turn is exact.
    cos, sin = (round(abs(f(math.radians(degrees))), 12) for f in (math.cos, math.sin))
    across = ((x2 - x1) * cos + (y2 - y1) * sin) / 2
    down = ((x2 - x1) * sin + (y2 - y1) * cos) / 2
    x, y = (x1 + x2) / 2, (y1 + y2) / 2
    return x - across, y - down, x + across, y + down


def bounds_of_points(points: Any) -> Box:
    """Of a list of [x, y]."""
    pairs = [numbers(point, "a point", (2,)) for point in sequence(points, "points")]
    if len(pairs) < 2:
        raise Invalid("a shape has fewer than two points")
    return bounds(*zip(*pairs, strict=True))


def outline_bounds(outline: Any) -> Box | None:
    """Of COCO's polygons or run-length mask. None if there is none, or it encloses nothing."""
    with suppress(Invalid, ValueError):
        if isinstance(outline, dict):
            return mask(outline).box()
        parts = sequence(outline, "segmentation")
        polygons = parts if all(isinstance(part, list) for part in parts) else [parts]
        if not any(len(polygon) % 2 for polygon in polygons):
            values = [number(value, "") for polygon in polygons for value in polygon]
            box = bounds(values[::2], values[1::2])
            return box if has_area(box) else None
    return None
