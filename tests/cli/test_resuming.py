"""Repeating a command: what is done again, and what becomes of the files that are there."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
from PIL import Image

from la_jax.files.writing import _scratch_prefix
from la_jax.runs.journal import locked
from tests.cli.scripted import interrupt, lines, listing

ALL = ["photos/a.png", "photos/b.webp", "photos/sub/a.png"]
ASK = "--input", "photos", "--classes", "cat", "dog"
BOTH = (*ASK, "--output", "out.jsonl", "--coco", "labels.json")

pytestmark = pytest.mark.usefixtures("locator")


def read(*names):
    return [Path(name).read_bytes() for name in names]


def backups():
    return [name for name in listing(".") if ".bak" in name]


@pytest.mark.parametrize(
    "outputs",
    ["--output o", "--coco c", "--output o --coco c", "--yolo y", "--coco c --annotated d"],
)
def test_only_the_rest_is_done(command, locator, outputs):
    locator.before_item[2] = interrupt
    assert command(*ASK, *outputs.split()).status == 130
    assert locator.asked() == ALL[:2]
    resumed = command(*ASK, *outputs.split())
    assert (resumed.status, locator.asked()) == (0, ALL[2:])
    files = {name: read(name) for name in listing(".")}

    restarted = command(*ASK, *outputs.split(), "--restart")
    assert locator.asked() == ALL and resumed.records == restarted.records
    assert files == {name: read(name) for name in listing(".") if name not in backups()}
    assert bool(backups()) == (outputs != "--output o")


def test_finished_lines_stay_as_they_are(command, locator):
    command(*BOTH)
    before, locator.answer = read("out.jsonl", "labels.json"), "<|im_end|>"
    assert "3 images are done already" in command(*BOTH).err
    assert read("out.jsonl", "labels.json") == before


def test_the_failed_the_changed_and_the_new_are_done(command, locator):
    Path("photos/c.png").write_text("not yet")
    assert command(*BOTH).status == 1 and locator.asked() == ALL
    assert not json.loads(Path("labels.json").read_text())["info"]["complete"]
    for name in "0.png", "a.png", "c.png":
        Image.new("RGB", (50, 100)).save(f"photos/{name}")
    os.utime("photos/b.webp", (0, 0))
    assert command(*BOTH).status == 0
    assert locator.asked() == ["photos/0.png", "photos/a.png", "photos/c.png"]
    assert [line["image"]["width"] for line in lines("out.jsonl")] == [50, 50, 200, 50, 200]
    assert json.loads(Path("labels.json").read_text())["info"]["complete"] and not backups()


def test_a_change_that_keeps_size_and_date_is_noticed(command, locator):
    Image.new("RGB", (9, 9), "red").save("photos/c.bmp")
    command(*BOTH), locator.asked()
    before = Path("photos/c.bmp").stat()
    Image.new("RGB", (9, 9), "blue").save("photos/c.bmp")
    os.utime("photos/c.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    command(*BOTH)
    assert locator.asked() == ["photos/c.bmp"]


def test_a_moved_project_and_another_spelling_resume(command, locator, tmp_path, monkeypatch):
    command(*BOTH), locator.asked()
    moved = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-moved"))
    monkeypatch.chdir(moved / "photos")
    command("--input", ".", "--classes", "cat", "dog", "--coco", "../labels.json")
    assert locator.asked() == []


def test_filters_and_further_outputs_redo_no_image(command, locator):
    command(*BOTH), locator.asked()
    command(*BOTH, "--min-score", "0.6", "--annotated", "drawn", "--yolo", "set")
    assert locator.asked() == [] and len(listing("drawn")) == 3
    assert [line["detections"] for line in lines("out.jsonl")] == [[]] * 3
    assert len(lines("out.jsonl.bak")[0]["detections"]) == 2


@pytest.mark.parametrize("change", ["--mode slow", "--classes bird", "--tile 64x64", "model"])
def test_results_of_other_settings_are_kept(command, locator, change):
    command(*BOTH), locator.asked()
    before, locator.answer = read("out.jsonl"), "<|im_end|>"
    locator.weights += change * (change == "model")
    err = command(*BOTH, *change.replace("model", "").split()).err
    assert locator.asked() == ALL
    assert read("out.jsonl.bak") == before
    assert "out.jsonl was made from other images or settings, so it was kept as" in err


def test_results_for_other_images_are_kept(command):
    command(*BOTH)
    before = read("out.jsonl")
    Path("photos/b.webp").unlink()
    command(*BOTH)
    assert read("out.jsonl.bak") == before and len(lines("out.jsonl")) == 2


@pytest.mark.parametrize("restart", [[], ["--restart"]])
def test_edited_lines_survive(command, restart):
    name = "out.jsonl"
    command(*BOTH)
    original = Path(name).read_text()
    corrections = original.replace('"dog"', '"fox"'), original + '{"note": "mine"}\n'
    for text, backup in zip(corrections, (f"{name}.bak", f"{name}.bak2"), strict=True):
        Path(name).write_text(text)
        err = command(*BOTH, *restart).err
        assert f"{name} is not as la-jax left it, so it was kept as {backup}." in err
        assert (Path(backup).read_text(), Path(name).read_text()) == (text, original)


def test_a_dataset_that_is_broken_while_it_runs_is_left_alone(command, locator):
    locator.before_item[2] = lambda: Path("labels.json").write_text("mine")
    assert command(*BOTH).status == 1 and Path("labels.json").read_text() == "mine"
    locator.asked()
    Path("labels.json").unlink()
    assert "3 added" in command(*BOTH).err and not locator.asked()


@pytest.mark.parametrize("held", ["out.jsonl", "labels.json", "a.png"])
def test_a_second_run_is_refused(command, locator, held):
    with locked(Path(held), ""):
        outcome = command(*BOTH, "--annotated", ".")
    assert outcome.status == 1 and f"Another command is writing {held}" in outcome.err
    assert locator.asked() == [] and listing(".") == ALL


def test_other_peoples_images_are_kept(command):
    Path("drawn").mkdir()
    Path("drawn/a.png").write_text("theirs")
    for words in [], ["--min-score", "0.9"]:
        command(*ASK, "--annotated", "drawn", *words)
    assert backups() == ["drawn/a.png.bak"] and read("drawn/a.png.bak") == [b"theirs"]


@pytest.mark.parametrize("flag", ["--annotated", "--yolo", "--labelme", "--label-studio"])
def test_what_is_written_among_the_inputs_is_no_input(command, flag):
    first = command(*ASK, flag, "photos/out")
    written = listing("photos")
    assert command(*ASK, flag, "photos/out").records == first.records
    assert len(command(*ASK).records) == 3 and listing("photos") == written


def test_permissions_stay_and_leftovers_go(command):
    command(*BOTH)
    ours = _scratch_prefix("labels.json") + "old"
    for name, owner in (ours, "labels.json"), (".partial-other", "theirs.json"):
        Path(name).mkdir()
        Path(name, owner).touch()
    for name in "out.jsonl", "labels.json":
        Path(name).chmod(0o640)
    Image.new("RGB", (9, 9)).save("photos/c.png")
    command(*BOTH)
    assert [stat.S_IMODE(Path(n).stat().st_mode) for n in ("out.jsonl", "labels.json")] == [
        0o640
    ] * 2
    assert [each.name for each in Path().glob(".partial-*")] == [".partial-other"]


def test_a_journal_cut_anywhere_loses_only_its_end(command, locator):
    command(*ASK, "--output", "o")
    (journal,), expected = Path().glob(".o.*.journal"), read("o")
    whole = journal.read_bytes()
    for cut in range(0, len(whole), 197):
        journal.write_bytes(whole[:cut]), locator.asked()
        command(*ASK, "--output", "o")
        assert locator.asked() == ALL[max(whole[:cut].count(b"\n") - 1, 0) :]
        assert read("o") == expected


def test_a_later_journal_is_refused(command):
    command(*ASK, "--output", "o")
    next(Path().glob(".o.*.journal")).write_text('{"version": 3}\n')
    assert "from a later la_jax" in command(*ASK, "--output", "o").err


def test_another_folder_with_the_same_names_replaces_nothing(command):
    outputs = "--output", "o", "--annotated", "d", "--classes", "cat"
    contents = set()
    for number, day in enumerate(["day1", "day2"], 1):
        Path(day).mkdir()
        Image.new("RGB", (100 * number, 100)).save(f"{day}/1.png")
        command("--input", day, *outputs)
        assert contents <= (contents := set(read(*listing("."))))
    assert {"o.bak", "d/1.png.bak"} <= set(backups())


def test_a_removed_image_costs_one_backup(command):
    command(*BOTH)
    Path("photos/b.webp").unlink()
    for name in "cde":
        Image.new("RGB", (9, 9)).save(f"photos/{name}.png")
        command(*BOTH)
    assert backups() == ["out.jsonl.bak"]


def test_a_yolo_datasets_own_images_are_no_inputs(command):
    command(*ASK, "--yolo", "set")
    assert "holds inputs" in command("--input", "set", "--query", "a", "--yolo", "set").err


def test_a_dataset_in_the_input_folder_itself_does_not_grow(command):
    assert [len(command(*ASK, "--yolo", "photos").records) for _ in range(2)] == [3, 3]


def test_an_empty_file_needs_no_backup(command):
    Path("out.jsonl").touch()
    command(*BOTH)
    assert len(lines("out.jsonl")) == 3 and not backups()
