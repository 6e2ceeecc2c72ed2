import io
import json
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from la_jax import prompts
from la_jax.errors import LaJaxError
from la_jax.processing.parser import parse_answer
from la_jax.result import merge_results
from tests.caps import capped
from tests.support import DATA, read_jsonl

BOX = "<box><100><200><500><1000></box>"
WHOLE = re.compile(r"<box>((?:<\d+>){2}|(?:<\d+>){4})</box>")


@pytest.fixture(scope="module")
def parse(checkpoint):
    def parse(answer, prompt="Find it.", probabilities=None, size=(645, 477), stop_reason="end"):
        ids = checkpoint.tokenizer.encode(answer) if isinstance(answer, str) else answer
        return parse_answer(
            np.array(ids, np.int32),
            np.full(len(ids), 0.5, np.float32) if probabilities is None else probabilities,
            tokenizer=checkpoint.tokenizer,
            tokens=checkpoint.config.tokens,
            image=Image.new("RGB", size, "white"),
            path="a.png",
            prompt=prompt,
            steps=np.int32(3),
            stop_reason=stop_reason,
            timings={"vision": 1.0, "prefill": 2.0, "decode": np.float32(3)},
        )

    return parse


def check_against_the_text(result, tokenizer):
    """A regular expression over the answer is an independent reading of it."""
    found = [[int(n) for n in re.findall(r"\d+", group)] for group in WHOLE.findall(result.answer)]
    boxes = np.reshape([numbers for numbers in found if len(numbers) == 4], (-1, 2, 2))
    points = np.reshape([numbers for numbers in found if len(numbers) == 2], (-1, 2))
    ordered = np.hstack([boxes.min(axis=1), boxes.max(axis=1)])
    np.testing.assert_allclose(result.xyxy, ordered * np.tile(result.size, 2) / 1000)
    np.testing.assert_allclose(result.points, points * result.size / 1000)
    for start in result.box_starts + result.point_starts:
        assert WHOLE.match(tokenizer.decode(result.token_ids[start:]))


def test_the_record_is_in_pixels_of_the_original_image(parse):
    answer = f"<ref>red square</ref>{BOX}<box><1000><0></box><|im_end|>"
    assert json.loads(parse(answer).to_json()) == {
        "image": {"path": "a.png", "width": 645, "height": 477},
        "detections": [{"label": "red square", "box": [64.5, 95.4, 322.5, 477], "score": 0.5}],
        "points": [{"label": "red square", "point": [645, 0], "score": 0.5}],
        "answer": answer,
        "stop_reason": "end",
        "timings": {"vision": 1, "prefill": 2, "decode": 3},
    }


def test_every_golden_answer_is_read(parse, tokenizer):
    for run in read_jsonl(DATA / "small/answers.jsonl"):
        result = parse(run["token_ids"], run["prompt"], size=(31, 17))
        assert result.answer == run["answer"]
        check_against_the_text(result, tokenizer)


def test_a_label_holds_until_the_next_and_may_be_missing(parse):
    answer = f"{BOX}<ref>a</ref>{BOX}{BOX}<ref>b</ref><box>None</box><ref> 猫 None</ref>{BOX}"
    assert parse(answer).labels == ["", "a", "a", "猫 None"]


def test_confidence_is_the_geometric_mean_of_box_and_coordinates(parse):
    probabilities = [0.9, 0.8, 0.7, 0.6, 0.5, 0.01, 1.0, 0.5, 0.25, 0.01]
    result = parse(f"{BOX}<box><1><2></box>", probabilities=probabilities)
    assert result.confidence == pytest.approx([(0.9 * 0.8 * 0.7 * 0.6 * 0.5) ** 0.2])
    assert result.point_confidence == pytest.approx([0.5])


def test_a_cut_answer_keeps_its_whole_boxes_and_warns(parse, caplog):
    assert len(parse(f"{BOX}<box><1><2>").xyxy) == 1
    assert not caplog.records
    result = parse(f"{BOX}<box><1><2>", stop_reason="length")
    assert (len(result.xyxy), len(result.points)) == (1, 0)
    assert "a.png was cut short" in caplog.text


@pytest.mark.parametrize("typed", [False, True])
def test_labels_map_back_to_the_classes_and_strangers_are_marked(parse, typed):
    query = prompts.detect(["Traffic_Light", "cat", "CAT"])
    said = ["traffic  light", "CAT", "Cat", "cats"]
    answer = "".join(f"<ref>{label}</ref>{BOX}" for label in said)
    result = parse(answer, query.text if typed else query)
    assert result.labels == ["Traffic_Light", "CAT", "cat", "cats"]
    assert result.class_id.tolist() == [0, 2, 1, -1]
    assert [found.get("unasked") for found in result.to_dict()["detections"]] == [None] * 3 + [True]


def test_groups_merge_into_one_class_list(parse, tokenizer):
    first = parse(f"<ref>a</ref>{BOX}<|im_end|>", prompts.detect(["a"]))
    second = parse(
        f"<ref>B</ref>{BOX}<box><1><2></box><ref>z</ref>{BOX}",
        prompts.detect(["b"]),
        stop_reason="repetition",
    )
    merged = merge_results([first, second], ["a", "b"])
    assert (merged.labels, merged.class_id.tolist()) == (["a", "b", "z"], [0, 1, -1])
    assert merged.point_class_id.tolist() == [1]
    assert (merged.steps, merged.stop_reason, merged.timings["decode"]) == (6, "repetition", 6)
    assert merged.box_starts[1] == len(first.token_ids) + second.box_starts[0]
    check_against_the_text(merged, tokenizer)


