"""The diagnosis and the AP, against other implementations and on cases worked out by hand."""

import json
from collections import Counter

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from la_jax.evaluation import Evaluation, compare, read_dataset, score
from la_jax.evaluation.diagnosis import ERRORS
from la_jax.evaluation.outcomes import Outcome, Prediction
from tests.evaluation.helpers import GOLDEN, coco, results, scored, write_json
from tests.evaluation.seeded import seeded
from tests.support import lengthy

PEERS = json.loads((GOLDEN / "peers.json").read_text())
HERE, THERE = [0, 0, 10, 10], [50, 50, 10, 10]


def errors(metrics):
    return {kind: count for kind, count in metrics["errors"].items() if count}


def pycocotools(annotations, found, images=None):
    truth = COCO()
    truth.dataset = {"info": {}, **annotations}
    truth.createIndex()
    evaluator = COCOeval(truth, truth.loadRes([dict(box) for box in found]), "bbox")
    evaluator.params.imgIds = images or evaluator.params.imgIds
    evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    return list(evaluator.stats)


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """With crowds, and with scores so coarse that many are tied."""
    annotations, found = seeded(4, images=120, crowds=0.1)
    found = [box | {"score": round(box["score"], 2)} for box in found]
    return (
        annotations,
        found,
        scored(tmp_path_factory.mktemp("crowded"), annotations, found).metrics,
    )


@pytest.mark.parametrize("case", PEERS["tide"].values(), ids=PEERS["tide"])
@lengthy
def test_errors_and_their_costs_are_tidecvs(case, tmp_path):
    metrics = scored(tmp_path, *seeded(**case["seeded"])).metrics
    assert metrics["errors"] == case["errors"] and min(case["errors"].values()) > 20
    # tidecv's recalls are n / 100, and pycocotools' n * 0.01, which is a little more for some n.
    assert metrics["error_costs"] == pytest.approx(case["error_costs"], abs=5e-4)


@pytest.mark.parametrize(
    ("boxes", "expected"),
    [
        ([(1, [0, 0, 10, 5])], {}),
        ([(2, [0, 0, 10, 5])], {"class": 1}),
        ([(7, HERE)], {"class": 1}),
        ([(1, [0, 0, 10, 1])], {"location": 1}),
        ([(2, [0, 0, 10, 3])], {"both": 1, "missed": 1}),
        ([(2, [0, 0, 10, 1])], {"background": 1, "missed": 1}),
        ([(1, HERE), (1, HERE)], {"duplicate": 1}),
        ([], {"missed": 1}),
    ],
)
def test_each_kind_at_its_border(boxes, expected, tmp_path):
    found = results(*((1, category, box, 0.5) for category, box in boxes))
    metrics = scored(tmp_path, coco([(1, 1, HERE)]), found).metrics
    assert errors(metrics) == expected and list(metrics["errors"]) == list(ERRORS)


def test_with_no_predictions_misses_cost_everything(tmp_path):
    costs = scored(tmp_path, coco([(1, 1, HERE)]), []).metrics["error_costs"]
    assert costs == dict.fromkeys(ERRORS, 0) | {"missed": 1}


def test_an_ignored_object_makes_no_error(tmp_path):
    content = coco([(1, 1, HERE), (2, 1, HERE)])
    content["annotations"] = [each | {"iscrowd": 1} for each in content["annotations"]]
    assert errors(scored(tmp_path, content, results((1, 1, HERE, 0.5))).metrics) == {}


def test_another_phrases_object_is_a_class_error(tmp_path):
    regions = [{"phrase": "a cat", "bbox": HERE}, {"phrase": "a dog", "bbox": [50, 50, 60, 60]}]
    line = {"filename": "a.png", "grounding": {"caption": "a cat, a dog", "regions": regions}}
    dataset = read_dataset(write_json(tmp_path / "set.jsonl", line))
    metrics = Evaluation(dataset, [Outcome((Prediction("a dog", HERE),))]).metrics
    assert errors(metrics) == {"class": 1, "missed": 1} and "confusion" not in metrics


