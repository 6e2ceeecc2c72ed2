"""The code of a model, and the compiled programs that were traced from it.

A `jax.jit` at module level would keep its first trace for the whole process, edits included. Here
a program belongs to a `Definition`. Unedited models of one configuration share theirs. An edited
model has its own, which goes away with it. Hooks are arguments, so a hooked model uses the programs
of the one that it was made from. An edit of the source files is simply the code, and no edit here.
"""

import copy
import inspect
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import flax.linen as nn
import jax

from la_jax import edits
from la_jax.decoding.state import Method
from la_jax.errors import EditError
from la_jax.model.composite import LocateAnything
from la_jax.ops import native
from la_jax.ops.devices import compute_capability, refuse_forked_child
from la_jax.ops.recomputing import recomputing_layers
from la_jax.runtime.exports import call_exported
from la_jax.runtime.hooks.sites import Run, Site, Visit, visiting
from la_jax.runtime.hooks.wiring import Hooks, Wiring, may_record, switched

log = logging.getLogger(__name__)

Interceptor = Callable[..., Any]  # as `flax.linen.intercept_methods` takes it


class Definition:
    """All that decides what a model computes, apart from its parameters."""

    def __init__(self, model: LocateAnything, interceptors: Sequence[Interceptor]) -> None:
        self.model, self.interceptors = model, tuple(interceptors)
        self._edits = self._read_edits()
        self.is_edited = bool(self._edits)
        self._jitted: dict[tuple[object, ...], Any] = {}
        self._tracing = threading.RLock()
        self.hooks = Hooks()
        self._unhooked: Definition | None = None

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

    @property
    def unhooked(self) -> "Definition":
        return self._unhooked or self

    def with_hooks(self, hooks: Hooks) -> "Definition":
        if not hooks:
            return self.unhooked
        hooked = copy.copy(self)
        hooked.hooks, hooked._unhooked = hooks, self.unhooked
        return hooked

    def is_current(self) -> bool:
        """Whether the code is as it was, apart from the hooks."""
        with self._tracing if self.is_edited else nullcontext():
            return edits.are_same(self.unhooked._edits, self._read_edits())

    def compile(self, program: "Program", *arguments: Any) -> None:
        """Ahead of a call with such arguments."""
        if not self.hooks:
            self._for_running(program, *arguments).lower(*arguments).compile()

    def run(self, program: "Program", *arguments: Any) -> Any:
        if not (wiring := self.wiring(program, *arguments)):
            return self._for_running(program, *arguments)(*arguments)
        try:
            result = self.jitted_with_hooks(program)(wiring, *arguments)
        except jax.errors.UnexpectedTracerError as error:
            raise EditError(
                "A hook reads a value from another pass of the model, which a Locator compiles "
                "apart: pass values on within one tower, or use la_jax.score(..., hooks=hooks)."
            ) from error
        if may_record(wiring):
            jax.effects_barrier()
            self.hooks.note_state()
        return result

    def wiring(self, program: "Program", *arguments: Any) -> Wiring:
        if not self.hooks:
            return {}
        sites = self.sites(program, *arguments)
        with self._tracing:
            return self.hooks.wiring(sites)

    def sites(self, program: "Program", *arguments: Any) -> tuple[Site, ...]:
        """The activations that a hook could change. It traces the program, and compiles nothing."""
        return self._jit(program, self.unhooked._survey).eval_shape(*arguments).sites

    def jitted(self, program: "Program") -> Any:
        """The program without any hooks."""
        return self._jit(program, self.unhooked._trace)

    def jitted_with_hooks(self, program: "Program") -> Any:
        """It takes a `wiring` before the program's own arguments."""
        return self._jit(program, self.unhooked._trace_with_hooks, leading=1)

    def _for_running(self, program: "Program", *arguments: Any) -> Any:
        """From the cache on disk, if nothing but the source decides the trace."""
        if self.is_edited or not program.result_like:
            return self.jitted(program)
        device, *others = jax.tree.leaves(arguments[0])[0].devices()
        static = [arguments[at] for at in program.static]
        steps = [each.mode.step for each in static if isinstance(each, Method)]
        if others or any(map(callable, steps)):
            return self.jitted(program)
        platform = "cuda" if compute_capability(device) else device.platform
        return self._jit(program, self.unhooked._trace_or_load, platform=platform)

    def _jit(
        self, program: "Program", trace: Callable[..., Any], leading: int = 0, **keywords: str
    ) -> Any:
        if (key := (program, trace.__name__, *keywords.values())) not in self._jitted:
            traced = partial(trace, program, **keywords)
            traced.__name__ = program.function.__name__  # type: ignore[attr-defined]
            static, donated = (
                [leading + at for at in places] for places in (program.static, program.donated)
            )
            jitted = jax.jit(traced, static_argnums=static, donate_argnums=donated)
            self._jitted.setdefault(key, jitted)
        return self._jitted[key]

    def _survey(self, program: "Program", *arguments: Any) -> "_Survey":
        found = []

        def note(site: Site, run: Run) -> jax.Array:
            found.append(site)
            return run(None)

        self._trace(program, *arguments, visit=note)
        return _Survey(tuple(dict.fromkeys(found)))

    def _trace_with_hooks(self, program: "Program", wiring: Wiring, *arguments: Any) -> Any:
        return self._trace(program, *arguments, visit=partial(switched, wiring))

    def _trace_or_load(self, program: "Program", *arguments: Any, platform: str) -> Any:
        config, static = self.model.config, {at: arguments[at] for at in program.static}
        traced = [None if at in static else each for at, each in enumerate(arguments)]

        def trace(*traced: Any) -> Any:
            return self._trace(program, *(static.get(at, each) for at, each in enumerate(traced)))

        self._refuse_if_changed()
        is_native = {config.language.backend, config.vision.backend} & native.BITS.keys()
        kernels = native.support().instruction_sets[:1] if is_native else ()
        details = program.function.__name__, config, config.tokens.nones, kernels, static
        leaves = call_exported(trace, traced, platform, details)
        assert program.result_like
        return jax.tree.unflatten(
            jax.tree.structure(program.result_like(config, *arguments)), leaves
        )

    def _trace(self, program: "Program", *arguments: Any, visit: Visit | None = None) -> Any:
        with self._tracing, ExitStack() as stack:
            self._refuse_if_changed()
            if program.result_like:
                stack.enter_context(recomputing_layers(False))
            if program.observer:
                stack.enter_context(nn.intercept_methods(program.observer))
            if visit:  # hooks change what the interceptors give
                stack.enter_context(visiting(self.model.config, visit))
            for interceptor in self.interceptors:
                stack.enter_context(nn.intercept_methods(interceptor))
            try:
                return program.function(self.model, *arguments)
            finally:
                if self.is_edited and edits.caller_waits.get():
                    self._edits = self._read_edits()
                self._refuse_if_changed()  # by another thread, meanwhile

    def _refuse_if_changed(self) -> None:
        if not self.is_current():
            raise EditError(
                "The model's code, or a value that it reads, has changed since this was asked "
                "for: call the Locator again, or use ask in place of submit."
            )

    def _read_edits(self) -> list[Any]:
        subclass = [type(self.model)] if type(self.model) is not LocateAnything else []
        return edits.reachable(*subclass, *self.interceptors, *edits.patches())


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Survey:
    """Being static, it is kept with the trace that made it."""

    sites: tuple[Site, ...]


