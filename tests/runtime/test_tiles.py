import json
import logging
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from la_jax import Locator, demo, detect, evaluate, prompts
from la_jax.errors import ImageError
from la_jax.processing.tiles import Sightings, Tiling
from la_jax.result import Found, columns_of
from tests.support import FIELD, lengthy, slow

WIDE, TRUTH = FIELD / "small-objects/wide.png", FIELD / "small-objects/truth.json"
TILES = ["--classes-per-query", "1", "--tile", "280x224", "--tile-overlap", "0.5"]


@pytest.fixture(scope="module")
def some_result(tuned_locator):
    return tuned_locator.detect("demo", ["red square"])


def strict_f1(run):
    return json.loads((run / "metrics.json").read_text())["strict"]["f1@0.5"]


@lengthy
def test_small_objects_are_found(tmp_path):
    lines, classes = str(tmp_path / "lines.jsonl"), ["red square", "green circle", "blue triangle"]
    words = ["--model", "demo", "--input", str(WIDE), "--output", lines, "--classes", *classes]
    assert detect.main([*words, *TILES]) == 0
    words = ["--annotations", str(TRUTH), "--predictions", lines, "--output", str(tmp_path / "run")]
    assert evaluate.main(words) == 0
    assert strict_f1(tmp_path / "run") >= 0.9


@slow
def test_evaluate_tiles_too(tmp_path):
    words = ["--model", "demo", "--annotations", str(TRUTH), "--images", str(WIDE.parent)]
    assert evaluate.main([*words, *TILES, "--output", str(tmp_path)]) == 0
    assert strict_f1(tmp_path) >= 0.9
    assert evaluate.main([*words, *TILES[:2], "--output", str(tmp_path)]) == 1


@lengthy
def test_an_object_larger_than_a_tile_is_found(tuned_locator):
    image, box = Image.new("RGB", (840, 672), "#eee"), (210, 170, 550, 510)
    ImageDraw.Draw(image).ellipse(box, "#2a2")
    result = tuned_locator.detect(image, ["green circle"], tile=(280, 224))
    assert result.size == image.size
    assert len(result) == 1 and np.abs(result.xyxy - box).max() < 45


@pytest.mark.parametrize("is_real", [True, False])
def test_a_box_within_a_larger_one_stays_only_if_a_second_look_finds_it(some_result, is_real):
    image, large, small = Image.new("1", (840, 672)), [60, 50, 780, 620], [100, 80, 200, 170]

    def seeing(*boxes):
        found = [Found(np.array(box, float), "a", 0.8, 0) for box in boxes]
        return replace(some_result, image=image, **columns_of(found, ["a"]))

    views = Tiling.of((280, 224), 0.25).views(*image.size)
    results = [seeing(small), *[seeing()] * (len(views) - 2), seeing(large)]
    sightings = Sightings(results, views)
    assert sightings.in_doubt.tolist() == [small]
    joined = sightings.joined([seeing(small) if is_real else seeing()])
    assert joined.xyxy.tolist() == [small] * is_real + [large]


@given(st.data(), st.sampled_from([0, 0.25, 0.5]))
@settings(max_examples=40)
def test_a_perfect_model_finds_an_object_of_any_size_once(some_result, data, overlap):
    image = Image.new("1", (900, 700))
    x, y = data.draw(st.integers(0, 880)), data.draw(st.integers(0, 680))
    box = [x, y, data.draw(st.integers(x + 10, 900)), data.draw(st.integers(y + 10, 700))]
    views, results = Tiling.of((280, 224), overlap).views(*image.size), []
    for view in views:
        part = np.clip(box, view.box[:2] * 2, view.box[2:] * 2).astype(float)
        found = [Found(part, "a", 0.5, 0)] if (part[2:] > part[:2]).all() else []
        results.append(replace(some_result, image=image, **columns_of(found, ["a"])))
    assert Sightings(results, views).joined([]).xyxy.tolist() == [box]


def test_a_bad_image_among_tiled_ones_fails_alone(tuned_locator):
    prompt = prompts.detect(["red square"])
    items = [(image, prompt) for image in ("absent.png", demo.SAMPLE, "absent.png", demo.SAMPLE)]
    first, good, second, again = tuned_locator.ask_many(items, tile=(280, 224))
    assert isinstance(first, ImageError) and isinstance(second, ImageError)
    assert good.labels == again.labels == ["red square"]


@given(st.integers(1, 2000), st.integers(100, 700), st.floats(0, 0.9))
def test_tiles_cover_the_image_and_the_last_view_holds_it(width, side, overlap):
    views = Tiling.of(side, overlap).views(width, 50)
    spans = np.array([view.box[::2] for view in views if view.level == 0])
    assert (spans[0, 0], spans[-1, 1]) == (0, width) and views[-1].box == (0, 0, width, 50)
    assert (spans[:-1, 1] - spans[1:, 0] >= side * overlap - 1).all()


def test_too_many_tiles_are_refused():
    with pytest.raises(ImageError, match="10,000 tiles"):
        Tiling.of(28, 0.9).views(10_000, 10_000)


@pytest.mark.parametrize("max_side, told", [(None, 0), (120, 0), (56, 1)])
def test_shrinking_to_half_is_told_once(caplog, max_side, told):
    locator = Locator.load("demo", max_side=max_side)
    with caplog.at_level(logging.WARNING):
        scenes = [locator.encode(Image.new("RGB", (196, 112))) for _ in range(2)]
    assert caplog.text.count("--tile") == told
    assert (max_side or 196) - 28 < 14 * max(scenes[0].grid) < (max_side or 196) + 28
