"""Activation patching and attention knockout, for each layer and each region."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from la_jax.analysis.probe import Probe
from la_jax.analysis.regions import Region, activation_tables, look_up, regions_of
from la_jax.analysis.showing import plots, progress
from la_jax.config import check_choice, check_count
from la_jax.errors import OptionError
from la_jax.explain.indices import checked_layers
from la_jax.locator import Locator
from la_jax.processing.images import ImageLike
from la_jax.prompts import Prompt
from la_jax.runtime.hooks.at import At
from la_jax.runtime.hooks.names import WEIGHTS
from la_jax.runtime.hooks.wiring import Hook
from la_jax.runtime.scene import Scene
from la_jax.runtime.scoring import AnswerLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEAST_GAP = 0.1  # in log-probability; shares of less would be mostly rounding


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    title: str
    layers: list[int]
    regions: list[str]
    log_probabilities: Float[np.ndarray, "layers regions coordinates"]
    baseline: Float[np.ndarray, " coordinates"]  # with no intervention
    goal: Float[np.ndarray, " coordinates"] | None = None  # on the image that patches come from

    @property
    def effect(self) -> Float[np.ndarray, "layers regions"]:
        """The change in the box's log-probability, as a share of the way to any `goal`."""
        change = (self.log_probabilities - self.baseline).sum(axis=-1)
        return change if self.goal is None else change / (self.goal - self.baseline).sum()

    def plot(self) -> "Figure":
        return plots().sweep(self)

    def __repr__(self) -> str:
        return f"<Sweep of {len(self.layers)} layers over {', '.join(self.regions)}>"


def patch_activations(
    locator: Locator,
    image: ImageLike | Scene,
    prompt: Prompt,
    *,
    into: ImageLike | Scene,
    name: str = "language/layer_*",
    layers: Iterable[int] | None = None,
    regions: Mapping[str, ArrayLike] | None = None,
    answer: AnswerLike | None = None,
    index: int = 0,
    **options: Any,
) -> Sweep:
    """Copy one layer's activations in one region from `image` into a run on another image, and
    see how much of `image`'s box comes back."""
    layers = checked_layers(layers, locator.config.language.layers)
    if not re.fullmatch(r"language/layer_\*(/\w+)*", str(name)) or name.endswith(WEIGHTS):
        raise OptionError(
            f"name is {name!r}: use language/layer_* or one part of it, such as "
            "language/layer_*/mlp, other than the attention weights."
        )
    probe = Probe.of(locator, image, prompt, answer, index, options)
    other, parts = probe.encode_alike(into), regions_of(probe, regions)
    goal, baseline = probe.measure(), probe.measure(scene=other)
    if abs((goal - baseline).sum()) < _LEAST_GAP:
        raise OptionError(
            "The box is as likely in both images, so there is nothing to restore: "
            "patch into an image in which the object has moved or gone."
        )
    stored = activation_tables(probe, name, layers)

    def run(layer: int, region: Region) -> np.ndarray:
        hooks = {name.replace("*", str(layer)): _patch(stored[layer], region)}
        return probe.measure(locator.with_hooks(hooks), other)

    found = _sweep("Patching", run, layers, parts)
    return Sweep(f"{probe.label}: patching {name}", layers, list(parts), found, baseline, goal)


def knock_out_attention(
    locator: Locator,
    image: ImageLike | Scene,
    prompt: Prompt,
    *,
    readers: str | Iterable[str] = "box",
    window: int = 1,
    renormalise: bool = True,
    layers: Iterable[int] | None = None,
    regions: Mapping[str, ArrayLike] | None = None,
    answer: AnswerLike | None = None,
    index: int = 0,
    **options: Any,
) -> Sweep:
    """Keep the regions named in `readers` from attending to one region, in `window` layers from
    each layer on, and see how much less likely the box gets.

    The attention that is cut goes to the other keys or, without `renormalise`, nowhere.
    """
    check_count("window", window)
    layers = checked_layers(layers, locator.config.language.layers)
    probe = Probe.of(locator, image, prompt, answer, index, options)
    parts, readers = (
        regions_of(probe, regions),
        [readers] if isinstance(readers, str) else [*readers],
    )
    for reader in readers or [""]:
        check_choice("readers", reader, tuple(parts))
    reading = np.any([parts[reader] for reader in readers], axis=0)
    del parts["box"]  # nothing else can see it

    def run(layer: int, region: Region) -> np.ndarray:
        cut = range(locator.config.language.layers)[layer : layer + window]
        sites = [f"language/layer_{each}/attention/heads/{WEIGHTS}" for each in cut]
        hooks = dict.fromkeys(sites, _cut(reading, region, renormalise))
        return probe.measure(locator.with_hooks(hooks))

    found = _sweep("Knockout", run, layers, parts)
    title = f"{probe.label}: attention from {', '.join(readers)} cut"
    title += f" in up to {window} layers" * (window > 1) + ", not renormalised" * (not renormalise)
    return Sweep(title, layers, list(parts), found, probe.measure())


def _patch(stored: np.ndarray, region: Region) -> Hook:
    def patch(x: Array, at: At) -> Array:
        is_patched = jnp.expand_dims(look_up(region, at), range(1, x.ndim))
        return jnp.where(is_patched, look_up(stored, at), x)

    return patch


def _cut(readers: Region, keys: Region, renormalise: bool) -> Hook:
    def cut(weights: Array, at: At) -> Array:
        assert at.keys is not None
        kept = jnp.where(look_up(readers, at)[:, None, None] & look_up(keys, at.keys), 0, weights)
        # As masking before the softmax would, but keeping any sum that an earlier hook has set.
        before, after = (each.sum(axis=-1, keepdims=True) for each in (weights, kept))
        return jnp.where(renormalise, kept / jnp.where(after == 0, 1, after) * before, kept)

    return cut


def _sweep(
    title: str,
    run: Callable[[int, Region], np.ndarray],
    layers: list[int],
    regions: Mapping[str, Region],
) -> Float[np.ndarray, "layers regions coordinates"]:
    found = [run(*each) for each in progress(list(product(layers, regions.values())), title)]
    return np.reshape(found, (len(layers), len(regions), -1))
