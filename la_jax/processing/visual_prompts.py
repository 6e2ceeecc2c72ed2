"""A visual prompt shows what to find, in place of naming it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from PIL import Image

from la_jax.config import Template, check_choice
from la_jax.errors import OptionError
from la_jax.processing.chat import Message, with_visual_prompt
from la_jax.prompts import COORDINATE_SCALE, Prompt

log = logging.getLogger(__name__)

BoxFormat = Literal["normalized_1000", "normalized_1", "pixel"]

BOX_FORMAT: BoxFormat = "normalized_1000"
TEMPLATE: Template = "worker"  # the official code has visual prompts in no other
KEYWORDS = "visual_prompt", "visual_prompt_box", "visual_prompt_box_format", "replace_text"


@dataclass(frozen=True, eq=False)
class VisualPrompt:
    """Its fields are the values of `KEYWORDS`, in that order."""

    examples: tuple[Any, ...]  # images or scenes, which follow the crop of the box
    box: tuple[float, ...] | None
    box_format: BoxFormat
    replace_text: str | None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "VisualPrompt | None":
        """From the keywords of `Locator.ask`, the rest of which must go with it."""
        examples, box, box_format, replace_text = map(options.get, KEYWORDS)
        box_format = BOX_FORMAT if box_format is None else box_format
        check_choice("visual_prompt_box_format", box_format, get_args(BoxFormat))
        if not isinstance(examples, list | tuple):
            examples = () if examples is None else (examples,)
        if not isinstance(replace_text, str | None):
            raise OptionError(f"replace_text is {replace_text!r}: give words of the prompt.")
        if box is None and not examples:
            if replace_text:
                raise OptionError(
                    "replace_text needs an example to put there: give visual_prompt or "
                    "visual_prompt_box (--visual-prompt or --visual-prompt-box)."
                )
            return None
        if options.get("template", TEMPLATE) != TEMPLATE:
            raise OptionError(f"A visual prompt uses the template {TEMPLATE}: leave out template.")
        if box is not None and options.get("tile") is not None:
            raise OptionError(
                "A visual prompt's box is in the whole image, and not in a tile: cut the example "
                "out, and give it as visual_prompt (--visual-prompt)."
            )
        return cls(
            tuple(examples), None if box is None else _checked(box), box_format, replace_text
        )

    def keywords(self) -> dict[str, Any]:
        return dict(zip(KEYWORDS, vars(self).values(), strict=True))

    def message(self, prompt: Prompt) -> Message:
        count = 1 + (self.box is not None) + len(self.examples)
        return with_visual_prompt(prompt, count, self.replace_text)

    def crops(self, image: Image.Image) -> list[Image.Image]:
        """One, or none without a box."""
        if self.box is None:
            return []
        found = crop(image, self.box, self.box_format)
        if min(found.size) == 1:
            log.warning(
                "The visual prompt's box leaves only %dx%d pixels of the image. It is read as "
                "x1, y1, x2, y2 in the format %s.",
                *found.size,
                self.box_format,
            )
        return [found]


def crop(
    image: Image.Image, box: Sequence[float], box_format: BoxFormat = BOX_FORMAT
) -> Image.Image:
    """The box, rounded to pixels and clamped to the image. At least one pixel remains."""
    edges, sides = np.array(box, float).reshape(2, 2), np.array(image.size)
    if box_format != "pixel":
        edges = edges / (COORDINATE_SCALE if box_format == "normalized_1000" else 1) * sides
    first = edges[0].round().clip(0, sides - 1)  # a half goes to the even pixel, as in `round`
    last = edges[1].round().clip(first + 1, sides)
    return image.crop((int(first[0]), int(first[1]), int(last[0]), int(last[1])))


def _checked(box: Any) -> tuple[float, ...]:
    try:
        edges = np.asarray(box)
    except ValueError:  # a ragged list
        edges = np.zeros(0)
    if edges.shape != (4,) or edges.dtype.kind not in "iuf" or not np.isfinite(edges).all():
        shown = " ".join(repr(box).split())[:80]
        raise OptionError(f"visual_prompt_box is {shown}: give four numbers, x1, y1, x2 and y2.")
    return tuple(edges.astype(float).tolist())
