"""`open_checkpoint`: finds what a model's name refers to, and picks the reader of its layout."""

import logging
import os
from functools import partial
from pathlib import Path

from la_jax import demo
from la_jax.checkpoints import finetuned, hub, huggingface, llama_cpp, locate_cpp, orbax, peft
from la_jax.checkpoints.checkpoint import Checkpoint
from la_jax.checkpoints.containers import cannot_read, quoted, read_gguf
from la_jax.errors import CheckpointError

log = logging.getLogger(__name__)


def open_checkpoint(
    model: str | os.PathLike[str],
    mmproj: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    *,
    base: str | os.PathLike[str] | None = None,
) -> Checkpoint:
    """Open `demo`, a file, a folder or a Hub id. Published layouts are mapped, not read.

    `base` is the model under a PEFT adapter, in place of the one that the adapter names.
    """
    checkpoint = _open(model, mmproj, revision, base)
    if os.fspath(model) == demo.NAME and checkpoint.files[0].is_relative_to(demo.MODEL):
        log.warning(
            "The demo model only knows four shapes on a light background: red square, "
            "green circle, blue triangle and yellow ring with a hole in it."
        )
    return checkpoint


def _open(
    model: str | os.PathLike[str],
    mmproj: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    heirs: tuple[Path, ...] = (),
) -> Checkpoint:
    """`heirs` are the runs and adapters being opened that build on this model."""
    name = os.fspath(model)
    tower = None if mmproj is None else _expanded(mmproj)
    try:
        path = _expanded(name)
        if name == demo.NAME and (isinstance(model, str) or not path.exists()):  # Path drops ./
            path = demo.MODEL
        if not (name and path.exists()):
            path, tower = hub.fetch(name, tower, revision)
        elif revision is not None:
            raise CheckpointError(f"{name} is not a Hub id, so it has no revision: drop that.")
        stands_for_folder = path.suffix in (".json", ".safetensors") and not path.is_dir()
        folder = path.parent if stands_for_folder else path
        open_base = partial(_open, heirs=(*heirs, folder.resolve()))
        is_adapter = _is_adapter(path, folder, bool(base))
        run = finetuned.run_of(folder)
        if (is_adapter or run) and folder.resolve() in heirs:
            raise CheckpointError(f"{folder} names itself among its bases.")
        if is_adapter:
            given = os.fspath(base) if base else None
            return peft.read(folder, given, partial(open_base, mmproj=tower))
        if base:
            raise CheckpointError(f"{name} is no PEFT adapter: drop --base.")
        if (folder / peft.CONFIG).exists() and not heirs:
            log.warning("Ignoring the adapter in %s: to apply it, give --base %s.", folder, folder)
        if run:
            checkpoint = finetuned.read(folder, run, open_base)
        else:
            checkpoint = _read_folder(folder, tower) if folder.is_dir() else _read_file(path, tower)
    except OSError as error:
        raise cannot_read(error.filename or name, error) from error
    if tower is not None and tower not in checkpoint.files:
        raise CheckpointError(f"{name} has its own vision tower: drop --mmproj.")
    if folder.resolve() == demo.MODEL.resolve():
        return checkpoint.asked_in_groups_of(demo.CLASSES_PER_QUERY)
    return checkpoint


def _expanded(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)


def _is_adapter(path: Path, folder: Path, has_base: bool) -> bool:
    if not (folder / peft.CONFIG).exists():
        return False
    # A whole model beside an adapter may have it merged in already, so the user has to ask.
    whole = any((folder / name).exists() for name in huggingface.WHOLE_MODEL)
    return not whole or has_base or path.name in (peft.CONFIG, peft.WEIGHTS)


def _read_folder(folder: Path, mmproj: Path | None) -> Checkpoint:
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
