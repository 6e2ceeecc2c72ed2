import subprocess
import sys

import numpy as np
import pytest

from benchmarks.errors import relative_error
from la_jax import Locator, prompts
from la_jax.errors import ImageError, OptionError, PromptError
from la_jax.explain import replay, without_heads
from tests.support import SCENES, lengthy, slow, small_gguf

SAMPLED = {"temperature": 1.5, "top_p": 0.99, "repetition_penalty": 1.1, "seed": 3}


def check_is_the_real_decoding(explanation, asked):
    """The replayed rows must give each box the very confidence that the decoding loop gave it."""
    assert explanation.result.token_ids == asked.token_ids
    assert len(asked.xyxy) >= 2
    ids = explanation._replay.config.tokens
    chances = explanation._replay.record.probability[-len(asked.token_ids) :]
    for box, start in enumerate(asked.box_starts):
        own = slice(start + 1, start + 5)
        bins = np.array(asked.token_ids[own]) - ids.coord_start
        replayed = explanation.box(box).distributions()[range(4), bins]
        # As log odds: most probabilities are so near 1 that a wrong mask would barely move them.
        assert np.log(replayed) == pytest.approx(np.log(chances[own]), rel=0.02, abs=2e-6)


@pytest.mark.parametrize("mode", ["hybrid", "slow", "fast", "verified"])
@pytest.mark.parametrize("options", [{}, SAMPLED | {"template": "worker"}])
def test_every_mode_gives_asks_tokens_and_replays_its_rows(tuned_locator, query, mode, options):
    question, options = (SCENES / "27.png", query), options | {"mode": mode}
    explanation = tuned_locator.explain(*question, **options)
    check_is_the_real_decoding(explanation, tuned_locator.ask(*question, **options))
    steps = explanation.steps
    assert len(steps) == explanation.result.steps
    assert "".join(step.text for step in steps) == explanation.result.answer
    kinds = {"slow": {"token"}, "fast": {"block"}, "verified": {"verified"}}
    assert {step.kind for step in steps} <= kinds.get(mode, {"block", "token"})


@slow
def test_a_quantized_checkpoint_is_explained(query):
    locator, question = Locator.load(small_gguf("small-q4_k.gguf")), (SCENES / "27.png", query)
    check_is_the_real_decoding(locator.explain(*question), locator.ask(*question))


def test_only_the_latest_steps_are_kept(tuned_locator, query, monkeypatch):
    question = SCENES / "14.png", query
    expected = tuned_locator.explain(*question, mode="slow").heatmap(0)
    monkeypatch.setattr(replay, "_KEPT_BYTES", 1)
    explanation = tuned_locator.explain(*question, mode="slow")
    assert not explanation._replay._traces
    explanation.rank_heads()
    assert len(explanation._replay._traces) == 4
    assert relative_error(explanation.heatmap(0), expected) < 1e-4


def test_timings_count_the_encoding_only_where_it_was_done(tuned_locator, query, explanation):
    again = tuned_locator.explain(tuned_locator.encode(SCENES / "27.png"), query).result
    assert explanation.result.timings["vision"] > 0 == again.timings["vision"]
    assert (again.token_ids, again.path) == (explanation.result.token_ids, str(SCENES / "27.png"))


def test_a_fallback_says_where_and_why(explanation):
    ((number, step),) = [pair for pair in enumerate(explanation.steps) if pair[1].fallback]
    assert (step.kind, step.text) == ("block", "<box><400><750>")
    assert step.fallback.startswith("x2 is in doubt between <800> 5")
    assert "<750> 4" in str(step)
    later = explanation.steps[number + 1 : number + 4]
    assert [step.kind for step in later] == ["token", "token", "block"]
    (doubted,) = explanation.step(number)["row 3"].distributions()
    assert doubted.argmax() == 800 and 0.5 < doubted.max() < 0.6


@slow
def test_a_stray_sample_is_another_reason_to_fall_back(tuned_locator, query):
    scene, options = tuned_locator.encode(SCENES / "27.png"), {"max_new_tokens": 64}
    sampled = (
        tuned_locator.explain(scene, query, temperature=2.5, seed=seed, **options)
        for seed in range(200)
    )
    step = next(step for each in sampled for step in each.steps if "does not fit" in step.fallback)
    assert step.text.startswith("<box>") and not step.text.endswith("</box>")


@lengthy
def test_the_steps_that_the_guard_cut_are_listed(tuned_locator, query):
    stuttering = without_heads(tuned_locator, [(2, 0), (2, 2), (2, 5), (2, 7)])
    each = (stuttering.explain(path, str(query)) for path in sorted(SCENES.glob("1*.png")))
    explanation = next(one for one in each if one.result.stop_reason == "repetition")
    assert (explanation.steps[-1].kind, explanation.steps[-1].text) == ("dropped", "")
    assert "".join(step.text for step in explanation.steps) == explanation.result.answer
    with pytest.raises(OptionError, match="guard=False"):
        explanation.step(-1)


