"""The examples in the order of training. The n-th depends only on the dataset, the recipe and n, so
one number is enough to resume from."""

import logging
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from la_jax.config import Config
from la_jax.data.dataset import Dataset, Sample
from la_jax.data.images import load_image
from la_jax.errors import DatasetError, ImageError, PromptError
from la_jax.processing.chat import message_ids, prefix_ids, query_ids, with_images
from la_jax.processing.patches import to_patches, to_pixels
from la_jax.processing.tokenizer import Tokenizer
from la_jax.processing.visual_prompts import TEMPLATE, crop
from la_jax.runtime import buckets
from la_jax.training.examples import make_example
from la_jax.training.objective import Batch, Further
from la_jax.training.recipe import Recipe
from la_jax.training.sequence import training_sequence
from la_jax.training.team import Team

log = logging.getLogger("la_jax.training")

_AUGMENTED_SIDES = 640, 2560  # pixels, of the longer side


@dataclass(frozen=True)
class Loader:
    dataset: Dataset
    files: Mapping[str, Path]
    config: Config
    tokenizer: Tokenizer
    recipe: Recipe
    team: Team = field(default_factory=Team)
    _unusable: dict[int, str] = field(default_factory=dict)  # why, by a sample's place

    def steps(self, position: int) -> Generator[tuple[list[Batch], int], None, None]:
        """This process's share of each step's examples, and the position after them all.

        They are made while the last step runs. Further positions stand in for unusable samples.
        """
        size, team = self.recipe.batch_size, self.team
        examples: list[Batch] = []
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

    def _share(self, start: int, count: int) -> list[Batch]:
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

    def _example(self, sample: Sample, random: np.random.Generator) -> Batch:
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
        return Batch(cut[0][0], np.array(cut[0][1], np.int32), sequence, further)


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
) -> Further:
    """`shown` has an image and its number of tokens for each placeholder."""
    most = max(len(patches) for patches, _ in images)
    return Further(
        np.stack([buckets.padded(patches, most) for patches, _ in images]),
        np.array([grid for _, grid in images], np.int32),
        np.array([(image, cell) for image, cells in shown for cell in range(cells)], np.int32),
    )
