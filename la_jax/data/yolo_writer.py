"""Writing a model's detections as a dataset in ultralytics' YOLO layout."""

import contextlib
import itertools
import json
import os
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from la_jax.files import clear_leftovers
from la_jax.processing.images import Frame
from la_jax.runs.ledger import Ledger, same_origin, set_aside

_COPIED = {"JPEG": (".jpg", ".jpeg"), "PNG": (".png",)}
_HEADER = (
    "# Model-labelled by la-jax. Not checked by a person.\ntrain: images/train\nval: images/train\n"
)


class YoloExport:
    """Images must be added in the same order in every run: it fixes their names and class ids."""

    def __init__(self, folder: Path, classes: Sequence[str], settings: str) -> None:
        self.folder, self._ledger, self._settings = folder, Ledger(folder), settings
        self._ids = {name: number for number, name in enumerate(classes)}
        self.left_out: list[str] = []
        self._stems: dict[str, str] = {}  # by the image's name
        self._taken: set[str] = set()
        self._written: set[Path] = set()
        self._described: int | None = None  # how many classes data.yaml has
        for part in "images", "labels":
            clear_leftovers(folder / part / "train")
        clear_leftovers(folder, ["data.yaml"])

    def lacks_image(self, name: str, record: dict[str, Any], note: str) -> bool:
        return _is_whole(record) and self._exported_image(name, note) is None

    def add(self, name: str, record: dict[str, Any], frame: Frame | None, note: str) -> None:
        """`frame` may be None unless the export `lacks_image`."""
        labels = self.folder / "labels" / "train" / f"{self._stem(name)}.txt"
        image = self._exported_image(name, note)
        if not (image or _is_whole(record)):
            self.left_out.append(name)
            return
        if frame and not image:
            image = self._export_image(name, frame, note)
        text = "".join(self._label(box, record["image"]) for box in record["detections"])
        self._write(labels, text, note)
        self._written |= {labels, image or labels}
        if self._described != len(self._ids):
            self._describe()

    def set_aside_others(self) -> None:
        """What we wrote for other inputs would otherwise be trained on, with wrong class ids."""
        for path in (self.folder / name for name in self._ledger.names()):
            if path.parent.name == "train" and path not in self._written and path.exists():
                set_aside(path, "belongs to none of these images")

    def _label(self, box: dict[str, Any], size: dict[str, Any]) -> str:
        number = self._ids.setdefault(box["label"] or "unlabelled", len(self._ids))
        x1, y1, x2, y2 = (
            value / size[side]
            for value, side in zip(box["box"], 2 * ("width", "height"), strict=True)
        )
        return f"{number} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}\n"

    def _describe(self) -> None:
        # A JSON string is a YAML one, in which any label stays text.
        names = [
            f"  {n}: {_quoted(name)}\n" for name, n in (self._ids or {"unlabelled": 0}).items()
        ]
        self._write(
            self.folder / "data.yaml", "".join([_HEADER, "names:\n", *names]), self._settings
        )
        self._described = len(self._ids)

    def _write(self, path: Path, text: str, note: str) -> None:
        """A file that would be written as before is left alone, with any correction in it."""
        note = f"{note} {zlib.crc32(text.encode()):08x}"
        if self._ledger.note(path) != note or not path.exists():
            self._ledger.write_text(path, text, note, same_origin(note))

    def _exported_image(self, name: str, note: str) -> Path | None:
        options = (self._image_path(name, suffix) for suffix in (".jpg", ".jpeg", ".png"))
        return next((p for p in options if self._ledger.note(p) == note and p.exists()), None)

    def _export_image(self, name: str, frame: Frame, note: str) -> Path:
        """A copy and never a link, because ultralytics rewrites images that it finds fault with."""
        original = Path(frame.path or "")
        is_plain = frame.number is None and _is_plain(original, frame.image)
        path = self._image_path(name, original.suffix.lower() if is_plain else ".png")
        with self._ledger.replacing(path, note, same_origin(note)) as draft:
            if is_plain:
                shutil.copyfile(original, draft)
            else:
                frame.image.save(draft, "PNG", compress_level=1)
        return path

    def _image_path(self, name: str, suffix: str) -> Path:
        return self.folder / "images" / "train" / f"{self._stem(name)}{suffix}"

    def _stem(self, name: str) -> str:
        """An image and its labels are paired by stem, so stems must differ."""
        if name not in self._stems:
            flat = (
                os.fsencode(name.rpartition(".")[0] or name)
                .replace(b"/", b"_")
                .replace(b"\\", b"_")
            )
            stem = flat[-200:].decode(errors="ignore").lstrip(".") or "image"
            options = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
            self._stems[name] = next(each for each in options if each.casefold() not in self._taken)
            self._taken.add(self._stems[name].casefold())
        return self._stems[name]


def _is_whole(record: dict[str, Any]) -> bool:
    """A label file cannot say that its list is unfinished: what it lacks is taught as absent."""
    return record["stop_reason"] != "length" and "unanswered" not in record


def _is_plain(path: Path, seen: Image.Image) -> bool:
    """Whether the file's pixels are, as they are stored, those that the model saw."""
    with contextlib.suppress(Exception):  # whatever is wrong with it, it is then written anew
        if path.is_file():
            with Image.open(path) as image:
                is_named_right = path.suffix.lower() in _COPIED.get(image.format or "", ())
                is_same = (
                    image.size == seen.size and image.convert("RGB").tobytes() == seen.tobytes()
                )
                return is_named_right and is_same
    return False


def _quoted(text: str) -> str:
    escaped = json.dumps(text, ensure_ascii=False)
    return "".join(
        letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in escaped
    )
