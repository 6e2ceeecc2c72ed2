"""Settings of the whole process. Importing this module does not start JAX."""

import contextlib
import os
import tempfile
import warnings
from functools import cache
from pathlib import Path

from la_jax.files import cache_folder

CACHE_BYTES = 2**30


def limit_threads(count: int) -> None:
    """Size XLA's thread pool, which the kernels share. It must not have started; 0 is all cores."""
    if count:
        os.environ["NPROC"] = os.environ["PJRT_NPROC"] = str(count)


def cores() -> int:
    if (limit := os.environ.get("NPROC", "")).isdecimal() and int(limit):
        return int(limit)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def programs_folder() -> Path:
    return cache_folder() / "compiled"


def keeps_programs() -> bool:
    import jax

    values = jax.config.values
    return bool(values["jax_enable_compilation_cache"] and values["jax_compilation_cache_dir"])


def keep_compiled_programs() -> None:
    """Turn on JAX's persistent cache, unless the user has placed it or the folder is unwritable."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    try:
        (folder := programs_folder()).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        _make_room(folder)
    except OSError:
        return
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    # A damaged entry or a full disk only costs a compilation.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
    compilation_cache.reset_cache()  # an earlier compilation may have found it turned off


@cache
def _make_room(folder: Path) -> None:
    """Once in a process. Given a limit of its own, JAX would list every entry at each write."""
    entries = []
    for entry in folder.iterdir():
        with contextlib.suppress(OSError):  # another process may be at it too
            entries.append((entry.stat(), entry))
    total = 0
    for status, entry in sorted(entries, key=lambda e: -max(e[0].st_atime, e[0].st_mtime)):
        total += status.st_size
        if total > CACHE_BYTES or not status.st_size:  # JAX never writes over a failed entry
            with contextlib.suppress(OSError):
                entry.unlink()
