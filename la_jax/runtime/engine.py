"""A model on its devices, and the two stages before decoding: a picture, then a query."""

import time
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from PIL import Image

from la_jax.config import Config, Options, Template
from la_jax.decoding.state import State
from la_jax.errors import OptionError
from la_jax.ops.devices import Devices
from la_jax.ops.weights import Params
from la_jax.processing.chat import prefix_ids
from la_jax.processing.inputs import check_fits
from la_jax.processing.patches import to_patches, to_pixels
from la_jax.processing.tokenizer import Tokenizer
from la_jax.runtime import buckets, programs
from la_jax.runtime.estimates import warn_if_slow
from la_jax.runtime.scene import Scene


class Cut(NamedTuple):
    """A picture, and its patches padded to a bucket."""

    image: Image.Image
    path: str | None
    patches: np.ndarray
    grid: tuple[int, int]


class Engine:
    def __init__(
        self, config: Config, params: Params, tokenizer: Tokenizer, devices: Devices
    ) -> None:
        self.config, self.tokenizer, self.devices = config, tokenizer, devices
        self.params = jax.device_put(params, devices[0])
        self._copies = {devices[0]: self.params}
        self._mark = object()

    def params_on(self, device: jax.Device) -> Params:
        if device not in self._copies:
            self._copies[device] = jax.device_put(self.params, device)
        return self._copies[device]

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (programs.BATCH_AXIS,))

    @cached_property
    def params_on_mesh(self) -> Params:
        """The devices' copies, seen as one replicated whole."""
        sharding = NamedSharding(self.mesh, PartitionSpec())
        return jax.tree.map(
            lambda *each: jax.make_array_from_single_device_arrays(each[0].shape, sharding, each),
            *map(self.params_on, self.devices),
        )

    def cut(self, image: Image.Image, path: str | None) -> Cut:
        """The host's share of encoding."""
        vision = self.config.vision
        patches, grid = to_patches(to_pixels(image, vision), vision)
        rows = buckets.patch_rows(len(patches), vision.merge_size**2)
        return Cut(image, path, buckets.padded(patches, rows), grid)

    def encode(self, cut: Cut, template: Template, device: jax.Device) -> Scene:
        if jax.config.values["jax_enable_x64"]:
            raise OptionError("jax_enable_x64 is on, and la_jax computes in 32 bits: turn it off.")
        check_fits(self.config, len(self.prefix_ids(cut.grid, template)))
        warn_if_slow(self.config, cut.grid, device)
        began = time.perf_counter()
        vectors = programs.see(self.config, self.params_on(device), cut.patches, np.array(cut.grid))
        timings = {"vision": _seconds_for(vectors, began)}
        seen = Scene(cut.image, cut.path, cut.grid, template, timings, vectors, (), (), self._mark)
        return self._prefilled(seen, template)

    def adopt(self, scene: Scene, template: Template) -> Scene:
        """A user's scene, checked, and read again if its template is another."""
        if scene._maker is not self._mark:
            raise OptionError(
                "The scene comes from another Locator: encode its image with this one."
            )
        return scene if scene.template == template else self._prefilled(scene, template)

    def start(self, scene: Scene, query: list[int], options: Options, index: int) -> State:
        """Read the query after the scene, into a cache of its own."""
        first, length = len(scene._token_ids), len(scene._token_ids) + len(query)
        rows = buckets.query_rows(len(query) - 1)  # the first step feeds the last token
        slots = buckets.cache_slots(first + rows)
        device = scene._vectors.device
        tokens = buckets.padded(np.array([*scene._token_ids, *query], np.int32), slots)
        tokens_there = jax.device_put(tokens, device)
        cache = programs.with_slots(scene._cache, slots)
        params = self.params_on(device)
        cache = programs.prefill_query(
            self.config, rows, params, cache, tokens_there, first, length - 1
        )
        budget = min(options.max_new_tokens, self.config.language.max_positions - length)
        numbers = map(np.int32, (length, budget, options.seed, index))
        return programs.first_state(options.mode, tokens_there, *numbers).updated(cache=cache)

    def prefix_ids(self, grid: tuple[int, int], template: Template) -> list[int]:
        image_tokens = grid[0] * grid[1] // self.config.vision.merge_size**2
        return prefix_ids(self.tokenizer, image_tokens, template)

    def _prefilled(self, scene: Scene, template: Template) -> Scene:
        began, vectors = time.perf_counter(), scene._vectors
        ids = self.prefix_ids(scene.grid, template)
        rows = len(prefix_ids(self.tokenizer, len(vectors), template))
        padded = buckets.padded(np.array(ids, np.int32), rows)
        params = self.params_on(vectors.device)
        cache = programs.prefill_image(self.config, params, padded, vectors, len(ids))
        timings = scene.timings | {"prefill": _seconds_for(cache, began)}
        return replace(
            scene, template=template, timings=timings, _token_ids=tuple(ids), _cache=cache
        )


def _seconds_for(arrays: object, began: float) -> float:
    jax.block_until_ready(arrays)
    return time.perf_counter() - began
