"""Files that are made to be shared tell nothing of the user's folders."""

import json
import shutil

import pytest

from la_jax import demo
from la_jax.__main__ import main
from la_jax.checking.report import anonymous
from la_jax.checkpoints import open_checkpoint
from la_jax.files.paths import public_name
from tests.support import lengthy
from tests.training.conftest import short  # noqa: F401

SECRET = "Jo Doe, private"


def run(*words, status=0):
    assert main(list(map(str, words))) == status


@pytest.fixture
def home(tmp_path):
    """A model and four images, of which one is broken."""
    home = tmp_path / SECRET
    shutil.copytree(demo.MODEL, home / "my model")
    (home / "photos").mkdir()
    for name in "00.png", "01.png", "02.png":
        shutil.copy(demo.SCENES / name, home / "photos")
    (home / "photos/03.png").write_text("no image")
    return home


def assert_private(*paths):
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    assert len(files) >= len(paths)
    for file in files:
        assert not [word for word in (b"Doe", b"pytest-") if word in file.read_bytes()], file


def test_labels_reports_metrics_and_comparisons(home):
    model, labels = ("--model", home / "my model"), home / "labels.json"
    words = "--input", home / "photos", "--classes", "red square", "--coco", labels
    run("detect", *model, *words, status=1)
    assert_private(labels)

    content = json.loads(labels.read_text())
    content["images"].append(content["images"][0] | {"id": 9, "file_name": "03.png"})
    content["images"][0]["file_name"] = str(home / "photos/00.png")
    (annotations := home / "corrected.json").write_text(json.dumps(content))
    dataset = f"--annotations={annotations}", "--images", home / "photos"
    run("evaluate", *model, *dataset, "--output", home / "a")
    run("evaluate", *dataset, "--predictions", home / "a/results.json", "--output", home / "b")
    run("evaluate", "--compare", home / "a", home / "b", "--resamples", 2, "--output", home / "c")
    assert json.loads((home / "a/metrics.json").read_text())["failed"]
    assert_private(home / "a", home / "b", home / "c")


@lengthy
def test_an_adapter_names_its_base_by_a_relative_path(short):  # noqa: F811
    run("convert", short.run, adapter := short.folder / "adapter", "--layout", "peft")
    assert_private(adapter)
    assert open_checkpoint(adapter).adapters


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("/data/Jo Doe/my models/m.gguf is cut off", ".../m.gguf is cut off"),
        (r"C:\Users\Jo Doe\m.gguf: denied", ".../m.gguf: denied"),
        ("copy /a b/c.png to /d e/f.png", "copy .../c.png to .../f.png"),
        ("owner/name and 1/2", "owner/name and 1/2"),
    ],
)
def test_a_space_in_a_folders_name_hides_nothing(text, told):
    assert anonymous(text) == told


def test_a_folder_that_exists_is_left_out_whatever_its_name(home):
    assert anonymous(f"{home}/my model: it is broken") == ".../my model: it is broken"


@pytest.mark.parametrize("name", ["demo", "owner/name:q4_k", "runs/mine"])
def test_names_and_paths_below_the_working_folder_stay(name):
    assert public_name(name) == name
