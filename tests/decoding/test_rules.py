"""The block rules, the sampling filters and the guard, without a model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from la_jax.checkpoints import open_checkpoint
from la_jax.decoding import rules
from la_jax.decoding.sampling import Sampling, filtered, pick
from la_jax.decoding.state import Method, Stop, append, begin
from la_jax.modes import MODES
from tests.support import DATA, read_jsonl

CONFIG = open_checkpoint("demo").config
IDS = CONFIG.tokens


def decide(logits, *, hybrid, guard):
    fallback = MODES["hybrid" if hybrid else "fast"].fallback
    block = rules.candidates(
        jax.nn.softmax(logits), logits.argmax(-1), IDS, fallback=fallback, guard=guard
    )
    return rules.commit_block(block, IDS, falls_back=hybrid)


def logits_of(rows, rest=-30.0):
    logits = np.full((6, CONFIG.language.vocab_size), rest, np.float32)
    for row, pairs in zip(logits, rows, strict=True):
        for token, logit in pairs:
            row[token] = logit
    return logits


@pytest.mark.parametrize("mode", ["hybrid", "fast"])
def test_every_golden_block(mode):
    cases = read_jsonl(DATA / "rules" / "blocks.jsonl")
    each = jax.jit(jax.vmap(lambda logits: decide(logits, hybrid=mode == "hybrid", guard=False)))
    commits = jax.device_get(each(np.stack([logits_of(case["logits"]) for case in cases])))
    decided = [
        {
            "commit": tokens[:count].tolist(),
            "then": "stop" if ends else "block" if blocks else "token",
        }
        for tokens, count, ends, blocks in zip(*commits, strict=True)
    ]
    assert decided == [case[mode] for case in cases]


def test_the_guard_does_not_read_a_farewell_as_a_box():
    stray = [[(IDS.null, 5.0), (IDS.coord_start + 7, 0.0)]] * 5
    logits = logits_of([[(IDS.end, 5.0)], *stray])
    official, guarded = (
        jax.jit(decide, static_argnames=("hybrid", "guard"))(logits, hybrid=False, guard=on)
        for on in (False, True)
    )
    assert (official.tokens[0], official.length) == (IDS.box_start, 6)
    assert (guarded.tokens[0], guarded.length, guarded.ends) == (IDS.end, 1, True)


@pytest.mark.parametrize("none", [IDS.none, 1391])
def test_either_spelling_of_none_is_an_empty_box(none):
    ids = IDS.__class__(**vars(IDS) | {"other_none": 1391})
    # Only the rule for an empty box reads this as one, because a word is likelier than `none`.
    second = [(7, 0.5), (none, 0.0)]
    logits = logits_of([[(IDS.box_start, 0)], second, [(IDS.box_end, 0)], *[[(IDS.null, 0)]] * 3])

    @jax.jit
    def commits(p):
        block = rules.candidates(p, p.argmax(-1), ids, fallback=None, guard=True)
        token = rules.commit_token(none, ids, falls_back=True)
        return rules.commit_block(block, ids, falls_back=True), token

    block, token = jax.device_get(commits(jax.nn.softmax(logits)))
    assert block.tokens[: block.length].tolist() == [IDS.box_start, none, IDS.box_end]
    assert block.in_blocks and not token.ends


def test_filtered_out_tokens_are_in_no_top_four():
    """With ties at zero, a vocabulary that began with the coordinates would offer them first."""
    ids = IDS.__class__(**vars(IDS) | {"coord_start": 0, "coord_end": 100})
    p = jax.nn.one_hot(jnp.array([IDS.box_start, *[IDS.null] * 5]), CONFIG.language.vocab_size)
    block = jax.jit(lambda p: rules.candidates(p, p.argmax(-1), ids, fallback=None, guard=False))(p)
    assert block.tolist() == [IDS.box_start, *[IDS.null] * 5]


@pytest.mark.parametrize("vocabulary", [7, 1392])
def test_likeliest_is_top_k_ties_included(vocabulary):
    p = np.random.default_rng(0).integers(0, vocabulary // 3, (50, vocabulary)).astype(np.float32)
    np.testing.assert_array_equal(
        jax.jit(rules.likeliest, static_argnums=1)(p, 5), jax.lax.top_k(p, 5)
    )


def test_the_sampling_filters():
    golden = np.load(DATA / "rules" / "sampling.npz")
    history, run = golden["history"], jax.jit(filtered)
    for settings, expected in zip(
        golden["temperature_top_p_top_k_penalty"], golden["probabilities"], strict=True
    ):
        sampling = Sampling(*settings.astype(np.float32))
        p = jax.nn.softmax(
            run(golden["logits"][None], history, np.array([len(history)]), sampling)
        )[0]
        np.testing.assert_allclose(p, expected, atol=1e-6)
        np.testing.assert_array_equal(p > 0, expected > 0)


def test_picks_follow_the_probabilities():
    p, draws = np.array([0.6, 0.3, 0.1, 0.0], np.float32), 4000
    logits = jnp.tile(jnp.log(p), (draws, 1))
    picks = jax.jit(pick)(logits, jax.random.key(0), jnp.arange(draws), Sampling(1.0, 1.0, 0, 1.0))
    np.testing.assert_allclose(np.bincount(picks, minlength=4) / draws, p, atol=0.025)


def box(*values):
    return [IDS.box_start, *(IDS.coord_start + value for value in values), IDS.box_end]


LABEL = [IDS.ref_start, 40, IDS.ref_end]
BOX, POINT = box(1, 2, 3, 4), box(3, 4)
APPEND = jax.jit(append, static_argnums=0)


def committed(prompt, units, guard=True):
    tokens = np.zeros(64, np.int32)
    tokens[: len(prompt)] = prompt
    method = Method(CONFIG, MODES["hybrid"], guard)
    state = begin(method.mode, (), tokens, len(prompt), 40, jax.random.key(0), method.grammar(None))
    for unit in units:
        padded = np.array(unit + [0] * (6 - len(unit)), np.int32)
        commit = rules.Commit(padded, np.int32(len(unit)), np.False_, np.True_)
        state = APPEND(method, state, commit, np.ones(6), np.arange(6))
        if not state.running:
            break
    return state.record.token[len(prompt) : state.length].tolist(), Stop(int(state.stop))


@pytest.mark.parametrize("place", [BOX, POINT])
@pytest.mark.parametrize("token_by_token", [False, True])
def test_without_a_grammar_a_repeat_is_dropped_and_ends_the_answer(place, token_by_token):
    units = [LABEL, place, place, LABEL]
    units = [[token] for unit in units for token in unit] if token_by_token else units
    assert committed([9] * 8, units) == (LABEL + place, Stop.REPETITION)


def test_without_a_grammar_a_cycle_ends_the_answer():
    other = box(1, 2, 3, 5)
    assert committed([9] * 8, [BOX, other, BOX, other]) == (BOX + other, Stop.REPETITION)


@pytest.mark.parametrize(
    ("prompt", "units", "guard"),
    [
        ([9] * 8, [BOX, LABEL, BOX], True),
        ([9] * 8, [BOX, box(1, 2, 3, 5)], True),
        ([9] * 8, [BOX, POINT], True),
        ([9, 9, *BOX], [BOX], True),
        ([9] * 8, [BOX, BOX], False),
    ],
    ids=["another label", "another box", "box then point", "in the prompt", "no guard"],
)
def test_what_is_no_repeat(prompt, units, guard):
    assert committed(prompt, units, guard) == ([t for unit in units for t in unit], Stop.RUNNING)
