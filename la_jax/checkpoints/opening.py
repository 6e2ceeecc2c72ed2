"""From what a user calls a model to the reader of its layout."""

import logging
import os
from pathlib import Path

from la_jax import demo
from la_jax.checkpoints import finetuned, hub, huggingface, llama_cpp, locate_cpp, orbax
from la_jax.checkpoints.checkpoint import Checkpoint
from la_jax.checkpoints.gguf_file import read_gguf
from la_jax.checkpoints.reading import cannot_read, quoted
from la_jax.errors import CheckpointError

log = logging.getLogger(__name__)


def open_checkpoint(
    model: str | os.PathLike[str],
    mmproj: str | os.PathLike[str] | None = None,
    revision: str | None = None,
) -> Checkpoint:
    """Open `demo`, a file, a folder or a Hub id. Published layouts are mapped, not read."""
    name = os.fspath(model)
    tower = None if mmproj is None else Path(os.path.expanduser(mmproj))  # noqa: PTH111
    try:
        path = _local_path(model)
        if path is None:
            path, tower = hub.fetch(name, tower, revision)
        elif revision is not None:
            raise CheckpointError(f"{name} is not a Hub id, so it has no revision: drop that.")
        checkpoint = _read_folder(path, tower) if path.is_dir() else _read_file(path, tower)
    except OSError as error:
        raise cannot_read(error.filename or name, error) from error
    if tower is not None and tower not in checkpoint.files:
        raise CheckpointError(f"{name} has its own vision tower: drop --mmproj.")
    return checkpoint


def _local_path(model: str | os.PathLike[str]) -> Path | None:
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's raises for an unknown user)
    if model not in (demo.NAME, "") and path.exists():
        return path
    if os.fspath(model) == demo.NAME:
        log.warning(
            "The demo model only knows four shapes on a light background: red square, "
            "green circle, blue triangle and yellow ring with a hole in it."
        )
        return demo.MODEL
    return None


def _read_folder(folder: Path, mmproj: Path | None) -> Checkpoint:
    if (folder / finetuned.MARKER).exists():
        return finetuned.read(folder, open_checkpoint)
    if (folder / orbax.MARKER).exists():
        return orbax.read(folder)
    models = sorted(
        file for file in folder.glob("[!.]*.gguf") if not llama_cpp.is_mmproj(file.name)
    )
    has_weights = any(folder.glob("*.safetensors"))
    if (folder / huggingface.CONFIG).exists() and (has_weights or not models):
        return huggingface.read(folder)
    if len(models) == 1:
        return _read_file(models[0], mmproj)
    if models:
        names = ", ".join(file.name for file in models)
        raise CheckpointError(f"{folder} holds several models ({names}): name one of them.")
    raise CheckpointError(
        f"{folder} holds no config.json and no GGUF model: give a checkpoint's folder or file."
    )


def _read_file(path: Path, mmproj: Path | None) -> Checkpoint:
    if path.suffix in (".json", ".safetensors"):
        return _read_folder(path.parent, mmproj)
    file = read_gguf(path)
    match file.architecture:
        case locate_cpp.ARCHITECTURE:
            return locate_cpp.read(file)
        case llama_cpp.ARCHITECTURE:
            return llama_cpp.read(file, mmproj)
        case llama_cpp.MMPROJ_ARCHITECTURE:
            raise CheckpointError(
                f"{path} is only a vision tower: "
                "give it as --mmproj, and the language model's file as --model."
            )
    raise CheckpointError(
        f"{path} holds a model of the architecture {quoted(file.architecture)}: "
        "use a LocateAnything checkpoint."
    )
