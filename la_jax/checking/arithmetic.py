"""The model's arithmetic, against bounds: first single operations, then whole stages.

Operations run on seeded noise, so their error hardly depends on training and their bounds are
tight. They are compared with NumPy in float64, so `exact` is put to the test as well.

Stages run on a small image, and are compared with `exact` on the same parameters. Each starts from
what `exact` gave in the stage before, so an error shows where it arises.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array
from numpy.typing import ArrayLike
from PIL import Image

from la_jax.checking.report import Finding, Part
from la_jax.config import Backend, Config
from la_jax.decoding.state import BLOCK
from la_jax.decoding.steps import StepInputs, block_inputs
from la_jax.locator import Locator
from la_jax.model.composite import LocateAnything
from la_jax.model.qwen2 import KVCache, empty_cache
from la_jax.ops import api as ops
from la_jax.ops import native
from la_jax.ops.masks import causal, dense_mask
from la_jax.ops.weights import Packed, Params, Weight, take_rows
from la_jax.processing.chat import prepare
from la_jax.processing.patches import to_patches
from la_jax.prompts import Prompt

# The number of tokens decides which kernel runs. Odd counts leave a last tile part full.
_MANY, _BLOCK_STEP, _SLOTS = 131, 2 * Config.block_size, 256
_OUTPUTS = 1024  # that are compared, of a large matrix

Errors = Iterator[tuple[float, str]]  # each with what was computed

_MAX_PATCHES = 320  # seconds for `exact` on a CPU, and still enough tokens for cuDNN
_FEW_LAYERS = 4  # compile sooner as one program than in pieces
_TOWERS = ("vision",), ("projector",), ("language",)


class Bounds(NamedTuple):
    operation: float  # one matmul or attention, on seeded inputs
    stage: float  # many layers on real activations, where a trained model magnifies the rounding


# By the type of the products. benchmarks/README.md has the measurements behind these.
_BOUNDS = {
    "float32": Bounds(2e-5, 1e-3),
    "int16": Bounds(2e-3, 0.1),
    "int8": Bounds(0.05, 0.5),
    "bfloat16": Bounds(0.015, 0.5),
}


def _bounds_for(backend: Backend) -> Bounds:
    bits = native.BITS.get(backend)
    return _BOUNDS[f"int{bits}" if bits else np.dtype(ops.operand_type(backend)).name]


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """The length of the difference, over the length of what was expected."""
    ours, theirs = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if ours.shape != theirs.shape:
        raise ValueError(f"the shapes {ours.shape} and {theirs.shape} differ")
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def _median_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The relative error of the median token.

    A trained tower gives a few patches huge values, and the least rounding changes which. That
    would decide the error of the whole.
    """
    return float(np.median([relative_error(*pair) for pair in zip(actual, expected, strict=True)]))


def operation_parts(config: Config, params: Params) -> list[Part]:
    vision, language = config.vision, config.language
    towers = {"vision": params["vision"], "projector": params["projector"]}
    steps = _MANY, _BLOCK_STEP, 1
    measures = {
        "vision matmuls": (vision.backend, partial(_matmuls, towers, [_MANY])),
        "vision attention": (vision.backend, partial(_vision_attention, config)),
        "language matmuls": (language.backend, partial(_matmuls, params["language"], steps)),
        "language attention": (language.backend, partial(_language_attention, config)),
    }
    return [Part(name, partial(_worst, *each)) for name, each in measures.items()]


def _worst(backend: Backend, measure: Callable[[Backend], Errors]) -> Finding:
    bound, errors = _bounds_for(backend).operation, list(measure(backend))
    error, what = errors[np.argmax([error for error, _ in errors])]  # a NaN, if there is one
    text = f"error {error:.1e}, bound {bound:g}"
    return Finding.of(error <= bound, text if error <= bound else f"{text}, in {what}")