def test_the_confusion_matrix_pairs_each_object_once(tmp_path):
    content = coco([(1, 1, HERE), (1, 2, THERE), (2, 2, HERE)])
    found = results((1, 2, HERE, 0.9), (1, 2, HERE, 0.8), (1, 2, THERE, 0.7), (2, 9, THERE, 0.6))
    rows = scored(tmp_path, content, found).metrics["confusion"]
    assert {(row["annotated"], row["predicted"]): row["count"] for row in rows} == {
        ("cat", "dog"): 1,
        ("dog", "dog"): 1,
        ("dog", None): 1,
        (None, "dog"): 1,
        (None, "(category 9)"): 1,
    }


def test_the_confusion_matrix_adds_up_to_the_objects(crowded):
    metrics, totals = crowded[2], Counter()
    for row in metrics["confusion"]:
        totals[row["annotated"]] += row["count"]
    assert all(totals[name] == row["objects"] for name, row in metrics["classes"].items())


def test_ap_overall_by_size_and_by_count_is_pycocotools(crowded):
    annotations, found, metrics = crowded
    stats = pycocotools(annotations, found)
    assert list(metrics["coco"].values()) == pytest.approx(stats, abs=1e-12)
    sizes = metrics["by_size"].values()
    assert [row[name] for name in ("AP", "AR") for row in sizes] == pytest.approx(
        stats[3:6] + stats[9:]
    )
    assert sum(row["objects"] for row in sizes) == metrics["counts"]["objects"]

    objects = Counter(a["image_id"] for a in annotations["annotations"] if not a["iscrowd"])
    few = [image for image, count in objects.items() if 2 <= count <= 4]
    row = metrics["by_object_count"]["2-4"]
    assert row["samples"] == len(few)
    assert [row["AP"], row["AP50"]] == pytest.approx(pycocotools(annotations, found, few)[:2])


def test_no_threshold_beats_the_best(tmp_path):
    annotations, found = seeded(5, images=8, classes=1)
    # Small boxes are mostly false here, and now score low.
    found = [box | {"score": round(box["bbox"][3] / 300 * box["score"], 3)} for box in found]
    found += results(*((1, 1, HERE, 0.001 * n) for n in range(12)))

    def f1(least):
        kept = [box for box in found if box["score"] >= least]
        return scored(tmp_path, annotations, kept)._scores.own_metrics()["strict"]["f1@0.5"]

    best = scored(tmp_path, annotations, found).metrics["best_threshold"]
    assert best["f1"] == pytest.approx(f1(best["min_score"]))
    assert best["f1"] == pytest.approx(max(map(f1, {box["score"] for box in found})))
    assert best["f1"] > best["f1_unfiltered"] == pytest.approx(f1(0))


def test_the_printed_threshold_parts_close_scores(tmp_path):
    found = results((1, 1, HERE, 0.999871), (1, 1, THERE, 0.999862))
    assert "0.99987\n" in str(scored(tmp_path, coco([(1, 1, HERE)]), found))


def test_federated_ap_is_the_lvis_apis(tmp_path):
    expected = PEERS["lvis"]
    metrics = scored(tmp_path, *seeded(**expected["seeded"])).metrics
    assert metrics["lvis"] == pytest.approx(expected["seeded_metrics"], abs=1e-9)
    edge = score(GOLDEN / "lvis_edge_pred.json", read_dataset(GOLDEN / "lvis_edge_gt.json"))
    assert edge.metrics["lvis"] == pytest.approx(expected["lvis_edge_metrics"], abs=1e-9)


@pytest.mark.parametrize("extra", [0, 310])
def test_a_comparison_has_the_federated_ap(tmp_path, extra):
    annotations, found = seeded(**PEERS["lvis"]["seeded"])
    surplus = [found[0] | {"bbox": [0, 0, 2, 2], "score": 0.999}] * extra  # past an image's limit
    runs = [scored(tmp_path, annotations, boxes) for boxes in (found[::2], found + surplus)]
    figures = compare(*runs, resamples=5).figures["lvis"]
    for name in "AP", "AP50", "AP75":
        row, expected = figures[name], [run.metrics["lvis"][name] for run in runs]
        assert [row["first"], row["second"]] == pytest.approx(expected, abs=1e-9)
        assert row["low"] < row["high"]


def test_lvis_without_frequencies_or_predictions(tmp_path):
    content = coco([(1, 1, HERE)])
    content["images"][0]["neg_category_ids"] = [2]
    metrics = scored(tmp_path, content, []).metrics["lvis"]
    assert (metrics["AP"], metrics["APr"], metrics["APf"]) == (0, -1, -1)
