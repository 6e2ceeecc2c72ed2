"""Boxes, points and their labels, drawn on an image in whatever fonts the system has."""

import functools
import math
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

PALETTE = (
    *("#e6194b", "#12b04b", "#2f6bff", "#ffc400", "#9b30d9", "#00c8e0", "#ff7a1a", "#f54bd4"),
    *("#a8e010", "#00857a", "#9a6324", "#c9b3ff", "#8c0032", "#9dffc4", "#1a237e", "#ffb3c1"),
)

SMALLEST_TEXT = 11  # pixels
LONGEST_LABEL = 48  # characters

# With more marks than this, tags would hide the image: a legend takes their place, provided
# that there are colours enough to tell the labels apart.
CROWD = 30

Rectangle = tuple[int, int, int, int]  # left, top, right, bottom; the last two are exclusive
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
Run = tuple[str, Font]
Face = tuple[str, int]  # a font file, and the index of a face in it

# Pillow finds these by name in the system's font folders, which serves macOS and Windows, where
# there is no fontconfig to ask. The first one present sets the look of Latin labels.
_USUAL_FONTS = (
    *("LiberationSans-Bold.ttf", "Arial Bold.ttf", "arialbd.ttf", "DejaVuSans-Bold.ttf"),
    *("NotoSansCJK-Bold.ttc", "Arial Unicode.ttf", "Hiragino Sans GB.ttc"),
    *("msyh.ttc", "malgun.ttf", "Nirmala.ttf", "LeelawUI.ttf", "seguisym.ttf"),
)

_PROBE_SIZE = 24
_NOT_A_CHARACTER = "\U0010ffff"


class Mark(NamedTuple):
    place: np.ndarray  # x1, y1, x2, y2 for a box; x, y for a point
    label: str
    score: float


def annotate(image: Image.Image, marks: Sequence[Mark], classes: Sequence[str] = ()) -> Image.Image:
    """A copy of `image` with `marks` on it. Each of `classes` keeps its colour in every image."""
    counts = Counter(mark.label for mark in marks)
    colours = label_colours([*classes, *counts])
    crowded = len(marks) > CROWD
    canvas = _Canvas(image, fine=crowded)
    extents = [canvas.outline(mark.place, colours[mark.label]) for mark in marks]
    if crowded and len({colours[label] for label in counts}) == len(counts):
        for label, count in counts.most_common():
            canvas.legend_entry(label, f" × {count}", colours[label])
    else:
        # The highest-scoring marks go first, since a tag that finds no free room is left out.
        for mark, extent in sorted(zip(marks, extents, strict=True), key=lambda p: -p[0].score):
            score = "" if crowded else f" {mark.score:.2f}"
            canvas.tag(extent, mark.label, score, colours[mark.label])
    return canvas.image


def label_colours(labels: Sequence[str]) -> dict[str, str]:
    """A colour for each label, in order of first appearance."""
    return {label: PALETTE[i % len(PALETTE)] for i, label in enumerate(dict.fromkeys(labels))}


