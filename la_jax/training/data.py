"""From annotated samples to batches: a question and its answer, their tokens, and padding.

The n-th example depends only on the dataset, the recipe and n, so one number is enough to resume
from.
"""

import logging
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from la_jax.config import CLASSES_PER_QUERY, Config
from la_jax.data.dataset import CLASS_TASKS, EXPRESSION_TASKS, Dataset, Sample, Target
from la_jax.data.images import load_image
from la_jax.errors import DatasetError, ImageError, PromptError, TrainingError
from la_jax.evaluation.questions import questions
from la_jax.processing.chat import answer_ids, message_ids, prefix_ids, query_ids, with_images
from la_jax.processing.patches import to_patches, to_pixels
from la_jax.processing.tokenizer import Tokenizer
from la_jax.processing.visual_prompts import TEMPLATE, crop
from la_jax.prompts import COORDINATE_SCALE, Prompt, category_set, label_key
from la_jax.runs.processes import Team
from la_jax.runtime import buckets
from la_jax.training.recipe import Recipe
from la_jax.training.sequence import TrainingSequence, training_sequence

log = logging.getLogger("la_jax.training")


_AUGMENTED_SIDES = 640, 2560  # pixels, of the longer side

# A device takes as many examples at once as keep one layer's input under this many numbers.
_MICRO_BATCH_NUMBERS = 2**20

Largest = Callable[..., Sequence[int]]  # each of some numbers, at its largest among the processes


class FurtherImages(NamedTuple):
    """An example's images after the first, and where each <IMG_CONTEXT> finds its token."""

    patches: Float[np.ndarray, "*batch images patches pixels"]
    grids: Int[np.ndarray, "*batch images 2"]
    sources: Int[np.ndarray, "*batch slots 2"]  # an image, counted from 0, and a cell of it


class TrainingBatch(NamedTuple):
    """One example, or a stack of them."""

    patches: Float[np.ndarray, "*batch patches pixels"]
    grid: Int[np.ndarray, "*batch 2"]
    sequence: TrainingSequence
    further: FurtherImages | None = None


class Example(NamedTuple):
    prompt: Prompt
    answer: list[int]
    crop: Sequence[float] | None = None  # of a visual prompt, in thousandths; it is the last image


class Showable(NamedTuple):
    """A class of a sample that an example can stand for, and its boxes in thousandths."""

    label: str
    boxes: list[Sequence[float]]


