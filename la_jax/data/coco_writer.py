"""Writing a model's detections as a COCO dataset."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from la_jax import __version__
from la_jax.data.readers import fields

Record = dict[str, Any]  # a line of the detect command's output


def write_coco(
    path: Path,
    found: Iterable[tuple[str, Record]],
    classes: Sequence[str],
    model: str,
    complete: bool,
) -> tuple[int, int]:
    """`found` has each image's name and record. Count the images and the points left out."""
    categories: dict[str, Record] = {}
    images: list[str] = []  # as JSON, which takes a fraction of the memory
    annotations: list[str] = []
    cut_short = points = 0

    def category_id(name: str, unasked: bool = False) -> int:
        if name not in categories:
            mark = {"unasked": True} if unasked else {}
            categories[name] = {
                "id": len(categories) + 1,
                "name": name,
                "supercategory": "",
                **mark,
            }
        return categories[name]["id"]

    for name in classes:
        category_id(name)
    for image_id, (name, record) in enumerate(found, 1):  # pycocotools takes an id of 0 for none
        images.append(json.dumps(image := _image(image_id, name, record)))
        cut_short, points = cut_short + ("cut_short" in image), points + len(record["points"])
        for box in record["detections"]:
            ids = {"id": len(annotations) + 1, "image_id": image_id}
            ids["category_id"] = category_id(
                box["label"] or "unlabelled", box.get("unasked", False)
            )
            annotations.append(json.dumps(ids | _annotation(box)))
    info = {
        "description": "Model-labelled by la-jax. Not checked by a person.",
        "version": __version__,
        "model_labelled": True,
        "model": model,
        "complete": complete,
        "cut_short_images": cut_short,
    }
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"info": {json.dumps(info)}, "licenses": []')
        lists = {
            "images": images,
            "annotations": annotations,
            "categories": map(json.dumps, categories.values()),
        }
        for key, items in lists.items():
            file.write(f', "{key}": [')
            file.writelines(f"{', ' * bool(place)}{item}" for place, item in enumerate(items))
            file.write("]")
        file.write("}\n")
    return len(images), points


def _image(image_id: int, name: str, record: Record) -> Record:
    image = {"id": image_id, "file_name": name}
    image |= {side: record["image"][side] for side in ("width", "height")}
    image |= {key: record[key] for key in ("frame", "time") if key in record}
    if record["stop_reason"] == "length":
        image["cut_short"] = True
    if "unanswered" in record:
        image["unanswered"] = record["unanswered"]
    if fields.file_name(name, "") != name:  # our reader would take a backslash for a slash
        image["exact_file_name"] = True
    return image


def _annotation(box: Record) -> Record:
    left, top, right, bottom = box["box"]
    width, height = round(right - left, 3), round(bottom - top, 3)
    place = {"bbox": [left, top, width, height], "area": round(width * height, 3)}
    return place | {"segmentation": [], "iscrowd": 0, "score": box["score"]}
