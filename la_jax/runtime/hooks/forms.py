"""A traced hook, split into its form (the operations) and its values (every number in them).

So `x.at[:, 3].set(0)` and `x.at[:, 5].set(1)` have one form. A program is compiled for a form, and
takes the values as arguments.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var
from jaxtyping import Array

from la_jax.errors import EditError
from la_jax.runtime.hooks.sites import Change, Site, Tokens

_TRIAL_NUMBERS, _LEAST_ROWS, _PADDING_ROWS = 2**21, 16, 3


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


def depends_on_layout(change: Change, site: Site) -> bool:
    """Whether a token's result varies with the padding, or with where a stage of the prompt starts.

    It is tried on made-up numbers: with padding, without, and without the first token too.
    """
    count = max(min(site.shape[0], _TRIAL_NUMBERS // math.prod(site.shape[1:])), _LEAST_ROWS)
    end, in_language = count - _PADDING_ROWS, site.name.startswith("language/")
    spans = [(0, count), (0, end), (1, end)][: 2 + in_language]
    try:
        traced = [split(change, *site.abstract_inputs(stop - start)) for start, stop in spans]
    except (TypeError, ValueError, IndexError, EditError):  # it fits one shape, and no other
        return False
    found = [each for each in traced if each and not each[0].jaxpr.effects]
    if len(found) < len(spans):
        return False
    if "random_bits" in str(found[0][0].jaxpr):  # any noise is as good as another
        found, spans = found[:2], spans[:2]
    with jax.ensure_compile_time_eval():
        forms, values = zip(*found, strict=True)
        known = jax.tree.map(_known, values)
        return bool(_differ(forms, tuple(spans), known, _made_up(site, count, in_language)))


def _known(value: Any) -> Any:
    """In place of a value that is being differentiated or traced, any will do."""
    if not isinstance(value, jax.core.Tracer):
        return value
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(0), value.shape)
    return np.ones(value.shape, value.dtype)


def _made_up(site: Site, count: int, in_language: bool) -> Any:
    x, _, more = site.abstract_inputs(count)

    def tokens(count: int) -> Tokens:
        index: Any = np.arange(count, dtype=np.int32)
        kind = np.where(index == 0, 1, 4 * index // (count - _PADDING_ROWS or 1)) * in_language
        kind[count - _PADDING_ROWS :] = 4
        return Tokens(index, np.where(kind == 0, index, -1), *(kind == n for n in range(5)))  # type: ignore[arg-type]

    more = jax.tree.map(lambda each: np.zeros(each.shape, each.dtype), more)
    more |= {"keys": tokens(site.slots)} if "keys" in more else {}
    return np.random.default_rng(0).random(x.shape, np.float32).astype(x.dtype), tokens(count), more


@jax.jit(static_argnums=(0, 1))
def _differ(forms: Sequence[Form], spans: Any, values: Any, inputs: Any) -> Array:
    def run(form: Form, own: Any, span: tuple[int, int]) -> Array:
        x, tokens, more = jax.tree.map(lambda rows: rows[slice(*span)], inputs)
        return form(own, x, tokens, inputs[2] if "keys" in more else more)

    whole, *parts = map(run, forms, values, spans)
    pairs = zip(parts, spans[1:], strict=True)
    close = (jnp.allclose(p, whole[slice(*span)], 1e-3, 1e-4, equal_nan=True) for p, span in pairs)
    return ~jnp.stack(list(close)).all()
