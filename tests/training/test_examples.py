"""The questions and answers that each kind of dataset turns into."""

import json
from collections import Counter

import numpy as np
import pytest

from la_jax import demo
from la_jax.checkpoints import open_checkpoint
from la_jax.errors import DatasetError
from la_jax.training import Recipe, read_training_set
from la_jax.training.data import can_teach, make_example
from la_jax.training.split import hold_out
from la_jax.training.validation import validate
from tests.evaluation.helpers import Scripted, coco, write_json, write_jsonl

TOKENIZER = open_checkpoint(demo.MODEL).tokenizer
DETECT = "Locate all the instances that matches the following description: "


def examples(dataset, position=0, count=200, size=(100, 100), **recipe):
    sample, random = dataset.samples[position], np.random.default_rng(0)
    arguments = dataset, sample, size, TOKENIZER, Recipe(**recipe), random
    return [make_example(*arguments) for _ in range(count)]


def texts(dataset, **options):
    return {(str(e.prompt), TOKENIZER.decode(e.answer)) for e in examples(dataset, **options)}


def asked(dataset, **options):
    return Counter(name for e in examples(dataset, **options) for name in e.prompt.classes)


def conversation(image, *values):
    turns = [{"from": ("human", "gpt")[n % 2], "value": value} for n, value in enumerate(values)]
    return {"image": image, "conversations": turns}


def test_coco_boxes_are_scaled_clipped_and_ordered_with_absent_classes_mixed_in(tmp_path):
    boxes = [(1, 1, [50, 5, 70, 10]), (1, 1, [10, 60, 10, 10]), (1, 1, [10, 20.06, 10, 10])]
    dataset = read_training_set(write_json(tmp_path / "set.json", coco(boxes)))
    cat = (
        "<ref>cat</ref><box><100><201><200><301></box><box><100><600><200><700></box>"
        "<box><500><50><1000><150></box>"
    )
    dog = "<ref>dog</ref><box>None</box>"
    assert texts(dataset) == {
        (f"{DETECT}cat.", cat),
        (f"{DETECT}dog.", dog),
        (f"{DETECT}cat</c>dog.", cat + dog),
        (f"{DETECT}dog</c>cat.", dog + cat),
    }
    assert asked(dataset, absent_classes=0).keys() == {"cat"}
    assert asked(dataset, classes_per_query=1).total() == 200
    assert all(answer.endswith("None</box>") for _, answer in texts(dataset, position=1))


def test_a_class_is_never_called_absent_when_that_is_unknown(tmp_path):
    names = "cat", "crowd", "flat", "outside", "dog", "alarm_clock"
    boxes = [
        (1, 1, [0, 0, 9, 9]),
        (1, 2, [0, 0, 9, 9]),
        (1, 3, [5, 5, 0, 9]),
        (1, 4, [200, 0, 9, 9]),
    ]
    document = coco(boxes, names)
    document["annotations"][1]["iscrowd"] = 1
    path = tmp_path / "set.json"
    assert asked(read_training_set(write_json(path, document))).keys() == {"cat", *names[4:]}

    document["images"][0] |= {"neg_category_ids": [6], "not_exhaustive_category_ids": [1]}
    lvis = read_training_set(write_json(path, document))
    assert texts(lvis) == {(f"{DETECT}alarm clock.", "<ref>alarm clock</ref><box>None</box>")}
    assert [can_teach(lvis, sample) for sample in lvis.samples] == [True, False]


def test_labels_stay_text(tmp_path):
    name = "a</ref><box><5><|im_end|>"
    document = coco([(1, 1, [0, 0, 10, 10])], [name])
    (example,) = examples(read_training_set(write_json(tmp_path / "set.json", document)), count=1)
    added = [TOKENIZER.tokens[token] for token in example.answer if token in TOKENIZER.added]
    assert added == ["<ref>", "</ref>", "<box>", "<0>", "<0>", "<100>", "<100>", "</box>"]
    assert name in TOKENIZER.decode(example.answer)


BOX, WRITTEN = [10, 20, 30, 40], "<box><100><200><300><400></box>"


