"""The report and the comparison, with 80 classes, in a real browser at a laptop's width."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest
from PIL import Image

from la_jax.evaluate import main
from la_jax.evaluation import Evaluation, compare, read_dataset, report, score
from la_jax.evaluation.diagnosis import ERRORS
from la_jax.evaluation.outcomes import RawAnswer
from tests.evaluation.helpers import GOLDEN, coco, command, results, scored, write_json
from tests.evaluation.seeded import HEIGHT, WIDTH, seeded
from tests.support import lengthy

LAPTOP = {"width": 1280, "height": 720}
MARKUP = "</style></option><script>window.ran=1</script>"
HERE, THERE = [0, 0, 10, 10], [50, 50, 10, 10]
SHOWN = "entries => entries.map(entry => entry.querySelector('b').textContent)"


@pytest.fixture
def visit(browser):
    context, requests = browser.new_context(viewport=LAPTOP, offline=True), []
    page = context.new_page()
    page.on("request", lambda request: requests.append(request.url))

    def visit(path):
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= LAPTOP["width"]
        assert page.evaluate("window.ran") is None
        return page

    yield visit
    context.close()
    assert len([url for url in requests if not url.startswith("data:")]) == 1


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    annotations, found = seeded(7, images=70, classes=80)
    annotations["categories"][0]["name"] = MARKUP
    for image in annotations["images"]:
        Image.new("RGB", (WIDTH // 10, HEIGHT // 10), "teal").save(folder / image["file_name"])
    plain = scored(folder, annotations, found)
    outcomes = [
        replace(outcome, answers=(RawAnswer("Where?", f"<ref>answer {n}</ref>", "end"),))
        for n, outcome in enumerate(plain.outcomes, 1)
    ]
    evaluation = Evaluation(plain.dataset, outcomes)
    evaluation.save(folder)
    return evaluation, folder / "report.html"


@lengthy
def test_the_gallery_filters_by_class_and_kind_together(run, visit):
    evaluation, path = run
    page = visit(path)
    everything = page.locator(".entry:visible").evaluate_all(SHOWN)
    judged = dict(zip(evaluation.dataset.by_image, evaluation._diagnosis.judgements, strict=True))

    def has(image, name, kind):
        return any(
            each.verdict == kind and name in ("any", each.class_name)
            for side in judged[image]
            for each in side
        )

    for name, kind in [
        *(("any", kind) for kind in ERRORS),
        *((MARKUP, kind) for kind in ("location", "background", "missed")),
        ("class 2", "duplicate"),
    ]:
        page.locator("#class").select_option(label=name)
        page.locator("#kind").select_option(label=kind)
        expected = [image for image in everything if has(image, name, kind)]
        assert page.locator(".entry:visible").evaluate_all(SHOWN) == expected
        assert len(expected) < len(everything)
        assert bool(expected) == any(has(image, name, kind) for image in judged)


@lengthy
def test_truth_prediction_and_answer_stand_side_by_side(run, visit):
    page = visit(run[1])
    page.locator("#kind").select_option("missed")
    entry = page.locator(".entry:visible").last
    truth, predicted = entry.locator("svg").all()
    boxes = [part.bounding_box() for part in (truth, predicted, entry.locator("pre"))]
    assert boxes[0]["x"] + 350 < boxes[1]["x"] < boxes[2]["x"] - 350
    number = int(entry.locator("b").inner_text()[1:-4])
    assert f"<ref>answer {number}</ref>" in entry.locator("pre").inner_text()
    assert truth.locator("g").count() == len(run[0].dataset.samples[number - 1].targets)
    assert predicted.locator("g").count() == len(run[0].outcomes[number - 1].predictions)
    predicted.screenshot(path=run[1].with_name("panel.png"))
    colours = Image.open(run[1].with_name("panel.png")).convert("RGB").getcolors(2**20)
    assert max(colours)[1] == pytest.approx((0, 128, 128), abs=4)


@lengthy
def test_a_filter_picks_out_the_mistake_and_its_object(tmp_path, visit):
    content = coco([(1, 1, HERE), (1, 2, THERE)], images=1)
    scored(
        tmp_path, content, results((1, 2, HERE, 0.5), (1, 2, THERE, 0.9)), output=tmp_path / "run"
    )
    page = visit(tmp_path / "run/report.html")
    page.locator("#class").select_option(label="cat")
    named = "all => all.filter(t => getComputedStyle(t).opacity == 1).map(t => t.textContent)"
    assert page.locator(".entry:visible text").evaluate_all(named) == ["cat", "dog 0.50 (class)"]


@lengthy
def test_the_confusion_matrix_fits_and_can_be_read(run, visit):
    page = visit(run[1])
    assert page.locator(".matrix rect").count() == len(run[0].metrics["confusion"])
    assert page.locator(".matrix").evaluate("box => box.scrollWidth <= box.clientWidth")
    label = page.locator(".matrix text", has_text="class 40").first
    assert label.bounding_box()["height"] >= 11
    cost = run[0].metrics["error_costs"]["location"]
    assert f"{cost:.3f}" in page.locator("#errors tr", has_text="the right class").inner_text()


def test_a_rare_mistake_has_its_place_among_worse_images():
    common = [[("cat", "missed")] * 2] * 1000
    chosen = report._chosen([*common, [], [("dog", "missed")], [("cat", "duplicate")]])
    assert chosen == [*range(report.WORST_IMAGES), 1001, 1002]
    many = [[(str(n), "missed")] for n in range(1000)]
    chosen = report._chosen([*many, [("999", "both")]])
    assert len(chosen) == report.MOST_IMAGES and 1000 in chosen


@pytest.mark.parametrize("name", ["grounding_point.jsonl", "gui.jsonl"])
def test_points_are_in_the_gallery_too(name, tmp_path):
    result = score(GOLDEN / name, output=tmp_path)
    verdicts = [e.verdict for judged in result._diagnosis.judgements for s in judged for e in s]
    if name == "gui.jsonl":
        missed = round((1 - result.metrics["strict"]["accuracy"]) * len(result.dataset))
        false = missed - sum(not outcome.predictions for outcome in result.outcomes)
    else:
        matches = result._scores._points.values()
        missed = sum(len(each.object_sample) - each.hit.sum() for each in matches)
        false = sum(each.false.sum() for each in matches)
    assert (verdicts.count("missed"), verdicts.count("false")) == (missed, false)
    assert "<circle" in (tmp_path / "report.html").read_text("utf-8")
    assert "errors" not in result.metrics


def test_detects_lines_bring_their_raw_answers(tmp_path):
    line = {"image": {"path": "00.png"}, "detections": [], "answer": "<ref>in words</ref>"}
    score(write_json(tmp_path / "lines.jsonl", line), read_dataset("demo"), tmp_path, limit=1)
    assert "&lt;ref&gt;in words" in (tmp_path / "report.html").read_text("utf-8")


def test_a_comparison_shows_the_images_that_changed_most(tmp_path, capsys, visit):
    content = coco([(image, 1, box) for image in (1, 2, 3) for box in (HERE, THERE)], images=3)
    annotations = write_json(tmp_path / "set.json", content)
    runs = {
        "first": [(1, 1, HERE, 1), (2, 1, HERE, 1), (3, 1, HERE, 1), (3, 1, THERE, 1)],
        "second": [(1, 1, HERE, 1), (2, 1, HERE, 1), (2, 1, THERE, 1), (3, 2, HERE, 1)],
    }
    for name, rows in runs.items():
        found = write_json(tmp_path / f"{name}.json", results(*rows))
        command(tmp_path / name, "--annotations", annotations, "--predictions", found)
    capsys.readouterr()
    assert main(["--compare", *(str(tmp_path / n) for n in runs), "--output", str(tmp_path)]) == 0
    assert "0 not found, 0 false  2 not found, 1 false        +3" in capsys.readouterr().out
    changed = json.loads((tmp_path / "comparison.json").read_text())["changed"]
    assert [(row["image"], row["difference"]) for row in changed] == [("3.png", 3), ("2.png", -1)]
    page = visit(tmp_path / "comparison.html")
    assert page.locator(".entry").evaluate_all(SHOWN) == ["3.png", "2.png"]
    assert "second: 1 class, 1 missed" in page.locator(".entry").first.inner_text()


def test_the_labels_of_boxes_that_coincide_do_not_overprint(tmp_path, visit):
    content = coco([(1, 1, THERE)], images=1)
    wrong = results(*((1, 2, THERE, score) for score in (0.9, 0.8, 0.7)))
    runs = scored(tmp_path, content, results((1, 1, THERE, 1))), scored(tmp_path, content, wrong)
    compare(*runs, resamples=1).save(tmp_path)
    labels = visit(tmp_path / "comparison.html").locator(".entry svg").last.locator("text").all()
    places = sorted((at["y"], at["height"]) for at in (label.bounding_box() for label in labels))
    assert len(places) >= 3
    assert all(y + 0.8 * height <= below for (y, height), (below, _) in pairwise(places))
