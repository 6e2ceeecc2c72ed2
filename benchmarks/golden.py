"""The official code's 270 runs of the small trained model."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from la_jax import Locator, demo

Run = dict[str, Any]

_ANSWERS = Path(__file__).parent.parent / "tests" / "data" / "small" / "answers.jsonl"
_SETTINGS = "template", "mode", "guard", "max_new_tokens", "repetition_penalty"

RUNS: list[Run] = [json.loads(line) for line in _ANSWERS.read_text("utf-8").splitlines()]
GUARDED = [run for run in RUNS if run["weights"] == "hf" and run["guard"]]


def options(run: Run) -> dict[str, Any]:
    return {name: run[name] for name in _SETTINGS if name in run}


def question(run: Run) -> tuple[Path, str]:
    return demo.SCENES.parent / run["image"], run["prompt"]


def by_options(runs: Iterable[Run]) -> list[tuple[dict[str, Any], list[Run]]]:
    """Groups of runs that can share a batch."""
    groups: dict[tuple[Any, ...], list[Run]] = {}
    for run in runs:
        groups.setdefault(tuple(options(run).items()), []).append(run)
    return [(dict(settings), group) for settings, group in groups.items()]


def share_kept(locator: Locator, runs: Sequence[Run]) -> float:
    answers = (locator.ask(*question(run), **options(run)).token_ids for run in runs)
    return sum(ids == run["token_ids"] for ids, run in zip(answers, runs, strict=True)) / len(runs)
