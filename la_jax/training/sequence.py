"""One training sequence, which teaches both ways of decoding.

First comes the whole conversation, read causally: that teaches token steps. After it stands one
block for each unit of the answer, placed and masked just as a block step would meet it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from la_jax.config import Config
from la_jax.processing.tokenizer import Tokenizer

NO_TARGET = -100


class TrainingSequence(NamedTuple):
    token_ids: Int[np.ndarray, "*batch tokens"]
    positions: Int[np.ndarray, "*batch tokens"]
    mask: Int[np.ndarray, "*batch tokens 3"]  # (prefix, start, end), as in ops/masks.py
    targets: Int[np.ndarray, "*batch tokens"]  # what each token must predict

    def padded(self, count: int) -> "TrainingSequence":
        """With tokens that have no target, and that see only the first token."""

        def pad(array: np.ndarray, filler: object) -> np.ndarray:
            more = np.full((count - len(array), *array.shape[1:]), filler, array.dtype)
            return np.concatenate([array, more])

        return TrainingSequence(*map(pad, self, (0, 0, (1, 0, 0), NO_TARGET)))


def training_sequence(
    config: Config, tokenizer: Tokenizer, prompt: Sequence[int], answer: Sequence[int]
) -> TrainingSequence:
    """`answer` comes without its <|im_end|>."""
    from la_jax.decoding.rules import units  # only here, since a dataset is checked without JAX
    from la_jax.decoding.steps import block_inputs

    tokens, size = config.tokens, config.block_size
    token_ids = [*prompt, *answer, tokens.end, *tokenizer.encode("\n")]
    positions = list(range(len(token_ids)))
    mask = [(position + 1, 0, 0) for position in positions]
    targets = [NO_TARGET] * (len(prompt) - 1) + [*answer, tokens.end]
    targets += [NO_TARGET] * (len(token_ids) - len(targets))

    whole = [*answer, tokens.end]
    for unit in units(whole, tokens):
        length = len(prompt) + unit.start
        block = block_inputs(config, token_ids[length - 1], length, len(token_ids))
        token_ids += block.token_ids.tolist()
        positions += block.positions.tolist()
        mask += block.mask.tolist()
        targets += whole[unit.start : unit.stop] + [tokens.null] * (size - len(unit))
    return TrainingSequence(
        *(np.array(each, np.int32) for each in (token_ids, positions, mask, targets))
    )
