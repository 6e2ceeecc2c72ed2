"""The sequences, losses and gradients of the official trainer."""

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from la_jax import LocateAnything, prepare, unpack
from la_jax.checkpoints.names import tensor_table
from la_jax.ops.masks import dense_mask
from la_jax.processing.chat import answer_ids
from la_jax.processing.patches import to_patches
from la_jax.training.data import TrainingBatch, micro_batches
from la_jax.training.objective import summed_loss
from la_jax.training.sequence import NO_TARGET, training_sequence
from la_jax.training.step import frozen_part, join
from tests.support import DATA, DEMO, read_jsonl

GOLDEN = read_jsonl(DATA / "small" / "training.jsonl")


def example(locator, golden):
    config, tokenizer = locator.config, locator.tokenizer
    inputs = prepare(config, tokenizer, DEMO / golden["image"], golden["prompt"], "worker")
    answer = answer_ids(tokenizer, golden["answer"])
    patches, grid = to_patches(inputs.pixels, config.vision)
    sequence = training_sequence(config, tokenizer, inputs.token_ids.tolist(), answer)
    return TrainingBatch(patches, np.array(grid), sequence)


@pytest.fixture(scope="module")
def loss_and_norms(exact_locator):
    """Of a batch's summed loss, with the norms under the official tensor names."""
    config, params = exact_locator.config, exact_locator.params
    names = GOLDEN[0]["gradient_norms"]
    paths = {
        e.path: e.names["huggingface"]
        for e in tensor_table(config)
        if e.names["huggingface"] in names
    }
    weights = unpack({path: flatten_dict(params, sep="/")[path] for path in paths})
    frozen = frozen_part(params, paths)
    differentiate = jax.jit(
        jax.value_and_grad(
            lambda own, frozen, batch: summed_loss(LocateAnything(config), join(frozen, own), batch)
        )
    )

    def compute(examples):
        # The longest sequence rides along without targets, so that one program serves all.
        longest = example(exact_locator, GOLDEN[2])
        idle = longest.sequence._replace(targets=np.full_like(longest.sequence.targets, NO_TARGET))
        filled = [*examples, *[longest._replace(sequence=idle)] * (3 - len(examples))]
        (batch,) = micro_batches(filled, config, 1, 3)
        loss, gradients = differentiate(weights, frozen, batch)
        return float(loss), {paths[path]: np.linalg.norm(g) for path, g in gradients.items()}

    return compute


@pytest.mark.parametrize("golden", GOLDEN, ids=lambda golden: golden["image"])
def test_sequences_are_the_official_ones(exact_locator, golden):
    sequence = example(exact_locator, golden).sequence
    assert sequence.token_ids.tolist() == golden["input_ids"]
    assert sequence.positions.tolist() == golden["positions"]
    assert sequence.targets.tolist() == golden["targets"]


@pytest.mark.parametrize("golden", GOLDEN, ids=lambda golden: golden["image"])
def test_losses_and_gradient_norms_are_the_official_ones(exact_locator, loss_and_norms, golden):
    loss, norms = loss_and_norms([example(exact_locator, golden)])
    targets = sum(target != NO_TARGET for target in golden["targets"])
    assert loss / targets == pytest.approx(golden["loss"], rel=1e-3)
    means = {name: norm / targets for name, norm in norms.items()}
    assert means == pytest.approx(golden["gradient_norms"], rel=1e-3)


def test_targets_past_the_first_chunk_of_logits_count(exact_locator, loss_and_norms):
    chosen = [GOLDEN[1], GOLDEN[2], GOLDEN[2]]
    counts = [sum(target != NO_TARGET for target in golden["targets"]) for golden in chosen]
    assert sum(counts) > 128
    loss, _ = loss_and_norms([example(exact_locator, golden) for golden in chosen])
    assert loss == pytest.approx(np.dot(counts, [golden["loss"] for golden in chosen]), rel=1e-3)


def test_a_block_sees_itself_and_what_precedes_its_first_token(exact_locator):
    sequence = example(exact_locator, GOLDEN[0]).sequence
    mask = np.asarray(dense_mask(sequence.mask, len(sequence.mask), len(sequence.mask)))
    conversation = 67
    assert (mask[:conversation] == np.tri(conversation, len(mask), dtype=bool)).all()
    for start in range(conversation, len(mask), 6):
        expected = [*range(sequence.positions[start]), *range(start, start + 6)]
        assert all(np.flatnonzero(row).tolist() == expected for row in mask[start : start + 6])
