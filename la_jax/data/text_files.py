"""A dataset's text, JSON, JSON Lines and YAML files, however an editor or a shell saved them."""

import json
import re
from pathlib import Path
from typing import Any, NoReturn

from la_jax.data.fields import Record
from la_jax.errors import DatasetError
from la_jax.files import decode_text

COMPRESSED = b"PK\x03\x04", b"\x1f\x8b"  # how zip and gzip start
YAML_SUFFIXES = ".yaml", ".yml"
MAX_FILE_BYTES = 4 * 2**30
MAX_YAML_CHARACTERS = 2**20  # the parser is slow, and this holds tens of thousands of names

# Joined files have byte-order marks between their records, and DOS ends a file with Ctrl-Z.
_BETWEEN_VALUES = re.compile(r"[\s\ufeff\x1a]*")

Records = list[tuple[str, Any]]  # each with its place in the file, for messages


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES or path.is_char_device():
            raise DatasetError(f"{path} is not a file of at most 4 GiB: split the dataset.")
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DatasetError(f"Cannot read {path} ({cause}): give a readable file.") from error
    if data.startswith(COMPRESSED):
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


def read_records(path: Path) -> Records:
    return parse_records(read_text(path), path)


def parse_records(text: str, path: Path) -> Records:
    """The file's JSON values, one after the other; or the items, if it is one list."""
    decoder = json.JSONDecoder(strict=False)
    records: Records = []
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            near = text[max(start, error.pos - 15) : error.pos + 15]
            raise DatasetError(
                f"{path} is not JSON at line {error.lineno}, column {error.colno} ({error.msg}, "
                f"near {near!r}): mend it there, or export it again."
            ) from error
        except (RecursionError, ValueError) as error:
            raise DatasetError(
                f"{path} has too deep a nesting or too long a number from line {line} on: "
                "export it again."
            ) from error
        records.append((f"line {line}", value))
    if not records:
        raise DatasetError(f"{path} is empty: give a JSON or JSONL file.")
    if len(records) == 1 and isinstance(records[0][1], list):
        return [(f"item {number}", item) for number, item in enumerate(records[0][1], 1)]
    return records


def has_key(records: Records, *keys: str) -> bool:
    """Whether any record has any of them."""
    return any(isinstance(record, dict) and key in record for key in keys for _, record in records)


def document_of(records: Records) -> Record:
    """The file's one JSON object. Empty if the file holds anything else."""
    return records[0][1] if len(records) == 1 and isinstance(records[0][1], dict) else {}


def parse_yaml(text: str, path: Path) -> Any:
    import yaml  # `detect` does without it

    class Loader(yaml.BaseLoader):
        """Builds only text, lists and mappings, so a class named `no` or `007` keeps its name."""

        def compose_node(self, parent: Any, index: Any) -> Any:
            """Counts the text as it is with every alias written out."""
            before, is_alias = self.written, self.check_event(yaml.AliasEvent)
            node: Any = super().compose_node(parent, index)
            if is_alias:
                self.written += sizes.get(node, MAX_YAML_CHARACTERS)  # or it holds itself
            else:
                self.written += 1 + (len(node.value) if isinstance(node.value, str) else 0)
                sizes[node] = self.written - before
            if self.written > 2 * MAX_YAML_CHARACTERS:
                raise DatasetError(
                    f"{path} has over 2 MiB of YAML with its aliases: write it plainly."
                )
            return node

        written = 0

    sizes: dict[yaml.Node, int] = {}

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
