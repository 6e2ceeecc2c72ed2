"""A dataset's classes: names for those that it only numbers, and one spelling for each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from la_jax.data import fields
from la_jax.data.context import ReadContext
from la_jax.data.dataset import CLASS_TASKS, Dataset, Id, Orientation, Sample, Size, Target
from la_jax.data.fields import Invalid, listed
from la_jax.data.text_files import (
    YAML_SUFFIXES,
    document_of,
    parse_records,
    parse_yaml,
    read_lines,
    read_text,
)
from la_jax.errors import DatasetError
from la_jax.prompts import label_key

Names = dict[Id, str]

SAME_NAME = "Categories with the same name count as one class"

_USUAL_FILES = (
    *("label_map.json", "*label_map*.json", "data.yaml"),
    *("classes.txt", "*.names", "_darknet.labels"),
)


def given_names(context: ReadContext) -> Names | None:
    """Those of --class-names."""
    context.used.add("class_names")
    return None if context.class_names is None else _read_names(Path(context.class_names))


def nearby_names(context: ReadContext, folders: Iterable[Path]) -> Names:
    """From the first of the usual files in these folders."""
    for found in _candidates(context.path, folders):
        if len(found) > 1:
            raise DatasetError(
                f"{context.path} only numbers its classes, and several files may name them "
                f"({listed([path.name for path in found])}): choose one with --class-names."
            )
        if found:
            context.notes.add("The classes' names come from another file", found[0].name)
            return _read_names(found[0])
    raise DatasetError(
        f"{context.path} only numbers its classes, and the model needs their names: give "
        "--class-names FILE, or put a label_map.json or classes.txt beside it."
    )


def _candidates(annotations: Path, folders: Iterable[Path]) -> Iterator[list[Path]]:
    for folder in folders:
        own = folder / f"{annotations.stem}_label_map.json"
        yield [own] if own.is_file() else []
        for pattern in _USUAL_FILES:
            yield sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _read_names(path: Path) -> Names:
    if path.suffix.lower() in (*YAML_SUFFIXES, ".json"):
        return names_in(read_text(path), path)
    return as_names([line for line in read_lines(path) if line], path)


def names_in(text: str, path: Path) -> Names:
    """Of JSON or YAML: the names alone, a data.yaml, a model's configuration or a COCO file."""
    if path.suffix.lower() == ".json":
        records = parse_records(text, path)
        content = document_of(records) or [value for _, value in records]
    else:
        content = parse_yaml(text, path)
    if isinstance(content, dict):
        content = next(filter(None, map(content.get, ("id2label", "names", "categories"))), content)
    if isinstance(content, list) and all(isinstance(each, dict) for each in content):
        content = {each.get("id", at): each.get("name") for at, each in enumerate(content)}
    return as_names(content, path)


def as_names(content: Any, path: Path) -> Names:
    """From a list, a mapping of numbers to names, or one of names to numbers."""
    try:
        if isinstance(content, dict):
            is_reversed = not all(isinstance(fields.key(key), int) for key in content)
            pairs = [pair[::-1] if is_reversed else pair for pair in content.items()]
        else:
            pairs = list(enumerate(fields.sequence(content, "names")))
        names = {fields.key(key, "a number"): fields.label(name, "a name") for key, name in pairs}
        if not names or not all(isinstance(key, int) for key in names):
            raise Invalid("no numbered names")
    except Invalid as error:
        raise DatasetError(
            f"{path} does not name classes ({error}): give a list of names, or a name for each "
            "number."
        ) from error
    return dict(sorted(names.items()))


def name_of(number: Any, names: Names) -> str:
    if (name := names.get(fields.key(number, "the class"))) is None:
        raise Invalid(
            "a class's number has no name, so check that the names are not shifted by one"
        )
    return name


def first_spellings(names: Iterable[str]) -> dict[str, str]:
    """For each name, the first that differs from it only in case, spaces or underscores."""
    first: dict[str, str] = {}
    return {name: first.setdefault(label_key(name), name) for name in dict.fromkeys(names)}


def classes_of(samples: Sequence[Sample], more: Iterable[str] = ()) -> tuple[str, ...]:
    met = (label for s in samples if s.task in CLASS_TASKS for label in (*s.labels, *s.truth))
    return tuple(dict.fromkeys(first_spellings([*met, *more]).values()))


@dataclass
class AnnotatedImage:
    """An image and its objects, while a reader collects them."""

    file_name: str
    size: Size | None = None
    id: Id | None = None
    orientation: Orientation = "auto"
    objects: list[tuple[str, Target]] = field(default_factory=list)
    doubtful: set[str] = field(default_factory=set)  # classes with an object that was left out
    model_labelled: bool | None = None
    path: Path | None = None
    cut_short: bool = False
    unanswered: frozenset[str] = frozenset()

    def take_marks(self, record: Any) -> None:
        """What `detect` has said of a model's labels."""
        if isinstance(record, dict):
            self.cut_short = record.get("cut_short") is True
            if isinstance(names := record.get("unanswered"), list):
                self.unanswered = frozenset(map(str, names))


def class_dataset(
    images: Sequence[AnnotatedImage], names: Names | None, folder: Path, context: ReadContext
) -> Dataset:
    """Scored as COCO is. Classes that `names` lacks are numbered on, as they are met."""
    met = list(dict.fromkeys(name for image in images for name, _ in image.objects))
    spelled = first_spellings([*(names or {}).values(), *met])
    for name in spelled:
        if spelled[name] != name:
            context.notes.add(SAME_NAME, name)
    classes = tuple(dict.fromkeys(spelled.values()))
    rank = {name: position for position, name in enumerate(classes)}
    ids = [image.id for image in images]
    has_ids = None not in ids and len(set(map(str, ids))) == len(ids)

    samples = []
    for number, image in enumerate(images, 1):
        truth: dict[str, list[Target]] = {}
        for name, target in image.objects:
            truth.setdefault(spelled[name], []).append(target)
        labels = tuple(sorted(truth, key=rank.__getitem__))
        sample = Sample(
            id=image.id if has_ids and image.id is not None else number,
            file_name=image.file_name,
            task="detect",
            labels=labels,
            truth={label: tuple(truth[label]) for label in labels},
            size=image.size,
            incomplete=image.unanswered - truth.keys(),
            doubtful=(image.unanswered - truth.keys()) | image.doubtful,
            path=image.path,
            cut_short=image.cut_short,
            model_labelled=image.model_labelled,
            orientation=image.orientation,
        )
        samples.append(sample)
    categories: Names = {key: spelled[name] for key, name in (names or {}).items()}
    unnumbered = [name for name in classes if name not in categories.values()]
    first = max((key for key in categories if isinstance(key, int)), default=0) + 1
    categories |= dict(enumerate(unnumbered, first))
    return Dataset(tuple(samples), "coco", classes, categories, images=folder)
