"""Following a trace of the model, and offering each activation on the way to be changed."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from la_jax.config import Config
from la_jax.model.layers import DotProductAttention
from la_jax.model.qwen2 import Qwen2
from la_jax.ops import hook_points, reference
from la_jax.ops.masks import Gaps, Mask, SpanMask, causal, dense_mask, is_padding, per_token
from la_jax.runtime.hooks.names import LOGITS, SCORES, WEIGHTS


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tokens:
    """An entry for each token or patch. Exactly one of the five flags is set for each."""

    positions: Int[Array, " tokens"]  # in the sequence; in the tower, the patch's index
    cells: Int[Array, " tokens"]  # the index into `scene.image_tokens`, or -1 outside the image
    is_image: Bool[Array, " tokens"]
    is_prompt: Bool[Array, " tokens"]  # the prompt's text
    is_answer: Bool[Array, " tokens"]  # the answer so far, and any draft of it
    is_block: Bool[Array, " tokens"]  # the six inputs from which a block is predicted
    is_padding: Bool[Array, " tokens"]


@dataclass(frozen=True)
class At(Tokens):
    """The arrays describe the activation's first axis, and `keys` the last axis of attention."""

    name: str
    layer: int | None  # None outside the layers
    keys: Tokens | None = field(default=None)
    # For logits: the answer that each row has seen, padded with -1, and the place that it predicts.
    answers: Int[Array, "tokens slots"] | None = field(default=None)
    places: Int[Array, " tokens"] | None = field(default=None)


def abstract_tokens(count: int) -> Tokens:
    numbers, flags = (jax.ShapeDtypeStruct((count,), kind) for kind in (jnp.int32, bool))
    return Tokens(*[numbers] * 2, *[flags] * 5)  # type: ignore[arg-type]


