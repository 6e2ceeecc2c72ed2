"""Hub ids: choosing the few files that a model needs, and having `huggingface_hub` fetch them.

If the Hub fails, the same choice is made among the files in its cache. Only the library writes
there. It is slow to import, so the functions that use it import it.
"""

import contextlib
import errno
import logging
import os
import re
import shutil
from collections.abc import Collection
from http import HTTPStatus
from pathlib import Path

from la_jax.checkpoints import huggingface, llama_cpp, peft
from la_jax.checkpoints.containers import read_gguf
from la_jax.errors import CheckpointError
from la_jax.files import in_bytes

log = logging.getLogger(__name__)

_HUB_ID = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?::(?P<choice>[^@]+)|/(?P<file>[^@]+\.gguf))?"
    r"(?:@(?P<revision>[^:]+))?",
    re.ASCII,
)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json")
_MAIN, _DEFAULT_TYPE = "main", "q8_0"
_MMPROJ_TYPES = ("bf16", "f32", "f16", "q8_0")  # the weights were trained in bfloat16

_INSTEAD = "check the name, or give a local checkpoint's path, or try --model demo"
_LOG_IN = "log in with `hf auth login`"
_WITHOUT_XET = "set HF_HUB_DISABLE_XET=1 to download over plain HTTPS"
# By the name of the library's error: the cause, and the remedy that goes before `_INSTEAD`.
_ERRORS = {
    "OfflineModeIsEnabled": (
        "the Hub is switched off by HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE",
        "unset that, or ",
    ),
    "HFValidationError": ("that is no valid Hub id", ""),
    "GatedRepoError": ("the Hub's {repo} is gated", f"accept its terms and {_LOG_IN}, or "),
    "RepositoryNotFoundError": (
        "the Hub has no public {repo}",
        f"if it is private, {_LOG_IN}, or ",
    ),
    "RevisionNotFoundError": ("the Hub's {repo} has no revision {revision!r}", ""),
    "DisabledRepoError": ("the Hub's {repo} has been disabled", ""),
}
_DISK_ERRORS = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS),
    *(errno.EACCES, errno.EPERM, errno.EEXIST, errno.ENOTDIR),
)

Fetched = tuple[Path, Path | None]  # a folder or a GGUF file, and its mmproj if it needs one


class _HubError(Exception):
    """The Hub did not deliver. The arguments are the cause and the remedy."""


class _LacksError(Exception):
    """A commit does not hold the model. The arguments are what it has, and the remedy."""


def fetch(name: str, mmproj: Path | None, revision: str | None) -> Fetched:
    """The model `name` in the cache, brought up to date if the Hub allows."""
    parts = _HUB_ID.fullmatch(name)
    if not parts or (parts["repo"].endswith(_FILE_SUFFIXES) and not parts["choice"]):
        raise CheckpointError(
            f"There is no file or folder {name!r}, and that is no Hub id (owner/name): {_INSTEAD}."
        )
    if revision and parts["revision"] not in (None, revision):
        raise CheckpointError(f"{name} and the revision {revision!r} disagree: give only one.")
    repo, revision = parts["repo"], parts["revision"] or revision or _MAIN
    choice, commit = parts["choice"] or parts["file"], None
    try:
        commit = _HubCommit(repo, revision)
        if not _is_folder(commit.files, choice):
            choice = _choose_gguf(commit.files, choice)  # so that no other can stand in for it
            log.info("Using %s from %s.", choice, repo)
        fetched = _get_model(commit, choice, mmproj)
        commit.record()
        return fetched
    except _LacksError as lack:
        raise _refusal(name, f"the Hub's {repo} has {lack.args[0]}", lack.args[1]) from None
    except _HubError as failure:
        (cause, remedy), notes = failure.args, []
        for cached in _cached_commits(repo, revision):
            try:
                fetched = _get_model(cached, choice, mmproj)
            except _LacksError as lack:
                notes.append(f" (the cache has {lack.args[0]})")
            except CheckpointError as damage:
                notes.append(f" (the cached {str(damage).rpartition(': ')[0]})")
            else:
                level = logging.WARNING if commit else logging.INFO  # if known to be out of date
                log.log(level, "Using the cached %s, since %s.", fetched[0], cause)
                return fetched
        note = notes[0] if notes and not commit else ""
        raise _refusal(name, cause + note, remedy) from failure.__cause__


