"""The code of a model, and the compiled programs that were traced from it.

A `jax.jit` at module level would keep its first trace for the whole process, edits included. Here
a program belongs to a `Definition`. Unedited models of one configuration share theirs. An edited
model has its own, which goes away with it.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache, partial, update_wrapper
from typing import Any

import flax.linen as nn
import jax

from la_jax import edits, shipped
from la_jax.errors import EditError
from la_jax.model.composite import LocateAnything
from la_jax.ops.devices import refuse_forked_child

log = logging.getLogger(__name__)

Interceptor = Callable[..., Any]  # as `flax.linen.intercept_methods` takes it


class Definition:
    """All that decides what a model computes, apart from its parameters."""

    def __init__(self, model: LocateAnything, interceptors: Sequence[Interceptor]) -> None:
        self.model, self.interceptors = model, tuple(interceptors)
        self._edits = self._read_edits()
        self.is_edited = bool(self._edits) or shipped.IS_EDITED
        self._jitted: dict[Program, Any] = {}
        self._tracing = threading.RLock()

    @staticmethod
    def of(model: LocateAnything, interceptors: Sequence[Interceptor] = ()) -> "Definition":
        """The model with its code as it is now."""
        if reloaded := edits.reloaded_modules():
            raise EditError(
                f"{reloaded[0]} was reloaded, which leaves parts of the old code in use: "
                "restart Python."
            )
        if type(model).__call__ is not edits.unpatched(LocateAnything, "__call__"):
            raise EditError(
                f"A Locator never calls {type(model).__name__}.__call__: "
                "change setup, encode_image, embed or prefill instead."
            )
        for name, module in edits.missed_by_patches():
            log.warning(
                "%s is patched, but %s has imported the original: patch it there.", name, module
            )
        definition = Definition(model, interceptors)
        return definition if definition.is_edited else _unedited(model)

    def is_current(self) -> bool:
        with self._tracing:
            return edits.are_same(self._edits, self._read_edits())

    def jitted(self, program: "Program") -> Any:
        if program not in self._jitted:
            traced = partial(self._trace, program)
            update_wrapper(traced, partial(program.function, self.model))  # for its signature
            traced.__name__ = program.function.__name__  # type: ignore[attr-defined]
            jitted = jax.jit(
                traced, static_argnames=program.static, donate_argnames=program.donated
            )
            self._jitted.setdefault(program, jitted)
        return self._jitted[program]

    def _trace(self, program: "Program", *arguments: Any) -> Any:
        with self._tracing, ExitStack() as stack:
            if not self.is_current():
                raise EditError(
                    "The model's code, or a value that it reads, has changed since this was asked "
                    "for: call the Locator again."
                )
            for interceptor in filter(None, (program.observer, *self.interceptors)):
                stack.enter_context(nn.intercept_methods(interceptor))
            try:
                return program.function(self.model, *arguments)
            finally:
                if self.is_edited:
                    self._edits = (
                        self._read_edits()
                    )  # a hook that records has changed its own state

    def _read_edits(self) -> list[Any]:
        subclass = [type(self.model)] if type(self.model) is not LocateAnything else []
        return edits.reachable(*subclass, *self.interceptors, *edits.patches())


@lru_cache(maxsize=64)
def _unedited(model: LocateAnything) -> Definition:
    return Definition(model, ())


@dataclass(frozen=True, eq=False)
class Program:
    """`function(model, *arguments)` compiled, and called as `program(definition, *arguments)`."""

    function: Callable[..., Any]
    static: tuple[str, ...]
    donated: tuple[str, ...]
    observer: Interceptor | None  # runs outside the definition's interceptors, to see their effect

    def __call__(self, definition: Definition, *arguments: Any) -> Any:
        refuse_forked_child()
        refuse_outer_interceptors()
        return definition.jitted(self)(*arguments)


def program(
    *, static: Sequence[str] = (), donated: Sequence[str] = (), observer: Interceptor | None = None
) -> Callable[[Callable[..., Any]], Program]:
    return lambda function: Program(function, tuple(static), tuple(donated), observer)


def refuse_outer_interceptors() -> None:
    """Scenes, lazy answers and explanations outlive a `with` block, and use other threads."""
    if edits.is_intercepted():
        raise EditError(
            "flax.linen.intercept_methods cannot reach a Locator's compiled programs: "
            "use locator.with_interceptor(function), or intercept LocateAnything.apply."
        )
