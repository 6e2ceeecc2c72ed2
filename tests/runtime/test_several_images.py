"""Lists of images and visual prompts, against the official code."""

import io

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from benchmarks.compilations import counting_compilations
from benchmarks.golden import options
from la_jax import LaJaxError, analysis, prompts
from la_jax.processing.visual_prompts import KEYWORDS
from la_jax.runtime import programs
from tests.support import DATA, DEMO, SCENES, lengthy, read_jsonl, slow

RUNS = read_jsonl(DATA / "small" / "several_pictures.jsonl")
CASES = {run["case"]: run for run in RUNS if run["mode"] == "slow"}
ONE, TWO = SCENES / "02.png", SCENES / "01.png"
BOX = 100, 400, 450, 800


def question(run):
    images = [DEMO / name for name in run["images"]] if "images" in run else DEMO / run["image"]
    return images, run["prompt"]


def keywords(run):
    given = options(run) | {name: run[name] for name in KEYWORDS if name in run}
    if "visual_prompt" in run:
        given["visual_prompt"] = [DEMO / name for name in run["visual_prompt"]]
    return given


@lengthy
def test_exact_gives_every_run(exact_locator):
    assert len(RUNS) == 30
    for run in RUNS:
        result = exact_locator.ask(*question(run), **keywords(run))
        assert (result.token_ids, result.steps) == (run["token_ids"], run["steps"]), run["case"]
        assert list(result.size) == run["sizes"][0]
        assert result.path == str(DEMO / (run.get("image") or run["images"][0]))


@pytest.mark.parametrize("case", ["out_of_order_worker", "crop_and_given_appended_worker"])
@lengthy
def test_score_gives_the_official_logits(exact_locator, case):
    run, logits = CASES[case], np.load(DATA / "small" / "several_pictures.npz")[case]
    expected = logits - np.logaddexp.reduce(logits)
    for token in np.argsort(-logits)[[0, 1, 500]].tolist():
        score = exact_locator.score(*question(run), [token], **keywords(run))
        assert score.total == pytest.approx(expected[token], abs=2e-4)


@slow
def test_score_in_blocks_gives_the_confidence_of_the_answer(exact_locator):
    run = next(run for run in RUNS if run["case"] == "crop_worker" and run["guard"])
    asked = exact_locator.ask(*question(run), **keywords(run))
    scored = exact_locator.score(*question(run), asked, **keywords(run)).result
    assert len(asked.xyxy) and scored.steps == asked.steps
    assert scored.confidence == pytest.approx(asked.confidence, abs=1e-4)


def test_scenes_and_streams_stand_for_their_images(exact_locator):
    run = CASES["two_worker"]
    scenes = [exact_locator.encode(path) for path in question(run)[0]]
    assert exact_locator.ask(scenes, run["prompt"], **keywords(run)).token_ids == run["token_ids"]
    streams = [io.BytesIO(path.read_bytes()) for path in question(run)[0]]
    assert exact_locator.ask(streams, run["prompt"], **keywords(run)).answer == run["answer"]

    def total(images):
        return exact_locator.score(images, run["prompt"], run["answer"], **keywords(run)).total

    blank = scenes[1].with_image_tokens(np.zeros_like(scenes[1].image_tokens))
    assert total([scenes[0], blank]) != total(scenes)


def test_a_bad_item_fails_alone_and_an_example_is_encoded_once(exact_locator, monkeypatch):
    run, grids, encode = CASES["given_worker"], [], programs.encode_image
    monkeypatch.setattr(
        programs, "encode_image", lambda *a: grids.append(a[3].tolist()) or encode(*a)
    )
    good = question(run)
    items = [good, ([ONE, TWO], "?"), ([], "?"), (ONE, "<image-3>"), good]
    answers = list(exact_locator.ask_many(items, batch_size=1, **keywords(run)))
    assert [isinstance(each, LaJaxError) for each in answers] == [False, True, True, True, False]
    assert answers[0].token_ids == answers[4].token_ids == run["token_ids"]
    assert grids == run["grids"]


@slow
def test_a_batch_mixes_one_image_and_several(exact_locator):
    runs = [CASES[name] for name in ("two_worker", "three_worker", "out_of_order_worker")]
    single, given = (ONE, runs[0]["prompt"]), keywords(runs[0])
    *answers, last = exact_locator.ask_many([*map(question, runs), single], **given)
    assert [each.token_ids for each in answers] == [run["token_ids"] for run in runs]
    assert last.token_ids == exact_locator.ask(*single, **given).token_ids


def test_the_label_of_an_example_is_not_unasked(exact_locator):
    run = CASES["crop_worker"]
    given = {name: value for name, value in keywords(run).items() if name != "template"}
    image = DEMO / run["image"]
    assert exact_locator.detect_visual_prompt(image, **given).token_ids == run["token_ids"]
    typed = prompts.detect("<image-2>").text
    for result in (
        exact_locator.detect(image, "cat", replace_text="cat", **given),
        exact_locator.ask([ONE, TWO], typed, template="worker", mode="slow", guard=False),
    ):
        assert len(result) and result.classes == ()
        assert len(result.filter(drop_unasked=True)) == len(result)


