"""An image and a prompt as the arrays that the functional core takes."""

from typing import NamedTuple

import numpy as np

from la_jax.config import Config, Template
from la_jax.errors import PromptError
from la_jax.processing.chat import prefix_ids, query_ids
from la_jax.processing.images import ImageLike, read_image
from la_jax.processing.patches import patch_grid, to_pixels
from la_jax.processing.tokenizer import Tokenizer
from la_jax.prompts import Prompt


class Inputs(NamedTuple):
    pixels: np.ndarray  # (height, width, 3), resized and normalised
    token_ids: np.ndarray  # the whole prompt, with one <IMG_CONTEXT> for each image token


def prepare(
    config: Config,
    tokenizer: Tokenizer,
    image: ImageLike,
    prompt: Prompt,
    template: Template = "jinja",
) -> Inputs:
    pixels = to_pixels(read_image(image), config.vision)
    image_tokens = config.vision.image_tokens(patch_grid(pixels, config.vision))
    ids = prefix_ids(tokenizer, image_tokens, template) + query_ids(tokenizer, prompt)
    check_fits(config, len(ids))
    return Inputs(pixels, np.array(ids, np.int32))


def check_fits(config: Config, prompt_length: int, images: int = 1) -> None:
    if prompt_length >= (context := config.language.max_positions):
        shown = "The image" if images == 1 else f"The {images:,} images"
        raise PromptError(
            f"{shown} and the query take {prompt_length:,} tokens, and the model's context "
            f"is {context:,}: shorten the query or lower --max-patches."
        )