class _Commit:
    """What the cache holds of one commit."""

    def __init__(self, folder: Path) -> None:
        cached = filter(Path.is_file, folder.rglob("*"))
        self.folder, self.files = folder, {file.relative_to(folder).as_posix() for file in cached}

    def get(self, *files: str) -> list[Path]:
        if absent := [file for file in files if file not in self.files]:
            raise _LacksError(f"no {absent[0]}", _INSTEAD)
        return [self.folder / file for file in files]


class _HubCommit(_Commit):
    """The commit that `revision` names on the Hub now. Its files are fetched on demand."""

    def __init__(self, repo: str, revision: str) -> None:
        from huggingface_hub import HfApi, constants

        timeout = constants.HF_HUB_ETAG_TIMEOUT  # with none, a dead network hangs for ever
        try:
            info = HfApi().model_info(repo, revision=revision, timeout=timeout, files_metadata=True)
        except Exception as error:  # the HTTP library, and so its errors, vary with the version
            raise _explained(error, repo, revision, downloading=False) from error
        self.repo, self.revision, self.sha = repo, revision, info.sha or revision
        self.listing = {file.rfilename: file for file in info.siblings or []}
        self.folder, self.files = _cache_of(repo) / "snapshots" / self.sha, set(self.listing)
        self.fetched: list[str] = []

    def get(self, *files: str) -> list[Path]:
        # Not snapshot_download, whose threads hold up Ctrl-C until their files are complete.
        from huggingface_hub import hf_hub_download

        paths = super().get(*files)
        try:
            self._check_room([file for file in files if not (self.folder / file).exists()])
            for file in files:  # by commit: by branch, the ref would move before the file is there
                hf_hub_download(self.repo, file, revision=self.sha)
        except _HubError:
            raise
        except Exception as error:
            raise _explained(error, self.repo, self.revision, downloading=True) from error
        self.fetched += files
        return paths

    def record(self) -> None:
        """Asking by branch for a file that is here makes the library move the cache's ref."""
        from huggingface_hub import hf_hub_download

        if self.sha not in (self.revision, _target(_cache_of(self.repo) / "refs" / self.revision)):
            with contextlib.suppress(Exception):  # a shared cache may be read-only
                hf_hub_download(self.repo, self.fetched[0], revision=self.revision)

    def _check_room(self, files: list[str]) -> None:
        """A file's hash names it in `blobs`, whichever commit it came with."""
        blobs, listed = _cache_of(self.repo) / "blobs", map(self.listing.__getitem__, files)
        sizes = {file.lfs.sha256 if file.lfs else file.blob_id: file.size or 0 for file in listed}
        needed = sum(size for blob, size in sizes.items() if not (blobs / str(blob)).exists())
        free = shutil.disk_usage(next(filter(Path.exists, (blobs, *blobs.parents)))).free
        if needed > free:
            left = sum(file.stat().st_size for file in blobs.glob("*.incomplete"))
            note = f" ({in_bytes(left)} are in unfinished downloads, *.incomplete)" if left else ""
            raise _HubError(
                f"the download needs {in_bytes(needed)} "
                f"and {blobs} has {in_bytes(free)} free{note}",
                "make room, or set HF_HUB_CACHE to a folder on another disk",
            )


def _cached_commits(repo: str, revision: str) -> list[_Commit]:
    """The commit that `revision` last named; for main, then the earlier ones, newest first.

    The ref may have moved on without this model: for another model in the same repository, or in
    another program's failed update. A commit that a tag or another branch names is not main's.
    """
    cache = _cache_of(repo)
    ref, folders = cache / "refs" / revision, list(cache.glob("snapshots/*/"))
    found = [folder for folder in folders if folder.name == (_target(ref) or revision)]
    if revision == _MAIN and ref.exists():
        named = set(map(_target, cache.glob("refs/**/*")))
        earlier = (folder for folder in folders if folder.name not in named)
        found += sorted(earlier, key=os.path.getmtime, reverse=True)
    return list(map(_Commit, found))


def _cache_of(repo: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE).expanduser().resolve() / f"models--{repo.replace('/', '--')}"


def _target(ref: Path) -> str:
    return ref.read_text("utf-8", "replace").strip() if ref.is_file() else ""


