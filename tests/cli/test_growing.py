"""A dataset belongs to its owner, and detect only adds to it."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import yaml
from PIL import Image

import la_jax
from la_jax import evaluate
from la_jax.data.images import find_files
from la_jax.data.read import read_dataset, read_splits
from tests.cli.owners import OWNERS, Coco, LabelMe, Yolo, forget_hidden_files, paint
from tests.cli.scripted import BOX, NOTHING, listing
from tests.cli.test_video import write_clip

CLASSES = "--classes", "cat", "dog"

pytestmark = pytest.mark.usefixtures("locator")


@pytest.fixture(params=OWNERS)
def owner(request):
    return OWNERS[request.param]()


@pytest.fixture
def label(command, locator):
    """Monday's folder has the images 1 to 4, and Tuesday's has 5 and 6 under the same names."""
    for number in range(1, 7):
        paint(f"{'mon' if number < 5 else 'tue'}/{(number - 1) % 4}.png", number)

    def label(owner, *words, inputs=("mon",), status=0):
        outcome = command("--input", *inputs, *CLASSES, *owner.flags, *words)
        assert outcome.status == status, outcome.err
        counts = re.search(r"(\d+) added, (\d+) redone, (\d+) kept", outcome.err)
        outcome.counts = counts and tuple(map(int, counts.groups()))
        return outcome

    return label


def backups():
    return [name for name in listing(".") if ".bak" in name]


@pytest.mark.parametrize("is_moved", [False, True])
def test_corrections_stay_as_the_dataset_grows(label, owner, locator, is_moved):
    assert label(owner).counts == (4, 0, 0)
    owner.correct(2), owner.remove(3), locator.asked()
    before = owner.state()
    if is_moved:
        forget_hidden_files()
    paint("mon/00.png", 9)
    assert label(owner).counts == (1, 0, 3) and locator.asked() == ["mon/00.png"]
    assert label(owner, inputs=["tue"]).counts == (2, 0, 0)
    assert label(owner, "--annotated", "drawn", inputs=["mon", "tue"]).counts == (0, 0, 6)
    after = owner.state()
    assert before.items() < after.items() and sorted(after) == [1, 2, 4, 5, 6, 9]
    assert not backups()


@pytest.mark.parametrize("change", ["filters", "model"])
def test_only_untouched_labels_are_redone(label, owner, locator, change):
    label(owner), owner.correct(2), locator.asked()
    before, locator.answer = owner.state(), NOTHING
    locator.weights += "2" * (change == "model")
    outcome = label(owner, *["--min-score", "0.9"] * (change == "filters"))
    assert outcome.counts == (0, 3, 1) and len(locator.asked()) == 3 * (change == "model")
    assert owner.state()[2] == before[2]
    assert {n: len(s.targets) for n, s in owner.samples().items()} == {1: 0, 2: 2, 3: 0, 4: 0}
    assert {n: each.place for n, each in owner.state().items()} == {
        n: each.place for n, each in before.items()
    }


def test_each_image_says_whether_it_is_model_labelled(label, owner):
    label(owner), owner.correct(2), forget_hidden_files()
    marks = {number: sample.model_labelled for number, sample in owner.samples().items()}
    assert marks == {1: True, 2: False, 3: True, 4: True}


def test_other_classes_are_refused_until_a_restart(label, owner, command, locator):
    label(owner), owner.correct(2), locator.asked()
    files = {name: Path(name).read_bytes() for name in listing(".")}
    words = "--input", "mon", "--classes", "dog", "bird", *owner.flags
    refusal = command(*words)
    assert refusal.status == 1 and re.search("'cat', 'dog'.*'dog', 'bird'", refusal.err)
    assert files == {name: Path(name).read_bytes() for name in listing(".")} and not locator.items
    locator.answer = locator.answer.replace("Cat", "bird")
    assert command(*words, "--restart").status == 0
    assert {Path(name).read_bytes() for name in listing(".")} >= set(files.values())
    assert all(sample.model_labelled for sample in owner.samples().values())


def test_the_order_of_classes_changes_no_id(label, owner, command):
    label(owner), owner.correct(2)
    before = owner.state()
    command("--input", "tue", "--classes", "Dog", "cat", *owner.flags)
    assert before.items() < owner.state().items()
    assert {sample.labels for sample in owner.samples().values()} == {("cat", "dog")}


def test_an_untouched_dataset_of_other_classes_becomes_a_backup(label, owner, command):
    label(owner)
    assert command("--input", "tue", "--classes", "dog", *owner.flags).status == 0
    assert sorted(owner.state()) == [5, 6] and backups()


def test_a_deleted_dataset_is_begun_again(label, owner):
    label(owner)
    Path("labels.json").unlink() if isinstance(owner, Coco) else shutil.rmtree("set")
    assert label(owner).counts == (4, 0, 0) and label(owner).counts == (0, 0, 4)


def test_moved_and_renamed_inputs_are_known(label, owner):
    label(owner), owner.correct(2), owner.remove(3)
    Path("mon").rename("monday")
    for old, new in ("1", "first"), ("2", "second"):
        Path(f"monday/{old}.png").rename(f"monday/{new}.png")
    assert label(owner, inputs=["monday"]).counts == (0, 0, 3)
    assert not owner.samples()[2].model_labelled and sorted(owner.samples()) == [1, 2, 4]


def test_an_edit_made_while_it_runs_stays(label, owner, locator):
    label(owner), locator.asked()
    edited = {}

    def edit():
        owner.correct(4), owner.remove(1)
        edited.update(owner.state())

    locator.weights, locator.answer, locator.before_item[2] = "new", NOTHING, edit
    label(owner, inputs=["mon", "tue"])
    assert owner.state()[4] == edited[4] and sorted(owner.state()) == [2, 3, 4, 5, 6]


def test_a_coco_file_that_another_tool_rewrote(label):
    label(owner := Coco()), owner.correct(2), owner.remove(3)
    old = owner.load()
    plain = {
        "images": [
            {"id": 50 + i["id"]} | {k: i[k] for k in ("file_name", "width", "height")}
            for i in old["images"]
        ],
        "annotations": [
            {
                "id": 90 - a["id"],
                "image_id": 50 + a["image_id"],
                "category_id": a["category_id"] - 1,
            }
            | {"bbox": [value + 0.004 for value in a["bbox"]], "attributes": {"occluded": False}}
            for a in old["annotations"]
        ],
        "categories": [{"id": each["id"] - 1, "name": each["name"]} for each in old["categories"]],
    }
    Path("labels.json").write_text(json.dumps(plain, indent=4), encoding="utf-16")
    forget_hidden_files()
    assert label(owner, "--min-score", "0.9", inputs=["mon", "tue"]).counts == (2, 0, 3)
    now = owner.load()
    assert all(now[table][: len(rows)] == rows for table, rows in plain.items())
    assert [n for n, sample in owner.samples().items() if not sample.model_labelled] == [2]


def test_a_coco_file_that_travels_alone(label):
    label(owner := Coco()), owner.remove(3), forget_hidden_files()
    Path("labels.json.history").unlink()
    assert label(owner, "--min-score", "0.9").counts == (0, 3, 0)


def test_an_older_copy_of_a_coco_file_gets_the_later_images_again(label):
    label(owner := Coco())
    older = Path("labels.json").read_bytes()
    label(owner, inputs=["tue"])
    Path("labels.json").write_bytes(older)
    assert label(owner, inputs=["tue"]).counts == (2, 0, 0)


def test_a_box_that_a_filter_keeps_has_its_id(label, locator):
    locator.answer = f"<ref>cat</ref>{BOX}<ref>bird</ref>{BOX}<|im_end|>"
    label(owner := Coco())
    kept = owner.load()["annotations"][::2]
    assert label(owner, "--drop-unasked").counts == (0, 4, 0)
    assert owner.load()["annotations"] == kept


def test_a_file_that_is_no_dataset_is_left_alone(label):
    Path("labels.json").write_text('{"mine": 1}')
    assert "not a COCO file" in label(Coco(), status=1).err
    assert listing(".").count("labels.json") == 1 and not backups()


def test_a_new_yolo_dataset_has_a_stable_val_split(label):
    for number in range(10, 70):
        paint(f"many/{number}.png", number)
    label(owner := Yolo())
    first = owner.state()
    assert {each.place[0] for each in first.values()} == {"train", "val"}
    owner.move(1), label(owner, inputs=["mon", "many"])
    sides = [each.place[0] for each in owner.state().values()]
    assert 6 <= sides.count("val") <= 22 and owner.state()[1].place[0] != first[1].place[0]


def test_a_videos_frames_are_on_one_side(label):
    write_clip("a.mp4"), write_clip("b.mp4", 9)
    assert "no val images" in label(Yolo(), "--every", "2", inputs=["a.mp4"]).err
    label(Yolo(), inputs=["a.mp4", "b.mp4"])
    sides = {(name.split("/")[0], name.split("/")[1][0]) for name in listing("set/images")}
    assert sides == {("train", "a"), ("val", "b")} and len(listing("set/images")) == 19


@pytest.mark.parametrize("others", [[], ["mon"]])
def test_a_videos_frames_are_where_evaluate_finds_them(label, command, others):
    Path("videos").mkdir(), write_clip("videos/clip.mp4", 3)
    for _ in range(2):
        command("--input", "videos/clip.mp4", *others, *CLASSES, "--coco", "out/c.json")
    for images in None, "videos", ".":
        dataset = read_dataset("out/c.json", images)
        assert sum("clip" in name for name in find_files(dataset)) == 3
    assert len(find_files(read_dataset("out/c.json"))) == len(dataset) == 3 + 4 * len(others)


THEIRS = """# mine
path: /elsewhere
train: {train}
val: valid/images
nc: 2
names: [dog, cat]  # pets
"""


@pytest.mark.parametrize("train", ["train/images", "train.txt"])
def test_someones_yolo_dataset(label, command, locator, train):
    paint("set/train/images/1.jpg", 40), paint("set/valid/images/copy.png", 3)
    for name, text in {
        "data.yaml": THEIRS.format(train=train),
        "train.txt": "./train/images/1.jpg",
        "train/labels/1.txt": "0 .5 .5 .1 .1",
        "valid/labels/copy.txt": "",
        "train/labels/0.txt": "0 .1 .1 .1 .1",
    }.items():
        Path("set", name).parent.mkdir(exist_ok=True)
        Path("set", name).write_text(text)
    assert "'dog', 'cat'" in command("--input", "mon", "--classes", "cat", "--yolo", "set").err
    locator.answer = (
        f"<ref>cat</ref>{BOX}<ref>dog</ref><box>None</box><ref>no: #1</ref>{BOX}<|im_end|>"
    )
    assert label(Yolo()).counts == (3, 0, 1)
    assert listing("set/train/images") == ["0-2.png", "1-2.png", "1.jpg", "3.png"]
    assert Path("set/train/labels/1.txt").read_text() == "0 .5 .5 .1 .1"
    text = Path("set/data.yaml").read_text()
    assert text.startswith("# mine") and text.endswith("# pets\n")
    config = yaml.safe_load(text)
    assert (config["nc"], config["names"]) == (3, {0: "dog", 1: "cat", 2: "no: #1"})
    found = [sample.labels for sample in read_splits("set")["train"].samples]
    assert sorted(found) == [("cat", "no: #1")] * 3 + [("dog",)]


def test_someones_coco_folder_gets_copies(label, command):
    label(Coco())
    la_jax.write_dataset(read_dataset("labels.json"), "theirs", "coco")
    file = "theirs/annotations/instances_default.json"
    Path(f"{file}.history").unlink()
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | {"la_jax": None}))
    assert (
        "2 added, 0 redone, 4 kept"
        in command("--input", "mon", "tue", *CLASSES, "--coco", file).err
    )
    assert len(listing("theirs/images/default")) == len(find_files(read_dataset("theirs"))) == 6


def test_labelme_files_go_beside_images_that_are_in_the_folder(label, command):
    paint("mon/0.jpg", 30)
    for _ in range(2):
        command("--input", "mon", *CLASSES, "--labelme", "mon")
    assert len(read_dataset("mon")) == 5 and len(listing("mon")) == 5 + 5 + 1 + 2
    command("--input", "mon", *CLASSES, "--labelme", "mon", "--restart")
    assert len(read_dataset("mon")) == 5 and len(list(Path("mon.bak").glob("*.json"))) == 5


def test_an_unreadable_folder_is_a_failure(label, monkeypatch):
    paint("mon/closed/a.png", 20)

    def scandir(path, real=os.scandir):
        if str(path).endswith("closed"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    assert "mon/closed" in label(owner := Coco(), status=1).err
    assert owner.load()["info"]["complete"] is False
    monkeypatch.setattr(os, "scandir", scandir.__defaults__[0])
    assert label(owner).counts == (1, 0, 4) and owner.load()["info"]["complete"]


def test_a_video_that_is_cut_off_is_a_failure(label):
    write_clip("a.mkv", 13, codec="mpeg4")
    Path("a.mkv").write_bytes(Path("a.mkv").read_bytes()[:-500])
    label(owner := Coco(), inputs=["a.mkv"], status=1)
    assert owner.load()["images"] and owner.load()["info"]["complete"] is False


def test_evaluate_tells_how_much_is_agreement(label):
    label(owner := Coco(), "--output", "o.jsonl"), owner.correct(2)
    assert (
        evaluate.main(["--annotations", "labels.json", "--predictions", "o.jsonl", "--output", "r"])
        == 0
    )
    metrics = json.loads(Path("r/metrics.json").read_text())
    assert metrics["counts"]["model_labelled_pictures"] == 3
    assert re.search(r"1.000 on the 3 .* 0.\d+ on the other 1", " ".join(metrics["notes"]))


def test_the_job_from_python(exact_locator, capsys):
    summary = la_jax.label(
        exact_locator, "demo", classes="red square", labelme="set", min_score=0.1
    )
    assert summary.boxes == {"red square": 1} and summary.datasets[Path("set")]["added"] == 1
    assert not capsys.readouterr().out and read_dataset("set").samples[0].model_labelled
    with pytest.raises(la_jax.LaJaxError, match="no setting min_scroe"):
        la_jax.label(exact_locator, "demo", classes="a", min_scroe=1)
    with pytest.raises(la_jax.LaJaxError, match=r"la_jax\.label"):
        exact_locator.detect("photos", "red square")
    assert len(exact_locator.detect("demo", "red square", min_score=1)) == 0


def test_a_rotated_photo_is_copied_upright(label, owner):
    turned = Image.Exif()
    turned[0x112] = 6
    Image.new("RGB", (100, 200), (8, 8, 8)).save("mon/turned.jpg", exif=turned)
    label(owner)
    sample = owner.samples()[8]
    assert sample.size == (200, 100) and sample.targets[0].box == pytest.approx((20, 20, 100, 100))


def test_coco_entries_follow_their_images_when_names_pass_on(label):
    label(owner := Coco()), owner.correct(2)
    before = owner.state()
    Path("mon").rename("archive"), Path("tue").rename("mon")
    assert label(owner, inputs=["mon", "archive"]).counts == (2, 0, 4)
    for number in 3, 2, 1, 0:
        Path(f"archive/{number}.png").rename(f"archive/{number + 1}.png")
    assert label(owner, inputs=["archive"]).counts == (0, 0, 4)
    assert before.items() < owner.state().items() and len(owner.samples()) == 6


def test_a_coco_file_without_a_history_is_not_tied_to_namesakes(label):
    label(owner := Coco(), inputs=["tue"])
    Path("labels.json").write_text(json.dumps(owner.load() | {"la_jax": None}))
    Path("labels.json.history").unlink(), forget_hidden_files()
    assert "--images" in label(owner, status=1).err
    assert label(owner, "--images", "tue").counts == (4, 0, 0) and len(owner.state()) == 6


def test_a_yolo_dataset_in_a_projects_own_folder_moves_nothing_else(label, command, monkeypatch):
    Path("project").mkdir(), Path("mon").rename("project/test"), monkeypatch.chdir("project")
    Path("environment.yml").write_text("name: mine")
    for more in [], ["--restart"]:
        assert command("--input", "test", *CLASSES, "--yolo", ".", *more).status == 0
    assert len(listing("test")) == 4 and Path("environment.yml").read_text() == "name: mine"


def test_inputs_that_labelme_reaches_by_a_link_are_no_copies(label, command):
    Path("link").symlink_to("mon")
    for more in [], ["--restart"]:
        assert command("--input", "mon", *CLASSES, "--labelme", "link", *more).status == 0
    assert len(list(Path("mon").glob("*.png"))) == len(read_dataset("mon")) == 4


def test_a_datasets_own_copies_as_inputs_add_nothing_later(label):
    write_clip("a.mp4", 2)
    counts = [label(LabelMe(), inputs=[path]).counts for path in ("a.mp4", "set", "a.mp4")]
    assert counts == [(2, 0, 0), (0, 0, 2), (0, 0, 2)]


def test_converted_copies_and_frames_are_known_in_a_merge(label):
    write_clip("a.mp4", 6), write_clip("b.mp4", 5), paint("mon/c.webp", 20)
    label(LabelMe(), "--coco", "c.json", inputs=["mon", "a.mp4", "b.mp4"])
    la_jax.write_dataset(read_dataset("set"), "ranked", "labelme", review_first=True)
    counts = la_jax.write_dataset(map(read_dataset, ["c.json", "ranked"]), "all", "yolo", val=0.5)
    sides = {
        (name[0], name.split(".mp4")[0][-1]) for name in listing("all/images") if "mp4" in name
    }
    assert counts.images.total() == 16 and len(sides) == 2


@pytest.mark.parametrize(
    "format, place", [("labelme", "out"), ("coco", "out/annotations/instances_train.json")]
)
def test_a_converted_dataset_with_splits_grows(label, command, format, place):
    label(Coco())
    la_jax.write_dataset(read_dataset("labels.json"), "out", format, val=0.3)
    said = command("--input", "mon", "tue", *CLASSES, f"--{format}", place).err
    assert "2 added, 0 redone, 4 kept" in said
    assert sum(len(find_files(each)) for each in read_splits("out").values()) == 6
