"""A run's identity is all that decides its results. It resumes only under the same one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from la_jax.errors import OutputError

Identity = Mapping[str, Any]  # the dataset, the model and the settings

UNRECORDED = "not recorded"  # stands for what an older file does not tell, and fits any value

# How to report a change in the fields that are digests, whose values would tell nobody anything.
_DIGESTS = {
    "set": "another dataset",
    "model": "another model",
    "mends_digest": "other rotations of boxes or images",
    "images_digest": "other images",
    "edits": "other edits of the model's code",
    "loss": "another loss",
    "optimizer": "another optimizer",
}


def check_same_run(folder: Path, before: Identity, identity: Identity, hint: str = "") -> None:
    """Refuse to resume if a field of `identity`, which may be incomplete, had another value."""
    changed = {k: now for k, now in identity.items() if before.get(k) not in (now, UNRECORDED)}
    changes = "; ".join(
        _DIGESTS.get(name) or f"{name} {before.get(name)}, not {now}"
        for name, now in changed.items()
        if "set" not in changed or not name.endswith("_digest")  # which follow from the dataset
    )
    if changes:
        raise OutputError(
            f"{folder} holds a run with {changes}: repeat its command to resume it, "
            f"or choose another --output{hint}."
        )
