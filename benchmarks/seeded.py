"""A checkpoint of the real model's size with seeded weights, and the job that it is timed on.

It costs what the real model costs and detects nothing. Its vocabulary is the demo's, padded.
"""

import argparse
import logging
import math
from dataclasses import replace
from functools import cache
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
from PIL import Image

from la_jax import Locator, demo
from la_jax.checkpoints import Checkpoint, open_checkpoint
from la_jax.checkpoints.names import EMBEDDING, Entry, tensor_table
from la_jax.config import Config, Precision
from la_jax.conversion.stream import encode
from la_jax.formats import Format, Tensor
from la_jax.loading import place
from la_jax.ops.devices import choose_backends
from la_jax.processing.tokenizer import Tokenizer

CLASSES = ["cat", "remote"]

# Budgets at which noise takes the standard job's number of steps: 7 blocks, or 31 tokens.
BUDGETS: dict[str, int] = {"hybrid": 42, "slow": 31}

_POOL = 2**20  # weights are drawn in runs of 256 from this many, because encoding is slow


def real_config() -> Config:
    """The published sizes, with the demo's token ids."""
    return replace(Config.locate_anything_3b(), tokens=open_checkpoint(demo.MODEL).config.tokens)


def stored_format(entry: Entry, kind: Format) -> Format:
    """As published: a GGUF has its language matmuls quantized and the rest in float32."""
    quantized = entry.path.startswith("language/") and len(entry.shape) == 2
    return kind if kind == Format.BF16 or (quantized and entry.path != EMBEDDING) else Format.F32


def checkpoint(kind: Format, config: Config | None = None) -> Checkpoint:
    config, small = config or real_config(), open_checkpoint(demo.MODEL).tokenizer
    rng = np.random.default_rng(0)
    tensors = {
        entry.path: _tensor(entry, stored_format(entry, kind), rng)
        for entry in tensor_table(config)
    }
    padding = (f"[{index}]" for index in range(len(small.tokens), config.language.vocab_size))
    tokenizer = Tokenizer([*small.tokens, *padding], small.merges, small.added)
    return Checkpoint(config, tensors, tokenizer, "seeded", ())


def locator(source: Checkpoint, device: jax.Device, precision: Precision = "tuned") -> Locator:
    config = choose_backends(source.config, device, precision, precision)
    return Locator(config, place(source, config, device), source.tokenizer, device=device)


def from_flags(description: str) -> tuple[Locator, Path | Image.Image, int]:
    """The model, the image and the number of runs that a benchmark's command line asks for."""
    return from_arguments(parser_for(description).parse_args())


def parser_for(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", type=Path, help="default: seeded q8_0 weights of the real size")
    parser.add_argument("--image", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    return parser


def from_arguments(args: argparse.Namespace) -> tuple[Locator, Path | Image.Image, int]:
    logging.getLogger("la_jax").setLevel(logging.ERROR)  # answers are cut short on purpose
    if args.model:
        return Locator.load(args.model), args.image or image(), args.runs
    return locator(checkpoint(Format.Q8_0), jax.devices()[0]), args.image or image(), args.runs


def narrow_locator() -> Locator:
    """The real language model's layers and heads, so narrow that it answers in moments."""
    config = real_config()
    vision = replace(config.vision, layers=1, width=64, mlp_width=64, heads=2)
    vocabulary = len(open_checkpoint(demo.MODEL).tokenizer.tokens)
    language = replace(config.language, width=64, mlp_width=64, head_size=16, vocab_size=vocabulary)
    source = checkpoint(Format.F32, replace(config, vision=vision, language=language))
    return locator(source, jax.devices("cpu")[0])


def image(width: int = 448, height: int = 448, seed: int = 0) -> Image.Image:
    blotches = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return Image.fromarray(blotches).resize((width, height), Image.Resampling.BICUBIC)


def _tensor(entry: Entry, kind: Format, rng: np.random.Generator) -> Tensor:
    count = math.prod(entry.shape)
    if len(entry.shape) == 1:
        values = rng.normal(entry.path.endswith("weight"), 0.05, count)
        return Tensor(kind, entry.shape, encode(values.astype(np.float32), kind))
    # Small residual branches keep 36 random layers well conditioned.
    writes_residual = entry.path.split("/")[-2] in ("wo", "fc1", "o", "down")
    runs = _runs(kind, 0.5 if entry.path == EMBEDDING else 0.002 if writes_residual else 0.02)
    data = runs[rng.integers(0, len(runs), math.ceil(count / 256))].ravel()
    return Tensor(kind, entry.shape, data[: kind.byte_count(count)])


@cache
def _runs(kind: Format, spread: float) -> np.ndarray:
    values = np.random.default_rng(1).normal(0, spread, (_POOL // 256, 256))
    return encode(values.astype(ml_dtypes.bfloat16).astype(np.float32), kind).reshape(
        len(values), -1
    )
