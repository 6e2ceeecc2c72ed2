"""Calling a layer so that a backward pass computes it again, rather than keep its activations."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import flax.linen as nn
import jax
from flax.core.scope import is_filter_empty
from jax.core import Tracer

from la_jax import edits
from la_jax.ops.derivatives import recomputed
from la_jax.ops.hook_points import holding

_recomputing: ContextVar[bool | None] = ContextVar("recomputing", default=None)


def call_layer(layer: nn.Module, *inputs: Any) -> Any:
    """`layer(*inputs)`."""
    if (wanted := _recomputing.get()) is None:
        is_traced = any(isinstance(x, Tracer) for x in jax.tree.leaves((inputs, layer.variables)))
        wanted = is_traced and _has_no_side_door(layer)
    return recomputed(lambda: layer(*inputs)) if wanted else layer(*inputs)


@contextmanager
def recomputing_layers(wanted: bool = True) -> Iterator[None]:
    """Recompute every layer, edited ones too, or none. Without a backward pass, none is quicker."""
    with holding(_recomputing, wanted):
        yield


def _has_no_side_door(layer: nn.Module) -> bool:
    """No value may leave a recomputed layer but by its result."""
    scope = layer.scope
    return (
        scope is not None
        and is_filter_empty(scope.mutable)  # no init, sow or capture_intermediates
        and scope.root.variables().keys() == {"params"}  # no perturb
        and not scope.rngs
        and type(layer).__module__.startswith("la_jax.model.")  # no subclass
        and not jax.config.values["jax_disable_jit"]
        and not edits.is_intercepted()
        and not edits.patches()
    )
