"""Prompts with several images, token by token."""

import pytest
from PIL import Image

from la_jax import prompts
from la_jax.processing.chat import message_ids, with_images, with_visual_prompt
from la_jax.processing.visual_prompts import VisualPrompt, crop
from tests.support import DATA, DEMO, read_jsonl

RUNS = [r for r in read_jsonl(DATA / "small" / "several_pictures.jsonl") if r["mode"] == "slow"]


def written(message):
    return "".join(
        {None: "</c>"}.get(p, p) if not isinstance(p, int) else f"[{p}]" for p in message.parts
    )


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run["case"])
def test_prompts_are_the_official_ones(tokenizer, run):
    if visual := VisualPrompt.of(run):
        message = visual.message(run["prompt"])
        for found in visual.crops(Image.open(DEMO / run["image"])):
            assert list(found.size) == run["sizes"][1]
    else:
        message = with_images(run["prompt"], len(run["images"]), run["template"])
    grids = dict(zip(message.images, run["grids"], strict=True))
    counts = [down * across // 4 for _, (down, across) in sorted(grids.items())]
    assert message_ids(tokenizer, message, counts, run["template"]) == run["prompt_ids"]


@pytest.mark.parametrize(
    ("prompt", "replace_text", "expected"),
    [
        ("a cat, a cat <visual_prompt>", "cat", "[1]a [2], a cat <visual_prompt>[3]"),
        ("{visual_prompt} <visual_prompt>", None, "[1]{visual_prompt} [2][3]"),
        ("{visual_prompt}{visual_prompt}", None, "[1][2]{visual_prompt}[3]"),
        ("<image-3> in <image-1>", None, "[3] in [1]\nVisual prompt: [2]"),
        (prompts.Query(("<image-3>", "cat.")), "cat", "[1]<image-3></c>[2].[3]"),
    ],
)
def test_where_an_example_stands(prompt, replace_text, expected):
    assert written(with_visual_prompt(prompt, 3, replace_text)) == expected


def test_class_names_stay_text(tokenizer):
    words = "<image-2><IMG_CONTEXT></c><box>"
    ids = message_ids(
        tokenizer, with_images(prompts.detect([words, "b"]), 2, "worker"), [1, 2], "worker"
    )
    counts = [ids.count(tokenizer.token_id(token)) for token in ("<IMG_CONTEXT>", "</c>", "<box>")]
    assert counts == [3, 1, 0] and words in tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("box", "box_format", "edges"),
    [
        ((0.5, 1.5, 2.5, 3.5), "pixel", (0, 2, 2, 4)),
        ((-5, -5, 1e30, 99), "pixel", (0, 0, 10, 20)),
        ((2000, 500, 3000, 100), "normalized_1000", (9, 10, 10, 11)),
        ((0.25, 0.5, 0.75, 1), "normalized_1", (2, 10, 8, 20)),
    ],
)
def test_a_box_is_rounded_clamped_and_never_empty(box, box_format, edges):
    image = Image.frombytes("L", (10, 20), bytes(range(200)))
    assert crop(image, box, box_format) == image.crop(edges)


def test_fractions_taken_for_thousandths_give_a_warning(caplog):
    VisualPrompt.of({"visual_prompt_box": (0.1, 0.1, 0.5, 0.5)}).crops(Image.new("RGB", (99, 99)))
    assert "only 1x1 pixels" in caplog.text
