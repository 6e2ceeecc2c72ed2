"""One revision of a Hub repository, through `huggingface_hub` or else from its cache."""

import errno
import logging
from pathlib import Path

from la_jax.errors import CheckpointError

log = logging.getLogger(__name__)

INSTEAD = "check the name, or give a local checkpoint's path, or try --model demo"

_LOCAL_FAILURES = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS),
    *(errno.EACCES, errno.EPERM, errno.EEXIST, errno.ENOTDIR),
)


class Repository:
    """`name` is what the user typed. It may be a mistyped path, and the errors allow for that."""

    def __init__(self, name: str, repo_id: str, revision: str) -> None:
        from huggingface_hub import HfApi, constants

        self.name, self.repo_id, self.revision = name, repo_id, revision
        self.snapshot: Path | None = None
        self.failure: Exception | None = None
        try:
            timeout = constants.HF_HUB_ETAG_TIMEOUT  # with none, a dead network hangs for ever
            info = HfApi().model_info(repo_id, revision=revision, timeout=timeout)
            self.files = {file.rfilename for file in info.siblings or []}
        except Exception as error:  # the HTTP library, and so its errors, vary with the version
            self.failure, self.snapshot = error, self._cached_snapshot()
            if self.snapshot is None:
                raise self._refusal(error) from error
            cached = (file for file in self.snapshot.rglob("*") if file.is_file())
            self.files = {file.relative_to(self.snapshot).as_posix() for file in cached}
            log.info("Using the cached %s, since %s.", repo_id, self._explain(error)[0])

    def download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        if file not in self.files:
            raise self.lacks(f"no {file}")
        if self.failure and self.snapshot:
            return self.snapshot / file
        # The first file is asked for by branch, which the cache notes for offline use. The rest
        # are asked for by that file's commit, in case the branch moves meanwhile.
        revision = self.snapshot.name if self.snapshot else self.revision
        try:
            path = Path(hf_hub_download(self.repo_id, file, revision=revision))
        except Exception as error:
            raise self._refusal(error) from error
        self.snapshot = path.parents[file.count("/")]
        return path

    def lacks(self, what: str, remedy: str = INSTEAD) -> CheckpointError:
        if self.failure:
            return self._refusal(self.failure, f" (the cache has {what})")
        return self._error(f"the Hub's {self.repo_id} has {what}", remedy)

    def _cached_snapshot(self) -> Path | None:
        from huggingface_hub import snapshot_download

        try:
            # Asking for no file, because the cache holds only those that a model needed.
            folder = snapshot_download(
                self.repo_id, revision=self.revision, local_files_only=True, ignore_patterns="*"
            )
        except (OSError, ValueError):
            return None
        # An empty ref, as a full disk leaves it, leads to the folder of all snapshots.
        return Path(folder) if Path(folder).name != "snapshots" else None

    def _refusal(self, error: Exception, note: str = "") -> CheckpointError:
        cause, remedy = self._explain(error)
        return self._error(cause + note, remedy)

    def _error(self, cause: str, remedy: str) -> CheckpointError:
        if ":" in self.name:  # only a Hub id has one, and the default model's does
            return CheckpointError(f"Cannot fetch the model {self.name}, since {cause}: {remedy}.")
        return CheckpointError(f"There is no file or folder {self.name!r}, and {cause}: {remedy}.")

    def _explain(self, error: BaseException) -> tuple[str, str]:
        from huggingface_hub import constants, errors

        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        log_in = f"log in with `hf auth login`, or {INSTEAD}"
        match error:
            case errors.OfflineModeIsEnabled():
                cause = "the Hub is switched off by HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE"
                return cause, f"unset that, or {INSTEAD}"
            case errors.HFValidationError():
                return "that is no valid Hub id", INSTEAD
            case errors.GatedRepoError():  # a kind of RepositoryNotFoundError
                return f"the Hub's {self.repo_id} is gated", f"accept its terms and {log_in}"
            case errors.RepositoryNotFoundError():
                return f"the Hub has no public {self.repo_id}", f"if it is private, {log_in}"
            case errors.RevisionNotFoundError():
                return f"the Hub's {self.repo_id} has no revision {self.revision!r}", INSTEAD
            case errors.DisabledRepoError():
                return f"the Hub's {self.repo_id} has been disabled", INSTEAD
            case errors.HfHubHTTPError():
                status = getattr(error.response, "status_code", None)
                remedy = log_in if status in (401, 403) else f"try again later, or {INSTEAD}"
                return f"the Hub refused the request (HTTP {status})", remedy
            case OSError(strerror=str(reason)) if error.errno in _LOCAL_FAILURES:
                cause = f"the Hub's cache {constants.HF_HUB_CACHE} cannot be written ({reason})"
                return cause, "set HF_HUB_CACHE to a writable folder with free space"
        detail = " ".join(str(error).split())[:120] or type(error).__name__
        return f"the Hub cannot be reached ({detail})", f"check the network, or {INSTEAD}"
