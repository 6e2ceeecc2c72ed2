"""`read_dataset`: reading annotations in any format, and the checks that need the whole of them."""

import logging
import re
from collections import Counter, defaultdict
from dataclasses import replace
from operator import sub
from os import PathLike
from typing import Any

import numpy as np

from la_jax import demo
from la_jax.data.context import ReadContext
from la_jax.data.dataset import Dataset, Orientation, Sample, Target, boxes_digest
from la_jax.data.fields import BoxFormat, Findings
from la_jax.data.formats import read_any
from la_jax.data.formats.chat import as_phrases
from la_jax.data.images import find_files, fits, fits_only_swapped, read_header, settle_orientation
from la_jax.errors import DatasetError

log = logging.getLogger("la_jax.data")

_EDGE = 1.03  # of a side: people draw a little past it

MODEL_LABELLED = "Labels that are still model-labelled show only agreement with that model"


def read_dataset(
    annotations: str | PathLike[str],
    images: str | PathLike[str] | None = None,
    *,
    split: str | None = None,
    strict: bool = False,
    orientation: Orientation = "auto",
    class_names: str | PathLike[str] | None = None,
    box_format: BoxFormat | None = None,
) -> Dataset:
    """Read a file or a folder in any format of docs/datasets.md. `"demo"` is the packaged scenes.

    Images are looked for under `images`, or else where the format has them. A bad annotation is
    repaired or left out; with `strict`, one `DatasetError` names everything that is wrong. The
    keywords are the commands' flags.
    """
    options = {"split": split, "strict": strict, "orientation": orientation}
    return _read(annotations, images, class_names=class_names, box_format=box_format, **options)


def read_training_set(
    annotations: str | PathLike[str], images: str | PathLike[str] | None = None, **options: Any
) -> Dataset:
    """As `read_dataset`, but the usual split is `train`, and conversations stay as written."""
    return _read(annotations, images, keep_conversations=True, **{"usual_split": "train"} | options)


def read_splits(
    annotations: str | PathLike[str], images: str | PathLike[str] | None = None, **options: Any
) -> dict[str, Dataset]:
    """Every split by its name, or the one that is asked for. Without splits, the name is ""."""
    first = _read(annotations, images, usual_split="train", takes_any_split=True, **options)
    if options.get("split") or len(first.splits) < 2:
        return {first.options.get("split", ""): first}
    return {
        name: first
        if name == first.options["split"]
        else _read(annotations, images, **options | {"split": name})
        for name in first.splits
    }


def _read(
    annotations: str | PathLike[str], images: str | PathLike[str] | None, **options: Any
) -> Dataset:
    path = demo.resolve(annotations, demo.ANNOTATIONS)
    folder = None if images is None else demo.resolve(images, demo.SCENES)
    context = ReadContext(path, folder, **options)
    dataset = read_any(context)
    _refuse_if_unusable(dataset, context)
    if dataset.is_chat and not context.keep_conversations:
        dataset = as_phrases(dataset, context)
    dataset = _in_pixels(dataset, context)
    dataset = settle_orientation(dataset, context.orientation, context.drawn_upright)
    dataset = _with_history(dataset, context)
    dataset = _merge_groups(dataset, context.notes)
    _note_odd_names(dataset, context.notes)
    _note_odd_boxes(dataset, context)
    notes = (
        *_summary(context.repaired, "repaired"),
        *_summary(context.left_out, "left out"),
        *context.notes.lines(),
    )
    for note in notes:
        log.warning("%s.", note)
    for name in "class_names", "box_format":
        if getattr(context, name) and name not in context.used:
            log.warning("Ignoring --%s, which %s has no use for.", name.replace("_", "-"), path)
    return replace(
        dataset,
        path=path,
        notes=notes,
        repaired=len(context.repaired),
        left_out=len(context.left_out),
        options=context.options(),
        whole=dataset.samples,
        splits=tuple(context.splits),
    )


def _summary(findings: Findings, fate: str) -> list[str]:
    count = "1 annotation was" if len(findings) == 1 else f"{len(findings)} annotations were"
    causes = "; ".join(findings.lines())
    return [f"{count} {fate}, which --strict would refuse: {causes}"] if findings else []


def _refuse_if_unusable(dataset: Dataset, context: ReadContext) -> None:
    context.problems.refuse_any(context.path)
    count = sum(len(targets) for sample in dataset.samples for targets in sample.truth.values())
    if not count:
        context.left_out.refuse_any(context.path, "Nothing else is annotated: mend those.")
    if not dataset.samples:
        raise DatasetError(f"{context.path} lists no images: give a file that has some.")
    if context.assumes_box_format and context.backward_boxes > max(count / 3, 2):
        raise DatasetError(
            f"In {context.path}, {context.backward_boxes} of {count} boxes end before they start: "
            "give --box-format xywh if they are [x, y, width, height], or xyxy if they are corners."
        )
    if context.split and "split" not in context.used:
        raise DatasetError(f"{context.path} has no splits: leave out --split.")


