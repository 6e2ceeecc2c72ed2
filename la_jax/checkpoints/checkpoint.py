"""What every reader returns, and the checks that all layouts share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from la_jax.checkpoints.names import EMBEDDING, HEAD, Entry, tensor_table
from la_jax.checkpoints.reading import damaged, quoted
from la_jax.config import Config
from la_jax.formats import Tensor
from la_jax.processing.tokenizer import Tokenizer

Adapter = tuple[NDArray[np.float32], NDArray[np.float32]]


class Base(NamedTuple):
    """The whole model under a run or an adapter, and the name that opens it."""

    name: str
    checkpoint: "Checkpoint"


@dataclass(frozen=True, repr=False)
class Checkpoint:
    """A model as it is stored. `tensors` are keyed by parameter path.

    `adapters` holds the unmerged LoRA pairs by weight path: `a` is (rank, in), `b` is
    (out, rank) with the scale folded in, and the effective weight is `W + b @ a`.
    """

    config: Config
    tensors: dict[str, Tensor]
    tokenizer: Tokenizer
    layout: str
    files: tuple[Path, ...]
    adapters: dict[str, Adapter] = field(default_factory=dict)
    base: Base | None = None

    def asked_in_groups_of(self, classes: int) -> "Checkpoint":
        return replace(self, config=replace(self.config, classes_per_query=classes))

    def __repr__(self) -> str:
        return f"<Checkpoint: {len(self.tensors)} tensors in the {self.layout} layout>"


def match_tensors(
    source: object,
    config: Config,
    stored: Mapping[str, Tensor],
    name_of: Callable[[Entry], str],
    *,
    may_tie: bool = True,
) -> dict[str, Tensor]:
    """Key a file's tensors by parameter path, refusing any missing, surplus or misshapen one."""
    table = {name_of(entry): entry for entry in tensor_table(config)}
    optional = {HEAD} if may_tie else set()
    missing = [name for name in table if name not in stored and table[name].path not in optional]
    if missing:
        raise damaged(source, f"lacks the tensor {_first_of(missing)}")
    if surplus := [name for name in stored if name not in table]:
        raise damaged(source, f"holds the unknown tensor {_first_of(surplus)}")
    tensors: dict[str, Tensor] = {}
    for name, entry in table.items():
        if name not in stored:
            tensors[HEAD] = tensors[EMBEDDING]
        elif stored[name].shape in (entry.file_shape, entry.shape):
            tensors[entry.path] = replace(stored[name], shape=entry.shape)
        else:
            raise misshapen(source, name, stored[name], entry.file_shape)
    return tensors


def laid_over(
    base: Checkpoint, tensors: Mapping[str, Tensor], adapters: Mapping[str, Adapter]
) -> Checkpoint:
    """`base` with these tensors in place of its own, and these adapters on top of its own."""
    # A tensor that was trained whole began as the sum of the base's and its adapter.
    stacked = {path: pair for path, pair in base.adapters.items() if path not in tensors}
    for path, (a, b) in adapters.items():
        if path in stacked:  # two updates side by side are one of a higher rank
            a, b = np.vstack([stacked[path][0], a]), np.hstack([stacked[path][1], b])
        stacked[path] = a, b
    joined = {**base.tensors, **tensors}
    if base.tensors[HEAD] is base.tensors[EMBEDDING]:
        joined[HEAD] = joined[EMBEDDING]
    return replace(base, tensors=joined, adapters=stacked)


def misshapen(source: object, name: str, tensor: Tensor, shape: tuple[int, ...]) -> Exception:
    return damaged(source, f"holds {name} as {tensor.shape} where its settings call for {shape}")


def _first_of(names: list[str]) -> str:
    return quoted(names[0]) + (f" and {len(names) - 1} more" if names[1:] else "")
