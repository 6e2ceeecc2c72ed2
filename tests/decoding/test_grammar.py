"""The guard's grammar, against a model whose logits are noise or follow a script."""

import re
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from la_jax import MODES, Grammar, Options, prompts
from la_jax.checkpoints import open_checkpoint
from la_jax.checkpoints.huggingface import ADDED, MERGES, VOCAB, read_tokenizer
from la_jax.config import Config
from la_jax.decoding.loop import advance
from la_jax.decoding.sampling import Sampling
from la_jax.decoding.state import Method, Stop, begin
from la_jax.prompts import label_key
from tests.support import read_jsonl, reference

DEMO = open_checkpoint("demo")
CONFIG, TOKENIZER, IDS = DEMO.config, DEMO.tokenizer, DEMO.config.tokens
VOCABULARY, PROMPT, SLOTS, BUDGET = CONFIG.language.vocab_size, 8, 160, 130
CLASSES = ["red", "red square", "Green_Circle", "写真"]
QUERIES = [prompts.detect(CLASSES), prompts.point("a ring"), prompts.gui("ok"), prompts.read_text()]
MARKS = [IDS.ref_start, IDS.ref_end, IDS.box_start, IDS.box_end, IDS.none, IDS.null, IDS.end]


class Table:
    """Stands in for the model: an input's logits are the row of `params` for its position."""

    def __init__(self, rows=None):
        self.rows, self.language = rows, self

    def bind(self, variables):
        return Table(variables["params"])

    def embed(self, token_ids):
        return token_ids

    def __call__(self, x, cache, first_slot, positions, mask):
        return positions - (PROMPT - 1), cache

    def logits(self, places):
        return self.rows[places]


@cache
def decoder(mode, guard):
    method = Method(CONFIG, MODES[mode], guard)

    def decode(rows, grammar, sampling):
        tokens, key = jnp.zeros(SLOTS, jnp.int32), jax.random.key(0)
        state = begin(method.mode, (), tokens, PROMPT, BUDGET, key, method.grammar(grammar))
        return advance(Table(), rows, method, sampling, state, 10 * BUDGET)

    return jax.jit(decode)


def decoded(rows, query, mode, guard=True, **sampling):
    """The answer's text, its tokens' probabilities, and why it ended."""
    grammar = Grammar.of(CONFIG, TOKENIZER, query, SLOTS)
    state = jax.device_get(decoder(mode, guard)(rows, grammar, Sampling.of(Options(**sampling))))
    answer = slice(PROMPT, state.length)
    text = TOKENIZER.decode(state.record.token[answer])
    return text, state.record.probability[answer], Stop(int(state.stop))


def noise(seed):
    """Markup, a few coordinates and the labels' words are likely, so that much is nearly valid."""
    random = np.random.default_rng(seed)
    rows = random.normal(0, random.choice([1, 4]), (SLOTS, VOCABULARY)).astype(np.float32)
    words = [token for name in CLASSES for token in TOKENIZER.encode(name)]
    for tokens in MARKS, words, IDS.coord_start + np.arange(2):
        rows[:, tokens] += random.uniform(0, 14)
    rows[:, IDS.end] -= random.uniform(0, 8)
    return rows


def script(text):
    """The model means to say this, and is less sure that it might end, or name another label."""
    rows = np.zeros((SLOTS, VOCABULARY), np.float32)
    rows[:, [IDS.ref_start, IDS.end, IDS.none]] = 5
    tokens = TOKENIZER.encode(text)
    rows[np.arange(len(tokens)), tokens] = 20
    return rows


def box(*values):
    return f"<box>{''.join(f'<{value}>' for value in values)}</box>"


A, B, NONE, END = box(1, 2, 30, 40), box(5, 6, 70, 80), "<box>None</box>", "<|im_end|>"
each_mode = pytest.mark.parametrize("mode", ["hybrid", "fast", "slow", "verified"])


