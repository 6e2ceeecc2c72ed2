"""Activation patching and attention knockout, for each layer and each region.

Hooks look their tokens up in tables, which have an entry for each position twice: read causally,
and as an input of a block. One probe's tables have one shape, so a sweep compiles once.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from la_jax.analysis.probe import Probe, progress
from la_jax.config import check_choice, check_count
from la_jax.decoding.forcing import takes_blocks
from la_jax.errors import OptionError
from la_jax.explain.figures import PERCENT, RULE, Figure, legend, line_style, sheet, tidy
from la_jax.explain.indices import checked_layers
from la_jax.locator import Locator
from la_jax.modes import MODES
from la_jax.processing.chat import query_ids
from la_jax.processing.images import ImageLike
from la_jax.prompts import Prompt
from la_jax.runtime.hooks.names import WEIGHTS, matching
from la_jax.runtime.hooks.sites import At, Tokens
from la_jax.runtime.hooks.wiring import Hook
from la_jax.runtime.requests import AnswerLike
from la_jax.runtime.scene import Scene

Region = Bool[np.ndarray, "2 positions"]

_CAUSAL, _IN_BLOCK = 0, 1
_TEXT = ("prompt", "answer", "box")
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

    def plot(self) -> Figure:
        figure = sheet(7, 3)
        axes = figure.add_subplot()
        for number, effect in enumerate(self.effect.T):
            axes.plot(self.layers, effect, **line_style(number))
        legend(axes, self.regions, loc="center left", bbox_to_anchor=(1, 0.5))
        axes.axhline(0, color=RULE, linewidth=0.8, zorder=0)
        # The scale never shrinks to fit, which would make noise look like an effect.
        axes.update_datalim([(self.layers[0], -1 if self.goal is None else 1)])
        axes.autoscale_view()
        if self.goal is None:
            axes.set(ylabel="change in the box's log-probability")
        else:
            axes.set(ylabel="share of the box restored")
            axes.yaxis.set_major_formatter(PERCENT)
        axes.set(xlabel="layer")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        tidy(axes, self.title, 80)
        return figure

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
    other, parts = probe.encode_alike(into), _regions_of(probe, regions)
    goal, baseline = probe.measure(), probe.measure(scene=other)
    if abs((goal - baseline).sum()) < _LEAST_GAP:
        raise OptionError(
            "The box is as likely in both images, so there is nothing to restore: "
            "patch into an image in which the object has moved or gone."
        )
    stored = _activation_tables(probe, name, layers)

    def run(layer: int, region: Region) -> np.ndarray:
        hooks = {name.replace("*", str(layer)): _patch(stored[layer], region)}
        return probe.measure(locator.with_hooks(hooks), other)

    found = _sweep("Patching", run, layers, parts)
    return Sweep(f"{probe.box.label}: patching {name}", layers, list(parts), found, baseline, goal)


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
    parts = _regions_of(probe, regions)
    readers = [readers] if isinstance(readers, str) else [*readers]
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
    title = f"{probe.box.label}: attention from {', '.join(readers)} cut"
    title += f" in up to {window} layers" * (window > 1) + ", not renormalised" * (not renormalise)
    return Sweep(title, layers, list(parts), found, probe.measure())


def _patch(stored: np.ndarray, region: Region) -> Hook:
    def patch(x: Array, at: At) -> Array:
        is_patched = jnp.expand_dims(_look_up(region, at), range(1, x.ndim))
        return jnp.where(is_patched, _look_up(stored, at), x)

    return patch


def _cut(readers: Region, keys: Region, renormalise: bool) -> Hook:
    def cut(weights: Array, at: At) -> Array:
        assert at.keys is not None
        kept = jnp.where(_look_up(readers, at)[:, None, None] & _look_up(keys, at.keys), 0, weights)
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


def _regions_of(probe: Probe, boxes: Mapping[str, ArrayLike] | None) -> dict[str, Region]:
    """Parts of the image, then the prompt after it, the answer before the box, and the box."""
    first = len(probe.scene._token_ids) + len(query_ids(probe.locator.tokenizer, probe.prompt))
    image = np.flatnonzero(np.array(probe.scene._token_ids) == probe.locator.config.tokens.image)
    if boxes is None:
        inside = image[probe.scene.cells_in(probe.box.place)]
        positions = {"object": inside, "background": np.setdiff1d(image, inside)}
    elif not isinstance(boxes, Mapping) or boxes.keys() & _TEXT:
        raise OptionError(
            f"These are no regions: give {{name: box}}, with names other than {', '.join(_TEXT)}."
        )
    else:
        positions = {str(name): image[probe.scene.cells_in(box)] for name, box in boxes.items()}
    edges = image[-1] + 1, first, first + probe.box.start, first + len(probe.answer)
    positions |= dict(zip(_TEXT, map(np.arange, edges, edges[1:]), strict=False))

    regions = {name: np.zeros((2, edges[-1]), bool) for name in positions}
    for name, region in regions.items():
        region[_CAUSAL, positions[name]] = True
    regions["box"][_IN_BLOCK, edges[2] - 1 : -1] = True  # a block starts on the token before it
    return regions


def _activation_tables(
    probe: Probe, pattern: str, layers: list[int]
) -> dict[int, Float[np.ndarray, "2 positions ..."]]:
    """Every layer is read, so that another choice of layers needs no other program."""
    causal = probe.explain(mode="slow")
    prompt, answers = causal.activations(pattern), [causal.activations(pattern, answer=True)]
    if takes_blocks(MODES[probe.options["mode"]]):
        answers.append(probe.explain(mode="fast").activations(pattern, answer=True))
    tables = {}
    for layer in layers:
        (name,) = matching(list(prompt), [pattern.replace("*", str(layer))])
        first, *shape = prompt[name].shape
        table = np.zeros((2, first + len(probe.answer), *shape), np.float32)
        table[_CAUSAL, :first] = prompt[name]
        # A token is chosen at the position before its own.
        table[: len(answers), first - 1 : -1] = [each[name] for each in answers]
        tables[layer] = table
    return tables


def _look_up(table: np.ndarray, tokens: Tokens) -> Array:
    kind = tokens.is_block.astype(int)
    return jnp.asarray(table).at[kind, tokens.positions].get(mode="fill", fill_value=0)
