"""What is asked about each image, and how the answers become one line of JSON."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from la_jax import prompts
from la_jax.filters import Filters
from la_jax.processing.visual_prompts import VisualPrompt
from la_jax.prompts import Prompt
from la_jax.result import Result, merge_results

Record = dict[str, Any]  # a line of the output


@dataclass(frozen=True)
class Questions:
    """Prompts for one image: each a question of its own, or the groups of one class list."""

    prompts: tuple[Prompt, ...]
    split_classes: tuple[str, ...] = ()
    visual: VisualPrompt | None = None  # that goes with each prompt; its examples have been read
    classes_per_query: int | None = None  # None leaves it to the model

    def in_groups(self, usual: int) -> "Questions":
        """With its class list split, once the model is known."""
        if not self.split_classes:
            return self
        groups = prompts.detect_in_groups(self._named, self.classes_per_query or usual)
        return replace(self, prompts=groups)

    @property
    def classes(self) -> tuple[str, ...]:
        """None with a visual prompt, whose class only the answer names."""
        return () if self.visual else self._named

    @property
    def _named(self) -> tuple[str, ...]:
        names = (name for prompt in self.prompts for name in prompts.classes_of(prompt))
        return tuple(dict.fromkeys(names))

    def visual_identity(self) -> dict[str, Any]:
        """For a job's settings. The examples count by their pixels, so they may be moved."""
        if self.visual is None:
            return {}
        examples = [(e.size, hashlib.sha256(e.tobytes()).hexdigest()) for e in self.visual.examples]
        return self.visual.keywords() | {"visual_prompt": examples}

    def combine(self, answers: Sequence[Result]) -> Record:
        """The answer to each prompt, as one record."""
        record = merge_results(answers, self.classes).to_dict()
        if len(answers) > 1 and not self.split_classes:
            parts = [answer.to_dict() for answer in answers]
            for kind in "detections", "points":
                record[kind] = [
                    entry | {"query": index}
                    for index, part in enumerate(parts)
                    for entry in part[kind]
                ]
            record["queries"] = [
                {"prompt": str(prompt), "answer": answer.answer, "stop_reason": answer.stop_reason}
                for prompt, answer in zip(self.prompts, answers, strict=True)
            ]
        return record


def filtered(record: Record, filters: Filters) -> Record:
    if filters == Filters() or "error" in record:
        return record
    record = dict(record)
    for kind, place in ("detections", "box"), ("points", "point"):
        found = record[kind]
        columns = (
            [each.get(key) for each in found] for key in (place, "label", "score", "unasked")
        )
        record[kind] = [
            each for each, kept in zip(found, filters.keep(*columns), strict=True) if kept
        ]
    return record
