"""Where hooks reach what no module gives back. Without hooks, these change nothing.

A module's output needs no mark: `runtime/hooks` finds it through Flax.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from la_jax.ops.masks import Gaps, Mask


class Predicting(NamedTuple):
    """What each row of logits is for."""

    token_ids: Int[Array, " slots"]  # the whole sequence
    prompt_length: ArrayLike
    known: Int[Array, " tokens"]  # how many of those the row has seen
    in_block: Int[Array, " tokens"]  # its index in its block, or -1

    @property
    def places(self) -> Int[Array, " tokens"]:
        """In the answer, of the tokens that are predicted."""
        return self.known - self.prompt_length + self.in_block.clip(0)


class Listener(Protocol):
    def value(self, path: tuple[str, ...], x: Array) -> Array: ...
    def scores(self, path: tuple[str, ...], x: Array) -> Array: ...
    def logits(self, x: Array, rows: Predicting) -> Array: ...
    def attention(
        self,
        attend: Callable[[], Array],
        q: Array,
        k: Array,
        v: Array,
        mask: Mask,
        gaps: Gaps | None,
        dtype: Any,
    ) -> Array: ...


listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
sequence: ContextVar[tuple[Array, ArrayLike] | None] = ContextVar("sequence", default=None)


def named(module: nn.Module, name: str, x: Array) -> Array:
    """`x`, or what a hook makes of it. It is sown too, so that it can be read by that name."""
    if hooks := listener.get():
        x = hooks.value((*module.path, name), x)
    module.sow("intermediates", name, x)
    return x


def processed(logits: Array, rows: Predicting) -> Array:
    """`logits`, or what hooks and a logits processor make of them."""
    return hooks.logits(logits, rows) if (hooks := listener.get()) else logits


@contextmanager
def reading(token_ids: Int[Array, " slots"], prompt_length: ArrayLike) -> Iterator[None]:
    """Tell hooks the whole sequence, of which the language model is fed only a part."""
    with holding(sequence, (token_ids, prompt_length)):
        yield


@contextmanager
def holding(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
