"""Running a stage of the model that answered, and keeping some of what goes on inside it.

A `Stage` is any function of the bound model. Nothing here knows how the model is put together.
"""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array

from la_jax.errors import EditError
from la_jax.explain.weights import Computed, Measured, Weights
from la_jax.model.composite import LocateAnything
from la_jax.model.layers import DotProductAttention
from la_jax.ops.weights import Params
from la_jax.runtime.definition import Interceptor, program

log = logging.getLogger(__name__)

Stage = Callable[..., Any]
Found = TypeVar("Found")

_ATTENTION = "attention_weights"  # a Flax collection
_INPUTS = inspect.signature(DotProductAttention.__call__)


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
    return state


def _observer(during: Callable[..., tuple[Array, Weights]]) -> Interceptor:
    def observe(attend: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module: nn.Module = context.module
        if not (isinstance(module, DotProductAttention) and context.method_name == "__call__"):
            return attend(*args, **kwargs)
        mixed, weights = during(module, attend, *_INPUTS.bind(module, *args, **kwargs).args[1:])
        module.sow(_ATTENTION, "weights", weights)
        return mixed

    return observe


_measure = _observer(lambda _, *call: Measured.during(*call))
_compute = _observer(lambda module, *call: Computed.during(module.backend, *call))


def _by_layer(state: Mapping[str, Any]) -> dict[int, Weights]:
    sown = flatten_dict(state.get(_ATTENTION, {}))
    # A subclass that calls `super()` is seen twice, and its own call ends last.
    return {int(path[1].rpartition("_")[2]): calls[-1] for path, calls in sown.items()}


@program(static=["stage", "tokens"], observer=_measure)
def language_attention(
    model: LocateAnything, params: Params, stage: Stage, tokens: int | None, *inputs: Any
) -> tuple[dict[int, Array], Array]:
    """Each layer's weights for the stage's first few tokens, or all; and the last hidden states."""
    state = _run(model, params, stage, inputs)
    weights = {
        at: each.of(jnp.arange(tokens or each.tokens)) for at, each in _by_layer(state).items()
    }
    return weights, state["intermediates"]["language"]["__call__"][-1][0]


def _vision_attention(
    model: LocateAnything, params: Params, stage: Stage, layers: Sequence[int], *inputs: Any
) -> dict[int, Weights]:
    found = _by_layer(_run(model, params, stage, inputs))
    return {at: weights for at, weights in found.items() if at in layers}


computed_vision_attention = program(static=["stage", "layers"], observer=_compute)(
    _vision_attention
)
measured_vision_attention = program(static=["stage", "layers"], observer=_measure)(
    _vision_attention
)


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


def on_host(array: Any) -> np.ndarray:
    return np.asarray(array, np.float32)
