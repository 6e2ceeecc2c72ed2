"""From an annotated sample to a question, and the answer that the model should give."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from la_jax.config import CLASSES_PER_QUERY
from la_jax.data.dataset import CLASS_TASKS, EXPRESSION_TASKS, Dataset, Sample, Target
from la_jax.evaluation.questions import questions
from la_jax.processing.chat import answer_ids
from la_jax.processing.tokenizer import Tokenizer
from la_jax.prompts import COORDINATE_SCALE, Prompt, category_set, label_key
from la_jax.training.recipe import Recipe


class Example(NamedTuple):
    prompt: Prompt
    answer: list[int]
    crop: Sequence[float] | None = None  # of a visual prompt, in thousandths; it is the last image


class Showable(NamedTuple):
    """A class of a sample that an example can stand for, and its boxes in thousandths."""

    label: str
    boxes: list[Sequence[float]]


def can_teach(dataset: Dataset, sample: Sample) -> bool:
    return dataset.is_chat or any(_choices(dataset, sample))


def make_example(
    dataset: Dataset,
    sample: Sample,
    size: tuple[int, int],
    tokenizer: Tokenizer,
    recipe: Recipe,
    random: np.random.Generator,
) -> Example:
    """The wording is evaluation's. Which classes are asked for changes from epoch to epoch."""
    share = visual_share(sample, recipe)
    if share and (classes := showable(dataset, sample, size)) and random.random() < share:
        return _visual_example(sample, classes[random.integers(len(classes))], tokenizer)
    if sample.exchange:
        prompt, answer = sample.exchange
        return Example(prompt, answer_ids(tokenizer, answer))

    labels, absent = _choices(dataset, sample)
    if sample.task in (*CLASS_TASKS, "phrases"):
        labels = _mix(labels, absent, recipe, random)
    question = questions(dataset, replace(sample, labels=tuple(labels)))[0]
    pointing = sample.task in ("point", "point_refer", "gui")
    spellings = question.prompt.classes or question.labels
    found = [
        (spelling, _places(_targets(sample, label), size, pointing))
        for label, spelling in zip(question.labels, spellings, strict=True)
    ]
    if sample.task in EXPRESSION_TASKS:  # one phrase, in however many pieces the dataset has it
        found = [(", ".join(question.labels), found[0][1])]
    elif sample.task == "text":  # the question gives no order
        found = sorted((pair for pair in found if pair[1]), key=lambda pair: pair[1][0])
    return Example(question.prompt, _answer(tokenizer, found))


def visual_share(sample: Sample, recipe: Recipe) -> float:
    return 1 if sample.visual_prompt else recipe.visual_prompts


def showable(dataset: Dataset, sample: Sample, size: tuple[int, int]) -> list[Showable]:
    """Of a conversation, only the one class that the sentence for visual prompts asks for."""
    if sample.exchange:
        prompt = sample.exchange.prompt
        return [
            Showable(label, [target.box for target in targets])
            for label, targets in sample.truth.items()
            if sample.task == "phrases" and label and targets and category_set(label).text in prompt
        ]
    labels = _choices(dataset, sample)[0] if sample.task == "detect" else []
    spelled = (label.replace("_", " ") if dataset.layout == "lvis" else label for label in labels)
    boxes = (_places(_targets(sample, label), size, pointing=False) for label in labels)
    return [Showable(name, [*found]) for name, found in zip(spelled, boxes, strict=True) if found]


def visual_question(sample: Sample, label: str) -> str:
    """With the placeholder of one more image in place of the class."""
    sentence = category_set(f"<image-{len(sample.each_image()) + 1}>").text
    if sample.exchange:
        return sample.exchange.prompt.replace(category_set(label).text, sentence, 1)
    return sentence


def _visual_example(sample: Sample, shown: Showable, tokenizer: Tokenizer) -> Example:
    if sample.exchange:
        answer = answer_ids(tokenizer, sample.exchange.answer)
    else:
        answer = _answer(tokenizer, [shown])
    return Example(visual_question(sample, shown.label), answer, shown.boxes[0])


def _answer(
    tokenizer: Tokenizer, found: Iterable[tuple[str, Sequence[Sequence[float]]]]
) -> list[int]:
    ids = []
    for label, places in found:
        # Apart, so that a label that looks like markup stays text.
        ids += tokenizer.encode("<ref>") + tokenizer.encode(label, markup=())
        boxes = ["".join(f"<{value}>" for value in place) for place in places] or ["None"]
        ids += tokenizer.encode("</ref>" + "".join(f"<box>{box}</box>" for box in boxes))
    return ids


def _choices(dataset: Dataset, sample: Sample) -> tuple[list[str], list[str]]:
    """The labels whose whole answer is known, and further classes that are known to be absent."""

    def is_doubtful(label: str) -> bool:
        """An object whose annotation was left out is there all the same."""
        if sample.task in EXPRESSION_TASKS:
            return bool(sample.doubtful)
        return label_key(label) in map(label_key, sample.doubtful)

    def is_known(label: str) -> bool:
        targets = _targets(sample, label)
        if not targets:
            return sample.task != "text" and not is_doubtful(label)
        return label not in sample.incomplete and any(_is_usable(t, sample.size) for t in targets)

    labels = list(filter(is_known, sample.truth if sample.task == "text" else sample.labels))
    if dataset.layout == "lvis":
        return labels, sorted(sample.absent - sample.truth.keys())
    if dataset.layout == "paper" or sample.task != "detect":  # these list what to ask for
        return labels, []
    annotated = set(map(label_key, (*sample.truth, *sample.doubtful)))
    return labels, [name for name in dataset.classes if label_key(name) not in annotated]


def _mix(
    labels: list[str], absent: list[str], recipe: Recipe, random: np.random.Generator
) -> list[str]:
    """Half the queries take as many classes as allowed. The rest teach omitting unasked ones."""
    count = random.poisson(recipe.absent_classes * len(labels)) if labels else 1
    pool = labels + [absent[index] for index in random.permutation(len(absent))[:count]]
    longest = min(len(pool), recipe.classes_per_query or CLASSES_PER_QUERY)
    length = longest if random.random() < 0.5 else random.integers(longest) + 1
    return [pool[index] for index in random.permutation(len(pool))[:length]]


def _targets(sample: Sample, label: str) -> list[Target]:
    if sample.task in EXPRESSION_TASKS:
        return sample.targets
    if label in sample.truth:
        return list(sample.truth[label])
    alike = (name for name in sample.truth if label_key(name) == label_key(label))
    return [target for name in alike for target in sample.truth[name]]


def _is_usable(target: Target, size: tuple[int, int] | None) -> bool:
    """A crowd is no single object, and a box with no area in the image shows none."""
    x1, y1, x2, y2 = target.box
    width, height = size or (x2, y2)
    return not target.crowd and max(x1, 0) < min(x2, width) and max(y1, 0) < min(y2, height)


def _places(targets: list[Target], size: tuple[int, int], pointing: bool) -> list[list[int]]:
    """In thousandths, ordered by the top-left corner, x first."""
    pixels = [t.point if pointing else t.box for t in targets if _is_usable(t, size)]
    scaled = (np.reshape(place, (-1, 2)) / size * COORDINATE_SCALE for place in pixels)
    return sorted(
        xy.clip(0, COORDINATE_SCALE).round().astype(int).ravel().tolist() for xy in scaled
    )
