"""Running again the vision tower and the projector that made a scene."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Array

from la_jax.explain import capture
from la_jax.explain.weights import Weights
from la_jax.model.composite import LocateAnything
from la_jax.runtime.definition import Program
from la_jax.runtime.engine import Engine
from la_jax.runtime.scene import Scene


class Tower:
    def __init__(self, engine: Engine, scene: Scene) -> None:
        self.config, self.definition = engine.config.vision, engine.definition
        self.image, self.grid = scene.image, scene.grid
        self.padded_patches = len(scene._image_tokens) * self.config.merge_size**2
        self._engine, self._params = engine, engine.params_on(scene._image_tokens.device)

    @cached_property
    def inputs(self) -> tuple[Any, ...]:
        patches = self._engine.patches_of(self.image, None)
        return patches.values, np.array(patches.grid)

    def attention(self, layers: Sequence[int]) -> dict[int, Weights | None]:
        """By the formula where that accounts for what a layer computed, and otherwise measured."""

        def run(program: Program, layers: Sequence[int]) -> dict[int, Any]:
            return program(self.definition, self._params, encode_image, tuple(layers), *self.inputs)

        found = run(capture.computed_vision_attention, layers)
        if edited := [layer for layer, weights in found.items() if not weights.holds]:
            found |= run(capture.measured_vision_attention, edited)
            capture.warn_unless_weighted_sums(
                {at: found[at].holds for at in edited}, "vision tower"
            )
        return dict(zip(layers, capture.for_each_layer(found, layers, "vision tower"), strict=True))


def encode_image(model: LocateAnything, patches: Array, grid: Array) -> Array:
    return model.encode_image(patches, grid)