class _Canvas:
    """Draws in proportion to the image, so that it looks the same when scaled to a screen."""

    def __init__(self, image: Image.Image, fine: bool) -> None:
        self.image = image.convert("RGB")
        self.pen = ImageDraw.Draw(self.image, "RGBA")
        side = math.sqrt(image.width * image.height) * (0.75 if fine else 1)
        self.line = max(1 if fine else 2, round(side / 220))
        self.text_size = max(SMALLEST_TEXT, round(side / 42))
        self.padding = round(self.text_size * 0.35)
        self.tag_height = round(self.text_size * 1.4)
        self.taken: list[Rectangle] = []

    def outline(self, place: np.ndarray, colour: str) -> Rectangle:
        """Draw a box or a point, and give the rectangle that it covers."""
        if len(place) == 2:
            return self._dot(round(place[0]), round(place[1]), colour)
        left, top, right, bottom = (round(value) for value in place)
        left, top = min(left, self.image.width - 1), min(top, self.image.height - 1)
        right, bottom = max(right, left + 1), max(bottom, top + 1)
        # A pale rim keeps the line visible on an object of its own colour.
        rim = max(1, self.line // 3)
        edges = (left, top, right - 1, bottom - 1)
        if min(right - left, bottom - top) > 2 * (self.line + rim):
            self.pen.rectangle(edges, outline=(255, 255, 255, 170), width=self.line + rim)
            self.pen.rectangle(edges, outline=colour, width=self.line)
        else:
            self.pen.rectangle(edges, fill=colour)
        return left, top, right, bottom

    def tag(self, extent: Rectangle, label: str, score: str, colour: str) -> None:
        """Put a label beside `extent`, clear of other tags: with its score if there is room."""
        for suffix in dict.fromkeys([score, ""]):
            text, width = self._fit(label, suffix)
            for spot in self._spots(extent, width):
                if text and not any(_overlap(spot, other) for other in self.taken):
                    return self._write(spot, text, colour)

    def legend_entry(self, label: str, count: str, colour: str) -> None:
        text, width = self._fit(label, count)
        top = (self.taken[-1][3] if self.taken else 0) + self.line
        self._write((self.line, top, self.line + width, top + self.tag_height), text, colour)

    def _dot(self, x: int, y: int, colour: str) -> Rectangle:
        radius, detail = 3 * self.line, 4  # Pillow's circles are jagged unless drawn large
        dot = Image.new("RGBA", (2 * radius * detail,) * 2)
        whole = (0, 0, dot.width - 1, dot.height - 1)
        ImageDraw.Draw(dot).ellipse(whole, colour, "white", width=self.line * detail * 3 // 4)
        dot = dot.reduce(detail)
        self.image.paste(dot, (x - radius, y - radius), dot)
        extent = (x - radius, y - radius, x + radius, y + radius)
        self.taken.append(extent)
        return extent

    def _fit(self, label: str, suffix: str) -> tuple[list[Run], int]:
        """A tag's text and width, with the label shortened until it fits across the image."""
        words = " ".join("".join(c if c.isprintable() else " " for c in label).split())
        for kept in range(min(len(words), LONGEST_LABEL), 0 if words else -1, -1):
            shown = words if kept == len(words) else words[:kept].rstrip() + "…"
            text = font_runs((shown + suffix).strip(), self.text_size)
            width = math.ceil(sum(font.getlength(run) for run, font in text)) + 2 * self.padding
            if width <= self.image.width and 2 * self.tag_height <= self.image.height:
                return text, width
        return [], 0

    def _spots(self, extent: Rectangle, width: int) -> Iterator[Rectangle]:
        """Places for a tag that touch `extent`, best first: above, inside, below, beside."""
        left, top, right, bottom = extent
        height = self.tag_height
        roomy = bottom - top >= 2 * height  # or a tag inside would hide the very thing it names
        tops = [top - height, top, bottom, bottom - height] if roomy else [top - height, bottom]
        last_x, last_y = self.image.width - width, self.image.height - height

        def along(y: int) -> list[int]:
            """Both corners, and then just past each tag that is in the way."""
            row = left, y, right, y + height
            ends = (other[2] for other in self.taken if _overlap(row, other))
            return [left, right - width, *(end for end in ends if end < right)]

        edges = [(max(0, min(x, last_x)), y) for y in tops for x in along(y)]
        level = max(0, min((top + bottom - height) // 2, last_y))
        for x, y in *edges, (right, level), (left - width, level):
            if 0 <= x <= last_x and 0 <= y <= last_y:
                yield x, y, x + width, y + height

    def _write(self, spot: Rectangle, text: list[Run], colour: str) -> None:
        left, top, right, bottom = spot
        self.taken.append(spot)
        self.pen.rectangle((left, top, right - 1, bottom - 1), fill=colour)
        ink = "black" if ImageColor.getcolor(colour, "L") in range(135, 256) else "white"
        x, baseline = float(left + self.padding), top + round(self.text_size * 1.05)
        for run, font in text:
            self.pen.text((x, baseline), run, ink, font, anchor="ls")
            x += font.getlength(run)


def _overlap(a: Rectangle, b: Rectangle) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def font_runs(text: str, size: int) -> list[Run]:
    """`text` cut into stretches, each with a font that has its characters."""
    stretches: list[tuple[str, Face | None]] = []
    for character in text:
        # Spaces and digits stay in the font before them, so that a script is shaped as a whole.
        if stretches and (character == " " or _has_glyph(stretches[-1][1], character)):
            stretches[-1] = (stretches[-1][0] + character, stretches[-1][1])
        else:
            stretches.append((character, _face_for(character)))
    return [(stretch, _load_font(face, size)) for stretch, face in stretches]


@functools.lru_cache(maxsize=4096)
def _face_for(character: str) -> Face | None:
    usual = next((face for face in _usual_faces() if _has_glyph(face, character)), None)
    if usual or character.isascii():
        return usual
    suggested = _ask_fontconfig(character)
    return suggested if suggested and _has_glyph(suggested, character) else None


@functools.cache
def _usual_faces() -> list[Face]:
    faces = []
    for name in _USUAL_FONTS:
        try:
            faces.append((str(ImageFont.truetype(name).path), 0))
        except OSError:
            continue
    return faces


def _ask_fontconfig(character: str) -> Face | None:
    pattern = f"sans-serif:bold:scalable=true:charset={ord(character):x}"
    try:
        command = ["fc-match", "--format=%{index} %{file}", pattern]
        reply = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
        index, file = reply.stdout.split(" ", 1)
        return file, int(index)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


@functools.lru_cache(maxsize=16384)
def _has_glyph(face: Face | None, character: str) -> bool:
    """Pillow does not tell, so compare with what the font draws for a character that it lacks."""
    try:
        font = _load_font(face, _PROBE_SIZE)
        return bytes(font.getmask(character)) != bytes(font.getmask(_NOT_A_CHARACTER))
    except OSError:  # such as a colour emoji font, which comes in one size only
        return False


@functools.lru_cache(maxsize=64)
def _load_font(face: Face | None, size: int) -> Font:
    return ImageFont.truetype(face[0], size, face[1]) if face else ImageFont.load_default(size)
