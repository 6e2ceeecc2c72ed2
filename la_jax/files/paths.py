"""Where the cache is, and how paths are written into files that people share.

An absolute path would tell the reader of their folders.
"""

import os
import re
from pathlib import Path, PurePosixPath, PureWindowsPath

import platformdirs

_ROOT = re.compile(r"(?:(?<=file://)|(?<![\w/\\.~<*]))(?:~?/(?![/\s])|~\\|[A-Za-z]:[\\/]|\\\\)")
# A folder's name may hold spaces, but a file's suffix or a sentence's punctuation ends a path.
_FOLDERS = re.compile(r"(?:(?:(?![:,;] |\.\w* | ['\"(-])[^/\\\n])+(?<! )[/\\]+)*")
_LONGEST_PATH = 4096


def cache_folder() -> Path:
    return Path(os.environ.get("LA_JAX_CACHE") or platformdirs.user_cache_dir("la_jax"))


def public_name(path: str | os.PathLike[str]) -> str:
    """A path below the working folder stays as it was given. Any other becomes its last name."""
    text = os.fspath(path)
    pure = PureWindowsPath(text) if PureWindowsPath(text).drive else PurePosixPath(text)
    if not (pure.anchor or text.startswith("~") or ".." in pure.parts):
        return text
    return pure.name or text


def seen_from(folder: Path, path: str | os.PathLike[str]) -> str:
    """A way to `path` that a file in `folder` can hold. `found_from` follows it."""
    whole = Path(os.path.abspath(path))  # noqa: PTH100 (links in the Hub's cache must stay)
    whole, folder = whole.parent.resolve() / whole.name, folder.resolve()
    home = Path(os.path.expanduser("~")).resolve()  # noqa: PTH111 (it never raises)
    if whole.is_relative_to(home) and not folder.is_relative_to(home):
        return f"~/{whole.relative_to(home).as_posix()}"
    if whole.drive != folder.drive:
        return str(whole)
    return Path(os.path.relpath(whole, folder)).as_posix()


def found_from(folder: Path, way: str) -> Path:
    return Path(os.path.normpath(folder.resolve() / os.path.expanduser(way)))  # noqa: PTH111


def without_folders(text: str) -> str:
    """A message with each absolute path in it cut down to `.../name`."""
    parts, done = [], 0
    while root := _ROOT.search(text, done):
        folders = _FOLDERS.match(text, _end_of_real_folders(text, root))
        assert folders
        is_cut = folders.end() > root.end()
        parts += [text[done : root.start()], ".../" if is_cut else root[0]]
        done = folders.end()
    return "".join([*parts, text[done:]])


def _end_of_real_folders(text: str, root: re.Match[str]) -> int:
    """Those that exist are known by that, whatever their names hold."""
    end = root.end()
    for slash in re.compile(r"[/\\]").finditer(text, end, end + _LONGEST_PATH):
        if not os.path.isdir(os.path.expanduser(text[root.start() : slash.end()])):  # noqa: PTH111, PTH112
            break
        end = slash.end()
    return end
