"""Running a stage of the model that answered, and keeping its activations or attention weights.

A `Stage` is any function of the bound model. Nothing here knows how the model is put together.

No back end forms attention weights, and an edit may compute them in any way. But attention is
linear in the values, so the weights are its derivative with respect to them: `Measured`. The tower
has so many queries that the plain formula is used wherever it gives the same output: `Computed`.
"""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import struct
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Bool, Float, Int

from la_jax.config import Backend
from la_jax.errors import EditError
from la_jax.model.composite import LocateAnything
from la_jax.model.layers import DotProductAttention
from la_jax.ops import api as ops
from la_jax.ops import hook_points, reference
from la_jax.ops.masks import Mask, dense_mask, is_padding, per_token, span_mask
from la_jax.ops.weights import Params
from la_jax.runtime.definition import Interceptor, Program, program
from la_jax.runtime.engine import Engine
from la_jax.runtime.hooks.names import SCORES
from la_jax.runtime.scene import Scene

log = logging.getLogger(__name__)

Stage = Callable[..., Any]
Attend = Callable[[Array, Array, Array, Mask], Array]  # (queries, keys, values, mask)
Found = TypeVar("Found")

_ATTENTION = "attention_weights"  # a Flax collection
_INPUTS = inspect.signature(DotProductAttention.__call__)
_ROUNDING = {"native": 5e-3, "int8": 0.2}  # how far attention in integers may be from the formula


@program(static=["stage", "names"])
def activations(
    model: LocateAnything, params: Params, stage: Stage, names: Sequence[str] | None, *inputs: Any
) -> dict[str, Array]:
    """The outputs of the modules at these paths, and the values sown there. None is all."""
    state = _run(model, params, stage, inputs)
    found = {
        # A module that also gives back its cache gives its output first.
        "/".join(part for part in path if part != "__call__"): jax.tree.leaves(values[-1])[0]
        for path, values in flatten_dict(state["intermediates"]).items()
        if jax.tree.leaves(values[-1])
    }
    return found if names is None else {name: found[name] for name in names}


def _run(model: LocateAnything, params: Params, stage: Stage, inputs: Any) -> Mapping[str, Any]:
    """Everything is captured. XLA then drops whatever a program does not give back."""
    _, state = model.apply(
        {"params": params},
        method=lambda bound: stage(bound, *inputs),
        capture_intermediates=True,
        mutable=["intermediates", _ATTENTION],
    )
    if len(state["intermediates"].get("language", {}).get("__call__", ())) > 1:
        raise EditError(
            "This step runs the language model more than once, so explain cannot tell which run "
            "chose a token: use ask, or a mode whose step runs it once."
        )
    return state


@struct.dataclass
class Measured:
    """Holds for any weighted sum of the values. Each use costs a backward pass of it."""

    pull_back: Any
    holds: Bool[Array, ""]
    shape: tuple[int, ...] = struct.field(pytree_node=False)  # of the queries
    kv_heads: int = struct.field(pytree_node=False)

    @classmethod
    def during(
        cls, attend: Attend, q: Array, k: Array, v: Array, mask: Mask
    ) -> tuple[Array, "Measured"]:
        """The attention's result, and its weights."""
        if mask.ndim:  # padding gets a key, since the NaN of a softmax over none would spread
            mask = jnp.where(is_padding(mask, len(q))[:, None], span_mask(1), mask)

        def of_values(values: Array) -> Array:
            return attend(q, k, values.astype(v.dtype), mask).astype(jnp.float32)

        mixed, pull_back = jax.vjp(of_values, v.astype(jnp.float32))
        # If mixed = W v, then mixed · mixed = (Wᵀ mixed) · v.
        holds = _agree(jnp.vdot(pull_back(mixed)[0], v), jnp.vdot(mixed, mixed), 0.05)
        return mixed, cls(pull_back, holds, q.shape, k.shape[1])

    @property
    def tokens(self) -> int:
        return self.shape[0]

    def of(self, tokens: Int[Array, " chosen"]) -> Float[Array, "heads chosen slots"]:
        """A gradient of 1 in one query's channel c puts its weights in channel c of the values'.

        So one backward pass measures as many queries as a head has channels.
        """
        (_, heads, size), group = self.shape, self.shape[1] // self.kv_heads
        channel = jnp.arange(len(tokens))[:, None] * group + jnp.arange(heads) % group

        def from_channel(first: Array) -> Array:
            gradient = jnp.zeros(self.shape).at[tokens].add(jax.nn.one_hot(channel - first, size))
            return self.pull_back(gradient)[0]

        used = len(tokens) * group
        found = jax.lax.map(from_channel, jnp.arange(0, used, size))
        found = rearrange(found, "part slots kv size -> kv (part size) slots")[:, :used]
        return rearrange(found, "kv (chosen g) slots -> (kv g) chosen slots", g=group)


