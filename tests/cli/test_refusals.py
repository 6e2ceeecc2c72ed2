"""Whatever can be refused without the model is refused before it loads, in one line."""

import shutil
import sys
from pathlib import Path

import jax
import pytest

from la_jax import demo
from la_jax.cli import flags
from la_jax.cli.console import run
from tests.support import DATA


@pytest.fixture(autouse=True)
def files_and_no_model(command, monkeypatch):
    monkeypatch.setattr(flags, "load_locator", lambda args: pytest.fail("the model was loaded"))
    for folder in "photos", "bare":
        Path(folder).mkdir()
    for name in "a.png", "photos/a.png", "photos/b.png":
        shutil.copy(demo.SAMPLE, name)
    shutil.copy(DATA / "pictures/broken/cut_short.jpg", "cut.jpg")
    Path("link.png").symlink_to("a.png")
    Path("model.gguf").touch()


def check(outcome, cause, status=1):
    assert (outcome.status, outcome.records) == (status, [])
    assert outcome.err.startswith("error: ") and outcome.err.count("\n") == 1
    assert cause in outcome.err


@pytest.mark.parametrize(
    "words, cause",
    [
        ([], "Nothing to look for"),
        (["--prompt", " "], "empty"),
        (["--classes", "cat", ""], "empty"),
        (["--task", "gui", "--query", ""], "empty"),
        (["--task", "read-text", "--query", "a"], "takes no query"),
        (["--task", "gui", "--prompt", "a"], "whole sentence"),
        (["--query", "a", "--classes-per-query", "2"], "class list"),
        (["--query", "a", "--top-p", "2"], "top_p"),
        (["--query", "a", "--temperature", "nan"], "temperature"),
        (["--query", "a", "--max-new-tokens", "0"], "max_new_tokens"),
        (["--query", "a", "--repetition-penalty", "1e-50"], "repetition_penalty"),
        (["--query", "a", "--repetition-penalty", "1e39"], "repetition_penalty"),
        (["--query", "a", "--min-score", "50"], "from 0 to 1"),
        (["--query", "a", "--nms", "nan"], "from 0 to 1"),
        (["--query", "a", "--class-agnostic"], "give nms"),
        (["--query", "a", "--tile-overlap", "0.5"], "--tile"),
        (["--query", "a", "--tile", "64x64", "--tile-overlap", "1"], "tile_overlap"),
        (["--query", "a", "--every", "2"], "give a video"),
        (["--query", "a", "--task", "point", "--yolo", "set"], "not points"),
        (["--query", "a", "--task", "point", "--coco", "c.json"], "not points"),
        (["--query", "a", "b", "--attention", "x.png"], "one query"),
    ],
)
def test_bad_questions(command, words, cause):
    check(command("--input", "a.png", *words), cause)


@pytest.mark.parametrize(
    "words, cause",
    [
        ("", "--input"),
        ("--input cut.jpg", "damaged"),
        ("--input absent.png", "No such file"),
        ("--input absent.png gone.png", "No such file"),
        pytest.param(f"--input {'x' * 300}", "too long", id="long name"),
        ("--input bare", "no images"),
        ("--input a.png --output photos", "is a folder"),
        ("--input a.png --output cut.jpg/out.json", "Cannot write"),
        ("--input a.png --coco cut.jpg/out.json", "Cannot write"),
        ("--input photos --annotated cut.jpg/drawn", "Cannot write"),
        ("--input a.png --annotated a.png", "is an input"),
        ("--input a.png --annotated link.png", "is an input"),
        ("--input a.png --annotated .", "is an input"),
        ("--input photos --annotated photos", "is an input"),
        ("--input a.png --model model.gguf --output model.gguf", "is an input"),
        ("--input a.png --output x.json --coco bare/../x.json", "Two outputs"),
        ("--input photos --annotated out.png", "give a folder"),
        ("--input photos --attention x.png", "one image"),
        ("--input a.png --attention x.json", ".png"),
        ("--input a.png --annotated out.mp4", "names a video"),
    ],
)
def test_bad_places(command, words, cause):
    check(command("--classes", "cat", *words.split()), cause)
    assert Path("a.png").read_bytes() == demo.SAMPLE.read_bytes()


@pytest.mark.parametrize("flag", ["--input", "--output", "--annotated", "--coco"])
def test_an_unset_shell_variable_is_not_the_current_folder(command, flag):
    check(command("--model", "demo", "--classes", "cat", flag, ""), f"{flag} is empty")


@pytest.mark.parametrize(
    "words, cause",
    [
        ("--classes a --prompt b", "not allowed with"),
        ("--mode quick", "invalid choice"),
        ("--threads -1", "from 0 up"),
        ("--batch-size 0", "from 1 up"),
        ("--class a", "unrecognized"),
    ],
)
def test_misused_flags(command, words, cause):
    check(command(*words.split()), cause, status=2)


def test_attention_without_matplotlib_names_the_extra(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    check(command("--input", "a.png", "--query", "a", "--attention", "x.png"), ".[notebooks]")


def test_a_full_device_is_one_line_and_a_bug_is_not(capsys):
    def fail(message):
        raise jax.errors.JaxRuntimeError(message)

    assert run(lambda: fail("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes.")) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: Out of memory: lower")
    with pytest.raises(jax.errors.JaxRuntimeError):
        run(lambda: fail("INTERNAL"))
