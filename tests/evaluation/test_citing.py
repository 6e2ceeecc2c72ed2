"""What a run records about itself and its images, and which images it takes."""

import json
import os
import shlex
import shutil
from dataclasses import replace

import jax
import pytest
from PIL import Image

from la_jax import __version__, demo
from la_jax.errors import DatasetError, OptionError, OutputError
from la_jax.evaluate import main
from la_jax.evaluation import compare, evaluate, read_dataset
from la_jax.files.digests import file_digest
from tests.evaluation.helpers import Scripted, coco, command, results, write_json, write_jsonl
from tests.support import lengthy, read_jsonl

DATASET = read_dataset("demo")
BOX = [0, 0, 50, 50]


def model(backend="float32 on cpu"):
    scripted = Scripted(lambda _: "<ref>cat</ref><box><0><0><500><500></box>")
    scripted.backend = backend
    return scripted


def record(folder):
    return json.loads((folder / "run.json").read_text())


@pytest.fixture
def bitmaps(tmp_path):
    """Two images whose files keep their size, whatever they show."""
    content = coco([(1, 1, BOX), (2, 1, BOX)])
    for image in content["images"]:
        image["file_name"] = f"{image['id']}.bmp"
        Image.new("RGB", (100, 100), "red").save(tmp_path / image["file_name"])
    return read_dataset(write_json(tmp_path / "set.json", content))


def blank(path):
    before = path.stat()
    Image.new("RGB", (100, 100)).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def test_an_edited_image_is_noticed_and_a_copied_one_is_not(bitmaps, tmp_path):
    evaluate(model(), bitmaps, tmp_path / "run")
    shutil.copy(tmp_path / "1.bmp", tmp_path / "2.bmp")
    evaluate(second := model(), bitmaps, tmp_path / "run")
    assert second.asked == []
    blank(tmp_path / "2.bmp")
    with pytest.raises(OutputError, match=r"other images \(2.bmp\)"):
        evaluate(model(), bitmaps, tmp_path / "run")
    evaluate(model(), bitmaps, tmp_path / "other")
    comparison = compare(tmp_path / "run", tmp_path / "other", resamples=1)
    assert "different files under one name (2.bmp)" in comparison.notes[0]


def test_answers_without_a_digest_get_one_and_a_warning(bitmaps, tmp_path, caplog):
    evaluate(model(), bitmaps, tmp_path)
    lines = read_jsonl(tmp_path / "predictions.jsonl")
    older = [{k: v for k, v in line.items() if k != "image_digest"} for line in lines]
    write_jsonl(tmp_path / "predictions.jsonl", older)
    for _ in range(2):
        evaluate(model(), bitmaps, tmp_path)
    assert caplog.text.count("only the file size of 2 images") == 1
    assert read_jsonl(tmp_path / "predictions.jsonl") == lines


@pytest.mark.parametrize("folder", ["trip", "other"])
def test_an_old_answer_about_another_records_file_is_dropped(tmp_path, folder):
    (tmp_path / folder).mkdir()
    content = coco([(1, 1, BOX), (2, 1, BOX)])
    content["images"][1]["file_name"] = "trip/1.png"
    Image.new("RGB", (100, 100)).save(tmp_path / "1.png")
    dataset = read_dataset(write_json(tmp_path / "set.json", content))
    evaluate(model(), dataset, tmp_path)
    line = read_jsonl(tmp_path / "predictions.jsonl")[0]
    guessed = line | {"id": 2, "image": "trip/1.png", "image_digest": ""}
    write_jsonl(tmp_path / "predictions.jsonl", [line, guessed])
    assert [each["id"] for each in evaluate(model(), dataset, tmp_path).metrics["failed"]] == [2]


def test_a_photo_turned_another_way_is_asked_again(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (100, 100)).save(tmp_path / "1.png", exif=exif)
    Image.new("RGB", (100, 100)).save(tmp_path / "2.png")
    path = write_json(tmp_path / "set.json", coco([(1, 1, BOX), (2, 1, BOX)]))
    evaluate(model(), read_dataset(path, orientation="upright"), tmp_path / "run")
    second = Scripted(lambda _: "<ref>cat</ref><box>None</box>")
    result = evaluate(second, read_dataset(path, orientation="stored"), tmp_path / "run")
    assert [len(outcome.predictions) for outcome in result.outcomes] == [0, 1]


def test_a_run_records_how_to_repeat_it(tmp_path):
    gpus = model("bfloat16 on 2 x H100")
    gpus.config = gpus.config.with_backend("bfloat16")
    evaluate(gpus, DATASET, tmp_path, subset=2, command="go")
    citation, identity = record(tmp_path)["citation"], record(tmp_path)["identity"]
    assert (citation["precision"], citation["device"]) == ("tuned: bfloat16", "2 x H100")
    assert (citation["command"], citation["images"]) == ("go", "a random 2, by seed 0")
    assert citation["versions"].items() >= {"la-jax": __version__, "jax": jax.__version__}.items()
    page = (tmp_path / "report.html").read_text("utf-8")
    assert all(f"<dd>{value}</dd>" in page for value in (*identity.values(), "2 x H100", "go"))


