"""Does the default map find the object? Measured against what was drawn in the demo's scenes."""

import json
from copy import copy

import numpy as np
import pytest
from PIL import Image

from la_jax import prompts
from la_jax.explain.pooling import consensus, coverage, normalised, replicated
from tests.support import SCENES, lengthy

SPOILERS = ("first token", "shared corner", "own token", "flat noise", "spiky noise")


@pytest.fixture(scope="module", params=["slow", "hybrid"])
def scenes(request, tuned_locator):
    """Each scene's explanation, and the drawn box that each of its boxes stands for."""
    coco = json.loads((SCENES / "instances.json").read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    found = []
    for image in coco["images"]:
        drawn = {}
        for entry in (each for each in coco["annotations"] if each["image_id"] == image["id"]):
            x, y, width, height = entry["bbox"]
            drawn.setdefault(names[entry["category_id"]], []).append([x, y, x + width, y + height])
        if drawn:
            question = SCENES / image["file_name"], prompts.detect(list(drawn)[:3])
            explanation = tuned_locator.explain(*question, mode=request.param)
            boxes = zip(explanation.result.labels, explanation.result.xyxy, strict=True)
            truths = [min(drawn[name], key=lambda t: np.abs(t - at).sum()) for name, at in boxes]
            found.append((explanation, truths))
    assert sum(len(truths) for _, truths in found) > 60
    return found


def mean_lift(scenes, **options):
    """The mass inside the drawn box over the box's share of the image, counted in pixels."""
    lifts = []
    for explanation, truths in scenes:
        for index, truth in enumerate(truths):
            heat = Image.fromarray(explanation.heatmap(index, **options))
            pixels = np.asarray(heat.resize(explanation.result.size, Image.Resampling.NEAREST))
            x1, y1, x2, y2 = np.round(truth).astype(int)
            lifts.append(pixels[y1:y2, x1:x2].mean() / pixels.mean())
    return np.mean(lifts)


def spoiled(explanation, random):
    """The same explanation, with three heads in four replaced at every position that it replays."""
    real, replay = explanation._replay, copy(explanation._replay)
    vars(replay).pop("idle_attention", None)
    heads, tokens = random.permutation(list(np.ndindex(3, 8)))[:18], np.prod(real.grid)
    own_tokens = random.integers(tokens, size=len(heads))

    def spoil(weights):
        for number, (layer, head) in enumerate(heads):
            kind, own = SPOILERS[number % len(SPOILERS)], weights[layer, head]
            own[:] = 0
            evenness = 0.1 if kind == "spiky noise" else 1
            own[real.image_slots] = random.dirichlet(np.full(tokens, evenness))
            if not kind.endswith("noise"):
                pull = random.uniform(0.7, 0.98)
                token = real.image_slots.start + (own_tokens[number] if kind == "own token" else 0)
                own *= 1 - pull
                own[0 if kind == "first token" else token] += pull
        return weights

    def attention(*arguments):
        trace = real._attention(*arguments)
        for token in range(trace.weights.shape[2]):
            spoil(trace.weights[:, :, token])
        return trace

    replay._attention, replay._traces = attention, {}
    explanation = copy(explanation)
    explanation._replay = replay
    return explanation


@lengthy
def test_the_default_map_localises_better_than_the_mean(scenes):
    default, mean = mean_lift(scenes), mean_lift(scenes, pooling="mean")
    oblong = mean_lift([pair for pair in scenes if len(set(pair[0].result.size)) == 2])
    print(f"default {default:.2f}, on oblong images {oblong:.2f}, plain mean {mean:.2f}")
    agreed = mean_lift(scenes, pooling="consensus")
    print(f"consensus {agreed:.2f}")
    assert min(default, oblong, agreed) >= 5
    assert default > mean + 1


@lengthy
def test_the_consensus_survives_three_heads_in_four_being_sinks_and_noise(scenes):
    random = np.random.default_rng(0)
    ruined = [(spoiled(explanation, random), truths) for explanation, truths in scenes]
    default, agreed, mean = (
        mean_lift(ruined, pooling=pooling) for pooling in ("replicated", "consensus", "mean")
    )
    print(f"spoiled: default {default:.2f}, consensus {agreed:.2f}, plain mean {mean:.2f}")
    assert agreed >= 5
    assert mean < 2.5
    assert default > mean + 0.5  # the two or three heads left that agree could be chance


def test_the_default_finds_the_demos_heads_among_552_of_sinks_and_noise(scenes):
    random, lifts = np.random.default_rng(0), []
    for explanation, truths in scenes:
        cells = np.prod(explanation.grid)
        noise = random.dirichlet(np.full(cells, 0.5), (2, 552))
        noise[:, :276] = 0.2 * noise[:, :276] + 0.8 * (np.arange(cells) == 0)
        own = explanation.box(0)._summary[0], explanation._replay.idle_attention
        maps, idle = np.concatenate([np.reshape(own, (2, 24, cells)), 0.4 * noise], axis=1)
        inside = coverage(np.reshape(truths[0], (2, 2)) / explanation.result.size, explanation.grid)
        heats = replicated(maps, idle), consensus(maps, idle), maps.mean(axis=0)
        lifts.append([normalised(heat) @ inside.ravel() / inside.mean() for heat in heats])
    default, agreed, mean = np.mean(lifts, axis=0)
    print(f"among 576: default {default:.2f}, consensus {agreed:.2f}, plain mean {mean:.2f}")
    assert default > 3 * mean


def test_the_consensus_keeps_its_released_values():
    random = np.random.default_rng(0)
    maps, idle = random.dirichlet(np.full(4, 0.5), (2, 12))
    released = [1.4100239, 0.028968916, 0.094912616, 8.7880136e-13]  # from commit e2e2c15
    assert consensus(maps, idle) == pytest.approx(released, rel=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_heads_that_agree_by_chance_make_no_peak(seed):
    maps, idle = 0.6 * np.random.default_rng(seed).dirichlet(np.full(256, 0.02), (2, 576))
    assert normalised(consensus(maps, idle)).max() > 0.1
    assert replicated(maps, idle).max() < 0.02


def test_a_small_rise_that_all_heads_share_stays_small():
    idle = np.full((16, 256), 0.5 / 256)
    maps = idle.copy()
    maps[:, 7] *= 2.5
    assert normalised(consensus(maps, idle))[7] == 1
    assert replicated(maps, idle)[7] == pytest.approx(2.5 / 257.5)


def test_the_default_is_the_replicated_pooling(explanation):
    box = explanation.box(0)
    for default in explanation.heatmap(0), box.heatmap():
        assert np.array_equal(default, box.heatmap(pooling="replicated"))
        assert not np.allclose(default, box.heatmap(pooling="consensus"), atol=1e-3)


def test_it_does_not_peek_at_the_box(explanation):
    gaze = explanation.box(0)
    gaze.place = np.array([0.0, 0, 10, 10])
    assert np.array_equal(gaze.heatmap(), explanation.heatmap(0))


@pytest.mark.parametrize("pool", [replicated, consensus])
def test_a_few_heads_among_the_real_models_576_are_found(pool):
    random = np.random.default_rng(0)
    maps, idle = 0.2 * random.dirichlet(np.full(256, 0.1), (2, 576))
    maps[:300, 0] = idle[:300, 0] = 0.7
    maps[-12:, 100:110] += 0.05
    assert normalised(maps.mean(axis=0))[100:110].sum() < 0.05
    assert normalised(pool(maps, idle))[100:110].sum() > 0.6


@pytest.mark.parametrize("maps", [np.zeros((4, 6)), np.full((4, 6), 0.1), np.full((4, 1), 0.5)])
@pytest.mark.parametrize("idle", [0, 1])
@pytest.mark.parametrize("pool", [replicated, consensus])
def test_maps_that_say_nothing_stay_flat(maps, idle, pool):
    heat = normalised(pool(maps, idle * maps))
    assert heat == pytest.approx(np.full(maps.shape[1], maps.any() / maps.shape[1]))


def test_coverage_counts_parts_of_cells():
    box = coverage(np.array([0.125, 0.5, 0.5, 0.75]), (2, 4))
    assert box.tolist() == [[0, 0, 0, 0], [0.25, 0.5, 0, 0]]
    assert coverage(np.array([0.5, 0.25]), (2, 4)).tolist() == [[0, 0.5, 0.5, 0], [0, 0, 0, 0]]
