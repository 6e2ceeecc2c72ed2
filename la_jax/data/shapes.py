"""Synthetic scenes like the demo model's own, with a shape that it has never seen."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from la_jax.config import check_count
from la_jax.files import atomic, write_text

NEW_SHAPE = "cross"

_COLOURS = {
    "red square": (220, 35, 40),
    "green circle": (40, 180, 55),
    "blue triangle": (45, 80, 220),
    "yellow ring with a hole in it": (230, 210, 35),
    NEW_SHAPE: (30, 30, 30),
}
_SHARES = 0.15, 0.15, 0.15, 0.15, 0.4
_SIZES = (112, 112), (140, 112), (84, 112), (196, 112), (160, 120), (130, 101), (140, 140)
_STEPS = 20  # the demo model has only ever named coordinates that are multiples of 1/20


def draw_shapes(folder: str | PathLike[str], pictures: int, seed: int = 0) -> Path:
    """Draw scenes of the demo's four shapes and a black `cross`; give their COCO file."""
    check_count("pictures", pictures)
    check_count("seed", seed, least=0)
    random, names = np.random.default_rng(seed), list(_COLOURS)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number in range(1, pictures + 1):
        size = _SIZES[random.integers(len(_SIZES))]
        image = Image.new("RGB", size, (int(random.integers(200, 251)),) * 3)
        for cells in _apart(int(random.integers(1, 4)), random):
            kind = random.choice(len(names), p=_SHARES)
            x1, y1, x2, y2 = (cells * np.tile(size, 2) / _STEPS).tolist()
            colour = np.add(_COLOURS[names[kind]], random.integers(-20, 21, 3))
            _draw(image, names[kind], (x1, y1, x2, y2), tuple(colour.tolist()))
            box = np.round([x1, y1, x2 - x1, y2 - y1], 2).tolist()
            ids = {"id": len(annotations) + 1, "image_id": number, "category_id": int(kind) + 1}
            annotations.append(ids | {"bbox": box})
        name = f"{number:04}.png"
        with atomic(Path(folder) / name) as draft:
            image.save(draft)
        images.append({"id": number, "file_name": name, "width": size[0], "height": size[1]})
    document = {
        "info": {"description": "Synthetic scenes, drawn and labelled by la-jax."},
        "images": images,
        "annotations": annotations,
        "categories": [{"id": number, "name": name} for number, name in enumerate(names, 1)],
    }
    write_text(path := Path(folder) / "instances.json", json.dumps(document) + "\n")
    return path


def _apart(count: int, random: np.random.Generator) -> list[np.ndarray]:
    """Boxes that do not overlap, in steps."""
    boxes: list[np.ndarray] = []
    while len(boxes) < count:
        sides = 2 * random.integers(2, 5, 2)
        corner = random.integers(_STEPS - sides + 1)
        box = np.concatenate([corner, corner + sides])
        clear = all((box[:2] >= other[2:]).any() or (other[:2] >= box[2:]).any() for other in boxes)
        boxes = [*boxes, box] if clear else []
    return boxes


def _draw(
    image: Image.Image, name: str, box: tuple[float, float, float, float], colour: tuple[int, ...]
) -> None:
    pen, (x1, y1, x2, y2) = ImageDraw.Draw(image), box
    x, y = (x1 + x2) / 2, (y1 + y2) / 2
    if name == "red square":
        pen.rectangle(box, colour)
    elif name == "blue triangle":
        pen.polygon([(x, y1), (x2, y2), (x1, y2)], colour)
    elif name == NEW_SHAPE:
        across, down = (x2 - x1) / 3, (y2 - y1) / 3
        pen.rectangle((x1 + across, y1, x2 - across, y2), colour)
        pen.rectangle((x1, y1 + down, x2, y2 - down), colour)
    else:
        background = image.getpixel((int(x), int(y)))
        pen.ellipse(box, colour)
        if name != "green circle":
            pen.ellipse(((x1 + x) / 2, (y1 + y) / 2, (x + x2) / 2, (y + y2) / 2), background)