def test_a_resumed_run_names_the_devices_of_its_earlier_answers(tmp_path):
    for limit, device in enumerate(["A100", "A100", "H100", "H100"], 1):
        evaluate(model(f"float32 on {device}"), DATASET, tmp_path, limit=limit)
    assert [each["device"] for each in record(tmp_path)["citation"]["earlier"]] == ["A100"]


def test_the_recorded_command_repeats_a_scoring(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = write_json(tmp_path / "no boxes.json", [])
    flags = "--annotations", "demo", "--predictions", found, "--subset", 4, "--subset-seed", 7
    assert command(tmp_path / "run", *flags)["counts"]["pictures"] == 4
    before = record(tmp_path / "run")
    assert before["citation"]["predictions"] == file_digest(found)
    shutil.rmtree(tmp_path / "run")
    assert main(shlex.split(before["citation"]["command"])[2:]) == 0
    assert record(tmp_path / "run") == before


def test_a_subset_follows_its_seed_and_grows_without_asking_twice(tmp_path):
    def taken(dataset=DATASET, **selection):
        return set(evaluate(model(), dataset, **selection).dataset.by_image)

    five = taken(subset=5, output=tmp_path)
    assert len(five) == 5 and taken(limit=5) != five != taken(subset=5, subset_seed=1)
    assert taken(replace(DATASET, samples=DATASET.samples[::-1]), subset=5) == five
    assert five < set(evaluate(more := model(), DATASET, tmp_path, subset=8).dataset.by_image)
    assert len(more.asked) == 3 * 2  # in two groups of classes
    with pytest.raises(OptionError, match="only one"):
        taken(subset=5, limit=5)


def test_repairs_are_counted_and_a_comparison_reads_the_dataset_as_its_run_did(tmp_path):
    content = coco([(1, 1, [50, 50, -50, -50]), (2, 1, [1, 2]), (2, 2, BOX)])
    annotations = write_json(tmp_path / "set.json", content)
    found = write_json(tmp_path / "found.json", results((1, 1, BOX, 1)))
    flags = "--annotations", annotations, "--images", demo.SCENES, "--predictions", found
    counts = command(tmp_path / "run", *flags)["counts"]
    assert (counts["repaired_annotations"], counts["left_out_annotations"]) == (1, 1)
    assert "left out annotations" in (tmp_path / "run/report.html").read_text("utf-8")
    assert main([*map(str, flags), "--strict", "--output", str(tmp_path / "strict")]) == 1

    write_json(annotations, coco([(1, 1, [10, 10, 50, 50])]))
    write_json(found, results((1, 1, [10, 10, 40, 40], 1)))
    command(tmp_path / "corners", *flags, "--box-format", "xyxy")
    comparison = compare(tmp_path / "corners", tmp_path / "corners", resamples=1)
    assert comparison.figures["coco"]["AP"]["first"] == pytest.approx(1)


@lengthy
def test_a_hooked_run_says_so_and_resumes_only_with_its_hooks(exact_locator, tmp_path):
    def run(hooks):
        locator = exact_locator.with_hooks(hooks) if hooks else exact_locator
        return evaluate(locator, DATASET, tmp_path, limit=1, mode="slow", max_new_tokens=4)

    pattern = "language/layer_*/mlp"
    first = run({pattern: lambda x, at: 0.5 * x})
    stored = record(tmp_path)
    assert stored["identity"]["hooks"] == stored["citation"]["hooks"] == [pattern]
    assert f"a model with hooks, on {pattern}" in first.metrics["notes"][0]
    assert f"<dd>{pattern}</dd>" in (tmp_path / "report.html").read_text("utf-8")

    lines = read_jsonl(tmp_path / "predictions.jsonl")
    run({pattern: lambda x, at: 0.5 * x})
    assert read_jsonl(tmp_path / "predictions.jsonl") == lines
    with pytest.raises(OutputError, match="another model: repeat"):
        run({pattern: lambda x, at: 0.25 * x})
    with pytest.raises(OutputError, match=r"hooks \['language/layer_\*/mlp'\], not None"):
        run({})
    assert record(tmp_path) == stored


def test_another_angle_is_scored_again_and_cited(tmp_path):
    def run(degrees):
        content = coco([(1, 1, [0, 0, 50, 50])], images=1)
        content["annotations"][0]["attributes"] = {"rotation": degrees}
        dataset = read_dataset(write_json(tmp_path / "set.json", content))
        result = evaluate(scripted := model(), dataset, tmp_path / "run")
        return result, len(scripted.asked), record(tmp_path / "run")["citation"]["mends_digest"]

    Image.new("RGB", (100, 100)).save(tmp_path / "1.png")
    (square, _, digest), (turned, asked, other) = run(90), run(30)
    assert [r.metrics["coco"]["AP"] for r in (square, turned)] == pytest.approx([1, 0.1])
    assert asked == 0 and digest != other
    with pytest.raises(DatasetError, match="different samples"):
        compare(square, turned)
