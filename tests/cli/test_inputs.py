"""Every image and class is read, or else named in a warning or an error."""

import io
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.cli.scripted import listing
from tests.support import FIELD

pytestmark = pytest.mark.usefixtures("locator")


def paths(outcome):
    return [record["image"]["path"] for record in outcome.records]


def test_linked_folders_are_followed_and_cycles_end(command):
    Path("only").mkdir()
    Path("only/train").symlink_to("../photos")
    Path("photos/sub/up").symlink_to("..")
    Path("photos/sub/top").symlink_to("../../only")
    Path("photos/self").symlink_to("self")
    found = paths(command("--input", "only", "--query", "a"))
    assert found == ["only/train/a.png", "only/train/b.webp", "only/train/sub/a.png"]


def test_a_pipe_or_a_dead_link_in_a_folder_fails_alone(command):
    os.mkfifo("photos/b.png")
    Path("photos/c.png").symlink_to("gone.png")
    outcome = command("--input", "photos", "--query", "a", "--coco", "c")
    assert ["error" in record for record in outcome.records] == [False, True, False, True, False]
    assert outcome.status == 1 and "photos/b.png is a pipe" in outcome.err


def test_further_pages_are_named_or_done(command):
    scan = FIELD / "tiff-several-pages/scan.tif"
    first = command("--input", scan, "--query", "a")
    assert len(first.records) == 1 and "--all-frames" in first.err
    pages = list(range(Image.open(scan).n_frames))
    every = command("--input", scan, "--query", "a", "--all-frames", "--annotated", "drawn/")
    assert [record["frame"] for record in every.records] == pages and "warning" not in every.err
    assert listing("drawn") == [f"scan.tif-{page:06}.png" for page in pages]


def test_a_jpeg_without_its_end_is_read_on_request(command):
    words = "--input", FIELD / "jpeg-missing-last-bytes/short.jpg", "--query", "a"
    refused, read = command(*words), command(*words, "--allow-truncated")
    assert refused.status == 1 and "--allow-truncated" in refused.err
    assert read.status == 0 and "ends too soon" in read.err


@pytest.mark.parametrize("end", ["\n", "\r\n", "\0"])
def test_paths_come_from_stdin(command, monkeypatch, end):
    shutil.copy("photos/a.png", "a b é.png")
    data = end.join(["a b é.png", "", "photos/sub", ""]).encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert paths(command("--input", "-", "--query", "a")) == ["a b é.png", "photos/sub/a.png"]


@pytest.mark.parametrize("split", [[], ["--classes-per-query", "2"]])
def test_a_class_named_twice_is_asked_once(command, locator, split):
    outcome = command("--input", "demo", "--classes", "cat", "dog", "cat", "Dog ", *split)
    assert [prompt.classes for _, prompt in locator.items] == [("cat", "dog")]
    assert "warning" in outcome.err


@pytest.mark.parametrize(
    "name, hint",
    [
        *[(n, "one class") for n in ("cat,dog", "cat,", "cat . dog .", "cat;dog", "[cat]")],
        ("classes.txt", "--classes-file"),
    ],
)
def test_the_lists_of_other_tools_get_a_hint(command, name, hint):
    assert hint in command("--input", "demo", "--classes", name, "bird").err


def test_ordinary_names_get_no_hint(command):
    assert "warning" not in command("--input", "demo", "--classes", "St. Bernard", "3.5mm jack").err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_classes_come_from_a_file(command, locator, encoding):
    Path("names").write_bytes("café \r\n\r\n red square".encode(encoding))
    command("--input", "demo", "--classes-file", "names")
    assert [prompt.classes for _, prompt in locator.items] == [("café", "red square")]


@pytest.mark.parametrize("name", ["absent.txt", "photos", "photos/a.png", "/dev/null", "/dev/zero"])
def test_a_file_that_holds_no_classes_is_refused(command, name):
    outcome = command("--input", "demo", "--classes-file", name)
    assert outcome.status == 1 and outcome.err.splitlines()[-1].startswith("error: ")


def test_a_file_given_twice_counts_once(command):
    outcome = command("--input", "photos", Path("photos/a.png").absolute(), "--query", "a")
    assert len(outcome.records) == 3


def test_each_path_on_stdin_is_answered_as_it_arrives(command, locator, monkeypatch):
    reading, writing = os.pipe()
    monkeypatch.setattr(sys, "stdin", open(reading))  # noqa: PTH123, SIM115
    os.write(writing, b"photos/sub/a.png\n")
    # Each later path is sent only once the one before is being answered.
    locator.before_item[0] = lambda: os.write(writing, b"missing.png\nphotos/b.webp\n")
    locator.before_item[1] = lambda: os.close(writing)
    outcome = command("--input", "-", "--classes", "cat", "--coco", "c.json")
    assert paths(outcome) == ["photos/sub/a.png", "missing.png", "photos/b.webp"]
    assert ["error" in record for record in outcome.records] == [False, True, False]
    images = json.loads(Path("c.json").read_text())["images"]
    assert [image["file_name"] for image in images] == ["photos/sub/a.png", "photos/b.webp"]
    assert not list(Path().glob("*.bak"))


def test_a_path_that_arrives_again_is_answered_again(command, locator, monkeypatch):
    reading, writing = os.pipe()
    monkeypatch.setattr(sys, "stdin", open(reading))  # noqa: PTH123, SIM115
    os.write(writing, b"photos/a.png\n")

    def write_anew():
        Image.new("RGB", (50, 50)).save("photos/a.png")
        os.write(writing, b"photos/a.png\n" * 2)
        os.close(writing)

    locator.before_item[0] = write_anew
    records = command("--input", "-", "--classes", "cat").records
    assert [record["image"]["width"] for record in records] == [200, 50, 50]
    assert len(locator.asked()) == 2
