"""Named activations over many images, in batches. Layers after the last named one are not run."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from la_jax.config import Template, check_count
from la_jax.errors import OptionError
from la_jax.explain import capture
from la_jax.locator import Locator
from la_jax.model.composite import LocateAnything, encoded
from la_jax.ops.hook_points import Predicting, processed, reading
from la_jax.ops.weights import Params
from la_jax.processing.chat import check_fits
from la_jax.runtime import buckets
from la_jax.runtime.definition import program
from la_jax.runtime.engine import Engine, Patches
from la_jax.runtime.hooks.names import LOGITS, SCORES, WEIGHTS, matching
from la_jax.runtime.requests import Requests, forced_ids, only_image
from la_jax.runtime.scene import Scene


@dataclass(frozen=True, eq=False, repr=False)
class Gathered:
    """One question's activations, by name. In the language model they have a row for each token."""

    activations: dict[str, np.ndarray]
    token_ids: Int[np.ndarray, " tokens"]
    kinds: np.ndarray  # for each token: image, prompt or answer
    token_grid: tuple[int, int]

    def __getitem__(self, name: str) -> np.ndarray:
        return self.activations[name]

    def __repr__(self) -> str:
        return f"<Gathered: {len(self.activations)} activations of {len(self.token_ids)} tokens>"


class _Inputs(NamedTuple):
    patches: Any
    grid: Any
    token_ids: Any
    prompt_length: Any
    length: Any


def gather_activations(
    locator: Locator,
    questions: Iterable[Sequence[Any]],
    *names: str,
    batch_size: int = 4,
    template: Template = "jinja",
) -> Iterator[Gathered]:
    """For each (image, prompt) or (image, prompt, answer), in order. An answer is read causally."""
    check_count("batch_size", batch_size)
    requests = Requests(locator._current_engine(), {"template": template})
    wanted = tuple(matching(requests.engine.activation_names(), names))
    if not wanted or any(
        name.endswith((f"/heads/{SCORES}", f"/heads/{WEIGHTS}")) for name in wanted
    ):
        raise OptionError(
            "Name activations that have a row for each token, such as language/layer_1: "
            "for attention, use explain or rank_heads."
        )
    inputs = map(partial(_read, requests), questions)
    chunks = iter(lambda: list(itertools.islice(inputs, batch_size)), [])
    return (each for chunk in chunks for each in _gather(requests.engine, wanted, chunk))


def _read(requests: Requests, question: Sequence[Any]) -> _Inputs:
    if not isinstance(question, tuple | list) or len(question) not in (2, 3):
        raise OptionError("This is no question: give (image, prompt) or (image, prompt, answer).")
    engine, image = requests.engine, only_image(question[0])
    if isinstance(image, Scene):
        if image._has_given_tokens:
            raise OptionError("The scene has image tokens of your own: use explain for it.")
        image = image.image
    request = requests.make(image, question[1])
    read = request.read()
    assert isinstance(read, Patches)
    prompt = request.prompt_tokens(read).ids
    ids = np.array(prompt + (forced_ids(engine, question[2]) if question[2:] else []), np.int32)
    check_fits(engine.config, len(ids))
    padded = buckets.padded(ids, buckets.sequence_tokens(len(ids)))
    return _Inputs(read.values, np.array(read.grid), padded, len(prompt), len(ids))


def _gather(engine: Engine, wanted: tuple[str, ...], chunk: list[_Inputs]) -> list[Gathered]:
    """Those of one bucket go through the model together."""
    alike, found = defaultdict(list), {}
    for index, each in enumerate(chunk):
        alike[len(each.patches), len(each.token_ids)].append(index)
    for indices in alike.values():
        filled = indices + indices[:1] * (buckets.answers(len(indices)) - len(indices))
        batch = jax.tree.map(lambda *each: np.array(each), *(chunk[index] for index in filled))
        arrays = jax.tree.map(
            capture.on_host, _of_batch(engine.definition, engine.params, wanted, batch)
        )
        for row, index in enumerate(indices):
            found[index] = _unpadded(engine, chunk[index], {n: arrays[n][row] for n in wanted})
    return [found[index] for index in range(len(chunk))]


def _unpadded(engine: Engine, inputs: _Inputs, arrays: dict[str, np.ndarray]) -> Gathered:
    ids, grid = inputs.token_ids[: inputs.length], tuple(inputs.grid.tolist())
    token_grid = engine.config.vision.token_grid(grid)
    rows = {"vision": math.prod(grid), "projector": math.prod(token_grid), "language": len(ids)}
    kinds = np.where(ids == engine.config.tokens.image, "image", "prompt")
    kinds[inputs.prompt_length :] = "answer"
    cut = {name: x[: rows[name.partition("/")[0]]].copy() for name, x in arrays.items()}
    return Gathered(cut, ids, kinds, token_grid)


@program(static=["names"])
def _of_batch(
    model: LocateAnything, params: Params, names: tuple[str, ...], batch: _Inputs
) -> dict[str, Array]:
    return jax.vmap(partial(capture.activations.function, model, params, _stage, names))(batch)


def _stage(model: LocateAnything, inputs: _Inputs) -> None:
    ids, tokens = inputs.token_ids, encoded(model, inputs.patches, inputs.grid)
    with reading(ids, inputs.prompt_length):
        hidden, _ = model.prefill(ids, tokens, None, 0, inputs.length)
    rows = Predicting(ids, inputs.prompt_length, 1 + jnp.arange(len(ids)), jnp.full(len(ids), -1))
    model.sow("intermediates", LOGITS, processed(model.language.logits(hidden), rows))
