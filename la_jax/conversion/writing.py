"""One conversion from start to end: choose the types, check the room, write atomically."""

import logging
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tqdm import tqdm

from la_jax.checkpoints import Checkpoint
from la_jax.conversion import huggingface, locate_cpp, orbax, peft
from la_jax.conversion.stream import Stream
from la_jax.conversion.targets import check_target
from la_jax.errors import OutputError
from la_jax.files import atomic, clear_leftovers, free_name, in_bytes
from la_jax.formats import FLOAT_TYPES, Format
from la_jax.runs.journal import locked
from la_jax.runtime.settings import cores

log = logging.getLogger(__name__)

_WRITERS = {"huggingface": huggingface.write, "gguf": locate_cpp.write, "orbax": orbax.write}
_IN_WORDS = {
    "huggingface": "a Hugging Face folder",
    "gguf": "a GGUF file",
    "orbax": "an Orbax checkpoint",
    "peft": "a PEFT adapter",
}


def convert(
    checkpoint: Checkpoint,
    target: str | os.PathLike[str],
    tensor_type: str | None = None,
    *,
    layout: str | None = None,
    threads: int = 0,
    progress: bool = False,
) -> None:
    """Write `checkpoint`, with its adapters merged, to a `target` that does not exist yet.

    `layout` is huggingface, gguf or orbax; by default the suffix .gguf or .orbax decides.
    The layout peft merges nothing, and writes only what was trained.
    `tensor_type` defaults to q8_0 for GGUF, and else to the source's float type or bf16.
    """
    target = Path(target)
    layout = check_target(target, layout, tensor_type)
    if layout == "peft":
        checkpoint = peft.trained_part(checkpoint)
    formats = _choose_formats(checkpoint, layout, tensor_type)
    quiet = 0.1 if sys.stderr.isatty() else 30  # seconds; a log file gets few updates
    pace: dict[str, Any] = {"delay": 0.5, "mininterval": quiet, "maxinterval": 60}
    bar = tqdm(unit="B", unit_scale=True, disable=not progress, **pace)
    busy = f"Another command is writing {target}: wait, or choose another name."
    with locked(target, busy), bar, ThreadPoolExecutor(threads or cores()) as pool:
        stream = Stream(checkpoint, formats, pool, bar.update)
        bar.total = size = sum(map(stream.size, formats))
        if size > (free := shutil.disk_usage(target.resolve().parent).free):
            raise OutputError(
                f"{target} needs {in_bytes(size)} and its disk has {in_bytes(free)} free: "
                "make room, or choose another place or a smaller type."
            )
        clear_leftovers(target.resolve().parent, [target.resolve().name])
        with atomic(target, _move_unless_taken) as draft:
            if layout == "peft":
                peft.write(stream, draft, target)
            else:
                _WRITERS[layout](stream, draft)
    log.info("Wrote %s, %s with %s of weights.", target, _IN_WORDS[layout], in_bytes(size))


def _move_unless_taken(draft: Path, target: Path) -> None:
    """Converting takes minutes, in which something else may have appeared under the name."""
    is_empty_folder = draft.is_dir() and target.is_dir() and not any(target.iterdir())
    if os.path.lexists(target) and not is_empty_folder:
        other = draft.rename(free_name(target, ".new"))
        raise OutputError(f"{target} appeared while converting: the result is {other} instead.")
    draft.replace(target)


def _choose_formats(checkpoint: Checkpoint, layout: str, name: str | None) -> dict[str, Format]:
    stored = {tensor.format for tensor in checkpoint.tensors.values()}
    if layout == "gguf":
        formats = locate_cpp.formats(checkpoint, Format[(name or "q8_0").upper()])
    else:
        default = next(iter(stored)) if len(stored) == 1 else None
        name = name or (default.name if default in FLOAT_TYPES else "bf16")
        formats = dict.fromkeys(checkpoint.tensors, Format[name.upper()])
    if any(
        tensor.format not in (*FLOAT_TYPES, formats[path])
        for path, tensor in checkpoint.tensors.items()
    ):
        log.warning("The source is quantized, so the result keeps its rounding errors.")
    return formats
