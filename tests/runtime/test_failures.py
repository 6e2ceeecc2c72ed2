"""What would otherwise give garbage, a hang or a traceback."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from la_jax import Locator, demo, detect, evaluate, prompts
from la_jax.errors import CheckpointError, LaJaxError
from la_jax.processing import tokenizer
from tests.support import ROOT, lengthy


def damaged_model(folder, part):
    model = shutil.copytree(demo.MODEL, folder / "model")
    for file in model.glob("*.safetensors"):
        tensors = load_file(file)
        for name in [name for name in tensors if part in name and name.endswith("weight")][:1]:
            tensors[name] = np.full_like(tensors[name], np.nan)
        save_file(tensors, file)
    return str(model)


@pytest.mark.parametrize("mode", ["hybrid", "slow"])
@pytest.mark.parametrize("part", ["mlp.down_proj", "mlp1"])
@lengthy
def test_weights_that_are_not_finite_are_named(tmp_path, part, mode):
    locator = Locator.load(damaged_model(tmp_path, part))
    with pytest.raises(CheckpointError, match="NaN"):
        locator.detect("demo", ["red square"], mode=mode)


@lengthy
def test_no_command_takes_such_weights_for_an_answer(tmp_path, capsys):
    model, out = ["--model", damaged_model(tmp_path, "mlp.down_proj")], tmp_path / "out"
    words = ["--input", str(demo.ANNOTATIONS.parent), "--classes", "a", "--coco", str(out)]
    assert detect.main([*model, *words]) == 1 and not out.exists()
    assert evaluate.main([*model, "--annotations", "demo", "--output", str(out)]) == 1
    errors = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]
    assert len(errors) == 2 and all("NaN" in line for line in errors)


@pytest.mark.parametrize("name", ["config.json", "vocab.json"])
def test_the_models_files_are_no_place_for_results(tmp_path, capsys, name):
    model = shutil.copytree(demo.MODEL, tmp_path / "model")
    words = ["--model", str(model), "--input", "demo", "--classes", "a", "--output"]
    assert detect.main([*words, str(model / name)]) == 1
    assert "is an input" in capsys.readouterr().err
    assert (model / name).read_bytes() == (demo.MODEL / name).read_bytes()


def test_thousands_of_classes_do_not_each_build_a_tokenizer(monkeypatch):
    locator, built, build = Locator.load("demo"), [], tokenizer._build_bpe
    monkeypatch.setattr(tokenizer, "_build_bpe", lambda *a, **k: built.append(1) or build(*a, **k))
    with pytest.raises(LaJaxError, match="tokens"):
        locator.ask("demo", prompts.detect([f"class number {n}" for n in range(5000)]))
    assert len(built) < 250


FORK_AND_LEAVE_UNFINISHED = """
import os, la_jax

locator = la_jax.Locator.load("demo")
answers = locator.ask_many([("demo", "Find it.")] * 40, batch_size=1, max_new_tokens=6)
next(answers)
if not os.fork():
    for use in lambda: locator.ask("demo", "Find it."), lambda: la_jax.Locator.load("demo"):
        try:
            use()
        except la_jax.LaJaxError as error:
            print(error, flush=True)
    os._exit(0)
os.wait()
"""


@lengthy
def test_a_forked_child_is_refused_and_unfinished_answers_end_quietly():
    command = [sys.executable, "-c", FORK_AND_LEAVE_UNFINISHED]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.stdout.count("spawn") == 2
    assert done.returncode == 0 and "Traceback" not in done.stderr
