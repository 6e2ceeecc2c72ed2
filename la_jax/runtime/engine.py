"""One version of a model on its devices, and the stages before decoding: an image, then a query."""

import copy
import logging
import operator
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from PIL import Image

from la_jax.checkpoints.names import tensor_table
from la_jax.config import Config, Options, Template
from la_jax.decoding.grammar import Grammar
from la_jax.decoding.sampling import Sampling
from la_jax.decoding.state import Method, State, Stop
from la_jax.errors import CheckpointError, EditError, LaJaxError, OptionError
from la_jax.model.qwen2 import KVCache, empty_cache
from la_jax.modes import MODES
from la_jax.ops import native
from la_jax.ops.devices import Devices
from la_jax.ops.weights import Params, has_repacked, is_finite
from la_jax.processing.chat import check_fits, prefix_ids
from la_jax.processing.parser import parse_answer
from la_jax.processing.patches import to_patches, to_pixels
from la_jax.processing.tokenizer import Tokenizer
from la_jax.prompts import Prompt
from la_jax.result import Result
from la_jax.runtime import buckets, edited, programs
from la_jax.runtime.definition import Definition
from la_jax.runtime.hooks import names
from la_jax.runtime.hooks.wiring import Hook, Hooks, checked_hooks, processor_hook
from la_jax.runtime.progress import ImageProgress, warn_if_shrunk
from la_jax.runtime.scene import Maker, Scene

log = logging.getLogger(__name__)


class Snapshot:
    """Tells whether a tree still holds the same values, without keeping its device arrays alive."""

    def __init__(self, params: Params) -> None:
        self._structure: object
        leaves, self._structure = jax.tree.flatten(params)
        # JAX's arrays cannot change. Anything else is compared by its content.
        self._leaves = [weakref.ref(x) if isinstance(x, jax.Array) else np.array(x) for x in leaves]

    def holds_for(self, params: Params) -> bool:
        leaves, structure = jax.tree.flatten(params)
        return self._structure == structure and all(
            then() is now if isinstance(then, weakref.ref) else np.array_equal(then, now)
            for then, now in zip(self._leaves, leaves, strict=True)
        )


def shared_mesh(params: Params) -> Mesh | None:
    """The devices over which some of the parameters are split, if any are."""
    for leaf in jax.tree.leaves(params):
        if _is_split(leaf):
            # With explicit axes, each operation of the model would have to name its own layout.
            return Mesh(leaf.sharding.mesh.devices, leaf.sharding.mesh.axis_names)
    return None


def frozen_copy(params: Params, device: jax.Device) -> Params:
    """A tree on `device` that no later edit of `params` reaches. It shares the arrays there.

    Sharded parameters stay as they are, and the rest join them on their devices.
    """
    mesh = shared_mesh(params)

    def place(leaf: Any) -> jax.Array:
        home: Any = device
        if mesh is not None:
            is_cut = _is_split(leaf) and leaf.sharding.mesh.axis_names == mesh.axis_names
            home = NamedSharding(mesh, leaf.sharding.spec if is_cut else PartitionSpec())
        if not isinstance(leaf, jax.Array):
            return jax.device_put(np.array(leaf), home)  # JAX may share a NumPy array's memory
        return leaf if leaf.committed and leaf.device == home else jax.device_put(leaf, home)

    return jax.tree.map(place, params)


def _is_split(leaf: Any) -> bool:
    sharding = getattr(leaf, "sharding", None)
    return isinstance(sharding, NamedSharding) and not sharding.is_fully_replicated


class Patches(NamedTuple):
    """An image, and its patches: padded to a bucket, unless the tower is edited."""

    image: Image.Image
    path: str | None
    values: np.ndarray
    grid: tuple[int, int]


