"""A damaged file is scored or refused in one line, and never crashes."""

import copy
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from la_jax.errors import DatasetError, OutputError
from la_jax.evaluation import Evaluation, compare, evaluate, read_dataset, score
from la_jax.evaluation.outcomes import Outcome, Prediction
from la_jax.evaluation.questions import Settings, questions
from la_jax.evaluation.scorers.paper import parse_like_paper
from tests.caps import capped, scrambled
from tests.evaluation.helpers import Scripted, coco, write_json
from tests.support import lengthy

BOX = [1, 2, 30, 40]
COCO = coco([(1, 1, BOX)], ["cat"], images=1)
COCO["annotations"][0] |= {"area": 9, "iscrowd": 0}
LVIS, MDETR = copy.deepcopy(COCO), copy.deepcopy(COCO)
LVIS["images"][0] |= {"neg_category_ids": [1], "coco_url": "http://example.org/a/1.png"}
MDETR["images"][0] |= {"caption": "a cat", "dataset_name": "flickr"}
MDETR["annotations"][0] |= {"tokens_positive": [[2, 5]]}
LINE = {"image_path": "1.png", "dataset_name": "a", "categories": ["cat"], "gt": {"cat": [BOX]}}
MASKS = {"cat": [{"size": [2, 3], "counts": "123"}, {"size": [2, 3], "counts": [1, 5]}]}
SETS = [
    COCO,
    LVIS,
    LVIS | {"categories": [{"id": 1, "name": "_"}]},
    MDETR,
    [{"filename": "1.png", "grounding": {"regions": [{"phrase": "cat", "bbox": [BOX]}]}}],
    [{"filename": "1", "detection": {"instances": [{"category": "a", "label": 0, "bbox": BOX}]}}],
    [LINE],
    [LINE | {"task_name": "pointing", "gt": MASKS}],
    [{"file_name": "1.png", "instruction": "close", "answer": BOX, "data_type": "icon"}],
]
ANSWER = {"question": "q", "answer": "a", "stop_reason": "end"}
PREDICTIONS = [
    [{"image_id": 1, "category_id": 1, "bbox": BOX, "score": 0.5}],
    [LINE | {"extracted_predictions": {"cat": [BOX, [3, 4]]}}],
    [
        {"version": 1, "id": 1, "image": "1.png", "answers": [ANSWER], "notes": ["n"]}
        | {"predictions": [{"label": "cat", "box": BOX, "score": 1}], "seconds": 1, "error": ""}
    ],
]

odd = st.sampled_from(
    [
        None,
        True,
        0,
        -1,
        0.5,
        1e14,
        -1e14,
        1e-320,
        1e308,
        10**30,
        10**400,
        float("nan"),
        [],
        {},
        [[]],
    ]
)
words = st.sampled_from(["", " ", "_", ",", "1", "a\nb", "\ud800", "\0", "../..", "x" * 999, "ooo"])
values = st.one_of(odd, words, st.lists(odd, min_size=2, max_size=4), st.dictionaries(words, odd))


