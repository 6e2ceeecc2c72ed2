"""The examples in the order of training. The n-th depends only on the dataset, the recipe and n, so
one number is enough to resume from."""

import logging
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path

import jax
import numpy as np

from la_jax.config import Config
from la_jax.data.dataset import Dataset, Sample
from la_jax.data.images import load_image
from la_jax.errors import DatasetError, ImageError, PromptError
from la_jax.processing.chat import prefix_ids, query_ids
from la_jax.processing.patches import to_patches, to_pixels
from la_jax.processing.tokenizer import Tokenizer
from la_jax.runtime import buckets
from la_jax.training.examples import make_example
from la_jax.training.objective import Batch
from la_jax.training.recipe import Recipe
from la_jax.training.sequence import NO_TARGET, training_sequence

log = logging.getLogger("la_jax.training")

# A device takes as many examples at once as keep one layer's input under this many numbers.
_MICRO_BATCH_NUMBERS = 2**20


@dataclass(frozen=True)
class Loader:
    dataset: Dataset
    files: Mapping[str, Path]
    config: Config
    tokenizer: Tokenizer
    recipe: Recipe
    _unusable: set[int] = field(default_factory=set)

    def steps(self, position: int) -> Generator[tuple[list[Batch], int], None, None]:
        """Each step's examples and the position after them, made while the last step runs."""
        stream = self._examples(position)

        def take() -> tuple[list[Batch], int]:
            examples, positions = zip(*islice(stream, self.recipe.batch_size), strict=True)
            return list(examples), positions[-1] + 1

        with ThreadPoolExecutor(1) as pool:
            coming = pool.submit(take)
            while True:
                ready, coming = coming.result(), pool.submit(take)
                yield ready

    def _examples(self, start: int) -> Iterator[tuple[Batch, int]]:
        size, seed, order = len(self.dataset), self.recipe.seed, np.arange(0)
        for position in count(start):
            epoch, place = divmod(position, size)
            if position == start or place == 0:
                order = np.random.default_rng([seed, 0, epoch]).permutation(size)
            sample = self.dataset.samples[order[place]]
            try:
                yield self._example(sample, np.random.default_rng([seed, 1, position])), position
            except (ImageError, PromptError) as error:
                if order[place] not in self._unusable:
                    log.warning("Leaving out sample %s: %s", sample.id, error)
                self._unusable.add(order[place])
                if len(self._unusable) == size:
                    raise DatasetError(f"No sample can be trained on. The last: {error}") from error

    def _example(self, sample: Sample, random: np.random.Generator) -> Batch:
        config, tokenizer = self.config, self.tokenizer
        framed = load_image(sample, self.files[sample.file_name])
        prompt, answer = make_example(
            self.dataset, sample, framed.size, tokenizer, self.recipe, random
        )
        patches, grid = to_patches(to_pixels(framed.image, config.vision), config.vision)
        image_tokens = config.vision.image_tokens(grid)
        opening = prefix_ids(tokenizer, image_tokens, self.recipe.template)
        sequence = training_sequence(
            config, tokenizer, opening + query_ids(tokenizer, prompt), answer
        )
        if (length := sequence.positions.max() + 1) > config.language.max_positions:
            raise PromptError(
                f"It takes {length:,} tokens, which is past the model's context: "
                "lower --max-patches or --classes-per-query."
            )
        return Batch(patches, np.array(grid, np.int32), sequence)


def micro_batches(
    examples: Sequence[Batch], config: Config, devices: int, per_device: int | None
) -> list[Batch]:
    """Split a step's examples into batches that fit in memory, those of like length together."""
    examples = sorted(examples, key=lambda example: len(example.sequence.targets), reverse=True)
    if per_device is None:
        longest = buckets.sequence_tokens(len(examples[0].sequence.targets))
        fitting = max(_MICRO_BATCH_NUMBERS // (longest * config.language.width), 1)
        per_device = 2 ** (fitting.bit_length() - 1)  # few sizes, so few programs
    size = min(per_device, -(-len(examples) // devices)) * devices
    return [_stack(examples[at : at + size], size, config) for at in range(0, len(examples), size)]


def _stack(examples: Sequence[Batch], size: int, config: Config) -> Batch:
    """Padded to buckets, and filled up to `size` with an example that has no targets."""
    patches = max(len(example.patches) for example in examples)
    patches = buckets.patches(patches, config.vision.merge_size**2)
    length = buckets.sequence_tokens(max(len(example.sequence.targets) for example in examples))
    padded = [
        Batch(buckets.padded(e.patches, patches), e.grid, e.sequence.padded(length))
        for e in examples
    ]
    idle = padded[0].sequence._replace(targets=np.full(length, NO_TARGET, np.int32))
    padded += [padded[0]._replace(sequence=idle)] * (size - len(padded))
    return jax.tree.map(lambda *each: np.stack(each), *padded)
