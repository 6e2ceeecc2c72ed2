import copy
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from la_jax.checkpoints import open_checkpoint
from la_jax.checkpoints.huggingface import ADDED, MERGES, VOCAB, read_tokenizer
from la_jax.errors import CheckpointError, PromptError
from la_jax.processing.tokenizer import _build_bpe
from tests.checkpoints.helpers import MODEL
from tests.support import DATA, read_jsonl, reference

WORDS = [
    "red",
    " square",
    " the",
    "instances",
    "'LL",
    "  ",
    "\r\n",
    "12",
    "é",
    "红色",
    "###",
    "lll",
]
TEXTS = st.lists(st.sampled_from(WORDS) | st.text(max_size=5), max_size=12).map("".join)


@pytest.fixture(scope="module")
def small():
    return open_checkpoint(MODEL).tokenizer


@pytest.fixture(scope="module")
def published():
    return read_tokenizer([reference("published") / name for name in (VOCAB, MERGES, ADDED)])


def test_published_tokenizer_gives_the_official_ids(published):
    for case in read_jsonl(DATA / "rules" / "tokenizer.jsonl"):
        assert published.encode(case["text"]) == case["ids"]
        assert published.decode(case["ids"]) == unicodedata.normalize("NFC", case["text"])
    assert sum(merge.startswith("#") for merge in published.merges) == 96


@pytest.mark.parametrize("name", ["small", "published"])
def test_a_bpe_cut_down_to_the_text_agrees_with_the_whole_one(name, request):
    tokenizer = request.getfixturevalue(name)
    whole = _build_bpe(list(tokenizer.tokens[: min(tokenizer.added)]), list(tokenizer.merges))

    @settings(max_examples=60)
    @given(TEXTS)
    def check(text):
        normal = unicodedata.normalize("NFC", text)
        ids = tokenizer.encode(text, markup=())
        assert ids == whole.encode(normal, add_special_tokens=False).ids
        assert tokenizer.decode(ids) == normal

    check()


def test_long_text_from_several_threads(small):
    fresh = copy.deepcopy(small)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(fresh.encode, [" red square" * n for n in range(200, 208)]))
    assert found == [small.encode(" red square") * n for n in range(200, 208)]


def test_only_listed_markup_is_matched(small):
    text = "a</c><|im_end|>"
    separator, end = small.token_id("</c>"), small.token_id("<|im_end|>")
    assert small.encode(text)[1:] == [separator, end]
    ids = small.encode(text, markup={"</c>", "not a token"})
    assert small.added.intersection(ids) == {separator}
    assert small.decode(ids) == text
    assert small.added.isdisjoint(small.encode(text, markup=()))


def test_decode_tolerates_unknown_ids_and_half_characters(small):
    assert small.decode([-1, small.token_id("<box>"), 10**6]) == "<box>"
    assert small.decode(small.encode("红")[:1]) == "\ufffd"


def test_refusals(small):
    with pytest.raises(PromptError, match="not valid Unicode"):
        small.encode("caf\udce9")
    with pytest.raises(CheckpointError, match="no token '<nothing>'"):
        small.token_id("<nothing>")