def slots(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


@st.composite
def damaged(draw, files):
    rng = draw(st.randoms(use_true_random=True))  # or most would lose a whole record
    content = json.loads(json.dumps(rng.choice(files)))
    for _ in range(rng.choice([1, 1, 2])):
        if found := list(slots(content)):
            node, key = rng.choice(found)
            value = node.pop(key)
            change = draw(st.sampled_from(["value", "value", "key", "drop"]))
            if change != "drop" and isinstance(node, list):
                node.insert(key, copy.deepcopy(draw(values)))
            elif change != "drop":
                node |= (
                    {draw(words): value} if change == "key" else {key: copy.deepcopy(draw(values))}
                )
    return content


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def finish(evaluation, folder):
    evaluation.save(folder / "run")
    str(evaluation).encode()
    json.dumps(evaluation.metrics, allow_nan=False)
    assert 0 <= evaluation.score <= 1


def attempt(work, *arguments):
    """Its result, or None if it is refused, which must be in one line."""
    try:
        return work(*arguments)
    except (DatasetError, OutputError) as error:
        assert len(str(error).splitlines()) == 1
        return None


def assert_some_survive(examples, survives, *strategies):
    """Some damage is harmless, so a reader that refuses everything is wrong too."""
    survived = []

    @settings(max_examples=examples)
    @given(st.tuples(*strategies))
    @capped()
    def fuzz(arguments):
        survived.append(survives(*arguments))

    fuzz()
    assert 5 <= sum(survived) < len(survived) / 2


@lengthy
def test_annotations(folder):
    def survives(content):
        if (dataset := attempt(read_dataset, write_json(folder / "set.json", content))) is None:
            return False
        for sample in dataset.samples:
            questions(dataset, sample, Settings.choose(dataset, "paper"))
        guess = Outcome((Prediction("cat", tuple(BOX)), Prediction("cat", (1, 2))))
        finish(Evaluation(dataset, [guess] * len(dataset)), folder)
        return True

    assert all(map(survives, SETS))
    assert_some_survive(400, survives, damaged(SETS))


@lengthy
def test_predictions(folder):
    def survives(content, truth):
        dataset = read_dataset(write_json(folder / "set.json", truth))
        if evaluation := attempt(score, write_json(folder / "predictions.json", content), dataset):
            finish(evaluation, folder)
        return bool(evaluation)

    assert all(survives(content, COCO) for content in PREDICTIONS)
    assert_some_survive(150, survives, damaged(PREDICTIONS), st.sampled_from([COCO, COCO, [LINE]]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_raw_bytes_of_annotations(folder, encoding):
    rng, path, refused = random.Random(0), folder / "set.json", 0
    for _ in range(300):
        path.write_bytes(scrambled(json.dumps(rng.choice(SETS)).encode(encoding), rng))
        try:
            with capped():
                assert read_dataset(path).samples
        except DatasetError as error:
            assert len(str(error).splitlines()) == 1
            refused += 1
    assert 100 < refused < 300


@pytest.mark.parametrize("name", ["run.json", "predictions.jsonl"])
def test_raw_bytes_of_a_run_that_is_resumed_and_compared(tmp_path, name):
    model, dataset = Scripted(lambda _: "<box><1><2></box>"), read_dataset("demo")
    first = evaluate(model, dataset, tmp_path, limit=2)
    rng, content = random.Random(0), (tmp_path / name).read_bytes()

    @capped()
    def resume(data):
        (tmp_path / name).write_bytes(data)
        assert len(evaluate(model, dataset, tmp_path, limit=2).outcomes) == 2
        assert compare(first, tmp_path, resamples=1).pictures == 2
        return True

    assert resume(content)
    survived = sum(bool(attempt(resume, scrambled(content, rng))) for _ in range(10))
    # A damaged line is only asked again, but a damaged record cannot vouch for the answers.
    assert survived < 10 if name == "run.json" else survived > 5


PIECES = ["<ref>a</ref><box>", "</box>", "</box><box>", "<7><999>", "<1e9>", f"<{'9' * 400}>", "\n"]


@given(st.lists(st.sampled_from(PIECES), max_size=30))
@capped()
def test_answers(pieces):
    found = parse_like_paper("<ref>b</ref><box><7><999></box>" + "".join(pieces), 50, 50)
    assert found["b"][0] == (0.35, 49)
    for places in found.values():
        for place in places:
            assert 0 <= place[0] <= place[-2] <= 49 and 0 <= place[1] <= place[-1] <= 49


@pytest.mark.parametrize("piece", ["<ref>a</ref><box>", "<box> <1> ", "<box></box>", "<ref>a"])
def test_a_whole_budget_of_markup_that_never_closes(piece):
    with capped():
        assert parse_like_paper(f"<ref>a</ref>{piece * 2048}", 50, 50) == {}