@dataclass(frozen=True)
class Loader:
    dataset: Dataset
    files: Mapping[str, Path]
    config: Config
    tokenizer: Tokenizer
    recipe: Recipe
    team: Team = field(default_factory=Team)
    _unusable: dict[int, str] = field(default_factory=dict)  # why, by a sample's place

    def steps(self, position: int) -> Generator[tuple[list[TrainingBatch], int], None, None]:
        """This process's share of each step's examples, and the position after them all.

        They are made while the last step runs. Further positions stand in for unusable samples.
        """
        size, team = self.recipe.batch_size, self.team
        examples: list[TrainingBatch] = []
        missing, last_use = size, position
        with ThreadPoolExecutor(1) as pool:
            coming = pool.submit(self._share, position, size)
            while True:
                examples += (own := coming.result())
                position, found = position + missing, sum(team.gather(len(own)))
                missing, last_use = missing - found or size, position if found else last_use
                if position - last_use >= 2 * len(self.dataset):  # which holds a whole epoch
                    last = max(team.gather([*self._unusable.values()][-1:]))[0]
                    raise DatasetError(f"No sample can be trained on. The last: {last}")
                coming = pool.submit(self._share, position, missing)
                if found and missing == size:
                    yield examples, position
                    examples = []

    def _share(self, start: int, count: int) -> list[TrainingBatch]:
        size, seed, examples = len(self.dataset), self.recipe.seed, []
        for position in range(start, start + count)[self.team.index :: self.team.count]:
            place = int(_order(seed, position // size, size)[position % size])
            sample = self.dataset.samples[place]
            try:
                examples.append(self._example(sample, np.random.default_rng([seed, 1, position])))
            except (ImageError, PromptError) as error:
                if place not in self._unusable:
                    log.warning("Leaving out sample %s: %s", sample.id, error)
                self._unusable[place] = str(error)
        return examples

    def _example(self, sample: Sample, random: np.random.Generator) -> TrainingBatch:
        config, tokenizer = self.config, self.tokenizer
        first, *others = (
            load_image(each, self.files[each.file_name]) for each in sample.each_image()
        )
        prompt, answer, box = make_example(
            self.dataset, sample, first.size, tokenizer, self.recipe, random
        )
        images, template = [each.image for each in (first, *others)], self.recipe.template
        if box is not None:
            images, template = [*images, crop(first.image, box)], TEMPLATE
        if sample.data_augment:
            images = [_augmented(image, random) for image in images]
        cut = [to_patches(to_pixels(image, config.vision), config.vision) for image in images]
        counts, further = [config.vision.image_tokens(grid) for _, grid in cut], None
        if images[1:]:
            message = with_images(prompt, len(images), template)
            ids = message_ids(tokenizer, message, counts, template)
            further = _further(cut[1:], [(n - 1, counts[n - 1]) for n in message.images])
        else:
            ids = prefix_ids(tokenizer, counts[0], template) + query_ids(tokenizer, prompt)
        sequence = training_sequence(config, tokenizer, ids, answer)
        if (length := sequence.positions.max() + 1) > config.language.max_positions:
            raise PromptError(
                f"It takes {length:,} tokens, which is past the model's context: "
                "lower --max-patches or --classes-per-query."
            )
        return TrainingBatch(cut[0][0], np.array(cut[0][1], np.int32), sequence, further)


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(size)


def _augmented(image: Image.Image, random: np.random.Generator) -> Image.Image:
    """Half the images get another size."""
    if random.random() < 0.5:
        return image
    scale = random.integers(*_AUGMENTED_SIDES, endpoint=True) / max(image.size)
    width, height = (max(round(side * scale), 1) for side in image.size)
    return image.resize((width, height))


def _further(
    images: Sequence[tuple[np.ndarray, tuple[int, int]]], shown: Sequence[tuple[int, int]]
) -> FurtherImages:
    """`shown` has an image and its number of tokens for each placeholder."""
    most = max(len(patches) for patches, _ in images)
    return FurtherImages(
        np.stack([buckets.padded(patches, most) for patches, _ in images]),
        np.array([grid for _, grid in images], np.int32),
        np.array([(image, cell) for image, cells in shown for cell in range(cells)], np.int32),
    )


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
    spelled = map(dataset.in_words, labels)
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


def micro_batches(
    examples: Sequence[TrainingBatch],
    config: Config,
    devices: int,
    per_device: int | None,
    largest: Largest = lambda *numbers: numbers,
    pads_patches: bool = True,
) -> list[TrainingBatch]:
    """Examples of like length go together. Every process gets the same shapes."""
    examples = sorted(examples, key=_length, reverse=True)
    count, longest = largest(len(examples), max(map(_length, examples), default=0))
    if per_device is None:
        numbers = buckets.sequence_tokens(longest) * config.language.width
        fitting = max(_MICRO_BATCH_NUMBERS // numbers, 1)
        per_device = 2 ** (fitting.bit_length() - 1)  # few sizes, so few programs
    size = min(per_device, -(-count // devices)) * devices
    parts = (examples[at : at + size] for at in range(0, count, size))
    return [_stack(part, size, config, largest, pads_patches) for part in parts]


def _length(example: TrainingBatch) -> int:
    return len(example.sequence.targets)


def _stack(
    examples: Sequence[TrainingBatch],
    size: int,
    config: Config,
    largest: Largest,
    pads_patches: bool,
) -> TrainingBatch:
    """Padded to buckets, and filled up to `size` with blank examples, which have no targets."""
    import jax  # splitting a dataset needs this file, and comes before JAX is started

    own = [
        (_length(e), *e.patches.shape, *(e.further.patches.shape[:2] if e.further else (0, 0)))
        for e in examples
    ]
    length, patches, width, images, further_patches = largest(*np.max([(0,) * 5, *own], axis=0))
    side, nothing = config.vision.merge_size, np.zeros(0, np.int32)
    length = buckets.sequence_tokens(int(length))
    if pads_patches:
        patches = buckets.patches(int(patches), side**2)
    elif images or largest(any(len(each.patches) != patches for each in examples))[0]:
        raise TrainingError(
            "An edited vision tower cannot be given padding: train it with one image in a prompt, "
            "and in one process unless all images have one size."
        )
    further_shape = images, buckets.further_patches(int(further_patches), side**2), width
    blank = TrainingBatch(
        np.zeros((0, width), np.float32),
        np.array([side, side], np.int32),
        TrainingSequence(nothing, nothing, nothing.reshape(0, 3), nothing),
    )
    padded = [
        TrainingBatch(
            buckets.padded(each.patches, patches),
            each.grid,
            each.sequence.padded(length),
            _padded_further(each.further, further_shape, length, side) if images else None,
        )
        for each in [*examples, *[blank] * (size - len(examples))]
    ]
    return jax.tree.map(lambda *each: np.stack(each), *padded)


def _padded_further(
    own: FurtherImages | None, shape: tuple[int, ...], length: int, side: int
) -> FurtherImages:
    """Filled up with blank images that no prompt shows."""
    patches, grids = np.zeros(shape, np.float32), np.full((shape[0], 2), side, np.int32)
    sources = np.stack([np.zeros(length, np.int32), np.arange(length, dtype=np.int32)], axis=1)
    if own:
        patches[: len(own.grids), : own.patches.shape[1]] = own.patches
        grids[: len(own.grids)], sources[: len(own.sources)] = own.grids, own.sources
    return FurtherImages(patches, grids, sources)