def test_shares_divide_the_whole_attention(explanation):
    (weights,) = explanation.box(1)["y1"].weights()[:, 2, 5]
    shares, image = explanation.box(1)["y1"].shares(2, 5), explanation._replay.image_slots
    first_of_answer = explanation._replay.prompt_length
    assert image.stop - image.start == 4 * 7
    assert sum(shares.values()) == pytest.approx(1, abs=1e-5)
    assert [shares[part] for part in ("sink", "picture", "answer", "own")] == pytest.approx(
        [weights[0], weights[image].sum(), weights[first_of_answer:-6].sum(), weights[-6:].sum()]
    )
    assert explanation.token(0).shares()["answer"] == 0


def test_a_heads_heatmap_is_its_attention_as_it_is(explanation):
    start = explanation.result.box_starts[1]
    raw = explanation.token(start + 3).maps()[2, 5]
    heat = explanation.heatmap(1, "x2", layer=-1, head=5)
    assert heat.shape == explanation.grid == (4, 7)
    assert relative_error(heat, raw / raw.sum()) < 1e-6
    for chosen in {}, {"layer": 1}, {"head": 0}, {"pooling": "mean"}, {"pooling": "consensus"}:
        assert explanation.heatmap(1, **chosen).sum() == pytest.approx(1)


def test_heads_are_ranked_by_their_attention_inside_the_boxes(explanation):
    ranking = explanation.rank_heads()
    assert sorted(score[:2] for score in ranking) == list(np.ndindex(3, 8))
    assert [score.inside for score in ranking] == sorted((s.inside for s in ranking), reverse=True)
    best, inside = ranking[0], []
    for box, corners in enumerate(explanation.result.xyxy):
        fine = np.kron(explanation.box(box).maps()[best.layer, best.head], np.ones((20, 20)) / 400)
        x1, y1, x2, y2 = (corners * 20 / 28).round().astype(int)
        inside.append(fine[y1:y2, x1:x2].sum())
    assert best.inside == pytest.approx(np.mean(inside), rel=1e-4)
    assert best.image > best.inside > 10 * ranking[-1].inside


def test_points_are_explained(pointing):
    assert pointing.point(0).names == ("x", "y")
    heat = pointing.heatmap(0)
    peak = np.add(np.unravel_index(heat.argmax(), heat.shape)[::-1], 0.5) * 28
    assert np.abs(peak - pointing.result.points[0]).max() <= 28
    assert pointing.rank_heads()[0].inside > 0.1


@lengthy
def test_activations_are_found_by_name(explanation):
    names = explanation.activation_names()
    found = explanation.activations("*/*", "*/*/*", "*/*/*/*", "*/*/*/heads/*", "projector")
    assert list(found) == names and len(set(names)) == len(names)
    assert found["vision/block_1/queries"].shape == (8 * 14, 4, 24)
    added = found["language/layer_1/attention"] + found["language/layer_1/mlp"]
    assert relative_error(found["language/layer_0"] + added, found["language/layer_1"]) < 1e-6
    assert np.array_equal(
        found["language/embedded"][explanation._replay.image_slots], found["projector"]
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda e: e.heatmap(3), "from 0 to 2"),
        (lambda e: e.heatmap(0.5), "whole number"),
        (lambda e: e.heatmap(0, layer=20), "layer is 20"),
        (lambda e: e.heatmap(0, head=8), "from 0 to 7"),
        (lambda e: e.heatmap(0, "x3"), "x1, y1, x2, y2"),
        (lambda e: e.heatmap(0, pooling="max"), "replicated, consensus, mean"),
        (lambda e: e.point(0), "has no point"),
        (lambda e: e.token(0).inside(), "in no box"),
        (lambda e: e.step(99), "step is 99"),
        (lambda e: e.activations("language/layer_7"), "activation_names"),
        (lambda e: e.vision.heatmap((8, 0)), "from 0 to 7"),
        (lambda e: e.vision.rollout(5), "row, column"),
        (lambda e: e.vision.patch_at(500, 3), "196x112"),
    ],
)
def test_a_bad_argument_names_the_remedy(explanation, call, words):
    with pytest.raises(OptionError, match=words):
        call(explanation)


def test_an_answer_without_boxes_still_has_tokens(empty):
    for call in empty.heatmap, empty.rank_heads:
        with pytest.raises(OptionError, match="no box or point"):
            call()
    assert empty.token(-1).heatmap().sum() == pytest.approx(1)


def test_bad_questions_are_refused_as_by_ask(tuned_locator):
    with pytest.raises(PromptError, match="empty"):
        tuned_locator.explain("missing.png", " ")
    with pytest.raises(ImageError):
        tuned_locator.explain("missing.png", prompts.point("a"))
    with pytest.raises(PromptError, match="context"):
        tuned_locator.explain("demo", "x1" * 20_000)


def test_the_views_packages_are_not_imported_with_it():
    code = "import sys, la_jax.analysis; print({'matplotlib', 'anywidget'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
