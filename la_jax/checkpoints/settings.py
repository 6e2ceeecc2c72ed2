"""Settings as a file states them, checked one by one and then against each other."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from la_jax.checkpoints.reading import damaged, parse_object, quoted, read_text
from la_jax.checkpoints.vocabulary import grounding_ids
from la_jax.config import CLASSES_PER_QUERY, Config, LanguageConfig, VisionConfig
from la_jax.errors import CheckpointError
from la_jax.processing.tokenizer import Tokenizer

MAX_SIZE = 2**31 - 1
MAX_LAYERS = 512
GROUP_KEY = "classes_per_query"
BLOCK_SIZE = Config.block_size
PUBLISHED_MAX_PATCHES = 25_600
PUBLISHED_MAX_POSITIONS = 32_768
_PUBLISHED_NONE = Config.locate_anything_3b().tokens.none


class Fields:
    """Typed access to a header or a JSON object. A bad value is refused under its own key."""

    def __init__(self, source: object, values: Mapping[str, Any], prefix: str = "") -> None:
        self.source, self.values, self.prefix = source, values, prefix

    @classmethod
    def from_json(cls, path: Path) -> "Fields":
        return cls(path, parse_object(path, read_text(path)))

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def section(self, key: str, default: dict[str, Any] | None = None) -> "Fields":
        value = self.get(key, default)
        self._require(key, isinstance(value, dict), "an object")
        return Fields(self.source, value, f"{self.prefix}{key}.")

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        holds = type(value) is int and least <= value <= MAX_SIZE
        self._require(key, holds, f"a whole number from {least} to {MAX_SIZE}")
        return int(value)

    def counts(self, keys: Mapping[str, str]) -> dict[str, Any]:
        """Several counts, from a table of our names to the file's."""
        return {ours: self.count(theirs) for ours, theirs in keys.items()}

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        self._require(key, _is_number(value) and value > 0, "a number above 0")
        return float(value)

    def items(self, key: str, kind: type, default: list[Any] | None = None) -> list[Any]:
        value = self.get(key, default)
        holds = isinstance(value, list) and set(map(type, value)) <= {kind}
        self._require(key, holds, f"a list of {kind.__name__}")
        return list(value)

    def per_channel(self, key: str) -> tuple[float, ...]:
        value = self.get(key, [0.5] * 3)
        holds = isinstance(value, list) and len(value) == 3 and all(map(_is_number, value))
        self._require(key, holds, "three numbers")
        return tuple(map(float, value))

    def square(self, key: str) -> int:
        sides = self.items(key, int)
        holds = len(sides) == 2 and 0 < sides[0] == sides[1] <= MAX_SIZE
        self._require(key, holds, "two equal sizes")
        return int(sides[0])

    def expect(self, key: str, *allowed: Any) -> None:
        """Refuse a setting that would make this another model than the one we compute."""
        if (value := self.get(key, allowed[0])) not in allowed:
            raise CheckpointError(
                f"{self.source} has {self.prefix}{key} = {quoted(value)}, not {allowed[0]!r}: "
                "use a LocateAnything checkpoint with the published architecture."
            )

    def _require(self, key: str, holds: bool, wanted: str) -> None:
        if not holds:
            found = f"{quoted(self.get(key))} as" if self.get(key) is not None else "no"
            raise damaged(self.source, f"has {found} {self.prefix}{key}, which must be {wanted}")


def make_config(
    source: object, vision: VisionConfig, language: LanguageConfig, tokenizer: Tokenizer
) -> Config:
    """Join the parts, refusing sizes that cannot belong to one model."""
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
            raise damaged(source, f"describes a model with {problem}")
    return Config(vision, language, grounding_ids(source, tokenizer))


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


def with_stated_group(fields: Fields, config: Config) -> Config:
    return replace(config, classes_per_query=fields.count(GROUP_KEY, config.classes_per_query))


def group_setting(config: Config) -> dict[str, int]:
    """What a writer adds to a file's settings. The published layouts have no such key."""
    is_usual = config.classes_per_query == CLASSES_PER_QUERY
    return {} if is_usual else {GROUP_KEY: config.classes_per_query}


def _is_number(value: object) -> bool:
    """Also finite in float32. NaN fails the comparison."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e38
