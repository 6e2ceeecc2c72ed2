"""The chat template: the tokens around the images and a query. Users' words stay plain text.

With several images, `<image-N>` is the placeholder of image N.
"""

import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple, get_args

import numpy as np

from la_jax.config import Config, Template, check_choice
from la_jax.errors import PromptError
from la_jax.processing.images import ImageLike, read_image
from la_jax.processing.patches import patch_grid, resized_size, to_pixels
from la_jax.processing.tokenizer import Tokenizer
from la_jax.prompts import COORDINATE_SCALE, SEPARATOR, VISUAL_PROMPT, Prompt, Query, check_prompt

# The only added tokens that count as markup in a raw prompt or an answer.
GROUNDING = frozenset(
    {SEPARATOR, "<ref>", "</ref>", "<box>", "</box>"}
    | {f"<{value}>" for value in range(COORDINATE_SCALE + 1)}
)
ROLE = "user\n"
CLOSING = "<|im_end|>\n<|im_start|>assistant\n"


def prefix_ids(tokenizer: Tokenizer, image_tokens: int, template: Template = "jinja") -> list[int]:
    """The conversation up to and including </img>: the part that no query changes."""
    return opening_ids(tokenizer, template) + image_ids(tokenizer, ROLE, 1, image_tokens)


