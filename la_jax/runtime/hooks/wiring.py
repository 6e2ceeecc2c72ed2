"""From users' hooks to the arguments by which a compiled program runs them.

Wherever a hook changes one layer's activation, every layer gets a switch between that change and
none. Which way each switch goes is an argument too, so a sweep over the layers compiles once.
Hooks that pass values to each other cannot be traced apart, and are traced into the program.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters.partial_eval import DynamicJaxprTracer
from jaxtyping import Array

from la_jax import edits
from la_jax.config import Config, Options
from la_jax.errors import EditError
from la_jax.runtime.hooks import names
from la_jax.runtime.hooks.forms import Form, depends_on_layout, split
from la_jax.runtime.hooks.sites import At, Change, More, Run, Site, Tokens, visiting

Hook = Callable[[Array, At], Any]
Traced = tuple[Form, list[Array]] | None  # with its values; None changes nothing

_MOST_SHARED_FORMS = 3  # with more, each layer compiles only its own


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Switch:
    choice: Array  # 0 for no change, or else 1 + an index into `forms`
    values: tuple[list[Array], ...]  # for each form
    forms: tuple[Form, ...] = field(metadata={"static": True})


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Linked:
    """Hooks that are traced into a program, which is so compiled for them alone."""

    hooks: "Hooks"


Wiring = dict[Site, Switch] | Linked


def switched(wiring: Wiring, site: Site, run: Run) -> Array:
    """Inside a program: what the model goes on with at this site."""
    if isinstance(wiring, Linked):
        return run(wiring.hooks.change_at(site))
    if (switch := wiring.get(site)) is None:
        return run(None)
    changes = [None, *map(partial, switch.forms, switch.values)]
    return lax.switch(switch.choice, [partial(run, change) for change in changes])


def may_record(wiring: Wiring) -> bool:
    """Whether running it can change what the hooks read."""
    return isinstance(wiring, Linked) or any(
        form.jaxpr.effects for switch in wiring.values() for form in switch.forms
    )


@contextmanager
def hooked(config: Config, given: Mapping[str, Hook] | None, options: Options) -> Iterator[None]:
    """For the functional core: whatever is traced inside has these hooks, and the processor."""
    if not (hooks := Hooks([*checked_hooks(given or {}), *processor_hook(options).items()])):
        yield
        return
    met: dict[str, None] = {}
    tried = set()

    def visit(site: Site, run: Run) -> Array:
        met[site.name], change = None, hooks.change_at(site)
        functions = hooks.functions_at(site)
        if not change or (kind := (*map(id, functions), site.shape[1:2])) in tried:
            return run(change)
        tried.add(kind)
        before, x = edits.reachable(*functions), run(change)
        if edits.are_same(before, edits.reachable(*functions)):  # else it would keep trial values
            hooks.refuse_if_it_depends_on_layout(site)
        return x

    with visiting(config, visit):
        yield
    names.matching(list(met), dict(hooks.pairs))


def processor_hook(options: Options) -> dict[str, Hook]:
    processor = options.logits_processor
    return {names.LOGITS: partial(_for_each_row, processor)} if processor else {}


def _for_each_row(processor: Callable[..., Array], logits: Array, at: At) -> Array:
    return jax.vmap(processor)(logits, at.answers, at.places)


class _PassesValuesError(Exception):
    """A hook read what another had left for it."""


class Hooks:
    """Patterns with their functions, as they are now. Several for one name run in order."""

    def __init__(self, pairs: Iterable[tuple[str, Hook]] = ()) -> None:
        self.pairs = tuple(pairs)
        self._wirings: dict[tuple[Site, ...], Wiring] = {}
        self._latest: dict[str, tuple[Site, Traced]] = {}  # by the activation's name
        self._state = self._read_state()

    def __bool__(self) -> bool:
        return bool(self.pairs)

    def note_state(self) -> None:
        """Accept what the functions read now, since one that records changes that itself."""
        if edits.caller_waits.get():
            self._state = self._read_state()

    def _read_state(self) -> list[Any]:
        return edits.reachable(*(function for _, function in self.pairs))

    def is_current(self) -> bool:
        """Whether they would do what they did. Only tracing them again shows all that they read."""
        if not self._reads_the_same():
            return False
        try:
            return all(
                _is_same(self._traced(site), then) for site, then in [*self._latest.values()]
            )
        except _PassesValuesError:
            return False
        finally:
            self.note_state()

    def _reads_the_same(self) -> bool:
        return edits.are_same(self._state, self._read_state())

    def refuse_if_changed(self) -> None:
        if not self._reads_the_same():
            raise EditError(
                "A value that a hook reads has changed since this was asked for: "
                "call the Locator again, or use ask in place of submit."
            )

    def wiring(self, sites: tuple[Site, ...]) -> Wiring:
        if sites not in self._wirings:
            self.refuse_if_changed()
            try:
                self._wirings[sites] = self._wired(sites)
            except _PassesValuesError:
                self._wirings[sites] = Linked(self)
            finally:
                self.note_state()
        return self._wirings[sites]

    def functions_at(self, site: Site) -> list[Hook]:
        return [function for pattern, function in self.pairs if names.matches(site.name, pattern)]

    def change_at(self, site: Site) -> Change | None:
        def change(x: Array, tokens: Tokens, more: More) -> Array:
            at = At(**vars(tokens), name=site.name, layer=names.layer_of(site.name), **more)
            for function in functions:
                x = _checked(function, x, at)
            return x

        return change if (functions := self.functions_at(site)) else None

    def refuse_if_it_depends_on_layout(self, site: Site) -> None:
        if depends_on_layout(self.change_at(site), site):  # type: ignore[arg-type]
            raise EditError(
                f"The hook on {site.name} picks or mixes tokens by their place in x, which has "
                "padding and holds only a part of the sequence: choose them with `at`, as in "
                "jnp.where((at.positions == 7)[:, None], new, x)."
            )

    def _wired(self, sites: Sequence[Site]) -> Wiring:
        traced = {site: self._traced(site) for site in sites if self.functions_at(site)}
        alike = defaultdict(list)
        for site in sites:
            alike[site._replace(name=names.in_every_layer(site.name))].append(site)
        wiring = dict(each for group in alike.values() for each in self._switches(group, traced))
        self._latest |= {site.name: (site, found) for site, found in traced.items()}
        return wiring

    def _switches(
        self, sites: Sequence[Site], traced: Mapping[Site, Traced]
    ) -> Iterable[tuple[Site, Switch]]:
        own = {site: found for site in sites if (found := traced.get(site))}
        for site in {form: site for site, (form, _) in own.items()}.values():
            self.refuse_if_it_depends_on_layout(site)
        shared = dict(own.values())  # a layer that does not choose a form may have any values
        for site in sites:
            chosen = dict([own[site]] if site in own else [])
            if forms := (shared if len(shared) <= _MOST_SHARED_FORMS else {}) | chosen:
                choice = 1 + list(forms).index(own[site][0]) if chosen else 0
                yield site, Switch(_placed(np.int32(choice)), (*forms.values(),), (*forms,))

    def _traced(self, site: Site) -> Traced:
        change, inputs = self.change_at(site), site.abstract_inputs(site.shape[0])
        assert change
        try:
            found = split(change, *inputs)
        except jax.errors.UnexpectedTracerError as error:
            raise _PassesValuesError from error
        return found and (found[0], list(map(_placed, found[1])))


def checked_hooks(hooks: Mapping[str, Hook]) -> list[tuple[str, Hook]]:
    if not isinstance(hooks, Mapping) or not all(map(callable, hooks.values())):
        raise EditError("These are no hooks: give {name: function}, with each function(x, at).")
    return list(hooks.items())


def _is_same(one: Traced, other: Traced) -> bool:
    if one is None or other is None:
        return one is other
    # A callback is a new object in each trace, so those are compared by their text.
    texts = (re.sub(r"0x\w+", "", str(form.jaxpr)) for form, _ in (one, other))
    pairs = zip(one[1], other[1], strict=True)
    return (one[0] == other[0] or len(set(texts)) == 1) and all(
        a is b or _bytes(a) == _bytes(b) for a, b in pairs
    )


def _bytes(value: Array) -> bytes:
    is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value).tobytes()


def _checked(function: Hook, x: Array, at: At) -> Array:
    try:
        new = function(x, at)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise EditError(
            f"The hook on {at.name} treats x or an array of `at` as known, but JAX traces them: "
            "use jnp.where in place of if, and jnp.asarray on a NumPy array that they index."
        ) from error
    if new is None:
        raise EditError(f"The hook on {at.name} returns nothing: return the activation to use.")
    if jnp.shape(new) != x.shape:
        raise EditError(
            f"The hook on {at.name} returns the shape {jnp.shape(new)}, and the activation has "
            f"{x.shape}: return that shape. Its first axis varies, as `at.positions` does."
        )
    return new if new is x else jnp.asarray(new).astype(x.dtype)


def _placed(value: Any) -> Array:
    """On the default device but free to move, so that it can follow the parameters."""
    if isinstance(value, jax.core.Tracer):
        if isinstance(value, DynamicJaxprTracer):
            raise _PassesValuesError
        raise EditError(
            "JAX cannot transform a Locator: to differentiate through a hook, "
            "use la_jax.score(..., hooks=hooks)."
        )
    is_free = isinstance(value, jax.Array) and not value.committed
    return value if is_free else jax.device_put(np.array(value))
