"""Parameters as they were at one time. Users edit `Locator.params` in place."""

import weakref

import jax
import numpy as np

from la_jax.ops.weights import Params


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


def frozen_copy(params: Params, device: jax.Device) -> Params:
    """A tree on `device` that no later edit of `params` reaches. It shares the arrays there."""

    def place(leaf: object) -> jax.Array:
        if not isinstance(leaf, jax.Array):
            return jax.device_put(np.array(leaf), device)  # JAX may share a NumPy array's memory
        is_there = leaf.committed and leaf.devices() == {device}
        return leaf if is_there else jax.device_put(leaf, device)

    return jax.tree.map(place, params)
