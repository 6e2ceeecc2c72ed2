"""A dataset's text files, however an editor or a shell saved them; and YAML."""

from pathlib import Path
from typing import Any, NoReturn

from la_jax.errors import DatasetError
from la_jax.files import decode_text

MAX_FILE_BYTES = 4 * 2**30
MAX_YAML_CHARACTERS = 2**20  # the parser is slow, and this holds tens of thousands of names


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES or path.is_char_device():
            raise DatasetError(f"{path} is not a file of at most 4 GiB: split the dataset.")
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DatasetError(f"Cannot read {path} ({cause}): give a readable file.") from error
    if data.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        raise DatasetError(f"{path} is compressed: unpack it, and give the file inside.")
    return data


def read_text(path: Path) -> str:
    """With every line ending as "\\n"."""
    text = decode_text(read_bytes(path), path)
    if text is None or "\0" in text[:4]:  # UTF-32, or UTF-16 with no byte-order mark
        raise DatasetError(f"{path} is in an unknown encoding: save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path) -> list[str]:
    """Without their padding. Blank lines stay, so that the others keep their numbers."""
    text = read_text(path).replace("\ufeff", "").replace("\x1a", "")
    return [line.strip() for line in text.split("\n")]


def parse_yaml(text: str, path: Path) -> Any:
    import yaml  # `detect` does without it

    class Loader(yaml.BaseLoader):
        """Builds only text, lists and mappings, so a class named `no` or `007` keeps its name."""

    def refuse_tag(loader: yaml.BaseLoader, suffix: str, node: yaml.Node) -> NoReturn:
        raise yaml.MarkedYAMLError(problem=f"{node.tag} is never run", problem_mark=node.start_mark)

    for prefix in "tag:yaml.org,2002:python/", "!":
        Loader.add_multi_constructor(prefix, refuse_tag)
    if len(text) > MAX_YAML_CHARACTERS:
        raise DatasetError(f"{path} has over 1 MiB of YAML: keep only the splits and the names.")
    try:
        return yaml.load(text.rstrip("\x1a"), Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        cause = " ".join(str(getattr(error, "problem", None) or error).split())[:200]
        raise DatasetError(f"{path} is not plain YAML{where} ({cause}): mend it there.") from error
