"""From users' hooks to the arguments by which a compiled program runs them.

A traced hook is split into its form (the operations) and its values (every number in them), so
`x.at[:, 3].set(0)` and `x.at[:, 5].set(1)` have one form. A program is compiled for a form, and
takes the values as arguments.

Wherever a hook changes one layer's activation, every layer gets a switch between that change and
none. Which way each switch goes is an argument too, so a sweep over the layers compiles once.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var
from jaxtyping import Array

from la_jax import edits
from la_jax.errors import EditError
from la_jax.runtime.hooks import names
from la_jax.runtime.hooks.sites import At, Run, Site, Tokens, abstract_tokens


@dataclass(frozen=True)
class Form:
    """Equal forms compute the same from the same values."""

    operations: tuple[Any, ...]
    jaxpr: Jaxpr = field(compare=False)

    def __call__(self, values: Sequence[Array], *inputs: Any) -> Array:
        return jax.core.eval_jaxpr(self.jaxpr, values, *jax.tree.leaves(inputs))[0]


def split(function: Callable[..., Array], *inputs: Any) -> tuple[Form, list[Any]] | None:
    """None for a function that only gives back its first input."""
    traced = jax.make_jaxpr(function)(*inputs)
    if traced.jaxpr.outvars[0] is traced.jaxpr.invars[0] and not traced.effects:
        return None
    if any(map(_is_plain_slice, traced.eqns)):
        traced = jax.make_jaxpr(lambda *each: _with_dynamic_slices(traced, each))(*inputs)

    variables, values = list(traced.jaxpr.constvars), list(traced.consts)

    def as_variable(atom: Any) -> Var:
        if not isinstance(atom, Var):
            values.append(np.asarray(atom.val, atom.aval.dtype))
            variables.append(atom := Var(atom.aval))
        return atom

    equations = [each.replace(invars=list(map(as_variable, each.invars))) for each in traced.eqns]
    outputs = list(map(as_variable, traced.jaxpr.outvars))
    jaxpr = traced.jaxpr.replace(constvars=variables, eqns=equations, outvars=outputs)
    return Form(_operations(jaxpr), jaxpr), values


def _operations(jaxpr: Jaxpr) -> tuple[Any, ...]:
    """An inner function counts by its identity. At worst, that costs a compilation."""
    results = (variable for each in jaxpr.eqns for variable in each.outvars)
    variables = [*jaxpr.constvars, *jaxpr.invars, *results]
    number: Any = {variable: at for at, variable in enumerate(variables)}.get
    steps = (
        (each.primitive, tuple(each.params.items()), tuple(map(number, each.invars)))
        for each in jaxpr.eqns
    )
    return tuple(each.aval for each in variables), *steps, tuple(map(number, jaxpr.outvars))


def _is_plain_slice(equation: Any) -> bool:
    return equation.primitive is lax.slice_p and set(equation.params["strides"] or ()) <= {1}


def _with_dynamic_slices(traced: ClosedJaxpr, inputs: Any) -> Array:
    """`x[:, 3]` has its 3 built into the operation. As a dynamic slice, the 3 is a value."""
    jaxpr = traced.jaxpr
    given = [*traced.consts, *jax.tree.leaves(inputs)]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for each in jaxpr.eqns:
        if _is_plain_slice(each):
            starts, sizes = each.params["start_indices"], each.outvars[0].aval.shape
            results = [lax.dynamic_slice(read(each.invars[0]), starts, sizes)]
        else:
            needed = list(dict.fromkeys(atom for atom in each.invars if isinstance(atom, Var)))
            alone = jaxpr.replace(constvars=[], invars=needed, eqns=[each], outvars=each.outvars)
            results = jax.core.eval_jaxpr(alone, [], *map(read, needed))
        known.update(zip(each.outvars, results, strict=True))
    return read(jaxpr.outvars[0])


Hook = Callable[[Array, At], Any]
Traced = tuple[Form, list[Array]] | None  # with its values; None changes nothing

_MOST_SHARED_FORMS = 3  # with more, each layer compiles only its own


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Switch:
    choice: Array  # 0 for no change, or else 1 + an index into `forms`
    values: tuple[list[Array], ...]  # for each form
    forms: tuple[Form, ...] = field(metadata={"static": True})


Wiring = dict[Site, Switch]


def switched(wiring: Wiring, site: Site, run: Run) -> Array:
    """Inside a program: what the model goes on with at this site."""
    if (switch := wiring.get(site)) is None:
        return run(None)
    changes = [None, *map(partial, switch.forms, switch.values)]
    return lax.switch(switch.choice, [partial(run, change) for change in changes])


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
            alike = defaultdict(list)
            for site in sites:
                alike[site._replace(name=names.in_every_layer(site.name))].append(site)
            try:
                switches = (each for group in alike.values() for each in self._switches(group))
                self._wirings[sites] = dict(switches)
            finally:
                self.note_state()
        return self._wirings[sites]

    def _switches(self, sites: Sequence[Site]) -> Iterable[tuple[Site, Switch]]:
        traced = {site: self._traced(site) for site in sites if self._functions(site)}
        self._latest |= {site.name: (site, found) for site, found in traced.items()}
        own = {site: found for site, found in traced.items() if found}
        shared = dict(own.values())  # a layer that does not choose a form may have any values
        for site in sites:
            chosen = dict([own[site]] if site in own else [])
            if forms := (shared if len(shared) <= _MOST_SHARED_FORMS else {}) | chosen:
                choice = 1 + list(forms).index(own[site][0]) if chosen else 0
                yield site, Switch(_placed(np.int32(choice)), (*forms.values(),), (*forms,))

    def _functions(self, site: Site) -> list[Hook]:
        return [function for pattern, function in self.pairs if names.matches(site.name, pattern)]

    def _traced(self, site: Site) -> Traced:
        def change(x: Array, tokens: Tokens, keys: Tokens | None) -> Array:
            at = At(**vars(tokens), name=site.name, layer=names.layer_of(site.name), keys=keys)
            for function in self._functions(site):
                x = _checked(function, x, at)
            return x

        keys = abstract_tokens(site.shape[-1]) if site.has_keys else None
        x = jax.ShapeDtypeStruct(site.shape, site.dtype)
        found = split(change, x, abstract_tokens(site.shape[0]), keys)
        return found and (found[0], list(map(_placed, found[1])))


def checked_hooks(hooks: Mapping[str, Hook], known: Sequence[str]) -> list[tuple[str, Hook]]:
    if not isinstance(hooks, Mapping) or not all(map(callable, hooks.values())):
        raise EditError("These are no hooks: give {name: function}, with each function(x, at).")
    names.matching(known, hooks)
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
    is_free = isinstance(value, jax.Array) and not value.committed
    return value if is_free else jax.device_put(np.array(value))
