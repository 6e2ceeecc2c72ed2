"""Sorting and checking the keywords of a question, before any image is encoded."""

from collections.abc import Mapping
from typing import Any

from la_jax.config import Options
from la_jax.errors import OptionError
from la_jax.processing.visual_prompts import KEYWORDS, TEMPLATE, VisualPrompt
from la_jax.prompts import Prompt, check_prompt

ONE_IMAGE = (
    "A scene, an explanation or an analysis is about one image: "
    "give several, or a visual prompt, only to ask and score."
)


def split_options(
    options: Mapping[str, Any], tile: object = None
) -> tuple[Options, VisualPrompt | None]:
    visual = VisualPrompt.of({**options, "tile": tile})
    rest = {name: value for name, value in options.items() if name not in KEYWORDS}
    return Options.of(rest | {"template": TEMPLATE} if visual else rest), visual


def for_one_answer(
    method: str, prompt: Prompt, options: Mapping[str, Any]
) -> tuple[Options, VisualPrompt | None]:
    if options.keys() & {"tile", "tile_overlap"}:
        raise OptionError(f"{method} is about one answer, and tiles have many: give it one tile.")
    found = split_options(options)
    check_prompt(prompt)
    return found


def refuse_visual_prompt(options: Mapping[str, Any]) -> None:
    if VisualPrompt.of(options):
        raise OptionError(ONE_IMAGE)