def test_a_list_of_one_image_is_that_image_and_compiles_nothing(exact_locator):
    prompt, given = "Point to: <image-2>.", {"mode": "slow", "guard": False, "max_new_tokens": 12}
    alone = exact_locator.ask(ONE, prompt, **given)
    with counting_compilations() as compiled:
        listed = exact_locator.ask([ONE], prompt, visual_prompt=[], **given)
    assert (listed.token_ids, compiled) == (alone.token_ids, [])


@slow
def test_hooks_reach_every_image(exact_locator):
    def total(locator, second, prompt="Point to: red square."):
        second = Image.open(SCENES / second).resize((112, 112))
        return locator.score(
            [ONE, second], prompt, "<ref>red", mode="slow", template="worker"
        ).total

    own = len(exact_locator.encode(ONE).image_tokens)
    assert total(exact_locator, "00.png") != total(exact_locator, "01.png")
    for hooks in (
        {"projector": lambda x, at: 0 * x},
        {"language/embedded": lambda x, at: jnp.where(at.cells[:, None] >= own, 0, x)},
    ):
        hooked = exact_locator.with_hooks(hooks)
        assert total(hooked, "00.png") == total(hooked, "01.png") != total(exact_locator, "00.png")
    first = exact_locator.encode(ONE)
    blank = first.with_image_tokens(np.zeros_like(first.image_tokens))
    hooked = exact_locator.with_hooks(
        {
            "language/embedded": lambda x, at: jnp.where(
                (at.is_image & (at.cells < own))[:, None], 0, x
            )
        }
    )
    asked = "Point to: red square.", "<ref>red"
    expected = exact_locator.score([blank, TWO], *asked, mode="slow").total
    assert hooked.score([first, TWO], *asked, mode="slow").total == pytest.approx(
        expected, abs=1e-4
    )


def test_each_tile_is_shown_the_example(exact_locator):
    run = CASES["given_worker"]
    tiled = exact_locator.ask(*question(run), tile=200, **keywords(run))
    assert tiled.token_ids == run["token_ids"]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m: m.ask([], "?"), "list of images is empty"),
        (lambda m: m.ask([ONE, "missing.png"], "?"), "Cannot open missing.png"),
        (lambda m: m.ask([ONE, [TWO]], "?"), "A list is not an image"),
        (lambda m: m.ask([ONE, TWO], None), "give it as text"),
        (lambda m: m.ask([ONE, TWO], "<image-3>"), "use <image-1> to <image-2>"),
        (lambda m: m.ask([ONE, TWO], "<image-2>" * 5000), "The 2 images and the query take"),
        (lambda m: m.ask([ONE, TWO], "?", tile=56), "Tiles are cut from one image"),
        (lambda m: m.ask([ONE, TWO], "?", visual_prompt=ONE), "searches one image"),
        (lambda m: m.ask(ONE, "?", visual_prompt="missing.png"), "Cannot open missing.png"),
        (lambda m: m.ask(ONE, "?", visual_prompt=TWO, template="jinja"), "template worker"),
        (lambda m: m.ask(ONE, "?", visual_prompt=TWO, replace_text="cat"), "does not hold"),
        (lambda m: m.ask(ONE, "cat", replace_text="cat"), "needs an example"),
        (lambda m: m.ask(ONE, "?", visual_prompt_box=BOX, tile=56), "not in a tile"),
        (lambda m: m.ask(ONE, "?", visual_prompt_box=BOX[1:]), "four numbers"),
        (lambda m: m.ask(ONE, "?", visual_prompt_box=[np.nan] * 4), "four numbers"),
        (lambda m: m.ask(ONE, "?", visual_prompt_box_format="xywh"), "normalized_1000"),
        (lambda m: m.detect_visual_prompt(ONE), "no example"),
        (lambda m: m.encode([ONE, TWO]), "about one image"),
        (lambda m: m.explain([ONE, TWO], "?"), "about one image"),
        (lambda m: m.explain(ONE, "?", visual_prompt_box=BOX), "about one image"),
        (lambda m: analysis.occlusion_map(m, [ONE, TWO], "?"), "about one image"),
        (lambda m: analysis.occlusion_map(m, ONE, "?", visual_prompt=TWO), "about one image"),
    ],
)
def test_refusals_come_before_any_image_is_encoded(exact_locator, monkeypatch, call, words):
    monkeypatch.setattr(programs, "encode_image", None)
    with pytest.raises(LaJaxError, match=words) as caught:
        call(exact_locator)
    assert "\n" not in str(caught.value)
