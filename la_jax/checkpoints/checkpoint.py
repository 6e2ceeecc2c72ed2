"""What every reader returns, and the checks of tensors, settings and tokens that all share."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from la_jax.checkpoints.containers import Fields, damaged, quoted, release
from la_jax.checkpoints.names import (
    EMBEDDING,
    HEAD,
    OWN,
    SCALAR,
    Entry,
    Shape,
    own_entry,
    tensor_table,
)
from la_jax.config import CLASSES_PER_QUERY, Config, LanguageConfig, TokenIds, VisionConfig
from la_jax.errors import CheckpointError
from la_jax.formats import Tensor
from la_jax.processing.tokenizer import BYTE_TOKENS, Tokenizer

Adapter = tuple[NDArray[np.float32], NDArray[np.float32]]

MAX_LAYERS = 512
GROUP_KEY = "classes_per_query"
EDITS_KEY, _EDITS_VERSION = "la_jax_edits", 1
PUBLISHED_MAX_PATCHES = 25_600
PUBLISHED_MAX_POSITIONS = 32_768
_PUBLISHED_NONE = Config.locate_anything_3b().tokens.none

# The tokens that the model cannot work without, by their names in `TokenIds`.
_TOKEN_TEXTS = {
    "image": "<IMG_CONTEXT>",
    "end": "<|im_end|>",
    "box_start": "<box>",
    "box_end": "</box>",
    "ref_start": "<ref>",
    "ref_end": "</ref>",
    "coord_start": "<0>",
    "coord_end": "<1000>",
    "none": "None",
    "null": "<null>",
    "text_mask": "<text_mask>",
}
_TEMPLATE_TOKENS = ("<|im_start|>", "<img>", "</img>")

# GGUF's token types. locate-anything.cpp gives all added tokens the last.
NORMAL, CONTROL, USER_DEFINED = 1, 3, 4


class Edits(NamedTuple):
    """The edited code that some weights were made with. `runtime/edited.py` makes and checks it."""

    names: tuple[str, ...]
    program: str  # a digest
    traced_with: str

    def to_text(self) -> str:
        return json.dumps({"version": _EDITS_VERSION, **self._asdict()})

    @classmethod
    def among(cls, settings: Fields) -> "Edits | None":
        if (text := settings.get(EDITS_KEY)) is None:
            return None
        try:
            record = Fields(settings.source, dict(json.loads(text)), f"{EDITS_KEY}.")
        except (TypeError, ValueError) as error:
            raise damaged(settings.source, f"has no record of edits as {EDITS_KEY}") from error
        record.expect("version", _EDITS_VERSION)
        names = tuple(" ".join(name.split())[:200] for name in record.items("names", str))
        return cls(names, str(record.get("program")), str(record.get("traced_with")))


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
    edits: Edits | None = None

    def own_paths(self) -> set[str]:
        """Of the parameters that an edit has added."""
        return self.tensors.keys() - {entry.path for entry in tensor_table(self.config)}

    def table(self) -> list[Entry]:
        own = (own_entry(path, self.tensors[path].shape) for path in sorted(self.own_paths()))
        return [*tensor_table(self.config), *own]

    def is_tied(self) -> bool:
        """Whether the head is the embedding, stored once or twice."""
        has_adapter = self.adapters.keys() & {HEAD, EMBEDDING}
        return not has_adapter and _are_equal(self.tensors[HEAD], self.tensors[EMBEDDING])

    def over(self, base: Base) -> "Checkpoint":
        """As a change to `base`, whose tensors it takes wherever they are equal."""

        def is_same(ours: Tensor, theirs: Tensor) -> bool:  # in memory, a vector is float32
            is_vector = len(ours.shape) != 2
            return (
                np.array_equal(ours.values(), theirs.values())
                if is_vector
                else _are_equal(ours, theirs)
            )

        theirs = base.checkpoint.tensors
        same = {
            p: t for p, t in theirs.items() if p in self.tensors and is_same(self.tensors[p], t)
        }
        return replace(self, tensors=self.tensors | same, base=base)

    def asked_in_groups_of(self, classes: int) -> "Checkpoint":
        return replace(self, config=replace(self.config, classes_per_query=classes))

    def __repr__(self) -> str:
        return f"<Checkpoint: {len(self.tensors)} tensors in the {self.layout} layout>"


def _are_equal(one: Tensor, other: Tensor) -> bool:
    if one is other or (one.format, one.shape) != (other.format, other.shape):
        return one is other
    for parts in zip(np.array_split(one.data, 64), np.array_split(other.data, 64), strict=True):
        if not np.array_equal(*parts):
            return False
        for part in parts:
            release(part)
    return True


def match_tensors(
    source: object,
    config: Config,
    stored: Mapping[str, Tensor],
    layout: str | None,
    *,
    may_tie: bool = True,
) -> dict[str, Tensor]:
    """Key a file's tensors by parameter path, refusing any missing, surplus or misshapen one.

    They are stored under their names in `layout`, or with none, under their paths.
    """
    table = {entry.names[layout] if layout else entry.path: entry for entry in tensor_table(config)}
    optional = {HEAD} if may_tie else set()
    missing = [name for name in table if name not in stored and table[name].path not in optional]
    if missing:
        raise damaged(source, f"lacks the tensor {_first_of(missing)}")
    own = {name.removeprefix(OWN): stored[name] for name in stored if name.startswith(OWN)}
    for name in [name for name in own if name.endswith(SCALAR) and own[name].shape == (1,)]:
        own[name.removesuffix(SCALAR)] = replace(own.pop(name), shape=())
    if surplus := [name for name in stored if name not in table and not name.startswith(OWN)]:
        raise damaged(source, f"holds the unknown tensor {_first_of(surplus)}")
    tensors: dict[str, Tensor] = {}
    for name, entry in table.items():
        if name not in stored:
            tensors[HEAD] = tensors[EMBEDDING]
        else:
            shape = entry.shape if stored[name].shape == entry.shape else entry.file_shape
            tensors[entry.path] = replace(tensor_of(source, stored, name, shape), shape=entry.shape)
    return own | tensors


def tensor_of(source: object, stored: Mapping[str, Tensor], name: str, shape: Shape) -> Tensor:
    """The tensor `name`, which must be there and have this shape."""
    if name not in stored:
        raise damaged(source, f"lacks the tensor {quoted(name)}")
    if (found := stored[name].shape) != shape:
        problem = f"holds {quoted(name)} as {found} where its settings call for {shape}"
        raise damaged(source, problem)
    return stored[name]


def _first_of(names: list[str]) -> str:
    return quoted(names[0]) + (f" and {len(names) - 1} more" if names[1:] else "")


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


def make_config(
    fields: Fields, vision: VisionConfig, language: LanguageConfig, tokenizer: Tokenizer
) -> Config:
    """Join the parts that `fields` gave, refusing sizes that cannot belong to one model."""
    for holds, problem in (
        (max(vision.layers, language.layers) <= MAX_LAYERS, f"over {MAX_LAYERS} layers"),
        (vision.width % (4 * vision.heads) == 0, "vision heads whose size is no multiple of 4"),
        (vision.max_patches >= vision.merge_size**2, "a patch limit under one image token"),
        (min(vision.std) >= 1e-6, "an image_std at or near 0"),
        (min(vision.rope_base, language.rope_base) >= 1, "a rotary base under 1"),
        (1e-30 < language.norm_eps < 1, "a norm epsilon that is not a small positive number"),
        (language.head_size % 2 == 0 < language.head_size, "language heads of an odd size"),
        (language.heads % language.kv_heads == 0, "heads that its key-value heads do not divide"),
        (len(tokenizer.tokens) <= language.vocab_size, "more tokens than its vocab_size"),
    ):
        if not holds:
            raise damaged(fields.source, f"describes a model with {problem}")
    ids = _grounding_ids(fields.source, tokenizer)
    group = fields.count(GROUP_KEY, CLASSES_PER_QUERY)
    return Config(vision, language, ids, classes_per_query=group)


def with_stated_ids(fields: Fields, keys: Mapping[str, str], config: Config) -> Config:
    """The ids that a file states must be those of the same tokens in its vocabulary.

    NVIDIA's trainer states the id of lower-case `none`, or failing that the published id, even if
    the vocabulary has no such token.
    """
    tokens = config.tokens
    for ours, key in keys.items():
        actual = getattr(tokens, ours)
        stated = fields.get(key, actual)
        if ours == "none" and stated == tokens.other_none:
            tokens = replace(tokens, none=tokens.other_none, other_none=tokens.none)
        elif stated != actual and (ours, stated) != ("none", _PUBLISHED_NONE):
            problem = f"has {quoted(stated)} as {fields.prefix}{key}"
            raise damaged(fields.source, f"{problem}, where its vocabulary has {actual}")
    return replace(config, tokens=tokens)


def own_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """What a writer adds to a file's settings. The published layouts have no such keys."""
    size, edits = checkpoint.config.classes_per_query, checkpoint.edits
    group = {} if size == CLASSES_PER_QUERY else {GROUP_KEY: size}
    return {**group, EDITS_KEY: edits.to_text()} if edits else group


