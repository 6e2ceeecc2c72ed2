"""`write_dataset`: any datasets as one folder of images and labels, for a tool to import."""

import hashlib
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from la_jax.config import check_choice, check_count
from la_jax.data.classes import first_spellings
from la_jax.data.context import split_key
from la_jax.data.dataset import Dataset, Sample, Target
from la_jax.data.fields import listed
from la_jax.data.formats.coco import CocoWriter
from la_jax.data.formats.label_studio import LabelStudioWriter
from la_jax.data.formats.labelme import LabelMeWriter
from la_jax.data.formats.yolo import VAL_SHARE, YoloWriter
from la_jax.data.images import check_images, choose_framing, load_image, read_header
from la_jax.data.writer import Labels, NewImage, Writer, image_key
from la_jax.errors import DatasetError, ImageError, OptionError, OutputError
from la_jax.files import atomic, clear_leftovers
from la_jax.files.digests import file_digest

log = logging.getLogger("la_jax.data")

# Each format's writer for a split, which is "" if there are none.
FORMATS: dict[str, Callable[[Path, str, list[str]], Writer]] = {
    "coco": lambda folder, split, classes: CocoWriter(
        folder / "annotations" / f"instances_{split or 'default'}.json",
        classes,
        copies=folder / "images" / (split or "default"),
    ),
    "yolo": lambda folder, _, classes: YoloWriter(folder, classes),
    "labelme": lambda folder, _, classes: LabelMeWriter(folder, classes),
    "label-studio": lambda folder, _, classes: LabelStudioWriter(folder, classes),
}

Sources = Dataset | Mapping[str, Dataset] | Iterable[Dataset | Mapping[str, Dataset]]

_FRAME = re.compile(r"(.+\.\w{2,4})-\d{6}(?:-\d+)?\.png")  # as `frame_name` gives it


@dataclass(frozen=True)
class LabelledImage:
    sample: Sample  # the first of those that are about it
    labels: Labels
    name: str  # without its folder, if all of its dataset's images are in one
    path: Path
    key: str  # the same for copies, also for those that la_jax has converted
    split: str

    @property
    def group(self) -> str:
        """Those of one group are on one side: an image's copies, and a video's frames."""
        frame = None if self.sample.origin else _FRAME.fullmatch(self.path.name)
        return frame[1] if frame else self.key.partition("#")[0]


@dataclass(frozen=True)
class Counts:
    """Printing it gives a table. A dataset without splits has the one split ""."""

    images: Counter[str]  # by split
    model_labelled: Counter[str]
    boxes: Mapping[str, Counter[str]]  # by class, and then by split

    @classmethod
    def of(cls, images: Iterable[LabelledImage], classes: Iterable[str]) -> "Counts":
        counts = cls(Counter(), Counter(), {name: Counter() for name in classes})
        for image in images:
            counts.images[image.split] += 1
            counts.model_labelled[image.split] += image.labels.by_model
            for name, _ in image.labels.objects:
                counts.boxes[name][image.split] += 1
        return counts

    def __str__(self) -> str:
        splits = sorted(self.images, key=_rank)
        splits = splits if splits != [""] else []
        named = [("images", self.images), ("  model-labelled", self.model_labelled)]
        named += [("boxes", sum(map(Counter, self.boxes.values()), Counter()))]
        named += [(f"  {repr(name)[1:-1][:40]}", counts) for name, counts in self.boxes.items()]
        rows = [["", *splits, "all"]] + [
            [name, *(f"{counts.get(split, 0):,}" for split in splits), f"{sum(counts.values()):,}"]
            for name, counts in named
        ]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            name.ljust(first) + "".join(map(lambda c, w: c.rjust(w + 2), cells, widths))
            for name, *cells in rows
        )


