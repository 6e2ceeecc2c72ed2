"""Writing a model's detections as a COCO dataset."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from la_jax import __version__
from la_jax.files import write_text

log = logging.getLogger("la_jax.data")


class CocoExport:
    """Boxes gathered as COCO annotations, which are written on closing."""

    def __init__(self, path: Path, classes: Sequence[str], total: int, model: str) -> None:
        self.path, self.total, self.model = path, total, model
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
            "complete": len(self.images) == self.total,
        }
        document = {
            "info": info,
            "licenses": [],
            "images": self.images,
            "annotations": self.annotations,
            "categories": list(self.categories.values()),
        }
        write_text(self.path, json.dumps(document) + "\n")
        log.info("Wrote %s, with %d of %d images.", self.path, len(self.images), self.total)
        if self.points:
            log.warning("COCO annotations hold boxes only: %d points are left out.", self.points)

    def _category_id(self, found: dict[str, Any]) -> Any:
        name = found["label"] or "unlabelled"
        mark = {"unasked": True} if found.get("unasked") else {}
        new = {"id": len(self.categories) + 1, "name": name, **mark}
        return self.categories.setdefault(name, new)["id"]