def gguf_tokenizer(fields: Fields, prefix: str, types_key: str) -> Tokenizer:
    fields.expect(f"{prefix}model", "gpt2")
    tokens, types = fields.items(f"{prefix}tokens", str), fields.items(prefix + types_key, int)
    if len(types) != len(tokens):
        raise damaged(fields.source, f"has {len(tokens):,} tokens but {len(types):,} token types")
    added = [index for index, kind in enumerate(types) if kind in (CONTROL, USER_DEFINED)]
    return Tokenizer(tokens, fields.items(f"{prefix}merges", str), added)


def _grounding_ids(source: object, tokenizer: Tokenizer) -> TokenIds:
    """Found by their text, which every layout has."""
    added = {tokenizer.tokens[index]: index for index in tokenizer.added}
    if _TOKEN_TEXTS["none"] in tokenizer.tokens:  # the one ordinary token among them
        added[_TOKEN_TEXTS["none"]] = tokenizer.tokens.index(_TOKEN_TEXTS["none"])
    for text in (*_TOKEN_TEXTS.values(), *_TEMPLATE_TOKENS):
        if text not in added:
            raise CheckpointError(
                f"{source} has no {text} token in its vocabulary: "
                "use a LocateAnything checkpoint, with all of its tokenizer files."
            )
    if set(BYTE_TOKENS).difference(tokenizer.tokens):
        raise damaged(source, "lacks some of the 256 single-byte tokens")
    lower_case = tokenizer.tokens.index("none") if "none" in tokenizer.tokens else -1
    found = {name: added[text] for name, text in _TOKEN_TEXTS.items()}
    ids = TokenIds(**found, other_none=lower_case, pad=added.get("<|endoftext|>", -1))
    if any(added.get(f"<{n}>") != ids.coord_start + n for n in range(1001)):
        raise damaged(source, "does not have the tokens <0> to <1000> in a row")
    return ids