def write_dataset(
    sources: Sources,
    target: str | PathLike[str],
    format: str = "coco",
    *,
    val: float | None = None,
    test: float | None = None,
    seed: int = 0,
    review_first: bool = False,
    progress: Callable[..., Iterable[Any]] | None = None,
) -> Counts:
    """Write a new folder that holds the images and their boxes. It appears only once it is whole.

    A source is a `Dataset`, or a mapping from the names of splits to datasets. `val` and `test`
    are shares of the images, which replace those splits. With `review_first`, the images are in
    the order of `review_order`, and their names start with their rank.
    """
    target = check_target(target, format, val, test, seed)
    images, classes = gather(sources)
    if format == "yolo":
        images = _finished(images)
        val = VAL_SHARE if val is None and "val" not in {each.split for each in images} else val
    if val is not None or test is not None:
        images = _split(images, {"val": val, "test": test}, seed)
    images = _in_review_order(images) if review_first else images
    crowds = sum(t.crowd and not t.difficult for i in images for _, t in i.labels.objects)
    if crowds and format in ("yolo", "label-studio"):
        log.warning("That format has no crowds, so %d of those are left out.", crowds)
    clear_leftovers(target.resolve().parent, [target.resolve().name])
    with atomic(target) as draft, ExitStack() as stack:
        draft.mkdir()
        writers: dict[str, Writer] = {}
        shown = progress(images, total=len(images), unit="image") if progress else images
        for rank, image in enumerate(shown, 1):
            part = image.split if format == "coco" else ""
            if part not in writers:
                writers[part] = stack.enter_context(closing(FORMATS[format](draft, part, classes)))
            prefix = f"{rank:0{len(str(len(images)))}}-" if review_first else ""
            writers[part].add(*_upright(image, prefix))
        for writer in writers.values():
            writer.save()
    return Counts.of(images, classes)


def check_target(
    target: str | PathLike[str], format: str, val: float | None, test: float | None, seed: int
) -> Path:
    check_choice("format", format, tuple(FORMATS))
    check_count("seed", seed, least=0)
    shares = [share or 0 for share in (val, test)]
    if not (all(share >= 0 for share in shares) and sum(shares) < 1):
        raise OptionError("val and test are shares of the images: keep their sum below 1.")
    if (path := Path(target)).exists() and not (path.is_dir() and not any(path.iterdir())):
        raise OutputError(f"{path} is there already: name a new folder.")
    if path.resolve() == Path.cwd().resolve():
        raise OutputError("The working folder cannot be replaced: name a new folder.")
    return path


def review_order(sources: Sources) -> list[tuple[Path, float]]:
    """The images that are still model-labelled, least sure first, each with its confidence."""
    images = _in_review_order(gather(sources)[0])
    return [(each.path, each.labels.confidence) for each in images if each.labels.by_model]


def _in_review_order(images: list[LabelledImage]) -> list[LabelledImage]:
    return sorted(images, key=lambda each: (not each.labels.by_model, each.labels.confidence))


def gather(sources: Sources) -> tuple[list[LabelledImage], list[str]]:
    """All their images and classes. Of an image in two sources, a person's labels are taken, or
    else the later ones."""
    given = [sources] if isinstance(sources, Dataset | Mapping) else list(sources)
    parts = [each if isinstance(each, Mapping) else {"": each} for each in given]
    datasets = [dataset for splits in parts for dataset in splits.values()]
    if not datasets:
        raise DatasetError("There is no dataset to write: give at least one.")
    labels = (name for d in datasets for s in d.samples for name in s.truth)
    spelled = first_spellings([*(name for d in datasets for name in d.classes), *labels])
    if len({frozenset(map(spelled.get, d.classes)) for d in datasets}) > 1 and len(parts) > 1:
        log.warning("The sources have different classes, so some images lack boxes of the others'.")
    by_content: dict[str, list[LabelledImage]] = {}
    repeated = []
    for splits in parts:
        own: dict[str, dict[Path, LabelledImage]] = defaultdict(dict)
        for split in sorted(splits, key=lambda name: _rank(split_key(name))):
            for image in _images_of(splits[split], split_key(split), spelled):
                own[image.key].setdefault(image.path, image)
        for key, copies in own.items():
            old, new = by_content.setdefault(key, []), list(copies.values())
            repeated += [new[0].sample.file_name] * bool(old)
            if not old or new[0].labels.by_model <= old[0].labels.by_model:
                split = (old[0].split if old else "") or new[0].split
                by_content[key] = [replace(each, split=split) for each in new]
    if repeated:
        log.warning(
            "%d images are in several sources, and count once (%s).",
            len(repeated),
            listed(repeated),
        )
    images = [image for copies in by_content.values() for image in copies]
    if sides := {image.group: image.split for image in images if image.split}:
        images = [replace(i, split=i.split or sides.get(i.group, "train")) for i in images]
    return images, list(dict.fromkeys(spelled.values()))