def _matmuls(params: Params, token_counts: Sequence[int], backend: Backend) -> Errors:
    random = np.random.default_rng(0)
    multiply, rows_of = jax.jit(partial(ops.matmul, backend=backend)), jax.jit(take_rows)
    for path, weight in _one_of_each_kind(params).items():
        outputs, inputs = weight.shape
        chosen = np.linspace(0, outputs - 1, min(outputs, _OUTPUTS), dtype=np.int32)
        rows = np.asarray(rows_of(weight, chosen), np.float64)
        for tokens in token_counts:
            x = random.standard_normal((tokens, inputs), np.float32)
            error = relative_error(np.asarray(multiply(x, weight))[:, chosen], x @ rows.T)
            kind = f" ({weight.format.name})" if isinstance(weight, Packed) else ""
            yield error, f"{path}{kind} with {_tokens(tokens)}"


def _one_of_each_kind(params: Params) -> dict[str, Weight]:
    """Matrices of one shape and format run the same kernel."""
    kinds: dict[object, tuple[str, Weight]] = {}
    for path, weight in flatten_dict(params, sep="/").items():
        if path.endswith("/weight") and len(weight.shape) == 2:
            leaves, structure = jax.tree.flatten(weight)
            kinds.setdefault((structure, *map(jax.typeof, leaves)), (path, weight))
    return dict(kinds.values())


def _vision_attention(config: Config, backend: Backend) -> Errors:
    sizes = config.vision.heads, config.vision.heads, config.vision.head_size
    yield _attention(_SLOTS, *sizes, np.array(_MANY, np.int32), backend), f"{_MANY} patches"


def _language_attention(config: Config, backend: Backend) -> Errors:
    sizes = config.language.heads, config.language.kv_heads, config.language.head_size
    block, slots = Config.block_size, np.arange(_SLOTS)
    # As in ops/masks.py: a token sees the keys before the first number, and between the others.
    masks = np.stack([slots + 1, 0 * slots, 0 * slots], axis=1).astype(np.int32)
    end = _MANY + _BLOCK_STEP
    masks[end - block : end] = end - block - 1, end - block, end
    for mask in masks[:_MANY], masks[_MANY:end], masks[_MANY : _MANY + 1]:
        yield _attention(len(mask), *sizes, mask, backend), _tokens(len(mask))


