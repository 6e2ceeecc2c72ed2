"""Signs that predictions made elsewhere follow other conventions than the annotations."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from la_jax.data.dataset import BOX_TASKS, Dataset, id_key
from la_jax.data.fields import listed
from la_jax.evaluation.diagnosis import Confusion
from la_jax.evaluation.outcomes import Outcome, Prediction
from la_jax.evaluation.predictions import unknown_category
from la_jax.evaluation.scorers.matching import boxes_on_objects, xywh

_EVIDENCE = 200  # samples
_CLEAR_SHARE = 0.2  # of the boxes: what another reading must put right to be worth a warning

# From a bbox's four numbers, as two pairs, to the corners that they would stand for.
_BOX_FORMS: dict[str, Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]] = {
    "[x, y, width, height]": lambda corner, size: (corner, corner + size),
    "[x1, y1, x2, y2]": lambda first, second: (first, second),
    "[centre x, centre y, width, height]": lambda at, size: (at - size / 2, at + size / 2),
}
_UNITS = {"pixels": None, "fractions of the image": 1, "thousandths of the image": 1000}


def convention_warnings(
    dataset: Dataset, outcomes: Sequence[Outcome], confusion: Confusion
) -> list[str]:
    pairs = Counter({(a, p): n for (a, p), n in confusion.items() if a and p is not None})
    return [
        *_unknown_labels(dataset, confusion),
        *islice((*_renumbered(dataset, pairs), *_swapped(pairs)), 1),
        *_misplaced(dataset, outcomes),
    ]


def _unknown_labels(dataset: Dataset, confusion: Confusion) -> Iterator[str]:
    known = {None, *dataset.classes}
    labels = sorted({str(label) for _, label in confusion if label not in known})
    prefix = unknown_category("")[:-1]
    if ids := [label[1:-1] for label in labels if label.startswith(prefix)]:
        yield (
            f"Some boxes have a category that is not in the dataset ({listed(ids)}), so the "
            "category ids may be shifted: number them as the annotations do."
        )
    if names := [label for label in labels if not label.startswith(prefix)]:
        yield (
            f"Some boxes have a label that is not a class of the dataset ({listed(names)}), and "
            "count as false: check the names and the category ids."
        )


def _renumbered(dataset: Dataset, pairs: Mapping[tuple[str, str], int]) -> Iterator[str]:
    """Detectors number classes by their place in a list, from 0 or 1, and not by their ids."""
    names = {key: name for id, name in dataset.categories.items() if type(key := id_key(id)) is int}
    numberings = {
        "1 is added to each category id": {id - 1: name for id, name in names.items()},
        "1 is taken from each category id": {id + 1: name for id, name in names.items()},
    }
    for first in 0, 1:
        how = f"category ids are read as places in the list of classes, from {first}"
        numberings[how] = dict(enumerate(dataset.classes, first))

    def agreeing(numbering: Mapping[int, str]) -> int:
        labels = {names.get(id, unknown_category(id)): name for id, name in numbering.items()}
        return sum(n for (annotated, label), n in pairs.items() if labels.get(label) == annotated)

    how = max(numberings, key=lambda how: agreeing(numberings[how]))
    now, then, total = agreeing(names), agreeing(numberings[how]), sum(pairs.values())
    if then - now >= max(2, _CLEAR_SHARE * total):
        yield (
            f"The category ids look shifted: of {total} boxes on an object, {now} have its class, "
            f"but {then} do if {how}. Renumber them as the annotations do."
        )


def _swapped(pairs: Mapping[tuple[str, str], int]) -> Iterator[str]:
    """Any other order of the classes shows as labels that keep landing on one other class."""
    under: dict[str, Counter[str]] = defaultdict(Counter)
    for (annotated, label), count in pairs.items():
        under[label][annotated] = count
    all_wrong = len(pairs) > 1 and all(annotated != label for annotated, label in pairs)
    least = 1 if all_wrong else 2
    swaps = {}
    for label, classes in under.items():
        ((annotated, count),) = classes.most_common(1)
        if annotated != label and count >= max(least, 0.8 * classes.total()):
            swaps[f"{label} on {annotated}"] = count
    if swaps and sum(swaps.values()) >= _CLEAR_SHARE * sum(pairs.values()):
        yield (
            f"Some labels nearly always lie on another class ({listed(list(swaps))}): check that "
            "the predictions name and number the classes as the annotations do."
        )


def _misplaced(dataset: Dataset, outcomes: Sequence[Outcome]) -> Iterator[str]:
    answered = (
        (sample, boxes)
        for sample, outcome in zip(dataset.samples, outcomes, strict=True)
        if sample.task in BOX_TASKS and sample.truth
        if (boxes := [p.place for p in outcome.predictions if p.is_box])
    )
    evidence = list(islice(answered, _EVIDENCE))

    def on_objects(form: str, unit: str) -> int:
        count, parts = 0, _UNITS[unit]
        for sample, boxes in evidence:
            scale = np.divide(sample.size, parts) if parts and sample.size else 1
            numbers = np.reshape([xywh(box) for box in boxes], (-1, 2, 2)) * scale
            corners = np.hstack(_BOX_FORMS[form](numbers[:, 0], numbers[:, 1])).tolist()
            count += boxes_on_objects([Prediction("", box) for box in corners], sample.targets)
        return count

    fits = {(form, unit): on_objects(form, unit) for unit in _UNITS for form in _BOX_FORMS}
    now, (form, unit) = next(iter(fits.values())), max(fits, key=fits.__getitem__)
    possible = sum(min(len(boxes), len(sample.targets)) for sample, boxes in evidence)
    if fits[form, unit] - now >= max(2, now, _CLEAR_SHARE * possible):
        yield (
            f"The boxes look like {form} in {unit}: read so, {fits[form, unit]} of those checked "
            f"lie on an object, and not {now}. A COCO bbox is [x, y, width, height] in pixels."
        )
    elif possible >= 4 and now < 0.05 * possible:
        yield (
            "Hardly any box lies on an annotated object: check that the image ids are the "
            "annotations', and that the boxes are in pixels of the annotated images."
        )