def _get_model(commit: _Commit, choice: str | None, mmproj: Path | None) -> Fetched:
    """Settings come first, so that another model is refused before its weights are fetched."""
    if not _is_folder(commit.files, choice):
        (model,) = commit.get(_choose_gguf(commit.files, choice))
        return model, _get_mmproj(commit, model, mmproj)
    if commit.files & huggingface.WHOLE_MODEL:
        huggingface.read_settings(*commit.get(huggingface.CONFIG))
        commit.get(*huggingface.small_files(commit.files))
        commit.get(*huggingface.weight_files(commit.folder, commit.files))
    else:
        peft.read_settings(*commit.get(peft.CONFIG))
        commit.get(peft.WEIGHTS)
    return commit.folder, mmproj


def _is_folder(files: set[str], choice: str | None) -> bool:
    return not choice and bool(files & {*huggingface.WHOLE_MODEL, peft.CONFIG})


def _choose_gguf(files: Collection[str], choice: str | None) -> str:
    ggufs = sorted(file for file in files if file.lower().endswith(".gguf"))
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
    remedy = f"put one of {', '.join(found or models)} after a colon" if models else _INSTEAD
    if choice:
        raise _LacksError(f"{'several files' if found else 'no file'} for {choice!r}", remedy)
    raise _LacksError("no default model" if models else "no safetensors or GGUF model", remedy)


def _get_mmproj(commit: _Commit, model: Path, given: Path | None) -> Path | None:
    if given is not None:
        in_repository = not given.exists() and given.as_posix() in commit.files
        return commit.get(given.as_posix())[0] if in_repository else given
    if read_gguf(model).architecture != llama_cpp.ARCHITECTURE:
        return None
    if not (towers := sorted(filter(llama_cpp.is_mmproj, commit.files))):
        raise _LacksError("no mmproj", "name one with --mmproj")
    best = [file for kind in _MMPROJ_TYPES for file in _of_type(towers, kind)] or towers
    return commit.get(best[0])[0]


def _of_type(files: list[str], kind: str) -> list[str]:
    ending = re.compile(rf"(^|[-._/]){re.escape(kind)}\.gguf$", re.IGNORECASE)
    return [file for file in files if ending.search(file)]


def _explained(error: BaseException, repo: str, revision: str, downloading: bool) -> _HubError:
    if type(error).__name__ == "LocalEntryNotFoundError":  # the request before a download failed
        error, downloading = error.__cause__ or error, False
    if known := _ERRORS.get(type(error).__name__):
        return _HubError(known[0].format(repo=repo, revision=revision), known[1] + _INSTEAD)
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return _http_error("the Hub", status, _INSTEAD)
    text = " ".join(str(error).split())  # hf_xet's errors have their cause only in their text
    stated = re.search(r"\(os error (\d+)\)", text)
    if (number := int(stated[1]) if stated else getattr(error, "errno", 0)) in _DISK_ERRORS:
        cause = f"the cache {_cache_of(repo).parent} cannot be written ({os.strerror(number)})"
        return _HubError(cause, "set HF_HUB_CACHE to a writable folder with free space")
    detail = text[:120] or type(error).__name__
    if not downloading:
        return _HubError(
            f"the Hub cannot be reached ({detail})", f"check the network, or {_INSTEAD}"
        )
    if stated := re.search(r"\b(?:error \(|status:? )([45]\d\d)\b", text):
        return _http_error("the Hub's Xet storage", int(stated[1]), _WITHOUT_XET)
    return _HubError(f"the download failed ({detail})", f"check the network, or {_WITHOUT_XET}")


def _http_error(server: str, status: int, otherwise: str) -> _HubError:
    cause, remedy = "refused the request", "try again later"
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        cause, remedy = "denied access", _LOG_IN
    elif status == HTTPStatus.TOO_MANY_REQUESTS:
        cause = "has had too many requests from here"
        remedy = f"wait a few minutes, or {_LOG_IN} for a higher limit"
    elif status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        cause = "is out of service"
    return _HubError(f"{server} {cause} (HTTP {status})", f"{remedy}, or {otherwise}")


def _refusal(name: str, cause: str, remedy: str) -> CheckpointError:
    """`name` is what the user typed. It may be a mistyped path, and the words allow for that."""
    if ":" in name:  # only a Hub id has one, and the default model's does
        return CheckpointError(f"Cannot fetch the model {name}, since {cause}: {remedy}.")
    return CheckpointError(f"There is no file or folder {name!r}, and {cause}: {remedy}.")
