"""The decoding modes. Each is one entry of `MODES`, and no other code knows a mode by its name.

This file imports no JAX, so that the commands can list the modes at once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from la_jax.errors import OptionError


@dataclass(frozen=True)
class Fallback:
    """When a block gives up its box, which is then finished one token at a time.

    That happens at a token that fits no box, and at a doubtful coordinate: one whose probability is
    below `probability` while its likeliest rivals lie over `spread` thousandths apart.
    """

    probability: float = 0.9
    spread: int = 60


@dataclass(frozen=True, eq=False, kw_only=True)
class Mode:
    """How an answer is decoded."""

    step: str | Callable[..., Any]  # a function, or the name of one in decoding/steps.py
    blocks: bool  # whether the step feeds a block
    fallback: Fallback | None
    summary: str = ""  # for --help

    def __post_init__(self) -> None:
        if self.step in ("token_step", "block_step", "verified_step"):
            if self.blocks != (blocks := self.step != "token_step"):
                raise OptionError(f"blocks is {self.blocks!r}: use {blocks} with {self.step}.")
            if self.fallback and self.step != "block_step":
                raise OptionError(f"{self.step} never falls back: use fallback=None.")


MODES: dict[str, Mode] = {
    "hybrid": Mode(
        step="block_step",
        blocks=True,
        fallback=Fallback(),
        summary="takes a box a step, and single tokens when in doubt",
    ),
    "slow": Mode(step="token_step", blocks=False, fallback=None, summary="takes a token a step"),
    "fast": Mode(
        step="block_step", blocks=True, fallback=None, summary="always takes a box a step"
    ),
    "verified": Mode(
        step="verified_step",
        blocks=True,
        fallback=None,
        summary="gives slow's answer in fewer steps",
    ),
}
SHIPPED_MODES = tuple(MODES.values())  # as opposed to those that a program adds
