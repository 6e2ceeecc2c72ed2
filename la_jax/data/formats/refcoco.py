"""The original RefCOCO, RefCOCO+ and RefCOCOg: refs(*).p, with instances.json beside it."""

import io
import pickle
from pathlib import Path
from typing import Any, NoReturn

from la_jax.data import fields
from la_jax.data.context import ReadContext, UnknownFormat
from la_jax.data.dataset import Dataset, Id, Sample
from la_jax.data.fields import Invalid, Record
from la_jax.data.formats.coco import read_target
from la_jax.data.formats.paper import REFERRING
from la_jax.data.text_files import read_bytes, read_records
from la_jax.errors import DatasetError

MAX_PICKLE_BYTES = 2**28

_IMAGE_FOLDERS = ("images/mscoco/images/train2014", "images/train2014", "train2014")


def is_refcoco(path: Path, start: bytes) -> bool:
    return path.suffix.lower() in (".p", ".pkl", ".pickle")


def read_refcoco(context: ReadContext) -> Dataset:
    """Each sentence is a sample, as in the published results."""
    refs = _unpickle(context.path)
    if not isinstance(refs, list) or not any(isinstance(r, dict) and "ann_id" in r for r in refs):
        raise UnknownFormat
    home = context.path.absolute().parent
    images, annotations = _instances(home / "instances.json")
    splits = {r["split"] for r in refs if isinstance(r, dict) and isinstance(r.get("split"), str)}
    tests = {name for name in splits if name.startswith("test")}
    split = context.choose_split(splits | ({"test"} if tests else set()))
    chosen = tuple(tests) if split == "test" else (split,)
    dataset_name = f"{home.name if home.name.lower().startswith('ref') else 'refcoco'}_{split}"

    samples: dict[Id, Sample] = {}
    for number, value in enumerate(refs, 1):
        with context.left_out.at(place := f"reference {number}"):
            ref = fields.mapping(value, "the reference")
            if fields.text(ref.get("split"), "split") not in chosen:
                continue
            annotation = annotations.get(fields.key(ref.get("ann_id"), "ann_id"))
            image = images.get(fields.key(ref.get("image_id"), "image_id"))
            if annotation is None or image is None:
                raise Invalid("ann_id or image_id is not in instances.json")
            target = read_target(annotation, "xywh", context, place)
            for sentence in fields.sequence(ref.get("sentences"), "sentences"):
                with context.left_out.at(place):
                    key, words = _sentence(fields.mapping(sentence, "a sentence"), len(samples))
                    if key in samples:
                        raise Invalid("sent_id is used twice")
                    samples[key] = Sample(
                        id=key,
                        # The reference's own file_name has the annotation's id in it.
                        file_name=fields.file_name(image.get("file_name"), "file_name"),
                        task="refer",
                        labels=(words,),
                        truth={words: (target,)},
                        size=fields.size(image),
                        task_name=REFERRING,
                        dataset_name=dataset_name,
                    )
    usual = (folder / name for folder in (home, home.parent) for name in _IMAGE_FOLDERS)
    folder = context.images or next((each for each in usual if each.is_dir()), home)
    return Dataset(tuple(samples.values()), "mdetr", images=folder)


def _sentence(sentence: Record, position: int) -> tuple[Id, str]:
    words = fields.label(sentence.get("sent") or sentence.get("raw"), "sent")
    return fields.key(sentence.get("sent_id", position), "sent_id"), words


def _instances(path: Path) -> tuple[dict[Id, Record], dict[Id, Record]]:
    if not path.is_file():
        raise DatasetError(f"{path} is missing: put it there, from the same archive as refs(*).p.")
    try:
        document = fields.mapping(next(iter(read_records(path)), ("", None))[1], "the top level")
        images, annotations = (
            {
                fields.key(fields.mapping(record, "an entry").get("id")): record
                for record in fields.sequence(document.get(name), name)
            }
            for name in ("images", "annotations")
        )
    except Invalid as error:
        raise DatasetError(f"{path} is not COCO's JSON ({error}): download it again.") from error
    return images, annotations


def _unpickle(path: Path) -> Any:
    if path.is_file() and path.stat().st_size > MAX_PICKLE_BYTES:
        raise DatasetError(f"{path} is a pickle of over 256 MiB: give RefCOCO's refs(*).p.")
    file = io.BytesIO(read_bytes(path))
    try:
        # Python 2 wrote the published files.
        return _PlainUnpickler(file, encoding="utf-8", errors="replace").load()
    except _Refused as error:
        raise DatasetError(
            f"{path} asks for {str(error)[:80]!r}, and no class in a pickle is ever loaded: "
            "give the original refs(*).p, which holds only lists, text and numbers."
        ) from error
    except Exception as error:  # a damaged pickle may raise anything
        raise DatasetError(f"{path} is not a whole pickle: download it again.") from error


class _Refused(Exception):
    """A pickle that names a class or a function."""


# Python's own unpickler, since the compiled one allocates whatever a damaged index asks for.
class _PlainUnpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise _Refused(f"{module}.{name}")
