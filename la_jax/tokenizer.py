"""Qwen2's byte-level BPE, with a say in which added tokens count as markup."""

import json
import re
import threading
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

from la_jax.errors import CheckpointError, PromptError

__all__ = ["Tokenizer"]

WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# The vocabulary spells each byte as a character: itself if visible, else one from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(256 + n): bytes([byte]) for n, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}

_BUILDING = threading.Lock()


class Tokenizer:
    """Text to token ids and back. Safe to share between threads.

    `tokens` are in id order, `merges` are "left right" in rank order, and `added` holds the ids
    of the tokens that are matched whole, such as `<box>`.
    """

    def __init__(self, tokens: Sequence[str], merges: Sequence[str], added: Collection[int]):
        self.tokens = tuple(tokens)
        self.merges = tuple(merges)
        self.added = frozenset(added)
        self._added_ids = {self.tokens[index]: index for index in self.added}

    def encode(self, text: str, markup: Collection[str] | None = None) -> list[int]:
        """Added tokens in `markup` (by default all) become one id each; the rest stay text."""
        whole = frozenset(self._added_ids.keys() & (self._added_ids if markup is None else markup))
        ids = []
        for index, piece in enumerate(_splitter(whole).split(text)):
            if index % 2:
                ids.append(self._added_ids[piece])
            elif piece:
                ids += self._encode_plain(piece)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Added tokens are kept. Ids outside the vocabulary give nothing."""
        known = (index for index in map(int, ids) if 0 <= index < len(self.tokens))
        return b"".join(map(self._bytes, known)).decode("utf-8", "replace")

    def token_id(self, token: str) -> int:
        index = self._added_ids.get(token, self._plain_ids.get(token))
        if index is None:
            raise CheckpointError(
                f"The vocabulary has no token {token!r}: use a LocateAnything checkpoint."
            )
        return index

    def _bytes(self, index: int) -> bytes:
        token = self.tokens[index]
        if index in self.added:
            return token.encode()
        return b"".join(_BYTE_OF.get(character) or character.encode() for character in token)

    def _encode_plain(self, text: str) -> list[int]:
        if re.search("[\ud800-\udfff]", text):
            raise PromptError(f"{text[:60]!r} is not valid Unicode: give the text as UTF-8.")
        with _BUILDING:
            bpe = self._bpe
        return list(bpe.encode(text, add_special_tokens=False).ids)

    @cached_property
    def _plain_ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens) if index not in self.added}

    @cached_property
    def _bpe(self) -> Any:
        return _build_bpe(self._plain_ids, self.merges)


@lru_cache(maxsize=16)
def _splitter(markup: frozenset[str]) -> re.Pattern[str]:
    """Splits text into plain pieces at even places and markup at odd ones."""
    longest_first = sorted(filter(None, markup), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _build_bpe(ids: dict[str, int], merges: Sequence[str]) -> Any:
    import tokenizers

    # The JSON description is the one way in that tokenizers 0.2x and 1.0 share.
    split = {"pattern": {"Regex": WORD_PATTERN}, "behavior": "Isolated", "invert": False}
    spell = {"add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    steps = [{"type": "Split", **split}, {"type": "ByteLevel", **spell}]
    description = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": ids, "merges": merges},
    }
    bpe: Any = tokenizers.Tokenizer.from_str(json.dumps(description))
    return bpe.compile() if hasattr(bpe, "compile") else bpe
