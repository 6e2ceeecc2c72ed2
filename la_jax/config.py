"""Frozen settings: a checkpoint's sizes, and the options of one question.

All are hashable, so they serve as static arguments of `jax.jit`.
"""

import difflib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, get_args

from la_jax.errors import OptionError
from la_jax.modes import MODES

DEFAULT_MODEL = "mudler/locate-anything.cpp-gguf:q8_0"
CLASSES_PER_QUERY = 10  # for a checkpoint that does not say

Precision = Literal["tuned", "exact", "int8"]
Template = Literal["jinja", "worker"]

# Who does the matmuls and the attention: plain JAX in float32, our C++ kernels in 16 or in 8 bits,
# plain JAX in bfloat16, or that with cuDNN's fused attention.
Backend = Literal["reference", "native", "int8", "bfloat16", "cudnn"]


@dataclass(frozen=True)
class VisionConfig:
    """MoonViT, and how images are cut into patches for it."""

    layers: int
    width: int
    mlp_width: int
    heads: int
    patch_size: int
    merge_size: int
    table_size: tuple[int, int]  # height and width of the learned position table
    max_patches: int
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    rope_base: float = 10_000.0
    norm_eps: float = 1e-5
    backend: Backend = "reference"
    # In pixels. It is left out of the repr, by which stored runs know their model.
    max_side: int | None = field(default=None, repr=False)

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    def token_grid(self, grid: tuple[int, int]) -> tuple[int, int]:
        """The height and width in image tokens of a grid of patches."""
        return grid[0] // self.merge_size, grid[1] // self.merge_size

    def image_tokens(self, grid: tuple[int, int]) -> int:
        return math.prod(self.token_grid(grid))


@dataclass(frozen=True)
class LanguageConfig:
    """Qwen2."""

    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    max_positions: int
    rope_base: float
    norm_eps: float
    qkv_bias: bool = True
    backend: Backend = "reference"


@dataclass(frozen=True)
class TokenIds:
    """The tokens that decoding gives a meaning to."""

    image: int  # <IMG_CONTEXT>
    end: int  # <|im_end|>
    box_start: int
    box_end: int
    ref_start: int
    ref_end: int
    coord_start: int  # <0>
    coord_end: int  # <1000>, inclusive
    none: int
    null: int
    text_mask: int
    # `None` and `none` both say that nothing was found, and `none` above is the one that the
    # checkpoint names. This is left out of the repr, by which stored runs know their model.
    other_none: int = field(default=-1, repr=False)
    pad: int = field(default=-1, repr=False, compare=False)  # <|endoftext|>

    def __post_init__(self) -> None:
        if self.other_none < 0:  # the vocabulary has only one spelling
            object.__setattr__(self, "other_none", self.none)

    @property
    def nones(self) -> tuple[int, int]:
        return self.none, self.other_none


@dataclass(frozen=True)
class Config:
    """Everything about a checkpoint but its weights and its vocabulary."""

    vision: VisionConfig
    language: LanguageConfig
    tokens: TokenIds
    # The most classes that the model answers well in one question. It changes no program, so it is
    # left out of comparisons, and out of the repr, by which stored runs know their model.
    classes_per_query: int = field(default=CLASSES_PER_QUERY, repr=False, compare=False)
    block_size: ClassVar[int] = 6  # the block rules are written for <box>, four numbers, </box>

    @classmethod
    def locate_anything_3b(cls) -> "Config":
        """The published model. A checkpoint brings its own configuration."""
        return cls(
            VisionConfig(
                layers=27,
                width=1152,
                mlp_width=4304,
                heads=16,
                patch_size=14,
                merge_size=2,
                table_size=(64, 64),
                max_patches=25_600,
            ),
            LanguageConfig(
                layers=36,
                width=2048,
                mlp_width=11008,
                heads=16,
                kv_heads=2,
                head_size=128,
                vocab_size=152_681,
                max_positions=32_768,
                rope_base=1e6,
                norm_eps=1e-6,
            ),
            TokenIds(
                image=151_665,
                end=151_645,
                box_start=151_668,
                box_end=151_669,
                ref_start=151_672,
                ref_end=151_673,
                coord_start=151_677,
                coord_end=152_677,
                none=4064,
                null=152_678,
                text_mask=151_676,
                other_none=6697,
                pad=151_643,
            ),
        )

    def with_backend(self, language: Backend, vision: Backend | None = None) -> "Config":
        return replace(
            self,
            language=replace(self.language, backend=language),
            vision=replace(self.vision, backend=vision or language),
        )


@dataclass(frozen=True)
class Options:
    """How one question is put and decoded. A temperature of 0 is greedy; a top-k of 0 is off."""

    mode: str = "hybrid"  # a name in MODES
    guard: bool = True
    template: Template = "jinja"
    max_new_tokens: int = 2048
    repetition_penalty: float = 1.0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    # From one token's (logits, the answer so far, its place in the answer) to other logits.
    logits_processor: Callable[..., Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not (self.logits_processor is None or callable(self.logits_processor)):
            raise OptionError("logits_processor is no function: give f(logits, answer, place).")
        check_choice("mode", self.mode, tuple(MODES))
        check_choice("template", self.template, get_args(Template))
        check_count("max_new_tokens", self.max_new_tokens)
        check_count("top_k", self.top_k, least=0)
        check_count("seed", self.seed, least=0)
        if self.guard not in (True, False):
            raise OptionError(f"guard is {self.guard!r}: use True or False.")
        for name, holds, wanted in (
            ("repetition_penalty", lambda x: 1e-35 <= x <= 1e38, "from 1e-35 to 1e38 (1 is off)"),
            ("temperature", lambda x: 0 <= x < math.inf, "of 0 or more (0 is greedy)"),
            ("top_p", lambda x: 0 < x <= 1, "above 0 and at most 1 (1 is off)"),
        ):
            if not (isinstance(value := getattr(self, name), Real) and holds(value)):
                raise OptionError(f"{name} is {value!r}: use a number {wanted}.")

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Options":
        """From a user's keywords, among which may be a slip or another library's option."""
        names = [each.name for each in fields(cls)]
        if unknown := next((name for name in keywords if name not in names), None):
            remedy = f"use {' or '.join(difflib.get_close_matches(unknown, names, 1) or names)}"
            if unknown in ("conf", "iou", "threshold", "min_score", "nms"):
                remedy = "to drop boxes, give min_score or nms to detect or to result.filter"
            raise OptionError(f"There is no option {unknown!r} here: {remedy}.")
        return cls(**keywords)

    def plain(self) -> dict[str, Any]:
        """Those that a flag or a file can hold. A processor counts as a part of the model."""
        return {name: value for name, value in vars(self).items() if name != "logits_processor"}


def precision_of(backend: Backend) -> Precision:
    return "exact" if backend == "reference" else "int8" if backend == "int8" else "tuned"


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise OptionError(f"{name} is {value!r}: use one of {', '.join(choices)}.")


def check_count(name: str, value: object, least: int = 1) -> None:
    most = 2**31 - 1  # counts are int32 on the device
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise OptionError(f"{name} is {value!r}: use a whole number from {least} to {most}.")
