"""What a reader needs to repeat a run: the software, the machine, the inputs and the command."""

import platform
import re
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from la_jax import __version__, demo
from la_jax.config import precision_of
from la_jax.data.dataset import Dataset
from la_jax.files.paths import public_name, without_folders

if TYPE_CHECKING:
    from la_jax.locator import Locator

Citation = dict[str, Any]

_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "pillow", "tokenizers", "hotcoco", "pycocotools")
SETUP = ("versions", "precision", "device")


def cite(
    command: str | None, dataset: Dataset, images: str, locator: "Locator | None" = None
) -> Citation:
    """`images` says which were taken. `command` is None for a call from Python, and `locator` for
    predictions made elsewhere."""
    citation: Citation = {"command": command and without_folders(command), "images": images}
    citation |= {"mends_digest": digest} if (digest := dataset._mends_digest) else {}
    if locator is not None:
        arithmetic, _, device = locator.backend.partition(" on ")  # such as "float32 on cpu"
        precision = precision_of(locator.config.language.backend)
        citation |= {"precision": f"{precision}: {arithmetic.rstrip(',')}", "device": device}
        citation |= {"hooks": patterns} if (patterns := locator.hook_patterns) else {}
    return citation | {"platform": platform.platform(), "versions": dict(_versions())}


def model_name(locator: "Locator") -> str:
    if not locator.files:
        return "parameters in memory"
    first = Path(locator.files[0])
    if first.parent == demo.MODEL:
        return demo.NAME
    if hub := re.search(r"/models--([^/]+)--([^/]+)/snapshots/", first.as_posix()):
        return f"{hub[1]}/{hub[2]}" + (f":{first.name}" if first.suffix == ".gguf" else "")
    return public_name(first if first.suffix == ".gguf" else first.parent)


def earlier_setups(before: Citation, now: Citation) -> list[Citation]:
    """The other versions and devices that gave some answers of the run that `before` cites."""
    last, current = ({name: each[name] for name in SETUP} for each in (before, now))
    older = before.get("earlier")
    setups = [*(older if isinstance(older, list) else ()), last]
    return [setup for at, setup in enumerate(setups) if setup not in (current, *setups[:at])]


@cache
def _versions() -> dict[str, str]:
    own = {"la-jax": __version__, "python": platform.python_version()}
    return own | {name: metadata.version(name) for name in _LIBRARIES}
