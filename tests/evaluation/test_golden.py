"""The official scorers' metrics, through the command that users run."""

import json

import numpy as np
import pytest

from la_jax.evaluation.scorers.paper import parse_like_paper
from tests.evaluation.helpers import GOLDEN, command, write_jsonl
from tests.support import read_jsonl

EXPECTED = json.loads((GOLDEN / "expected.json").read_text())


def close(expected):
    return pytest.approx(expected, abs=1e-6, rel=0)


def scored(folder, case, predictions):
    files = GOLDEN / EXPECTED[case]["gt"], GOLDEN / EXPECTED[case][predictions]
    return command(folder, "--annotations", files[0], "--predictions", files[1])


@pytest.mark.parametrize("case", ["coco_plain", "coco_edge", "lvis_edge"])
def test_paper_metrics_overall_and_per_category(case, tmp_path):
    metrics = scored(tmp_path, case, "predictions")
    assert metrics["paper"] == close(EXPECTED[case]["official"])
    expected = dict(EXPECTED[case]["official_per_category"])
    categories = json.loads((GOLDEN / EXPECTED[case]["gt"]).read_text())["categories"]
    names = {category["id"]: category["name"] for category in categories}
    rows = [metrics["classes"][names[id]]["paper"] for id in expected.pop("category_ids")]
    for metric, values in expected.items():
        assert [row[metric] for row in rows] == close(values), metric


@pytest.mark.parametrize("case", ["coco_plain", "coco_edge"])
def test_pycocotools_metrics(case, tmp_path):
    assert scored(tmp_path, case, "predictions")["coco"] == close(
        EXPECTED[case]["pycocotools_constant"]
    )
    metrics = scored(tmp_path, case, "scored_predictions")
    assert metrics["coco"] == close(EXPECTED[case]["pycocotools_scored"])
    assert metrics["paper"] == close(EXPECTED[case]["official"])  # scores play no part in it


@pytest.mark.parametrize("case", ["grounding_box", "grounding_point"])
def test_record_metrics_of_each_group(case, tmp_path):
    groups = command(tmp_path, "--predictions", GOLDEN / EXPECTED[case]["predictions"])["groups"]
    assert groups.keys() == EXPECTED[case]["official"].keys()
    for name, expected in EXPECTED[case]["official"].items():
        assert groups[name]["paper"] == close(expected), name


def test_gui_accuracy(tmp_path):
    metrics = command(tmp_path, "--predictions", GOLDEN / "gui.jsonl")
    assert metrics["paper"] == close(EXPECTED["gui"]["official"])
    assert sum(group["paper"]["records"] for group in metrics["groups"].values()) == 40


def test_parser():
    answers = read_jsonl(GOLDEN / "parse.jsonl")
    for answer, expected in zip(answers, EXPECTED["parse"]["official"], strict=True):
        found = parse_like_paper(answer["raw_response"], answer["width"], answer["height"])
        assert list(found) == list(expected), answer
        for label, places in expected.items():
            assert list(map(len, found[label])) == list(map(len, places))
            assert np.concatenate(found[label]) == close(np.concatenate(places))


def test_the_papers_lines_join_coco_annotations_on_the_base_name(tmp_path):
    truth = json.loads((GOLDEN / "coco_edge_gt.json").read_text())
    names = {c["id"]: c["name"].upper().replace("_", " ") for c in truth["categories"]}
    lines = {
        image["id"]: {"image_path": f"coco/val/{image['file_name']}", "extracted_predictions": {}}
        for image in truth["images"]
    }
    for box in json.loads((GOLDEN / "coco_edge_pred.json").read_text()):
        x, y, width, height = box["bbox"]
        found = lines[box["image_id"]]["extracted_predictions"]
        found.setdefault(names[box["category_id"]], []).append([x, y, x + width, y + height])
    first = next(iter(lines.values()))
    first["extracted_predictions"]["unicorn"] = [[1, 2, 3, 4]]
    superseded = first | {"extracted_predictions": {"person": [[0, 0, 9, 9]]}}
    path = write_jsonl(tmp_path / "lines.jsonl", [superseded, *lines.values()])
    flags = "--annotations", GOLDEN / "coco_edge_gt.json", "--predictions", path
    metrics = command(tmp_path / "run", *flags)
    assert metrics["paper"] == close(EXPECTED["coco_edge"]["official"])
    assert metrics["counts"]["unknown_labels"] == 1
