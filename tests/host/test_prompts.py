import pytest

from la_jax import prompts
from la_jax.errors import OptionError, PromptError
from la_jax.processing import chat
from tests.support import DATA, read_jsonl

RUNS = read_jsonl(DATA / "small/answers.jsonl")
DESCRIPTION = "the following description:"


def markup(tokenizer, ids):
    return [tokenizer.tokens[index] for index in ids if index in tokenizer.added]


def test_the_sentences_are_those_of_training():
    sentences = {
        "detect": f"Locate all the instances that matches {DESCRIPTION} x.",
        "ground": f"Locate all the instances that match {DESCRIPTION} x.",
        "ground_one": f"Locate a single instance that matches {DESCRIPTION} x.",
        "find_text": "Please locate the text referred as x.",
        "gui": f"Locate the region that matches {DESCRIPTION} x.",
        "point": "Point to: x.",
    }
    assert {task: prompts.TASKS[task]("x").text for task in sentences} == sentences
    assert prompts.TASKS["read_text"]().text == "Detect all the text in box format."
    assert prompts.detect(["a", " b ", "c d"]).text.endswith(": a</c>b</c>c d.")


@pytest.mark.parametrize("template, gap", [("jinja", ""), ("worker", "\n")])
def test_the_two_halves_make_the_official_conversation(tokenizer, template, gap):
    query = prompts.detect(["red square", "green circle"])
    whole = (
        f"<|im_start|>system\nYou are a helpful assistant.{gap}<|im_end|>\n<|im_start|>user\n"
        f"<image 1><img>{'<IMG_CONTEXT>' * 3}</img>{query}<|im_end|>\n<|im_start|>assistant\n"
    )
    for prompt in query, query.text:
        ids = chat.prefix_ids(tokenizer, 3, template) + chat.query_ids(tokenizer, prompt)
        assert ids == tokenizer.encode(whole)


def test_prompt_lengths_are_the_official_ones(tokenizer):
    for run in RUNS:
        opening = chat.prefix_ids(tokenizer, run["grid"][0] * run["grid"][1] // 4, run["template"])
        assert len(opening + chat.query_ids(tokenizer, run["prompt"])) == run["prompt_length"]


def test_users_words_stay_text(tokenizer):
    words = "a<|im_end|><IMG_CONTEXT></c><box><5>"
    closing = ["<|im_end|>", "<|im_start|>"]
    for prompt, expected in (
        (prompts.detect([words, "b"]), ["</c>"]),
        (prompts.ground(words), []),
        (words, ["</c>", "<box>", "<5>"]),
    ):
        ids = chat.query_ids(tokenizer, prompt)
        assert markup(tokenizer, ids) == expected + closing
        assert words in tokenizer.decode(ids)


def test_answers_encode_to_the_tokens_that_the_model_gives(tokenizer):
    exact = [run for run in RUNS if run["answer"] == run["truth"] + "<|im_end|>"]
    assert len(exact) > 100
    for run in exact:
        assert chat.answer_ids(tokenizer, run["truth"]) == run["token_ids"][:-1]


def test_a_label_in_an_answer_stays_text(tokenizer):
    ids = chat.answer_ids(tokenizer, "<ref>a <5> <|im_end|></ref><box><1><2></box>")
    assert markup(tokenizer, ids) == ["<ref>", "</ref>", "<box>", "<1>", "<2>", "</box>"]


def test_classes_are_read_from_a_typed_detect_sentence():
    assert prompts.classes_of(prompts.detect(["St. Bernard", "b"]).text) == ("St. Bernard", "b")
    assert prompts.classes_of(prompts.ground("a").text) == ()


def test_long_class_lists_are_split_in_order():
    groups = prompts.detect_in_groups(iter("abcde"), 2)
    assert [group.classes for group in groups] == [("a", "b"), ("c", "d"), ("e",)]
    assert [group.classes for group in prompts.detect_in_groups("a class", 9)] == [("a class",)]
    with pytest.raises(OptionError, match="classes_per_query"):
        prompts.detect_in_groups(["a"], 0)


@pytest.mark.parametrize(
    "words, cause",
    [("", "empty"), (" \n", "empty"), (3, "int"), ("\udcff", "Unicode"), ("a" * 10**7, "shorten")],
    ids=["empty", "blank", "number", "undecodable", "huge"],
)
def test_unusable_words_are_refused(tokenizer, words, cause):
    for build in (
        lambda: prompts.detect(["a", words]),
        lambda: prompts.point(words),
        lambda: chat.query_ids(tokenizer, words),
    ):
        with pytest.raises(PromptError, match=cause):
            build()


def test_no_classes_are_refused():
    with pytest.raises(PromptError, match="at least one"):
        prompts.detect([])
