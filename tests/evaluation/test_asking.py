"""What is asked, of which image, and in which frame the answer is read."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from la_jax.data.images import check_images, find_files, load_image
from la_jax.errors import DatasetError, OptionError, PromptError
from la_jax.evaluation import evaluate, read_dataset
from la_jax.evaluation.questions import Settings, questions
from tests.evaluation.helpers import Scripted, coco, write_json

DETECT = "Locate all the instances that matches the following description: "
SINGLE = "Locate a single instance that matches the following description: "
CAT = "<ref>cat</ref><box><100><200><500><1000></box>"
CAT_BOX = [10, 20, 40, 80]


def on_disk(folder, content, images=("1.png", "2.png"), size=(100, 100)):
    for name in images:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        Image.new("RGB", size, "white").save(folder / name)
    return read_dataset(write_json(folder / "set.json", content))


@pytest.mark.parametrize(
    ("task", "name", "expected", "tokens"),
    [
        ("common_object_detection", "COCO", [DETECT + "a, b</c>b</c>c."], 4096),
        ("dense_object_detection", "Dense200", [DETECT + "a</c>b</c>c."], 8192),
        ("referring_object_detection", "HumanRef", [DETECT + "a, b, c."], 8192),
        ("referring_object_detection", "RefCOCOg_val", [SINGLE + "a, b, c."], 8192),
        ("ocr", "IC15", ["Detect all the text in box format.a, b, c."], 8192),
        ("pointing", "COCO", ["Point to: a.", "Point to: b.", "Point to: c."], 8192),
        ("pointing", "Dense200", ["Point to: a, b, c."], 8192),
        ("gui", "", ["Point to: a, b."], 4096),
    ],
)
def test_the_papers_prompts_and_options(task, name, expected, tokens, tmp_path):
    record = {"image_path": "1.png", "categories": ["a, b", "b", "c"], "gt": {}}
    record |= {"task_name": task, "dataset_name": name}
    if task == "gui":
        record = {"file_name": "1.png", "instruction": "a, b", "answer": [0, 0, 5, 5]}
    model = Scripted(lambda _: "")
    notes = evaluate(model, on_disk(tmp_path, [record]), protocol="paper").metrics["notes"]
    assert [prompt.text for _, prompt, _ in model.asked] == expected
    wanted = {"guard": False, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}
    wanted |= {"mode": "hybrid", "top_k": 0, "template": "jinja", "max_new_tokens": tokens}
    assert model.options == wanted | {"seed": 0}
    assert "protocol was followed" in notes[0]


def test_the_papers_parser_loses_and_clamps_what_ours_keeps(tmp_path):
    dataset = on_disk(tmp_path, coco([(1, 1, CAT_BOX)], images=1))
    model = Scripted(lambda _: "<box><0><0><10><10></box>" + CAT)
    ours = evaluate(model, dataset)
    papers = evaluate(model, dataset, protocol="paper", mode="slow")
    _, cat = ours.outcomes[0].predictions
    assert cat.place == (10, 20, 50, 100)
    assert papers.outcomes[0].predictions == (cat._replace(place=(10, 20, 50, 99)),)
    assert "not comparable with the published table: --protocol" in ours.metrics["notes"][0]
    assert papers.metrics["notes"][0].endswith("not the paper's: mode.")


def test_present_classes_or_all(tmp_path):
    dataset = on_disk(tmp_path, coco([(1, 1, CAT_BOX)], ["cat", "dog", "hen"]))
    model = Scripted(lambda prompt: CAT if ": cat" in prompt else "")
    present = evaluate(model, dataset, ask_for="present")
    assert [prompt.classes for _, prompt, _ in model.asked] == [("cat",)]
    assert "not comparable with detectors'" in str(present).replace("\n  ", " ")
    model.asked.clear()
    every = evaluate(model, dataset, classes_per_query=2)
    assert [prompt.classes for _, prompt, _ in model.asked] == [("cat", "dog"), ("hen",)] * 2
    assert (present.score, every.score) == (1, pytest.approx(2 / 3))


def test_a_dataset_of_phrases_has_no_list_of_classes(tmp_path):
    dataset = on_disk(tmp_path, [{"image_path": "1.png", "gt": {"it": []}}])
    with pytest.raises(OptionError, match="--ask-for"):
        Settings.choose(dataset, ask_for="all")
    assert "that match the" in questions(dataset, dataset.samples[0])[0].prompt.text


def test_points_go_to_the_class_that_was_asked_for(tmp_path):
    record = {"image_path": "1.png", "task_name": "pointing", "gt": {"hen": [[0, 0, 20, 20]]}}
    model = Scripted(lambda _: CAT + "<box><100><100></box>")
    assert evaluate(model, on_disk(tmp_path, [record])).metrics["strict"]["f1"] == 1


def test_expressions_about_one_image_share_it_wherever_they_stand(tmp_path):
    records = [{"image_path": f"{n % 2 + 1}.png", "gt": {f"thing {n}": []}} for n in range(6)]
    model = Scripted(lambda _: "")
    evaluation = evaluate(model, on_disk(tmp_path, records))
    images = [image for image, _, _ in model.asked]
    assert [image is images[0] for image in images] == [True] * 3 + [False] * 3
    assert len({index for _, _, index in model.asked}) == 6
    assert [o.answers[0].question[-2] for o in evaluation.outcomes] == list("012345")


def test_what_cannot_be_answered_is_a_listed_miss(tmp_path):
    content = coco([(1, 1, CAT_BOX), (2, 1, CAT_BOX), (3, 2, CAT_BOX), (4, 1, CAT_BOX)], images=4)
    dataset = on_disk(tmp_path, content, ["3.png", "4.png"])
    (tmp_path / "2.png").write_text("no image")
    model = Scripted(lambda prompt: PromptError("Too long.") if "dog" in prompt else CAT)
    metrics = evaluate(model, dataset, ask_for="present").metrics
    assert [failure["id"] for failure in metrics["failed"]] == [1, 2, 3]
    assert metrics["classes"]["cat"]["strict"]["recall@0.5"] == pytest.approx(1 / 3)
    with pytest.raises(DatasetError, match="No sample could be answered"):
        evaluate(Scripted(lambda _: PromptError("Too long.")), dataset)


def test_truncated_and_repeating_answers_are_counted(tmp_path):
    dataset = on_disk(tmp_path, coco([(1, 1, CAT_BOX), (2, 2, CAT_BOX)]))
    again = CAT + CAT.removeprefix("<ref>cat</ref>")
    model = Scripted(lambda prompt: again if ": cat" in prompt else CAT, stop_reason="length")
    counts = evaluate(model, dataset, ask_for="present").metrics["counts"]
    assert (counts["truncated_answers"], counts["repeating_answers"]) == (2, 1)


def test_boxes_are_scaled_to_the_annotated_size(tmp_path):
    dataset = on_disk(tmp_path, coco([(1, 1, CAT_BOX)], images=1), size=(50, 30))
    evaluation = evaluate(Scripted(lambda _: CAT), dataset)
    assert evaluation.score == 1
    assert "scaled to the latter (1.png)" in " ".join(evaluation.metrics["notes"])


@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_rotation_follows_the_annotation(orientation, tmp_path):
    stored = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save(tmp_path / "1.png", exif=exif)

    def framed(**size):
        content = coco([], images=1)
        content["images"] = [{"id": 1, "file_name": "1.png", **size}]
        return load_image(on_disk(tmp_path, content, ()).samples[0], tmp_path / "1.png")

    assert np.array_equal(framed().image, stored)
    wide = framed(width=6, height=4)
    if orientation >= 5:
        assert np.array_equal(wide.image, stored) and "left out" in wide.notes[0]
        tall = framed(width=4, height=6)
        assert (tall.image.size, tall.notes) == ((4, 6), ())
    else:
        assert not np.array_equal(wide.image, stored) and "either way" in wide.notes[0]


def named(*images):
    return coco([]) | {"images": [{"id": n} | image for n, image in enumerate(images)]}


def test_images_are_found_under_the_folder_and_nowhere_else(tmp_path):
    content = named(
        {"file_name": "C:\\export\\sub\\a.png"},
        {"file_name": "CAFÉ.PNG"},
        {"file_name": "COCO_val2014_b.png", "coco_url": "http://example.org/val2017/b.png"},
        {"file_name": "../outside.png"},
        {"file_name": str(tmp_path / "outside.png")},
    )
    folder = tmp_path / "set"
    inside = ["sub/a.png", "cafe\u0301.png", "b.png"]
    dataset = on_disk(folder, content, [*inside, "../outside.png"])
    found = list(find_files(dataset).values())
    assert all(a.samefile(folder / b) for a, b in zip(found, inside, strict=True))


def test_a_wrong_folder_is_refused(tmp_path):
    content = named({"file_name": "day/1.png"}, {"file_name": "night/1.png"})
    with pytest.raises(DatasetError, match="--images"):
        check_images(on_disk(tmp_path, content, ()))
    with pytest.raises(DatasetError, match="different names lead to one file"):
        check_images(on_disk(tmp_path, content, ["1.png"]))


def test_the_report_stands_alone_and_keeps_labels_as_text(tmp_path):
    label = "<script>alert('$x')</script>"
    content = coco([(1, 1, CAT_BOX), (2, 1, CAT_BOX)], [label])
    content["images"][1] |= {"id": 2, "file_name": f'"{label}.png'}
    model = Scripted(lambda _: CAT.replace("cat", "<iframe>"))
    evaluate(model, on_disk(tmp_path, content), tmp_path / "run")
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "run/report.html").read_text(encoding="utf-8"))
    names = {tag for tag, _ in tags}
    assert {"table", "polyline", "image"} <= names and not {"script", "iframe", "link"} & names
    links = [value for _, found in tags for key, value in found.items() if key in ("href", "src")]
    assert all(link.startswith("data:image/jpeg") for link in links)
    assert label in texts and "<iframe>" in "".join(texts)
    assert json.loads((tmp_path / "run/results.json").read_text()) == []
