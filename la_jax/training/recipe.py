"""All that decides a run's weights, but for the base model and the dataset."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal, get_args

from la_jax.config import Config, Template, check_choice, check_count
from la_jax.errors import OptionError

Method = Literal["lora", "projector", "full"]

OFFICIAL_RATE = 2e-5
BY_BASE = "learning_rate", "classes_per_query"
_HIGHEST_RATE = 1e-3
_OFFICIAL_WIDTH = Config.locate_anything_3b().language.width


@dataclass(frozen=True)
class Recipe:
    """The defaults follow the official LoRA recipe, where it gives a value.

    `for_base` fills in the two that depend on the model.
    """

    method: Method = "lora"
    rank: int = 64
    vision_rank: int = 0  # 0 leaves the vision tower frozen
    epochs: float = 3.0
    steps: int | None = None  # in place of `epochs`
    batch_size: int = 8  # examples in a step, over all devices and micro-batches
    learning_rate: float | None = None
    warmup: float = 0.05  # as a share of the steps
    weight_decay: float = 0.01
    clip_norm: float = 1.0
    classes_per_query: int | None = None
    absent_classes: float = 0.5  # asked for, on average, for each class that is present
    template: Template = "worker"
    holdout: int | None = None  # images kept for validation; by default 1 in 20, at most 50
    seed: int = 0
    visual_prompts: float = 0.0  # the share of questions that show an example, of those that can

    def __post_init__(self) -> None:
        check_choice("method", self.method, get_args(Method))
        check_choice("template", self.template, get_args(Template))
        for name in "rank", "batch_size":
            check_count(name, getattr(self, name))
        for name in "vision_rank", "seed":
            check_count(name, getattr(self, name), least=0)
        for name in "steps", "classes_per_query":
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.learning_rate is not None:
            _check_number("learning_rate", self.learning_rate, False, 1e38)
        if self.holdout is not None:
            check_count("holdout", self.holdout, least=0)
        for name, zero_allowed, limit in (
            ("epochs", False, 1e6),
            ("clip_norm", False, 1e38),
            ("warmup", True, 1),
            ("weight_decay", True, 1e38),
            ("absent_classes", True, 1000),
        ):
            _check_number(name, getattr(self, name), zero_allowed, limit)
        if not (isinstance(self.visual_prompts, Real) and 0 <= self.visual_prompts <= 1):
            raise OptionError(
                f"visual_prompts is {self.visual_prompts!r}: use a share from 0 to 1."
            )
        if self.method == "full" and self.vision_rank:
            raise OptionError("The method full trains the vision tower itself: drop vision_rank.")

    def for_base(self, config: Config) -> "Recipe":
        """The official rate was chosen for the published width, and hardly moves a narrow model."""
        scale = 1 if self.method == "full" else max(_OFFICIAL_WIDTH / config.language.width, 1) ** 2
        return self.filled(
            {
                "learning_rate": min(OFFICIAL_RATE * scale, _HIGHEST_RATE),
                "classes_per_query": config.classes_per_query,
            }
        )

    def filled(self, values: Mapping[str, Any]) -> "Recipe":
        """With these values for what depends on the base, wherever none was chosen."""
        lacking: dict[str, Any] = {k: values.get(k) for k in BY_BASE if getattr(self, k) is None}
        return replace(self, **lacking)

    def total_steps(self, examples: int) -> int:
        return self.steps or math.ceil(self.epochs * examples / self.batch_size)

    def rate_at(self, step: int, steps: int) -> float:
        """For a step from 1 on: a linear rise and half a cosine, less the zeros at the ends."""
        peak = self.learning_rate or OFFICIAL_RATE
        rise = min(max(round(self.warmup * steps), 1), steps)
        if step < rise:
            return float(peak * step / rise)
        angle = math.pi * (step - rise) / (steps + 1 - rise)
        return float(peak * (1 + math.cos(angle)) / 2)


def _check_number(name: str, value: object, zero_allowed: bool, limit: float) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) < limit and (value or zero_allowed)):
        least = "from 0" if zero_allowed else "above 0"
        raise OptionError(f"{name} is {value!r}: use a number {least} and below {limit:g}.")
