"""What the analyses share: how likely one box's coordinates are, and a bar for their runs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Bool, Float
from PIL import Image, ImageStat
from tqdm.auto import tqdm

from la_jax.config import Options
from la_jax.errors import OptionError
from la_jax.explain import Explanation, Gaze
from la_jax.explain.gaze import BoxOrPoint
from la_jax.explain.indices import checked_index
from la_jax.locator import Locator
from la_jax.processing.images import ImageLike
from la_jax.prompts import Prompt
from la_jax.result import Result
from la_jax.runtime.requests import AnswerLike, refuse_visual_prompt
from la_jax.runtime.scene import Scene

ImageTokens = Float[np.ndarray, "cells width"]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Probe:
    locator: Locator
    scene: Scene
    prompt: Prompt
    answer: list[int]  # it ends with the box, since nothing later has any effect on that
    box: BoxOrPoint
    options: dict[str, Any]

    @classmethod
    def of(
        cls,
        locator: Locator,
        image: ImageLike | Scene,
        prompt: Prompt,
        answer: AnswerLike | None,
        index: int,
        options: dict[str, Any],
    ) -> "Probe":
        """Box `index` of the model's own answer, or of the one given. Points follow the boxes."""
        refuse_visual_prompt(options)
        scene = locator.encode(image, options.get("template", Options.template))
        if answer is None:
            answer = locator.ask(scene, prompt, **options)
        # A fallback would move the choice of a coordinate to other positions in only some runs.
        options = {"mode": "fast"} | options | {"temperature": 0.0}  # which would temper the scores
        if not isinstance(answer, Result):
            answer = locator.score(scene, prompt, answer, **options).result
        if not len(answer):
            raise OptionError("The answer has no box or point: give one that has, as `answer`.")
        place, label, _, start = answer._found()[checked_index("index", index, len(answer))]
        place = (place.reshape(-1, 2) / answer.size * scene.image.size).ravel()
        box = BoxOrPoint(label, place, start)
        return cls(locator, scene, prompt, answer.token_ids[: box.tokens.stop], box, options)

    def measure(
        self, locator: Locator | None = None, scene: Scene | None = None
    ) -> Float[np.ndarray, " coordinates"]:
        """Their log-probabilities, with another Locator or scene in place of its own."""
        locator, scene = locator or self.locator, scene or self.scene
        score = locator.score(scene, self.prompt, self.answer, **self.options)
        return score.log_probabilities[self.box.coordinates]

    def measure_without(
        self, cells: Bool[np.ndarray, " cells"], blank: ImageTokens
    ) -> Float[np.ndarray, " coordinates"]:
        tokens = np.where(cells[:, None], blank, self.scene.image_tokens)
        return self.measure(scene=self.scene.with_image_tokens(tokens))

    def explain(self, **options: Any) -> Explanation:
        options = self.options | options
        return self.locator.explain(self.scene, self.prompt, answer=self.answer, **options)

    def gaze(self) -> Gaze:
        explanation = self.explain()
        return explanation.box(-1) if len(self.box.place) == 4 else explanation.point(-1)

    def encode_alike(self, image: ImageLike | Scene) -> Scene:
        """Another image, whose cells must line up with this one's."""
        scene = self.locator.encode(image, self.scene.template)
        if (theirs := scene.token_grid) != (ours := self.scene.token_grid):
            raise OptionError(
                f"The two images have grids of {ours} and {theirs} cells: give them one size."
            )
        return scene

    def blank_tokens(self, blank: ImageLike | Scene | None) -> ImageTokens:
        """What stands in for deleted cells: by default, an image of this one's median colour."""
        if blank is None:
            image = self.scene.image
            blank = Image.new("RGB", image.size, tuple(ImageStat.Stat(image).median))
        return np.asarray(self.encode_alike(blank).image_tokens, np.float32)


def progress(items: Iterable[Item], title: str, unit: str = "run") -> Iterable[Item]:
    return tqdm(items, title, unit=unit, leave=False)