@struct.dataclass
class Computed:
    """The reference's formula. It is far cheaper for a few of many queries, but may not hold."""

    queries: Array
    keys: Array
    mask: Mask
    holds: Bool[Array, ""]
    backend: Backend = struct.field(pytree_node=False)

    @classmethod
    def during(
        cls, backend: Backend, attend: Attend, q: Array, k: Array, v: Array, mask: Mask
    ) -> tuple[Array, "Computed"]:
        """The attention's result, and weights that say whether they account for it."""
        mixed, unchecked = attend(q, k, v, mask), cls(q, k, mask, jnp.array(True), backend)
        some = jnp.linspace(0, len(q) - 1, 8).astype(jnp.int32)
        by_head = jnp.repeat(v, q.shape[1] // v.shape[1], axis=1)
        by_formula = reference.contract("hts,shd->thd", unchecked.of(some), by_head, jnp.float32)
        rerun = 1e-4 if ops.operand_type(backend) == jnp.float32 else 2e-2
        holds = _agree(mixed, ops.attention(q, k, v, mask, backend), rerun)
        holds &= _agree(mixed[some], by_formula, _ROUNDING.get(backend, rerun))
        return mixed, cls(q, k, mask, holds, backend)

    @property
    def tokens(self) -> int:
        return len(self.queries)

    def of(self, tokens: Int[Array, " chosen"]) -> Float[Array, "heads chosen slots"]:
        mask, dtype = per_token(self.mask, self.tokens)[tokens], ops.operand_type(self.backend)
        return reference.attention_weights(self.queries[tokens], self.keys, mask, dtype)


Weights = Measured | Computed


def _agree(a: Array, b: Array, bound: float) -> Bool[Array, ""]:
    return jnp.abs(a - b).max() <= bound * jnp.abs(b).max()


def _observer(during: Callable[..., tuple[Array, Weights]]) -> Interceptor:
    """It sows the weights of each call of `DotProductAttention`."""

    def observe(attend: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module: nn.Module = context.module
        if not (isinstance(module, DotProductAttention) and context.method_name == "__call__"):
            return attend(*args, **kwargs)
        if _is_inherited_call(module, context.orig_method.func):
            return attend(*args, **kwargs)  # through `super()`, in a call that is being observed
        q, k, v, mask, *gaps = _INPUTS.bind(module, *args, **kwargs).args[1:]
        mixed, weights = during(module, lambda *four: attend(*four, *gaps), q, k, v, mask)
        module.sow(_ATTENTION, "weights", weights)
        return mixed

    return observe


def _is_inherited_call(module: nn.Module, method: Any) -> bool:
    defining = [kind for kind in type(module).__mro__ if "__call__" in vars(kind)]
    return any(
        inspect.unwrap(vars(kind)["__call__"]) is inspect.unwrap(method) for kind in defining[1:]
    )


_measure = _observer(lambda _, *call: Measured.during(*call))
_compute = _observer(lambda module, *call: Computed.during(module.backend, *call))


def _sow_scores(attend: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """By the reference's formula, after any hook. A key that a token does not see has NaN."""
    module: nn.Module = context.module
    if isinstance(module, DotProductAttention) and context.method_name == "__call__":
        q, k, _, mask, *gaps = _INPUTS.bind(module, *args, **kwargs).args[1:]

        def sow(scores: Array) -> Array:
            if hooks := hook_points.listener.get():
                scores = hooks.scores(module.path, scores)
            scores = jnp.where(gaps[0], -jnp.inf, scores) if gaps else scores
            is_seen = dense_mask(mask, len(q), len(k))[:, None]
            module.sow("intermediates", SCORES, jnp.where(is_seen, scores, jnp.nan))
            return scores

        dtype = ops.operand_type(module.backend)
        reference.attention_weights(q, k, per_token(mask, len(q)), dtype, sow)
    return attend(*args, **kwargs)


scores = program(static=["stage", "names"], observer=_sow_scores)(activations.function)


def _by_layer(state: Mapping[str, Any]) -> dict[int, Weights]:
    found = {}
    for path, calls in flatten_dict(state.get(_ATTENTION, {})).items():
        if len(calls) > 1:
            log.warning(
                "%s runs %d times, and its maps show the last.", "/".join(path[:-1]), len(calls)
            )
        found[int(path[1].rpartition("_")[2])] = calls[-1]
    return found


@program(static=["stage", "tokens", "only"], observer=_measure)
def language_attention(
    model: LocateAnything,
    params: Params,
    stage: Stage,
    tokens: int | None,
    only: Sequence[int] | None,
    *inputs: Any,
) -> tuple[dict[int, Array], dict[int, Array], Array]:
    """For the stage's first few tokens or all: the weights of each layer or `only` some, whether
    they hold, and the last hidden states."""
    state = _run(model, params, stage, inputs)
    layers = {at: each for at, each in _by_layer(state).items() if only is None or at in only}
    weights = {at: each.of(jnp.arange(tokens or each.tokens)) for at, each in layers.items()}
    hidden, _ = state["intermediates"]["language"]["__call__"][0]
    return weights, {at: each.holds for at, each in layers.items()}, hidden


class Tower:
    """The vision tower and the projector that made a scene, ready to run again."""

    def __init__(self, engine: Engine, scene: Scene) -> None:
        self.config, self.definition = engine.config.vision, engine.definition
        self.image, self.grid = scene.image, scene.grid
        self.padded_patches = len(scene._image_tokens) * self.config.merge_size**2
        self._engine, self.params = engine, engine.params_on(scene._image_tokens.device)

    @cached_property
    def inputs(self) -> tuple[Any, ...]:
        patches = self._engine.patches_of(self.image, None)
        return patches.values, np.array(patches.grid)

    def attention(self, layers: Sequence[int]) -> dict[int, Weights | None]:
        """By the formula where that accounts for what a layer computed, and otherwise measured."""

        def run(program: Program, layers: Sequence[int]) -> dict[int, Any]:
            return program(self.definition, self.params, tuple(layers), *self.inputs)

        found = run(_computed_in_tower, layers)
        if edited := [layer for layer, weights in found.items() if not weights.holds]:
            found |= run(_measured_in_tower, edited)
            warn_unless_weighted_sums({at: found[at].holds for at in edited}, "vision tower")
        return dict(zip(layers, for_each_layer(found, layers, "vision tower"), strict=True))


def encode_image(model: LocateAnything, patches: Array, grid: Array) -> Array:
    return model.encode_image(patches, grid)


def _tower_attention(
    model: LocateAnything, params: Params, layers: Sequence[int], *inputs: Any
) -> dict[int, Weights]:
    found = _by_layer(_run(model, params, encode_image, inputs))
    return {at: weights for at, weights in found.items() if at in layers}


_computed_in_tower = program(static=["layers"], observer=_compute)(_tower_attention)
_measured_in_tower = program(static=["layers"], observer=_measure)(_tower_attention)


def for_each_layer(
    found: Mapping[int, Found], layers: Sequence[int], tower: str
) -> list[Found | None]:
    """None for a layer that an edit has skipped, or has given an attention of its own."""
    if not found:
        raise EditError(
            f"The {tower} never calls DotProductAttention, so its attention cannot be shown: "
            "put yours in a subclass of that, or intercept it."
        )
    if missing := [str(layer) for layer in layers if layer not in found]:
        log.warning(
            "The %s calls no DotProductAttention in layer %s, whose maps are left at zero.",
            tower,
            ", ".join(missing),
        )
    return [found.get(layer) for layer in layers]


def warn_unless_weighted_sums(holds: Mapping[int, Array], tower: str) -> None:
    if others := [str(layer) for layer, each in holds.items() if not each]:
        log.warning(
            "In layer %s of the %s, attention is no weighted sum of the values. "
            "Its maps show only its derivative, and may be zero or negative.",
            ", ".join(others),
            tower,
        )


def on_host(array: Any) -> np.ndarray:
    return np.asarray(array, np.float32)


def stack_weights(each: Sequence[np.ndarray]) -> np.ndarray:
    """Several positions' (layers, heads, keys), with zeros past the keys that each one saw."""
    most = max(x.shape[-1] for x in each)
    return np.stack([np.pad(x, [(0, 0), (0, 0), (0, most - x.shape[-1])]) for x in each])