def _rank(split: str) -> tuple[bool, ...]:
    return tuple(split != name for name in ("train", "val", "test"))


def _images_of(dataset: Dataset, split: str, spelled: Mapping[str, str]) -> Iterator[LabelledImage]:
    if not re.fullmatch(r"[\w+-]*", split):
        raise DatasetError(f"A split cannot be named {split!r}: use letters and digits.")
    folders = {name.rpartition("/")[0] for name in dataset.by_image}
    shared = len(folders.pop()) if len(folders) == 1 else 0
    for name, path in check_images(dataset).items():
        samples = [dataset.samples[at] for at in dataset.by_image[name]]
        first = samples[0]
        found = (
            (spelled[label], target)
            for sample in samples
            for label, targets in sample.truth.items()
            for target in targets
        )
        marks: dict[str, Any] = {"cut_short": True} if first.cut_short else {}
        if unanswered := sorted(first.incomplete & first.doubtful):
            marks["unanswered"] = unanswered
        objects = list({(label, t.box): (label, t) for label, t in found}.values())
        size = (1000, 1000) if first.in_thousandths else first.size or (0, 0)
        labels = Labels(
            size, objects, bool(first.model_labelled), marks, dataset.unasked, first.confidence
        )
        key = first.origin or image_key(file_digest(path), None)
        yield LabelledImage(first, labels, name[shared:].lstrip("./"), path, key, split)


def _finished(images: list[LabelledImage]) -> list[LabelledImage]:
    if names := [each.sample.file_name for each in images if not each.labels.is_whole]:
        log.warning(
            "Leaving out %d images whose labels are unfinished, which YOLO cannot say (%s).",
            *(len(names), listed(names)),
        )
    if len(names) == len(images):
        raise DatasetError("Every image's labels are unfinished: complete them, or choose COCO.")
    return [each for each in images if each.labels.is_whole]


def _split(
    images: list[LabelledImage], shares: Mapping[str, float | None], seed: int
) -> list[LabelledImage]:
    """By a hash of the content, so an image keeps its side when others are added.

    A split that is given no share keeps its images.
    """
    is_drawn = {"", "train", *(split for split, share in shares.items() if share is not None)}
    fixed = {each.group: each.split for each in images if each.split not in is_drawn}
    lots = {each.group: _lot(each.group, seed) for each in images if each.group not in fixed}
    left = sorted(lots, key=lots.__getitem__)
    for split, share in shares.items():
        if share:  # val takes the lowest lots, and test the highest
            drawn = sum(
                (lot if split == "val" else 1 - lot) < share for lot in (lots[g] for g in left)
            )
            count = min(max(drawn, 1), len(left) - 1)
            if count < 1:
                log.warning("There are too few different images and videos for a %s split.", split)
            fixed |= dict.fromkeys(left[: max(count, 0)], split)
            left = left[max(count, 0) :]
        left.reverse()
    return [replace(each, split=fixed.get(each.group, "train")) for each in images]


def _lot(group: str, seed: int) -> float:
    digest = hashlib.sha256(f"{seed}/{group}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:8]) / 2**64


def _upright(image: LabelledImage, prefix: str) -> tuple[NewImage, Labels]:
    """With boxes in the pixels of the file that is written, which every tool sees alike."""
    sample, labels = image.sample, image.labels
    if (header := read_header(image.path)) is None:
        raise ImageError(f"{image.path} cannot be read: mend it, or take it out of the dataset.")
    framing = choose_framing(sample, header)
    size = header.stored if framing.as_stored else header.upright
    frame = labels.size if sample.in_thousandths else framing.size
    across, down = size[0] / frame[0], size[1] / frame[1]

    def scaled(target: Target) -> Target:
        x1, y1, x2, y2 = target.box
        area = target.area and round(target.area * across * down, 3)
        return replace(target, box=(x1 * across, y1 * down, x2 * across, y2 * down), area=area)

    pixels = load_image(sample, image.path).image if framing.as_stored else None
    name = prefix + image.name
    return (
        NewImage(
            image.path, name, image.key, None, pixels, image.split, framing.as_stored, image.key
        ),
        replace(labels, size=size, objects=[(label, scaled(t)) for label, t in labels.objects]),
    )