def _in_pixels(dataset: Dataset, context: ReadContext) -> Dataset:
    """No dataset has all its objects in the first pixel, so such boxes are fractions."""
    samples = [sample for sample in dataset.samples if not sample.in_thousandths]
    boxes = (target.box for sample in samples for target in sample.targets)
    if not (first := next(boxes, None)) or max(first) > 2:
        return dataset
    x1, y1, x2, y2 = np.array([first, *boxes]).T
    starts, sides = np.stack([x1, y1]), np.stack([x2 - x1, y2 - y1])
    if max(starts.max(), sides.max()) > 1 or not sides.any() or not (sides % 1).any():
        return dataset
    # As YOLO has them, if they fit in the image only so.
    are_centres = (starts + sides).max() > _EDGE and (
        abs(starts - 0.5) + sides / 2
    ).max() < _EDGE - 0.5
    how = "centres and sizes, in fractions" if are_centres else "fractions"
    context.notes.add(f"Boxes are read as {how} of their images' sides", context.path.name)
    files = find_files(dataset)

    def scaled(sample: Sample) -> Sample:
        header = read_header(files[sample.file_name]) if sample.file_name in files else None
        if sample.in_thousandths or not (size := sample.size or (header and header.upright)):
            return sample

        def in_pixels(target: Target) -> Target:
            box = np.reshape(target.box, (2, 2))
            a, b, c, d = (
                ((box - are_centres * (box[1] - box[0]) / 2) * size).round(6).ravel().tolist()
            )
            area = target.area and target.area * (size[0] * size[1] if target.area <= 1 else 1)
            return replace(
                target, box=(a, b, c, d), area=area, as_written=target.as_written or target.box
            )

        truth = {label: tuple(map(in_pixels, found)) for label, found in sample.truth.items()}
        return replace(sample, truth=truth)

    return replace(dataset, samples=tuple(map(scaled, dataset.samples)))


def _with_history(dataset: Dataset, context: ReadContext) -> Dataset:
    """An image is model-labelled as long as it has the boxes that its row tells of."""

    def settled(sample: Sample) -> Sample:
        row = context.rows.get(sample.file_name)
        sample = replace(sample, origin=row.image) if row and row.copy else sample
        if not (row and row.boxes) or sample.model_labelled is False:
            return sample
        boxes = ((label, each.box) for label, found in sample.truth.items() for each in found)
        is_same = boxes_digest(boxes, sample.size or (1, 1)) == row.boxes
        return replace(sample, model_labelled=is_same, confidence=row.confidence)

    if context.rows:
        dataset = replace(dataset, samples=tuple(map(settled, dataset.samples)))
    if count := len({sample.file_name for sample in dataset.samples if sample.model_labelled}):
        context.notes.add(MODEL_LABELLED, f"{count:,} of {len(dataset.by_image):,} images")
    return dataset


def _merge_groups(dataset: Dataset, notes: Findings) -> Dataset:
    """Names that differ in letter case or in separators get their commonest spelling."""
    samples = dataset.samples
    for field in "task_name", "dataset_name":
        spellings = defaultdict(list)
        for name, _ in Counter(getattr(sample, field) for sample in samples).most_common():
            spellings[re.sub(r"[\s_-]+", " ", name.casefold()).strip()].append(name)
        usual = {name: names[0] for names in spellings.values() for name in names[1:]}
        for name in usual:
            notes.add("Names of groups that differ only in spelling count as one", name)
        if usual:
            samples = tuple(
                s.mended(**{field: usual[getattr(s, field)]}) if getattr(s, field) in usual else s
                for s in samples
            )
    return replace(dataset, samples=samples)


def _note_odd_names(dataset: Dataset, notes: Findings) -> None:
    if dataset.layout in ("coco", "lvis"):
        note = "Several entries name one image, and each is scored on its own boxes alone"
        for name, positions in dataset.by_image.items():
            if len(positions) > 1:
                notes.add(note, name)
    if dataset.classes and all(name.isdecimal() for name in dataset.classes):
        note = "The classes' names are numbers, and the model is asked for those as words"
        notes.add(note, ", ".join(dataset.classes[:3]))


def _note_odd_boxes(dataset: Dataset, context: ReadContext) -> None:
    samples = [sample for sample in dataset.samples if not sample.in_thousandths]
    for sample in samples:
        _note_sample(sample, context.notes)
    overhanging = [sample for sample in samples if sample.size and not fits(sample, sample.size)]
    for sample in filter(fits_only_swapped, overhanging):
        note = "Some boxes fit their image only if its width and height are swapped"
        context.notes.add(note, f"image {sample.id}")
    if overhanging and context.assumes_box_format and all(map(_fits_as_corners, dataset.samples)):
        note = "Boxes leave their images, but would fit as corners; if they are, give --box-format"
        context.notes.add(f"{note} xyxy", f"image {overhanging[0].id}")


def _note_sample(sample: Sample, notes: Findings) -> None:
    if not (boxes := [target.box for target in sample.targets]):
        return
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    widths, heights = list(map(sub, rights, lefts)), list(map(sub, bottoms, tops))
    if 0 in widths or 0 in heights:
        notes.add("Some boxes have no area, so nothing can match them", f"image {sample.id}")
    elif max(*lefts, *tops, *widths, *heights) <= 1:
        notes.add("Boxes are read as pixels, but these look like fractions", f"image {sample.id}")
    if sample.size and (max(lefts) > sample.size[0] or max(tops) > sample.size[1]):
        notes.add("Some boxes lie outside their image", f"image {sample.id}")


def _fits_as_corners(sample: Sample) -> bool:
    """Whether what was read as widths and heights could be right and bottom edges."""
    width, height = sample.size or (float("inf"),) * 2
    return all(
        x1 <= x2 - x1 <= width + 1 and y1 <= y2 - y1 <= height + 1
        for x1, y1, x2, y2 in (target.box for target in sample.targets)
    )
