"""A folder's tokenizer: vocab.json with merges.txt as published, or a tokenizer.json."""

import re
from pathlib import Path
from typing import Any

from la_jax.checkpoints.reading import damaged, quoted, read_text
from la_jax.checkpoints.settings import Fields
from la_jax.processing.tokenizer import Tokenizer

VOCAB, MERGES, ADDED = "vocab.json", "merges.txt", "added_tokens.json"
SETTINGS, SINGLE = "tokenizer_config.json", "tokenizer.json"
MAX_GAP = 2**16  # ids that no token has


def tokenizer_files(present: set[str]) -> list[str]:
    """Which of a folder's or a repository's files make the tokenizer."""
    if SINGLE in present and not {VOCAB, MERGES, ADDED} <= present:
        return [SINGLE]
    return [VOCAB, MERGES, SETTINGS if ADDED not in present and SETTINGS in present else ADDED]


def read_tokenizer(files: list[Path]) -> Tokenizer:
    if len(files) == 1:
        return _read_single(Fields.from_json(files[0]))
    vocab, merges, added = files
    lines = read_text(merges).replace("\r\n", "\n").split("\n")
    # Only the first line is a comment: 96 real merges start with "#".
    rules = [line for line in lines[lines[0].startswith("#version") :] if line]
    return _assemble(vocab.parent, Fields.from_json(vocab), _added_tokens(added), rules)


def _added_tokens(path: Path) -> list[tuple[Any, Any]]:
    fields = Fields.from_json(path)
    if path.name == ADDED:
        return list(fields.values.items())
    by_id = fields.section("added_tokens_decoder")
    return [
        (by_id.section(key).get("content"), int(key) if key.isdecimal() and len(key) < 10 else key)
        for key in by_id.values
    ]


def _read_single(fields: Fields) -> Tokenizer:
    model = fields.section("model")
    model.expect("type", "BPE")
    merges = model.get("merges")
    if isinstance(merges, list) and merges and isinstance(merges[0], list):
        merges = [" ".join(map(str, pair)) for pair in model.items("merges", list)]
    else:
        merges = model.items("merges", str)
    added = [(item.get("content"), item.get("id")) for item in fields.items("added_tokens", dict)]
    return _assemble(fields.source, model.section("vocab"), added, merges)


def _assemble(
    source: object, vocab: Fields, added: list[tuple[Any, Any]], merges: list[str]
) -> Tokenizer:
    """Each token goes to the id stated for it: the files are not in id order."""
    by_id: dict[int, str] = {}
    limit = len(vocab.values) + len(added) + MAX_GAP
    for token, index in (*vocab.values.items(), *added):
        if type(token) is not str or type(index) is not int or not 0 <= index < limit:
            raise damaged(source, f"gives the token {quoted(token)} the id {quoted(index)}")
        if by_id.setdefault(index, token) != token:
            raise damaged(source, f"gives the id {index} to two tokens")
    tokens = [by_id.get(index) or f"[PAD{index}]" for index in range(max(by_id, default=-1) + 1)]
    if re.search("[\ud800-\udfff]", "".join(tokens)):  # JSON can spell these, UTF-8 cannot
        raise damaged(source, "has a token that is not valid Unicode")
    return Tokenizer(tokens, merges, [index for _, index in added])