def _attention(
    tokens: int, heads: int, kv_heads: int, size: int, mask: np.ndarray, backend: Backend
) -> float:
    random = np.random.default_rng(0)
    q = random.standard_normal((tokens, heads, size), np.float32)
    k, v = random.standard_normal((2, _SLOTS, kv_heads, size), np.float32)

    @jax.jit
    def attend(q: Array, k: Array, v: Array, mask: Array) -> tuple[Array, Array]:
        return ops.attention(q, k, v, mask, backend), dense_mask(mask, tokens, _SLOTS)

    found, seen = jax.device_get(attend(q, k, v, mask))
    keys, values = (np.repeat(x, heads // kv_heads, axis=1).astype(np.float64) for x in (k, v))
    weights = np.exp(np.einsum("thd,shd->hts", q, keys) / size**0.5) * seen
    weights /= weights.sum(axis=-1, keepdims=True)
    return relative_error(found, np.einsum("hts,shd->thd", weights, values))


def _tokens(count: int) -> str:
    return f"{count} tokens" if count > 1 else "one token"


class Output(NamedTuple):
    values: Array  # (tokens, channels)
    cache: KVCache = ()


Stage = Callable[..., Output]  # of the bound model, and its inputs


def stage_parts(locator: Locator, image: Image.Image, prompt: Prompt) -> list[Part]:
    config, params = locator.config, {"params": locator.params}
    chosen, exact = LocateAnything(config), LocateAnything(config.with_backend("reference"))
    by_layer = _layer_by_layer()

    @cache
    def inputs_of(stage: Stage) -> tuple[Any, ...]:
        most = min(config.vision.max_patches, _MAX_PATCHES)
        small = replace(config, vision=replace(config.vision, max_patches=most))
        pixels, token_ids = prepare(small, locator.tokenizer, image, prompt)
        patches, grid = to_patches(pixels, config.vision)
        if stage is _tower:
            return patches, np.array(grid)
        if stage is _projector:
            return expected(_tower).values, np.array(grid)
        # The steps get the prompt's last tokens, so that they too read text that makes sense.
        first = len(token_ids) - BLOCK
        if stage is _prefill:
            return token_ids[:first], expected(_projector).values
        return token_ids[first:], expected(_prefill).cache, np.int32(first)

    @cache
    def expected(stage: Stage) -> Output:
        inputs, apply = inputs_of(stage), partial(exact.apply, method=stage)
        if config.language.layers <= _FEW_LAYERS:
            return jax.jit(apply)(params, *inputs)
        with nn.intercept_methods(by_layer):
            return cast(Output, apply(params, *inputs))

    def compare(stage: Stage, backend: Backend) -> Finding:
        wanted = np.asarray(expected(stage).values)
        if not np.isfinite(wanted).all():
            return Finding("FAILED", "NaN or infinity, even with exact")
        if backend == "reference":
            return Finding("ok", "finite")
        whole = jax.jit(partial(chosen.apply, method=stage))  # one program, as a Locator runs it
        found = np.asarray(whole(params, *inputs_of(stage)).values)
        if not np.isfinite(found).all():
            return Finding("FAILED", "NaN or infinity, which exact does not give")
        error, bound = _median_error(found, wanted), _bounds_for(backend).stage
        return Finding.of(error <= bound, f"error {error:.1e}, bound {bound:g}, finite")

    vision, language = config.vision.backend, config.language.backend
    return [
        Part("vision tower", partial(compare, _tower, vision)),
        Part("projector", partial(compare, _projector, vision)),
        Part("prefill", partial(compare, _prefill, language)),
        Part("token step", partial(compare, _token_step, language)),
        Part("block step", partial(compare, _block_step, language)),
    ]


def _layer_by_layer() -> Callable[..., Any]:
    """An interceptor that compiles each kind of layer once. A whole stage of `exact` would take
    a minute to compile at full size."""

    @jax.jit(static_argnums=0)
    def alone(layer: nn.Module, variables: Any, *inputs: Any) -> Any:
        return layer.apply(variables, *inputs)

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if context.method_name == "__call__" and module.path[:-1] in _TOWERS:
            return alone(module.clone(parent=None, name=None), module.variables, *args)
        return call(*args, **kwargs)

    return intercept


def _tower(model: LocateAnything, patches: Array, grid: Array) -> Output:
    return Output(model.vision(patches, grid))


def _projector(model: LocateAnything, features: Array, grid: Array) -> Output:
    return Output(model.projector(features, grid))


def _prefill(model: LocateAnything, token_ids: Array, image_tokens: Array) -> Output:
    room = empty_cache(model.config.language, len(token_ids) + 2 * BLOCK)
    return Output(*model.prefill(token_ids, image_tokens, room))


def _token_step(model: LocateAnything, token_ids: Array, cache: KVCache, first: Array) -> Output:
    return _step(model, _in_order(token_ids[:1], first), cache, first)


def _block_step(model: LocateAnything, token_ids: Array, cache: KVCache, first: Array) -> Output:
    end = first + BLOCK
    both = _in_order(token_ids, first), block_inputs(model.config, token_ids[-1], end, end)
    return _step(model, jax.tree.map(lambda *each: jnp.concatenate(each), *both), cache, first)


def _in_order(token_ids: Array, first: Array) -> StepInputs:
    slots = first + jnp.arange(len(token_ids))
    return StepInputs(token_ids, slots, causal(slots))


def _step(model: LocateAnything, inputs: StepInputs, cache: KVCache, first: Array) -> Output:
    dtype = ops.operand_type(model.config.language.backend)
    cache = jax.tree.map(lambda x: x.astype(dtype), cache)
    x = model.embed(inputs.token_ids)
    hidden, _ = model.language(x, cache, first, inputs.positions, inputs.mask)
    logits = model.language.logits(hidden)
    return Output(logits - logits.mean(axis=-1, keepdims=True))  # a shared offset would hide errors