class Engine:
    """It never changes: after an edit, a Locator makes a new one. `owner` marks that Locator."""

    def __init__(
        self,
        definition: Definition,
        params: Params,
        tokenizer: Tokenizer,
        devices: Devices,
        owner: object,
    ) -> None:
        self.definition, self.config = definition, definition.model.config
        self.params, self._source = frozen_copy(params, devices[0]), Snapshot(params)
        # Sharded parameters make their devices work as one.
        mesh = shared_mesh(self.params)
        self.everywhere = None if mesh is None else NamedSharding(mesh, PartitionSpec())
        self.tokenizer, self.devices = tokenizer, devices[:1] if self.everywhere else devices
        self._copies = {devices[0]: self.params}
        if not definition.is_edited:  # an edit may bring parameters of its own
            _warn_of_unread(self.params, self.config)
        self._maker = Maker(owner, version=object()).after(self._hooked_names(definition.hooks))
        self._adopted: weakref.WeakKeyDictionary[Scene, Scene] = weakref.WeakKeyDictionary()
        self._openings: dict[object, programs.Opening] = {}
        self._compiled: set[object] = set()
        self._told_of_shrinking, self.progress = False, ImageProgress(self.config)

    def up_to_date(self, params: Params) -> "Engine":
        """This engine, or a new one if the parameters or the code have been edited."""
        old = self.definition
        if old.is_current() and self._source.holds_for(params):
            return self if old.hooks.is_current() else self._hooked(Hooks(), Hooks(old.hooks.pairs))
        definition = old if old.is_current() else Definition.of(old.model, old.interceptors)
        definition = definition.with_hooks(Hooks(old.hooks.pairs))
        return Engine(definition, params, self.tokenizer, self.devices, self._maker.locator)

    def with_hooks(self, hooks: Mapping[str, Hook]) -> "Engine":
        """These after its own. It takes this engine's scenes, and redoes what the hooks touch."""
        return self._hooked(self.definition.hooks, Hooks(checked_hooks(hooks)))

    def processing(self, options: Options) -> tuple["Engine", Options]:
        """A logits processor is a hook, so it moves from the options to the engine."""
        if not (hook := processor_hook(options)):
            return self, options
        return self.with_hooks(hook), replace(options, logits_processor=None)

    def activation_names(self) -> list[str]:
        sites = self.definition.sites(programs.both_towers, self.params)
        return names.in_order(site.name for site in sites)

    def params_on(self, device: jax.Device) -> Params:
        if self.everywhere:
            return self.params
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

    @cached_property
    def changes_tower(self) -> bool:
        return edited.changes_tower(self.definition, self.params)

    def at_most(self, steps: int) -> np.int32 | None:
        """Steps for a call of `decode`. XLA fuses repacked weights only outside loops."""
        return None if self._has_repacked else np.int32(steps)

    @cached_property
    def _has_repacked(self) -> bool:
        return has_repacked(self.params)

    @property
    def _reuses_starts(self) -> bool:
        """Whether prompts that start alike share those keys and values. An edit or a hook may let
        a token see later ones, and only the native kernels gain, because they skip padding."""
        is_changed = self.definition.hooks or edited.changes_model(self.definition)
        return self.config.language.backend in native.BITS and not is_changed

    def method(self, options: Options) -> Method:
        return Method(self.config, MODES[options.mode], options.guard)

    def patches_of(self, image: Image.Image, path: str | None) -> Patches:
        """The host's share of encoding."""
        vision = self.config.vision
        values, grid = to_patches(to_pixels(image, vision), vision)
        if not self.changes_tower:
            values = buckets.padded(values, buckets.patches(len(values), vision.merge_size**2))
        return Patches(image, path, values, grid)

    def encode(
        self,
        patches: Patches,
        template: Template,
        device: jax.Device,
        prompt_ids: Sequence[int] = (),
        meanwhile: Callable[[Scene], None] | None = None,
    ) -> Scene:
        """A short query in `prompt_ids`, or a long one's start, joins the image's forward pass.

        JAX computes in the background, so later stages compile while the tower runs: the prefill,
        and by `meanwhile`.
        """
        if jax.config.values["jax_enable_x64"]:
            raise OptionError("jax_enable_x64 is on, and la_jax computes in 32 bits: turn it off.")
        image, path, values, grid = patches
        check_fits(self.config, before := len(self.prefix_ids(grid, template)))
        if not self._told_of_shrinking:
            self._told_of_shrinking = warn_if_shrunk(self.config, image.size)
        began = time.perf_counter()
        with self.showing("vision", grid):
            params = self.params_on(device)
            tokens = programs.encode_image(self.definition, params, values, np.array(grid))
            token_grid = self.config.vision.token_grid(grid)
            seen = Scene(image, path, grid, template, {}, tokens, (), (), self._maker, token_grid)
            scene = self._begin_prefill(seen, template, prompt_ids[before:])
            if meanwhile:
                meanwhile(scene)
            scene.timings["vision"] = _seconds_for(tokens, began)
        return self._after_prefill(scene, time.perf_counter())

    def image_tokens(self, read: Patches | Scene, device: jax.Device) -> np.ndarray:
        """On the host, from where any device can have them. Cut there, no length compiles."""
        if isinstance(read, Scene):
            padded = np.asarray(self.adopt(read, read.template)._image_tokens)
        else:
            inputs = self.params_on(device), read.values, np.array(read.grid)
            with self.showing("vision", read.grid):
                padded = np.asarray(programs.encode_image(self.definition, *inputs))
        return padded[: self.config.vision.image_tokens(read.grid)]

    def adopt(self, scene: Scene, template: Template) -> Scene:
        """A user's scene, made again as far as the model, its hooks or the template differ."""
        if scene._maker.locator is not self._maker.locator:
            raise OptionError(
                "The scene comes from another Locator: encode its image with this one."
            )
        if scene._maker == self._maker and scene.template == template and scene._cache:
            return scene
        if (made := self._adopted.get(scene)) is None or made.template != template:
            self._adopted[scene] = made = self._made_again(scene, template)
        return made

    def prefill(
        self, scene: Scene, prompt_ids: list[int], images: Sequence[np.ndarray] = ()
    ) -> KVCache:
        """A new cache with all of the prompt but its last token, which the first step feeds.

        If the prompt shows several images, `images` has the tokens of each, in order.
        """
        # The scene's cache is of use only if nothing stands before its image.
        is_first = tuple(prompt_ids[: len(scene._token_ids)]) == scene._token_ids
        first_slot, end = len(scene._token_ids) * is_first, len(prompt_ids) - 1
        count = (buckets.further_tokens if images else buckets.query_tokens)(end - first_slot)
        slots, rest = buckets.cache_slots(first_slot + count), prompt_ids[first_slot:end]
        cache = programs.with_slots(scene._cache, slots)
        if not images and scene._query == tuple(rest):
            return cache
        if not images and is_first and self._reuses_starts:
            # Two tokens stay, because a single one takes a kernel that rounds in another way.
            known = sum(takewhile(bool, map(operator.eq, scene._query, rest[:-2])))
            first_slot, rest = first_slot + known, rest[known:]
        shown, side = images[is_first:], self.config.vision.merge_size
        with self.showing("prefill", (side, side * sum(map(len, shown)))):
            cache = programs.prefill_query(
                self.definition,
                self.params_on(scene._image_tokens.device),
                buckets.padded(np.array(rest, np.int32), count),
                cache,
                first_slot,
                end,
                buckets.padded(np.array(prompt_ids, np.int32), slots),
                buckets.padded(np.concatenate(shown), count) if shown else None,
            )
            return jax.block_until_ready(cache)

    def first_state(
        self, token_ids: list[int], cache: KVCache, query: Prompt, options: Options, index: int = 0
    ) -> State:
        """The state before the first step. It takes over the cache."""
        slots, grammar = len(cache[0].keys), None
        if options.guard:
            grammar = Grammar.of(self.config, self.tokenizer, query, slots)
            if len(grammar.edges) > slots:
                cache = programs.with_slots(cache, slots := len(grammar.edges))
        tokens = buckets.padded(np.array(token_ids, np.int32), slots)
        budget = min(options.max_new_tokens, self.config.language.max_positions - len(token_ids))
        numbers = map(np.int32, (len(token_ids), budget, options.seed, index))
        inputs = jax.device_put(tokens, self.everywhere or cache[0].keys.device), grammar, *numbers
        state = programs.first_state(self.definition.unhooked, MODES[options.mode], *inputs)
        return state.updated(cache=cache)

    def compile_decoding(self, prompt_ids: list[int], options: Options, scene: Scene) -> None:
        """For an answer that is decoded alone. The scene need not be ready."""
        key = method, _ = self.method(options), len(scene._image_tokens)
        if key not in self._compiled:
            self._compiled.add(key)
            before = len(scene._token_ids)
            slots = buckets.cache_slots(before + buckets.query_tokens(len(prompt_ids) - 1 - before))
            cache = programs.with_slots(scene._cache, slots)
            state = self.first_state(prompt_ids, cache, "", options)
            params = self.params_on(scene._image_tokens.device)
            arguments = params, method, None, False, Sampling.of(options), state, self.at_most(1)
            self.definition.compile(programs.decode, *arguments)

    def to_result(
        self,
        image: Image.Image,
        path: str | None,
        query: Prompt,
        options: Options,
        state: State,
        timings: Mapping[str, float],
    ) -> Result:
        """Of a state on the host."""
        if state.stop == Stop.NOT_FINITE:
            raise self.why_not_finite()
        answer = slice(state.prompt_length, state.length)
        return parse_answer(
            np.asarray(state.record.token[answer]),
            np.asarray(state.record.probability[answer]),
            tokenizer=self.tokenizer,
            tokens=self.config.tokens,
            image=image,
            path=path,
            prompt=query,
            steps=int(state.steps),
            stop_reason=Stop(int(state.stop)).name.lower(),
            timings=timings,
            guard=options.guard,
        )

    def why_not_finite(self) -> LaJaxError:
        if self._damaged_weight:
            return CheckpointError(
                f"The model's logits are not finite, because {self._damaged_weight} holds NaN or "
                "infinity: download, convert or train the model again."
            )
        return LaJaxError(
            "The model's logits are not finite, though its weights are: "
            "check any hook or edit to the model, or try --precision exact."
        )

    @cached_property
    def _damaged_weight(self) -> str | None:
        weights = flatten_dict(self.params, sep="/")
        return next((path for path, weight in weights.items() if not is_finite(weight)), None)

    def prefix_ids(self, grid: tuple[int, int], template: Template) -> list[int]:
        return prefix_ids(self.tokenizer, self.config.vision.image_tokens(grid), template)

    def image_inputs(self, scene: Scene, query: Sequence[int] = ()) -> tuple[Any, ...]:
        """What `prefill_image` takes: the padded ids, the image's tokens, and where the ids end."""
        padded = len(prefix_ids(self.tokenizer, len(scene._image_tokens), scene.template))
        ids = np.array([*scene._token_ids, *query], np.int32)
        return buckets.padded(ids, padded + buckets.JOINED_QUERY), scene._image_tokens, len(ids)

    def _hooked(self, kept: Hooks, added: Hooks) -> "Engine":
        other = copy.copy(self)
        other.definition = self.definition.with_hooks(Hooks((*kept.pairs, *added.pairs)))
        other._maker = self._maker.after(self._hooked_names(added))
        other._adopted = weakref.WeakKeyDictionary()
        return other

    def _hooked_names(self, hooks: Hooks) -> list[str]:
        patterns = [pattern for pattern, _ in hooks.pairs]
        return names.matching(self.activation_names(), patterns) if hooks else []

    def _made_again(self, scene: Scene, template: Template) -> Scene:
        theirs, ours = scene._maker, self._maker
        if scene._has_given_tokens and ours.vision_hooks not in (None, theirs.vision_hooks):
            raise EditError(
                "The scene has image tokens of your own, so hooks on the vision tower or the "
                "projector would do nothing: encode the image with the hooked Locator first."
            )
        same_tower = (theirs.version, theirs.vision_hooks) == (ours.version, ours.vision_hooks)
        if same_tower or scene._has_given_tokens:
            began = time.perf_counter()
            return self._after_prefill(self._begin_prefill(scene, template), began)
        return self.encode(self.patches_of(scene.image, scene.path), template, self.devices[0])

    def _begin_prefill(self, scene: Scene, template: Template, query: Sequence[int] = ()) -> Scene:
        joins = len(query) - 1 <= buckets.JOINED_QUERY or self._reuses_starts
        joined = tuple(query[:-1][: buckets.JOINED_QUERY]) if joins else ()
        ids = tuple(self.prefix_ids(scene.grid, template))
        scene = replace(scene, template=template, _token_ids=ids, _query=joined, _maker=self._maker)
        device, opening = scene._image_tokens.device, None
        if self._reuses_starts:
            opening = self._openings.get((template, device)) or self._empty_opening(device)
        inputs = self.params_on(device), *self.image_inputs(scene, joined), opening
        cache, opening = programs.prefill_image(self.definition, *inputs)
        if opening:
            self._openings[template, device] = opening
        return replace(scene, _cache=cache)

    def _empty_opening(self, device: jax.Device) -> programs.Opening:
        shapes = jax.eval_shape(lambda: empty_cache(self.config.language, buckets.OPENING))
        zeros = jax.tree.map(lambda each: np.zeros(each.shape, each.dtype), shapes)
        return jax.device_put(programs.Opening(zeros, np.int32(0)), self.everywhere or device)

    def _after_prefill(self, scene: Scene, began: float) -> Scene:
        with self.showing("prefill", scene.grid):
            seconds = _seconds_for(scene._cache, began)
        return replace(scene, timings=scene.timings | {"prefill": seconds})

    @property
    def is_on_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    def showing(self, stage: str, grid: tuple[int, int]) -> AbstractContextManager[None]:
        return self.progress.during(stage, grid) if self.is_on_cpu else nullcontext()


def _warn_of_unread(params: Params, config: Config) -> None:
    if unread := flatten_dict(params, sep="/").keys() - {
        entry.path for entry in tensor_table(config)
    }:
        more = f" or {len(unread) - 1} more" if len(unread) > 1 else ""
        log.warning("The model never reads the parameter %s%s.", min(unread), more)


def _seconds_for(arrays: object, began: float) -> float:
    jax.block_until_ready(arrays)
    return time.perf_counter() - began