def opening_ids(tokenizer: Tokenizer, template: Template) -> list[int]:
    """The conversation up to `ROLE`, which is tokenized together with what follows it."""
    check_choice("template", template, get_args(Template))
    system = "You are a helpful assistant." + ("\n" if template == "worker" else "")
    return tokenizer.encode(f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>")


def image_ids(
    tokenizer: Tokenizer, before: str, number: int, image_tokens: int, markup: Collection[str] = ()
) -> list[int]:
    """An image, with the words before it: its caption is ordinary text that merges with those."""
    start, slot, end = map(tokenizer.token_id, ("<img>", "<IMG_CONTEXT>", "</img>"))
    words = tokenizer.encode(f"{before}<image {number}>", markup)
    return [*words, start, *[slot] * image_tokens, end]


def query_ids(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    """The rest of the conversation, up to where the answer begins."""
    check_prompt(prompt)
    if isinstance(prompt, Query):
        ids = tokenizer.encode(prompt.pieces[0], markup=())
        for piece in prompt.pieces[1:]:
            ids += [tokenizer.token_id(SEPARATOR), *tokenizer.encode(piece, markup=())]
    else:
        ids = tokenizer.encode(prompt, markup=GROUNDING)
    return [*ids, *tokenizer.encode(CLOSING)]


def answer_ids(tokenizer: Tokenizer, answer: str, more_markup: Collection[str] = ()) -> list[int]:
    """The tokens of an answer to train on or to score. Its labels stay text."""
    ids: list[int] = []
    for place, piece in enumerate(re.split(r"(?<=<ref>)(.*?)(?=</ref>)", answer, flags=re.DOTALL)):
        is_label = place % 2 == 1
        ids += tokenizer.encode(piece, markup=() if is_label else GROUNDING | {*more_markup})
    return ids


PLACEHOLDER = re.compile(r"<image-([0-9]{1,9})>")

_MARKERS = VISUAL_PROMPT, "{visual_prompt}"
_EXAMPLE = 2  # the number of a visual prompt's first image

Part = str | int | None  # words, an image's number, or the separator between a Query's pieces


class Message(NamedTuple):
    """What the user's turn holds, in order."""

    parts: list[Part]
    markup: frozenset[str]  # the added tokens that count in its words

    @property
    def images(self) -> list[int]:
        """Their numbers. One that is named twice is shown twice."""
        return [part for part in self.parts if isinstance(part, int)]


def with_images(prompt: Prompt, count: int, template: Template) -> Message:
    """The images come first, but for those that `worker` finds placed already."""
    own = _message(prompt, _parts(prompt), count)
    first = [n for n in range(1, count + 1) if template == "jinja" or n not in own.images]
    return own._replace(parts=[*first, *own.parts])


def with_visual_prompt(prompt: Prompt, count: int, replace_text: str | None) -> Message:
    """Image 1 is the one to search, and the others show what to find."""
    own = _message(prompt, _with_example(_parts(prompt), replace_text), count)
    first = [] if 1 in own.images else [1]
    last = [number for number in range(2, count + 1) if number not in own.images]
    return own._replace(parts=[*first, *own.parts, *last])


def message_ids(
    tokenizer: Tokenizer, message: Message, image_tokens: Sequence[int], template: Template
) -> list[int]:
    """The whole conversation up to the answer. `image_tokens` has a count for each image."""
    ids, words = opening_ids(tokenizer, template), ROLE
    for part in message.parts:
        if isinstance(part, str):
            words += part
            continue
        if part is None:
            ids += [*tokenizer.encode(words, message.markup), tokenizer.token_id(SEPARATOR)]
        else:
            ids += image_ids(tokenizer, words, part, image_tokens[part - 1], message.markup)
        words = ""
    return ids + tokenizer.encode(words, message.markup) + tokenizer.encode(CLOSING)


def _parts(prompt: Prompt) -> list[Part]:
    check_prompt(prompt)
    pieces = prompt.pieces if isinstance(prompt, Query) else [prompt]
    parts: list[Part] = [part for piece in pieces for part in (None, piece)]
    return parts[1:]


def _with_example(parts: list[Part], replace_text: str | None) -> list[Part]:
    for wanted in [replace_text] if replace_text else _MARKERS:
        for place, part in enumerate(parts):
            if isinstance(part, str) and wanted in part:
                before, _, after = part.partition(wanted)
                return [*parts[:place], before, _EXAMPLE, after, *parts[place + 1 :]]
    if replace_text:
        raise PromptError(
            f"The prompt does not hold replace_text, {replace_text[:60]!r}: "
            "give words of the prompt, spelled as they are there."
        )
    return [*parts, "\nVisual prompt: ", _EXAMPLE]


def _message(prompt: Prompt, parts: list[Part], count: int) -> Message:
    if isinstance(prompt, Query):  # class names and phrases stay text
        return Message(parts, frozenset())
    found: list[Part] = []
    for part in parts:
        if isinstance(part, str):
            found += [int(p) if at % 2 else p for at, p in enumerate(PLACEHOLDER.split(part))]
        else:
            found.append(part)
    message = Message(found, GROUNDING)
    if unknown := [number for number in message.images if not 1 <= number <= count]:
        raise PromptError(
            f"The prompt names <image-{unknown[0]}>, and there are {count} images: "
            f"use <image-1> to <image-{count}>."
        )
    return message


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


def prompt_length(
    config: Config,
    tokenizer: Tokenizer,
    sizes: Sequence[tuple[int, int]],
    prompt: Prompt,
    template: Template,
) -> int:
    """With images of these widths and heights. Refuses one that does not fit the context."""
    unit = config.vision.patch_size * config.vision.merge_size
    counts = [math.prod(resized_size(*size, config.vision)) // unit**2 for size in sizes]
    if len(counts) == 1:
        ids = prefix_ids(tokenizer, counts[0], template) + query_ids(tokenizer, prompt)
    else:
        ids = message_ids(tokenizer, with_images(prompt, len(counts), template), counts, template)
    check_fits(config, len(ids), len(counts))
    return len(ids)


def check_fits(config: Config, prompt_length: int, images: int = 1) -> None:
    if prompt_length >= (context := config.language.max_positions):
        shown = "The image" if images == 1 else f"The {images:,} images"
        raise PromptError(
            f"{shown} and the query take {prompt_length:,} tokens, and the model's context "
            f"is {context:,}: shorten the query or lower --max-patches."
        )
