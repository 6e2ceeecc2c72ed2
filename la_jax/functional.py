"""The functional core: pure functions for `jax.jit`, `vmap` and `grad`, and the way in and out."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key

from la_jax.config import DEFAULT_MODEL, Config, Options, Precision
from la_jax.decoding.forcing import takes_blocks
from la_jax.decoding.generate import Generation, generate_with, score_at
from la_jax.decoding.grammar import Grammar
from la_jax.decoding.state import Method, Stop
from la_jax.errors import LaJaxError, OptionError
from la_jax.loading import ModelName, open_model, place
from la_jax.model.composite import ImageTokens, LocateAnything, encoded
from la_jax.modes import MODES
from la_jax.ops.weights import Params
from la_jax.processing.images import ImageLike, path_of, read_image
from la_jax.processing.parser import parse_answer
from la_jax.processing.patches import to_patches
from la_jax.processing.tokenizer import Tokenizer
from la_jax.prompts import Prompt
from la_jax.result import Result
from la_jax.runtime.definition import Interceptor
from la_jax.runtime.edited import check_edits
from la_jax.runtime.hooks.wiring import Hook, hooked

Tree = TypeVar("Tree")


def load(
    model: ModelName = DEFAULT_MODEL,
    mmproj: ModelName | None = None,
    precision: Precision = "tuned",
    *,
    vision_precision: Precision | None = None,
    device: str | jax.Device = "auto",
    revision: str | None = None,
    base: ModelName | None = None,
    model_class: type[LocateAnything] = LocateAnything,
    interceptors: Sequence[Interceptor] = (),
    ignore_edits: bool = False,
) -> tuple[Config, Params, Tokenizer]:
    """Open `demo`, a file, a folder or a Hub id, for `Module(config).apply({"params": params})`.

    Matrices stay packed as their file has them; `unpack` makes plain arrays of them. Weights that
    were made with edited code need that code to be named, and then to be used.
    """
    checkpoint, config, devices = open_model(
        model,
        mmproj,
        precision,
        vision_precision=vision_precision,
        device=device,
        revision=revision,
        base=base,
    )
    if not ignore_edits:
        check_edits(model, checkpoint, model_class, interceptors)
    return config, place(checkpoint, config, devices[0]), checkpoint.tokenizer


def generate(
    config: Config,
    params: Params,
    pixels: Float[Array, "y x 3"],
    token_ids: Int[Array, " prompt"],
    options: Options = Options(),  # noqa: B008 (frozen)
    key: Key[Array, ""] | None = None,
    *,
    grammar: Grammar | None = None,
    model_class: type[LocateAnything] = LocateAnything,
    hooks: Mapping[str, Hook] | None = None,
) -> Generation:
    """Answer one prompt. Under `jax.jit`, `config`, `options` and `model_class` are static."""
    with hooked(config, hooks, options):
        return generate_with(model_class(config), params, pixels, token_ids, options, key, grammar)


def score(
    config: Config,
    params: Params,
    image: Float[Array, "y x 3"] | ImageTokens,
    token_ids: Int[Array, " prompt"],
    answer_ids: Int[Array, " answer"],
    options: Options = Options(),  # noqa: B008 (frozen)
    *,
    grammar: Grammar | None = None,
    model_class: type[LocateAnything] = LocateAnything,
    hooks: Mapping[str, Hook] | None = None,
) -> Float[Array, " answer"]:
    """The log-probability of each token of an answer, given pixels or the image's tokens.

    With a temperature it is that with which `slow` draws the token. Padding has 0.
    """
    is_drawn = options.temperature > 0
    method = Method(config, MODES["slow" if is_drawn else options.mode], options.guard)
    # The answer may be traced, so a block is placed at each of its tokens.
    starts = jnp.arange(len(answer_ids) if takes_blocks(method.mode) else 0)
    with hooked(config, hooks, options):
        model = model_class(config).bind({"params": params})
        if image.ndim == 3:
            image = encoded(model, *to_patches(image, config.vision))
        forced = score_at(model, method, options, image, token_ids, answer_ids, starts, grammar)
    return forced.drawn if is_drawn else forced.log_probabilities


def stack(items: Sequence[Tree]) -> Tree:
    """A batch for `jax.vmap`, of `Inputs`, grammars or token ids. Short ones are padded with -1."""

    def padded(*each: Any) -> np.ndarray:
        arrays = list(map(np.asarray, each))
        shapes = {array.shape for array in arrays}
        if len(shapes) == 1:
            return np.stack(arrays)
        if (kind := arrays[0].dtype.kind) not in "ib":
            raise OptionError(
                f"Arrays of the shapes {min(shapes)} and {max(shapes)} make no batch: "
                "resize the images to one size."
            )
        batch = np.full((len(arrays), *max(shapes)), -(kind == "i"), arrays[0].dtype)
        for row, array in zip(batch, arrays, strict=True):
            row[: len(array)] = array
        return batch

    if not len(items):
        raise OptionError("There is nothing to stack: give at least one item.")
    return jax.tree.map(padded, *items, is_leaf=lambda node: isinstance(node, list))


def parse(
    config: Config, tokenizer: Tokenizer, image: ImageLike, prompt: Prompt, generation: Generation
) -> Result | Any:
    """The boxes of an answer about this image and prompt. A batch of answers gives a list."""
    out, read = jax.tree.map(np.asarray, generation), read_image(image)

    def of(out: Generation) -> Any:
        if out.length.ndim:
            return [of(Generation(*each)) for each in zip(*out, strict=True)]
        if out.stop == Stop.NOT_FINITE:
            raise LaJaxError("The logits were not finite: check the prompt, weights and any edit.")
        return parse_answer(
            np.asarray(out.token_ids[: out.length]),
            np.asarray(out.probabilities[: out.length]),
            tokenizer=tokenizer,
            tokens=config.tokens,
            image=read,
            path=path_of(image),
            prompt=prompt,
            steps=int(out.steps),
            stop_reason=Stop(int(out.stop)).name.lower(),
            timings={},
        )

    return of(out)
