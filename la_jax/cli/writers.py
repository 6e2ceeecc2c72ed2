"""The detect command's outputs. Each keeps the results so far if the run ends early."""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image
from tqdm import tqdm

from la_jax import __version__
from la_jax.errors import OutputError
from la_jax.files import atomic, cannot_write, write_text

log = logging.getLogger(__name__)


class JsonLines:
    """Records, one a line and flushed at once, to a file or to stdout."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.file: BinaryIO | None = None

    def write(self, record: dict[str, Any]) -> None:
        line = json.dumps(record) + "\n"
        try:
            if self.path:
                self._append(self.path, line)
            else:
                tqdm.write(line, sys.stdout, end="")
                sys.stdout.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise cannot_write(self.path or Path("stdout"), error) from error

    def close(self) -> None:
        if self.file:
            self.file.close()

    def _append(self, path: Path, line: str) -> None:
        if self.file is None:
            if path.is_file():
                # An earlier run's results give way only to a line that is safely written.
                write_text(path, line)
                line = ""
            self.file = path.open("ab", buffering=0)
        with _all_or_nothing(self.file):
            data = line.encode()
            while data:
                data = data[self.file.write(data) :]


class CocoExport:
    """Boxes gathered as COCO annotations, which are written on closing."""

    def __init__(self, path: Path, classes: Sequence[str], pictures: int, model: str) -> None:
        self.path, self.pictures, self.model = path, pictures, model
        self.images: list[dict[str, Any]] = []
        self.annotations: list[dict[str, Any]] = []
        self.categories = {name: {"id": n, "name": name} for n, name in enumerate(classes, 1)}
        self.points = 0

    def add(self, file_name: str, record: dict[str, Any]) -> None:
        image_id = len(self.images) + 1  # from 1, because pycocotools takes an id of 0 for none
        size = {side: record["image"][side] for side in ("width", "height")}
        annotations = []
        for number, found in enumerate(record["detections"], len(self.annotations) + 1):
            left, top, right, bottom = found["box"]
            width, height = round(right - left, 3), round(bottom - top, 3)
            annotations.append(
                {
                    "id": number,
                    "image_id": image_id,
                    "category_id": self._category_id(found),
                    "bbox": [left, top, width, height],
                    "area": round(width * height, 3),
                    "iscrowd": 0,
                    "score": found["score"],
                }
            )
        self.images.append({"id": image_id, "file_name": file_name, **size})
        self.annotations += annotations
        self.points += len(record["points"])

    def close(self) -> None:
        if not self.images:
            return
        info = {
            "description": "Model-labelled by la-jax. Not checked by a person.",
            "version": __version__,
            "model_labelled": True,
            "model": self.model,
            "complete": len(self.images) == self.pictures,
        }
        document = {
            "info": info,
            "licenses": [],
            "images": self.images,
            "annotations": self.annotations,
            "categories": list(self.categories.values()),
        }
        write_text(self.path, json.dumps(document) + "\n")
        log.info("Wrote %s, with %d of %d pictures.", self.path, len(self.images), self.pictures)
        if self.points:
            log.warning("COCO annotations hold boxes only: %d points are left out.", self.points)

    def _category_id(self, found: dict[str, Any]) -> Any:
        name = found["label"] or "unlabelled"
        mark = {"unasked": True} if found.get("unasked") else {}
        new = {"id": len(self.categories) + 1, "name": name, **mark}
        return self.categories.setdefault(name, new)["id"]


def save_image(image: Image.Image, path: Path) -> None:
    """Write a picture in the format that its suffix names, or else as PNG."""
    kind = Image.registered_extensions().get(path.suffix.lower())
    with atomic(path) as draft:
        try:
            # Full colour resolution, or JPEG would smear the thin coloured lines.
            details: dict[str, Any] = {"quality": 92, "subsampling": 0} if kind == "JPEG" else {}
            image.save(draft, kind if kind in Image.SAVE else "PNG", **details)
        except ValueError as error:
            raise OutputError(f"Cannot write {path} ({error}): use .png or .jpg.") from error


@contextlib.contextmanager
def _all_or_nothing(file: BinaryIO) -> Iterator[None]:
    """Take back half a line, so that a full disk leaves a file that still parses."""
    length = os.fstat(file.fileno()).st_size
    try:
        yield
    except OSError:
        with contextlib.suppress(OSError):  # a pipe or a device cannot be cut
            file.truncate(length)
        raise