def image_tokens(count: int, grid: ArrayLike, side: int) -> Tokens:
    """The projector's."""
    index = jnp.arange(count)
    return _of_image(index, index, index < jnp.asarray(grid).prod() // side**2)


def patches(count: int, grid: ArrayLike, side: int) -> Tokens:
    """The tower's. A patch's cell is the image token that it is merged into."""
    index, grid = jnp.arange(count), jnp.asarray(grid)
    down, across = jnp.divmod(index, grid[1])
    return _of_image(index, down // side * (grid[1] // side) + across // side, index < grid.prod())


def language_tokens(
    is_image: Bool[Array, " slots"], prompt_length: ArrayLike, positions: Array, mask: SpanMask
) -> Tokens:
    """The language model's inputs. Only a block sees a span apart from its prefix."""
    padding, is_block = is_padding(mask, len(positions)), mask[:, 2] > mask[:, 1]
    is_causal = ~padding & ~is_block
    in_prompt = is_causal & (positions < prompt_length)
    cells = jnp.take(jnp.where(is_image, is_image.cumsum() - 1, -1), positions, fill_value=-1)
    cells = jnp.where(in_prompt, cells, -1)
    is_text = in_prompt & (cells < 0)
    return Tokens(positions, cells, cells >= 0, is_text, is_causal & ~in_prompt, is_block, padding)


def _of_image(positions: Array, cells: Array, is_used: Array) -> Tokens:
    never = jnp.zeros_like(is_used)
    return Tokens(positions, jnp.where(is_used, cells, -1), is_used, never, never, never, ~is_used)


_LANGUAGE = inspect.signature(Qwen2.__call__)


class Site(NamedTuple):
    """An activation, in the shape that one stage gives it."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    slots: int = 0  # of its keys, or for logits of its answers

    def abstract_inputs(self, count: int) -> tuple[Any, Tokens, "More"]:
        """What a change takes, with this many tokens."""
        more: More = {"keys": abstract_tokens(self.slots)} if self.slots else {}
        if self.name == LOGITS:
            shapes = {"answers": (count, self.slots), "places": (count,)}
            more = {name: jax.ShapeDtypeStruct(shape, jnp.int32) for name, shape in shapes.items()}
        x = jax.ShapeDtypeStruct((count, *self.shape[1:]), self.dtype)
        return x, abstract_tokens(count), more


More = dict[str, Any]  # the fields of `At` that only some activations have
Change = Callable[[Array, Tokens, More], Array]
Run = Callable[[Change | None], Array]  # what the model goes on with, given a change or none
Visit = Callable[[Site, Run], Array]


@contextmanager
def visiting(config: Config, visit: Visit) -> Iterator[None]:
    walk = _Walk(config, visit)
    with nn.intercept_methods(walk.intercept), hook_points.holding(hook_points.listener, walk):
        yield


class _Walk:
    def __init__(self, config: Config, visit: Visit) -> None:
        self._config, self._visit = config, visit
        self._modules: list[nn.Module] = []  # whose calls are under way
        self._tokens: Tokens | None = None
        self._keys: Tokens | None = None
        self._logits: Array | None = None  # the latest that were offered

    def intercept(self, call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module, method = context.module, context.method_name
        is_inherited = bool(self._modules) and self._modules[-1] is module  # through `super()`
        if method != "__call__" or is_inherited or module.scope is None:
            return call(*args, **kwargs)
        with ExitStack() as stack:
            self._modules.append(module)
            stack.callback(self._modules.pop)
            if len(module.path) == 1 and self._tokens is None:
                self._tokens, self._keys = self._describe(module, args, kwargs)
                stack.callback(setattr, self, "_tokens", None)
            out = call(*args, **kwargs)
            leaves, tree = jax.tree.flatten(out)
            if not leaves or module.path in [("vision",), ("language",)]:
                return out
            # A module that also gives back its cache gives its output first.
            return jax.tree.unflatten(tree, [self.value(module.path, leaves[0]), *leaves[1:]])

    def value(self, path: tuple[str, ...], x: Array) -> Array:
        if self._tokens is None or jnp.shape(x)[:1] != self._tokens.positions.shape:
            return x
        return self._offer(Site("/".join(path), x.shape, x.dtype.name), x, self._tokens, {})

    def scores(self, path: tuple[str, ...], x: Array) -> Array:
        """For reading them: `attention` forms its own."""
        assert self._tokens
        site = Site("/".join((*path, SCORES)), x.shape, "float32", x.shape[-1])
        return self._offer(site, x, self._tokens, {"keys": self._keys})

    def logits(self, x: Array, rows: hook_points.Predicting) -> Array:
        if x is self._logits:
            return x
        places, is_block, slots = rows.places, rows.in_block >= 0, len(rows.token_ids)
        answer = jnp.roll(rows.token_ids, -jnp.asarray(rows.prompt_length))
        seen = jnp.arange(slots) < (rows.known - rows.prompt_length)[:, None]
        kinds = ~is_block & (places == 0), ~is_block & (places > 0), is_block, places < 0
        outside = jnp.full(len(x), -1), jnp.zeros(len(x), bool)
        tokens = Tokens(places + rows.prompt_length - 1, *outside, *kinds)
        more = {"answers": jnp.where(seen, answer, -1), "places": places}
        self._logits = self._offer(Site(LOGITS, x.shape, x.dtype.name, slots), x, tokens, more)
        return self._logits

    def attention(
        self,
        attend: Callable[[], Array],
        q: Array,
        k: Array,
        v: Array,
        mask: Mask,
        gaps: Gaps | None,
        dtype: Any,
    ) -> Array:
        """Only a layer whose scores or weights are changed forms them. Others keep their kernel."""
        tokens, keys = self._tokens, self._keys
        if (
            tokens is None
            or keys is None
            or not isinstance(self._modules[-1], DotProductAttention)
            or (len(q), len(k)) != (len(tokens.positions), len(keys.positions))
        ):
            return attend()

        def run(of_scores: Change | None, of_weights: Change | None) -> Array:
            if of_scores is None and of_weights is None:
                return attend()
            is_filled = True if gaps is None else ~gaps

            def scores(x: Array) -> Array:
                return jnp.where(
                    is_filled, _changed(x, tokens, {"keys": keys}, of_scores), -jnp.inf
                )

            change = [scores] if of_scores or gaps is not None else []
            old = reference.attention_weights(q, k, per_token(mask, len(q)), dtype, *change)
            new = _changed(old.swapaxes(0, 1), tokens, {"keys": keys}, of_weights)
            # Past its mask a token would see later tokens, or what earlier steps left behind.
            new = jnp.where(dense_mask(mask, len(q), len(k))[:, None] & is_filled, new, 0)
            grouped = rearrange(new, "t (kv g) s -> t kv g s", kv=k.shape[1])
            return reference.contract("tkgs,skd->tkgd", grouped, v, dtype).reshape(q.shape)

        first, second = (
            Site(
                "/".join((*self._modules[-1].path, name)), (*q.shape[:2], len(k)), "float32", len(k)
            )
            for name in (SCORES, WEIGHTS)
        )
        return self._visit(first, lambda change: self._visit(second, partial(run, change)))

    def _offer(self, site: Site, x: Array, tokens: Tokens, more: More) -> Array:
        return self._visit(site, partial(_changed, x, tokens, more))

    def _describe(self, tower: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The tokens that go through a tower, and those that its attention has keys of."""
        if tower.name == "language":
            given = _LANGUAGE.bind(tower, *args, **kwargs)
            given.apply_defaults()
            return self._describe_language(*given.args[1:])
        if tower.name not in ("vision", "projector"):
            return None, None
        x, grid = [*args, *kwargs.values()][:2]
        side = self._config.vision.merge_size
        if tower.name == "projector":
            return image_tokens(len(x) // side**2, grid, side), None
        seen = patches(len(x), grid, side)
        return seen, seen

    def _describe_language(
        self, x: Array, cache: Any, first_slot: Array, positions: Array | None, mask: Array | None
    ) -> tuple[Tokens | None, Tokens | None]:
        if (sequence := hook_points.sequence.get()) is None:
            return None, None
        known = sequence[0] == self._config.tokens.image, sequence[1]
        slots = jnp.arange(len(x)) + first_slot
        positions = slots if positions is None else positions
        fed = language_tokens(
            *known, positions, causal(slots) if mask is None else per_token(mask, len(x))
        )
        every = jnp.arange(len(cache[0].keys) if cache else len(x))
        cached = language_tokens(*known, every, causal(every, first_slot))
        return fed, jax.tree.map(lambda old, new: old.at[slots].set(new), cached, fed)


def _changed(x: Array, tokens: Tokens, more: More, change: Change | None) -> Array:
    """Padding stays as it was, so a hook that divides by it spreads no NaN."""
    if change is None:
        return x
    is_padding = jnp.expand_dims(tokens.is_padding, range(1, x.ndim))
    return jnp.where(is_padding, x, change(x, tokens, more))
