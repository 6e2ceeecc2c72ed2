"""Running a stack of like layers cheaply, wherever that cannot change what they compute.

`nn.scan` would need the layers' weights stacked, which copies a mapped file and fails when their
formats differ. Instead, like layers share one trace. That trace belongs to no one layer, so
anything that could tell the layers apart, or look inside one, gets a plain Flax call.
"""

from functools import cache
from types import FunctionType
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.core.scope import is_filter_empty

from la_jax import edits
from la_jax.ops.derivatives import recomputed

_PLACE_IN_THE_MODEL = {"name", "path", "parent", "scope"}  # attributes of a Flax module


def call_layer(layer: nn.Module, *inputs: Any) -> Any:
    """`layer(*inputs)`. A layer that shares its trace is also recomputed in a backward pass."""
    if not may_share_trace(layer, inputs):
        return layer(*inputs)
    with jax.named_scope(str(layer.name)):
        return _shared(layer.clone(parent=None, name=None), layer.variables, *inputs)


def may_share_trace(layer: nn.Module, inputs: Any) -> bool:
    scope = layer.scope
    return (
        scope is not None
        and is_filter_empty(scope.mutable)  # no init, sow or capture_intermediates
        and scope.root.variables().keys() == {"params"}  # no perturb
        and not scope.rngs
        and not jax.config.values["jax_disable_jit"]
        and not edits.is_intercepted()
        and not edits.patches()
        and all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(inputs))
        and _is_the_same_everywhere(type(layer))  # type: ignore[arg-type]
    )


@cache
def _is_the_same_everywhere(kind: type) -> bool:
    """Whether the class is ours, and neither it nor its parts ask where in the model they are."""
    return kind.__module__.startswith("la_jax.") and not any(
        _PLACE_IN_THE_MODEL.intersection(edits.names_in(function.__code__))
        for function in edits.functions_in(edits.reachable(kind))
        if _is_given_modules(function)
    )


def _is_given_modules(function: FunctionType) -> bool:
    """The methods that `dataclass` generates only store a module's name, and `ops` gets arrays."""
    generated = function.__code__.co_filename.startswith("<")
    return not (generated or function.__globals__["__name__"].startswith("la_jax.ops."))


@jax.jit(static_argnums=0)
def _shared(layer: nn.Module, variables: Any, *inputs: Any) -> Any:
    return recomputed(layer.apply, variables, *inputs)