@lru_cache(maxsize=64)
def _unedited(model: LocateAnything) -> Definition:
    return Definition(model, ())


@dataclass(frozen=True, eq=False)
class Program:
    """`function(model, *arguments)` compiled, and called as `program(definition, *arguments)`."""

    function: Callable[..., Any]
    static: tuple[int, ...]  # places among the arguments
    donated: tuple[int, ...]
    observer: Interceptor | None  # runs outside the definition's interceptors, to see their effect
    # From the configuration and the arguments, a tree like the result. With it, the program is kept
    # on disk. It must take the parameters first, and have no backward pass.
    result_like: Callable[..., Any] | None

    def __call__(self, definition: Definition, *arguments: Any) -> Any:
        refuse_forked_child()
        refuse_outer_interceptors()
        return definition.run(self, *arguments)


def program(
    *,
    static: Sequence[str] = (),
    donated: Sequence[str] = (),
    observer: Interceptor | None = None,
    result_like: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., Any]], Program]:
    def decorate(function: Callable[..., Any]) -> Program:
        place = list(inspect.signature(function).parameters)[1:].index
        places = (*map(place, static),), (*map(place, donated),)
        return Program(function, *places, observer, result_like)

    return decorate


def refuse_outer_interceptors() -> None:
    """Scenes, lazy answers and explanations outlive a `with` block, and use other threads."""
    if edits.is_intercepted():
        raise EditError(
            "flax.linen.intercept_methods cannot reach a Locator's compiled programs: "
            "use locator.with_interceptor(function), or intercept LocateAnything.apply."
        )