@each_mode
def test_any_logits_give_a_valid_answer(mode):
    boxes = ends = 0
    for seed in range(60):
        query = QUERIES[seed % len(QUERIES)]
        text, _, stop = decoded(noise(seed), query, mode, temperature=float(seed % 3 == 0))
        assert stop in (Stop.END, Stop.REPETITION, Stop.LENGTH)
        if stop == Stop.LENGTH:
            text = "".join(text.rpartition("</box>")[:2]) + END
        place = rf"<box>(?:<\d+>){{{query.coordinates}}}</box>"
        answers = rf"(?:(?:{place})+(?:{NONE})?|{NONE})"
        label = r"<ref>((?:(?!</?ref>|</?box>|<\d+>|<\|im_end\|>).)*)</ref>"
        opening = "" if len(query.labels) > 1 else f"{answers}?"
        assert re.fullmatch(f"{opening}(?:{label}{answers})*{re.escape(END)}", text, re.S), seed

        parts = re.findall(f"{label}({answers})", text, re.S)
        if query.labels:
            assert {label_key(name) for name, _ in parts} <= set(map(label_key, query.labels))
        found = [(label_key(name), at) for name, rest in parts for at in re.findall(place, rest)]
        assert len(found) == len(set(found)), seed
        boxes, ends = boxes + len(found), ends + (stop != Stop.LENGTH)
    assert boxes > 30 and ends > 30


@each_mode
def test_a_repeat_costs_no_other_class_its_answer(mode):
    query, first = prompts.detect(["1234", "blue"]), "<ref>1234</ref>"  # which fills a block
    for repeats, kept in (A + A, A), (A + B + A + B, A + B), (A + box(30, 40, 1, 2), A):
        text, _, stop = decoded(script(first + repeats), query, mode)
        assert text.startswith(f"{first}{kept}<ref>blue</ref><box>") and text.endswith(END)
        assert stop == Stop.REPETITION


def test_a_label_that_comes_again_cannot_bring_its_box_again():
    first = f"<ref>red</ref>{A}<ref>blue</ref>{A}"
    text, _, _ = decoded(
        script(f"{first}<ref>red</ref>{A}"), prompts.detect(["red", "blue"]), "slow"
    )
    assert text == first + END


def test_a_mended_token_keeps_the_models_own_probability():
    rows = script(f"<ref>red</ref>{A}{END}")
    text, p, _ = decoded(rows, prompts.point("red"), "slow")
    assert text.startswith(f"<ref>red</ref>{box(1, 2)}")
    tokens = TOKENIZER.encode(text)
    np.testing.assert_allclose(p, jax.nn.softmax(rows)[np.arange(len(p)), np.array(tokens)], 1e-4)
    assert p[tokens.index(IDS.box_end)] < 1e-6


@pytest.mark.parametrize(("prompt", "guard"), [("Say anything.", True), (QUERIES[0], False)])
def test_a_raw_prompt_or_no_guard_has_no_grammar(prompt, guard):
    garbled = f"<ref>red squareNone</ref>{box(1, 2, 3)}hello{END}"
    assert decoded(script(garbled), prompt, "slow", guard)[0] == garbled


def test_the_real_models_answers_pass_if_they_repeat_their_label():
    config = Config.locate_anything_3b()
    tokenizer = read_tokenizer([reference("published") / name for name in (VOCAB, MERGES, ADDED)])

    @jax.jit
    def allowed(grammar, tokens):
        return jax.lax.scan(lambda at, t: (at.after(t), at.allows(t)), grammar, tokens)[1]

    refused = []
    for case in read_jsonl(reference("real_answers.jsonl")):
        tokens = tokenizer.encode(case["answer"])
        for task in prompts.detect, prompts.ground:
            grammar = Grammar.of(config, tokenizer, task(case["query"]), 32)
            if not allowed(grammar, np.resize(tokens, 64))[: len(tokens)].all():
                refused.append(case["query"])
    assert refused == ["bhalf", "bhalf"]  # which it answered as "balf"