def test_an_empty_result_is_valid(parse):
    result = parse("<ref>a</ref><box>None</box><|im_end|>")
    assert (result.xyxy.shape, result.points.shape) == ((0, 4), (0, 2))
    assert result.class_id.dtype.kind == "i"
    assert result.to_dict()["detections"] == []
    assert result.draw().tobytes() == result.image.tobytes()
    assert repr(result) == "<Result 645x477: boxes=0 points=0 stop_reason='end'>"


def test_a_large_result_shows_itself_small(parse):
    result = parse("".join(f"<ref>{'x' * n}</ref>{BOX}" for n in range(60)), size=(2048, 1024))
    assert len(repr(result)) < 120
    shown = Image.open(io.BytesIO(result._repr_png_()))
    assert shown.size == (1024, 512)
    assert shown.getpixel((511, 400)) != shown.getpixel((515, 400)) == (255, 255, 255)


def test_supervision_can_draw_it(parse):
    supervision = pytest.importorskip("supervision")
    result = parse(f"<ref>z</ref>{BOX}<ref>b</ref>{BOX}", prompts.detect(["a", "b"]))
    detections = result.to_supervision()
    np.testing.assert_allclose(detections.xyxy, result.xyxy[1:])
    assert (detections.class_id.tolist(), list(detections["class_name"])) == ([1], ["b"])
    assert supervision.BoxAnnotator().annotate(np.zeros((477, 645, 3), np.uint8), detections).any()
    assert len(parse("").to_supervision()) == 0


def test_a_missing_supervision_names_the_extra(parse, monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", None)
    with pytest.raises(LaJaxError, match=r"\.\[supervision\]"):
        parse(BOX).to_supervision()


COORDINATES = st.lists(st.integers(0, 1000).map("<{}>".format), max_size=5).map("".join)
MARKUP = ["<ref>", "</ref>", "<box>", "</box>", "None", "<null>", "<|im_end|>", "</c>"]
PIECES = st.one_of(
    st.sampled_from(MARKUP),
    COORDINATES,
    COORDINATES.map("<box>{}</box>".format),
    st.text(max_size=3),
)


@settings(max_examples=150)
@given(pieces=st.lists(PIECES, max_size=12))
@capped()
def test_any_jumble_of_markup_gives_just_its_whole_boxes(parse, tokenizer, pieces):
    check_against_the_text(parse("".join(pieces), size=(64, 48)), tokenizer)


@settings(max_examples=100)
@given(data=st.data())
@capped()
def test_any_tokens_and_probabilities_give_strict_json_and_an_image(parse, tokenizer, data):
    noise = st.lists(st.integers(-5, 2000), max_size=6)
    ids = [
        tokenizer.token_id("<ref>"),
        *data.draw(noise),
        *tokenizer.encode(BOX),
        *data.draw(noise),
    ]
    probabilities = data.draw(st.lists(st.floats(), min_size=len(ids), max_size=len(ids)))
    result = parse(ids, prompts.detect("a"), probabilities, size=(64, 48))
    assert len(result.xyxy) >= 1
    assert ((result.confidence >= 0) & (result.confidence <= 1)).all()
    json.dumps(result.to_dict(), allow_nan=False)
    assert result.draw().size == (64, 48)


def test_a_result_indexes_like_an_array(parse):
    result = parse(f"<ref>a</ref>{BOX}<box><1><2></box><ref>b</ref>{BOX}<ref>c</ref>{BOX}")
    assert len(result) == 4 and [len(each) for each in result] == [1] * 4
    for index, labels, points in [
        (-2, "c", 0),
        (slice(1, None), "bc", 1),
        ([2, 0], "ca", 0),
        (np.array([False, True, False, False]), "b", 0),
        (result.confidence > 1, "", 1),
        ([], "", 0),
    ]:
        chosen = result[index]
        assert ("".join(chosen.labels), len(chosen.points)) == (labels, points)
        assert chosen.xyxy.shape == (len(labels), 4) and len(chosen.box_starts) == len(labels)
    for index in 4, result.labels == "a":
        with pytest.raises(IndexError):
            result[index]
    points = result[3:]
    assert len(points[points.confidence > 0]) == 1


def test_an_empty_result_is_true(parse):
    empty = parse("<|im_end|>")
    assert empty and len(empty) == len(empty.filter(nms=0.5)) == len(empty[:]) == 0


@given(st.integers(0, 2**32 - 1), st.floats(0.05, 0.95), st.booleans())
@settings(max_examples=25)
def test_suppression_agrees_with_supervision(parse, seed, iou, agnostic):
    rng = np.random.default_rng(seed)
    corners = np.hstack([rng.integers(0, 400, (12, 2)), rng.integers(500, 1000, (12, 2))])
    answer = "".join(
        f"<ref>{rng.choice(['a', 'b'])}</ref><box>{''.join(f'<{n}>' for n in box)}</box>"
        for box in corners
    )
    result = replace(parse(answer, prompts.detect(["a", "b"])), confidence=rng.random(12))
    expected = result.to_supervision().with_nms(iou, class_agnostic=agnostic)
    found = result.filter(nms=iou, class_agnostic=agnostic)
    np.testing.assert_allclose(found.xyxy, expected.xyxy, rtol=1e-6)
