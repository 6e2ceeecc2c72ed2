"""Hub ids: choosing the few files that a model needs, and fetching them into the Hub's cache."""

import logging
import re
from pathlib import Path

from la_jax.checkpoints import huggingface, llama_cpp
from la_jax.checkpoints.gguf_file import read_gguf
from la_jax.checkpoints.hub_repository import INSTEAD, Repository
from la_jax.errors import CheckpointError

log = logging.getLogger(__name__)

_HUB_ID = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?::(?P<choice>[^@]+)|/(?P<file>[^@]+\.gguf))?"
    r"(?:@(?P<revision>[^:]+))?",
    re.ASCII,
)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json")
_DEFAULT_TYPE = "q8_0"
_MMPROJ_TYPES = ("bf16", "f32", "f16", "q8_0")  # the weights were trained in bfloat16


def fetch(name: str, mmproj: Path | None, revision: str | None) -> tuple[Path, Path | None]:
    """The cached folder or GGUF file for `name`, and its mmproj if it needs one."""
    parts = _HUB_ID.fullmatch(name)
    if not parts or (parts["repo"].endswith(_FILE_SUFFIXES) and not parts["choice"]):
        raise CheckpointError(
            f"There is no file or folder {name!r}, and that is no Hub id (owner/name): {INSTEAD}."
        )
    if revision and parts["revision"] not in (None, revision):
        raise CheckpointError(f"{name} and the revision {revision!r} disagree: give only one.")
    repository = Repository(name, parts["repo"], parts["revision"] or revision or "main")
    choice = parts["choice"] or parts["file"]
    if not choice and repository.files & {huggingface.INDEX, huggingface.WEIGHTS}:
        return _fetch_folder(repository), mmproj
    chosen = _choose_model(repository, choice)
    log.info("Using %s from %s.", chosen, parts["repo"])
    model = repository.download(chosen)
    if mmproj is not None:
        in_repository = not mmproj.exists() and mmproj.as_posix() in repository.files
        return model, repository.download(mmproj.as_posix()) if in_repository else mmproj
    towers = sorted(filter(llama_cpp.is_mmproj, repository.files))
    if towers and read_gguf(model).architecture == llama_cpp.ARCHITECTURE:
        best = [file for kind in _MMPROJ_TYPES for file in _of_type(towers, kind)] or towers
        return model, repository.download(best[0])
    return model, None


def _fetch_folder(repository: Repository) -> Path:
    config = repository.download(huggingface.CONFIG)
    huggingface.read_settings(config)  # refuse another model before fetching its weights
    for name in huggingface.small_files(repository.files):
        repository.download(name)
    single = huggingface.WEIGHTS in repository.files
    index = config.with_name(huggingface.INDEX)
    for name in [huggingface.WEIGHTS] if single else huggingface.shard_names(index):
        repository.download(name)
    return config.parent


def _choose_model(repository: Repository, choice: str | None) -> str:
    ggufs = sorted(file for file in repository.files if file.lower().endswith(".gguf"))
    models = [file for file in ggufs if not llama_cpp.is_mmproj(file)]
    if choice in ggufs:
        return str(choice)
    if choice is None and len(models) == 1:
        return models[0]
    kind = choice or _DEFAULT_TYPE
    # llama.cpp names its mixes Q4_K_M and Q4_K_S, and takes Q4_K to mean the first.
    found = _of_type(models, kind) or _of_type(models, f"{kind}_m")
    if len(found) == 1:
        return found[0]
    problem = (
        f"{'several files' if found else 'no file'} for {choice!r}"
        if choice
        else "no default model"
    )
    if not models:
        raise repository.lacks(problem if choice else "no safetensors or GGUF model")
    raise repository.lacks(problem, f"put one of {', '.join(found or models)} after a colon")


def _of_type(files: list[str], kind: str) -> list[str]:
    ending = re.compile(rf"(^|[-._/]){re.escape(kind)}\.gguf$", re.IGNORECASE)
    return [file for file in files if ending.search(file)]
