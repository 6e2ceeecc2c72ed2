"""Qwen2's byte-level BPE, with a say in which added tokens count as markup."""

import json
import re
import threading
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

from la_jax.errors import CheckpointError, PromptError

WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# The vocabulary spells each byte as a character: itself if visible, else one from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_TOKENS = [chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte) for byte in range(256)]
_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}

_SHORT_TEXT = 1000  # bytes
_MOST_SMALL_BUILDS = 200  # by then, building the whole BPE would have been as quick
_BUILDING = threading.Lock()


class Tokenizer:
    """Text to token ids and back. Safe to share between threads.

    `tokens` are in id order, `merges` are "left right" in rank order, and `added` holds the ids
    of the tokens that are matched whole, such as `<box>`.
    """

    def __init__(
        self, tokens: Sequence[str], merges: Sequence[str], added: Collection[int]
    ) -> None:
        self.tokens = tuple(tokens)
        self.merges = tuple(merges)
        self.added = frozenset(added)
        self._added_ids = {self.tokens[index]: index for index in self.added}
        self._small_builds = 0

    def encode(self, text: str, markup: Collection[str] | None = None) -> list[int]:
        """Added tokens in `markup` (by default all) become one id each; the rest stay text."""
        whole = frozenset(self._added_ids.keys() & (self._added_ids if markup is None else markup))
        ids = []
        for index, piece in enumerate(_splitter(whole).split(text)):
            if index % 2:
                ids.append(self._added_ids[piece])
            elif piece:
                ids += self._remembered(piece)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Added tokens are kept. Ids outside the vocabulary give nothing."""
        known = (index for index in map(int, ids) if 0 <= index < len(self.tokens))
        return _decode_bytes("".join(map(self._spelling, known)))

    def token_id(self, token: str) -> int:
        index = self._added_ids[token] if token in self._added_ids else self._plain_ids.get(token)
        if index is None:
            raise CheckpointError(
                f"The vocabulary has no token {token!r}: use a LocateAnything checkpoint."
            )
        return index

    def _spelling(self, index: int) -> str:
        return _spell_bytes(self.tokens[index]) if index in self.added else self.tokens[index]

    def _encode_plain(self, text: str) -> list[int]:
        text = unicodedata.normalize("NFC", text)
        try:
            spelled = _spell_bytes(text)
        except UnicodeEncodeError as error:
            raise PromptError(f"{text[:60]!r} is not valid Unicode: give it as UTF-8.") from error
        if len(spelled) > _SHORT_TEXT or self._small_builds >= _MOST_SMALL_BUILDS:
            with _BUILDING:
                bpe = self._whole_bpe
            return bpe(text)
        self._small_builds += 1
        # Building the BPE of all 150,000 tokens takes a second. Only tokens that occur in the
        # text can take part in its merges, and a BPE of those takes two milliseconds.
        occurring = {
            spelled[start:end]
            for start in range(len(spelled))
            for end in range(start + 1, min(start + self._longest, len(spelled)) + 1)
        }
        return self._bpe(occurring & self._plain_ids.keys())(text)

    def _bpe(self, tokens: Collection[str]) -> Callable[[str], list[int]]:
        """An encoder that knows only these tokens, and the merges among them."""
        pairs = (
            f"{token[:cut]} {token[cut:]}"
            for token in tokens
            for cut in range(1, len(token))
            if token[:cut] in tokens and token[cut:] in tokens
        )
        merges = sorted(self._ranks.keys() & pairs, key=self._ranks.__getitem__)
        vocabulary = list(dict.fromkeys([*BYTE_TOKENS, *tokens]))
        bpe = _build_bpe(vocabulary, merges)
        return lambda text: [
            self.token_id(vocabulary[index])
            for index in bpe.encode(text, add_special_tokens=False).ids
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and worker processes get the vocabulary, and build their own encoders."""
        return Tokenizer, (self.tokens, self.merges, self.added)

    @cached_property
    def _remembered(self) -> Callable[[str], list[int]]:
        return lru_cache(maxsize=4096)(self._encode_plain)  # templates and labels keep recurring

    @cached_property
    def _whole_bpe(self) -> Callable[[str], list[int]]:
        return self._bpe(self._plain_ids)

    @cached_property
    def _plain_ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens) if index not in self.added}

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return {merge: rank for rank, merge in enumerate(self.merges) if merge.count(" ") == 1}

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self.tokens))


@lru_cache(maxsize=16)
def _splitter(markup: frozenset[str]) -> re.Pattern[str]:
    """Splits text into plain pieces at even places and markup at odd ones."""
    longest_first = sorted(filter(None, markup), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _spell_bytes(text: str) -> str:
    return "".join(BYTE_TOKENS[byte] for byte in text.encode())


def _decode_bytes(spelled: str) -> str:
    # From tokenizers 1.0 on, a decoder runs only inside a tokenizer. One that knows just these
    # characters takes microseconds to build.
    ids = {character: index for index, character in enumerate(set(spelled))}
    decoder = _build(
        model={"type": "WordLevel", "vocab": ids, "unk_token": ""}, decoder=_BYTE_LEVEL
    )
    return decoder.decode([ids[character] for character in spelled])


def _build_bpe(vocabulary: list[str], merges: list[str]) -> Any:
    split = {"pattern": {"Regex": WORD_PATTERN}, "behavior": "Isolated", "invert": False}
    steps = [{"type": "Split", **split}, _BYTE_LEVEL]
    ids = {token: index for index, token in enumerate(vocabulary)}
    return _build(
        pre_tokenizer={"type": "Sequence", "pretokenizers": steps},
        model={"type": "BPE", "vocab": ids, "merges": merges},
    )


def _build(**parts: dict[str, Any]) -> Any:
    import tokenizers

    # The JSON description is the one way in that tokenizers 0.2x and 1.0 share.
    description = {"version": "1.0", "added_tokens": [], **parts}
    built: Any = tokenizers.Tokenizer.from_str(json.dumps(description))
    return built.compile() if hasattr(built, "compile") else built