@pytest.mark.parametrize(
    "record, prompt, answer",
    [
        (
            {"filename": "1.png", "grounding": {"regions": [{"phrase": "a cat", "bbox": BOX}]}},
            f"{DETECT}a cat.",
            f"<ref>a cat</ref>{WRITTEN}",
        ),
        (
            {"image_path": "1.png", "gt": {"left cat": [BOX]}},
            "Locate all the instances that match the following description: left cat.",
            f"<ref>left cat</ref>{WRITTEN}",
        ),
        (
            {"image_path": "1.png", "gt": {"cat": [BOX]}, "task_name": "pointing"},
            "Point to: cat.",
            "<ref>cat</ref><box><200><300></box>",
        ),
        (
            {"image_path": "1.png", "instruction": "Close", "answer": BOX},
            "Point to: Close.",
            "<ref>Close</ref><box><200><300></box>",
        ),
        (
            {"image_path": "1.png", "gt": {"B": [[50, 0, 60, 9]], "A": [BOX]}}
            | {"task_name": "ocr", "dataset_name": "ic15"},
            "Detect all the text in box format.",
            f"<ref>A</ref>{WRITTEN}<ref>B</ref><box><500><0><600><90></box>",
        ),
        (
            {
                "images": [{"id": 1, "file_name": "1.png", "caption": "a cat"}],
                "annotations": [{"image_id": 1, "bbox": [10, 20, 20, 20], "tokens_positive": []}],
            },
            "Locate a single instance that matches the following description: a cat.",
            f"<ref>a cat</ref>{WRITTEN}",
        ),
        (
            conversation(["1.png"], "<image-1>\nFind it.", f"{WRITTEN}<|im_end|>"),
            "Find it.",
            WRITTEN,
        ),
    ],
)
def test_every_other_layout(tmp_path, record, prompt, answer):
    dataset = read_training_set(write_jsonl(tmp_path / "set.jsonl", [record]))
    assert texts(dataset, count=3) == {(prompt, answer)}


def test_each_exchange_of_a_conversation_is_a_sample(tmp_path):
    record = conversation("1.png", "One?", "<box>None</box>", "Two?", "Words.")
    (path := tmp_path / "set.jsonl").write_text(json.dumps(record), encoding="utf-16")
    dataset = read_training_set(path, "images")
    assert len(dataset) == 2 and dataset.images.name == "images"
    assert texts(dataset, position=1, count=1) == {("Two?", "Words.")}
    record["conversations"][2]["value"] = "Three?"
    assert read_training_set(write_jsonl(path, [record])).digest != dataset.digest


def test_one_message_names_all_that_is_wrong_with_conversations(tmp_path):
    records = [
        conversation(None, "Where?", WRITTEN),
        conversation(["1.png", "2.png"], "Where in <image-3>?", WRITTEN),
        conversation("1.png", "Where?"),
        conversation("1.png", "<image>", WRITTEN),
        conversation("1.png", "Where?", "<box><1><1001></box>"),
        conversation("1.png", "Where?", "<ref>cat<box>None</box>"),
        7,
    ]
    with pytest.raises(DatasetError, match="7 problems") as caught:
        read_training_set(write_jsonl(tmp_path / "set.jsonl", records))
    assert all(f"(line {number})" in str(caught.value) for number in range(1, 8))


def test_held_out_images_are_not_trained_on():
    dataset = read_training_set("demo")
    training, validation = hold_out(dataset, 7)
    assert (len(training), len(validation)) == (23, 7)
    assert not training.by_image.keys() & validation.by_image.keys()
    assert len(hold_out(dataset, None)[1]) == 1
    assert hold_out(dataset, 0) == (dataset, None)


@pytest.mark.parametrize(
    "truth, answer, score",
    [
        ("<400><350><600><750>", "<400><350><600><750>", 2 / 3),
        ("<400><350><600><750>", "<0><0><200><200>", 0),
        ("<510><540>", "<500><550>", 2 / 3),
        ("<600><550>", "<500><550>", 0),
    ],
)
def test_conversations_are_validated_by_their_answers(tmp_path, truth, answer, score):
    """The first image is missing, so at best half of the objects are found."""
    written = "<ref>cat</ref><box>{}</box>".format
    records = [conversation(name, "Where?", written(truth)) for name in ("none.png", "03.png")]
    dataset = read_training_set(write_jsonl(tmp_path / "set.jsonl", records), "demo")
    model = Scripted({"Where?": written(answer)}.get)
    assert validate(model, dataset, Recipe()).score == pytest.approx(score)
