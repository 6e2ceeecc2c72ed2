"""Edits to the source files, made in a copy of the package."""

import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import la_jax
from la_jax import source
from tests.edits.helpers import QUESTION, SHORT, same
from tests.support import ROOT, lengthy, slow

EVALUATE = "-m la_jax.evaluate --model demo --annotations demo --limit 1 --output run --mode slow"
DETECT = "-m la_jax.detect --model demo --classes a --output lines.jsonl --mode slow"


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "la_jax", tmp_path / "la_jax")
    return tmp_path


def edit(path, old, new):
    text = path.read_text("utf-8")
    assert text.count(old) == 1
    path.write_text(text.replace(old, new), "utf-8")


def python(clone, *words):
    return subprocess.run(
        [sys.executable, *map(str, words)], cwd=clone, capture_output=True, text=True
    )


def detect(clone):
    flags = (
        "--input",
        QUESTION[0],
        "--prompt",
        QUESTION[1],
        "--max-new-tokens",
        SHORT["max_new_tokens"],
    )
    done = python(clone, "-m", "la_jax.detect", "--model", "demo", *flags)
    return json.loads(done.stdout), done.stderr


@lengthy
def test_a_layer_may_ask_where_it_is(clone, tuned_locator, without_mlp):
    (clone / "steering.py").write_text("def factor(mlp): return 'layer_1' not in mlp.path")
    gated = "jax.nn.silu(gate) * up"
    edit(clone / "la_jax/model/qwen2.py", gated, f"{gated} * __import__('steering').factor(self)")
    line, _ = detect(clone)
    found = line["answer"], [each["score"] for each in line["detections"]]
    assert same(found, (tuned_locator.tokenizer.decode(without_mlp[0]), without_mlp[1]))


@lengthy
def test_an_edited_reference_takes_effect_and_says_so(clone, tuned_locator, plain):
    edit(clone / "la_jax/ops/reference.py", "queries.shape[-1] ** -0.5", "0")
    line, messages = detect(clone)
    assert line["answer"] != tuned_locator.tokenizer.decode(plain[0])
    assert ("reference attention was changed" in messages) == ("native" in tuned_locator.backend)
    assert ("edited attention in plain JAX" in messages) == ("native" in tuned_locator.backend)


def annotate(clone):
    """A comment and a docstring in each function that a digest covers."""
    for name, line in {
        "decoding/steps.py": "    hidden, fed = forward(model, state, uncached_inputs(state, 1))\n",
        "ops/reference.py": "    seen = dense_mask(mask, len(queries), len(keys))\n",
        "model/projector.py": "    grid_width = grid[1]\n",
    }.items():
        edit(clone / "la_jax" / name, line, f'    """A remark."""\n    # Another.\n{line}')


@slow
def test_a_run_resumes_after_a_comment_or_an_upgrade_but_not_after_the_least_edit(clone):
    def both():
        return python(clone, *EVALUATE.split()), python(clone, *DETECT.split())

    both()
    annotate(clone)
    assert all("Resuming" in done.stderr for done in both())
    edit(clone / "la_jax/model/projector.py", 'name="fc1")(x)', 'name="fc1")(0.999 * x)')
    refused, afresh = both()
    assert refused.returncode == 1 and "another model" in refused.stderr
    assert afresh.returncode == 0 and "Resuming" not in afresh.stderr
    edit(clone / "la_jax/__init__.py", la_jax.__version__, "9.0")
    assert all("Resuming" in done.stderr for done in both())


def test_neither_a_comment_nor_the_place_of_jax_counts_as_an_edit(clone):
    annotate(clone)
    for name in "jax", "jaxtyping", "flax", "einops":  # as `pip install --target` leaves them
        (clone / name).symlink_to(Path(importlib.import_module(name).__file__).parent)
    script = """
import jax, la_jax
from la_jax.decoding.forcing import takes_blocks
from la_jax.ops import pins
assert "site-packages" not in jax.__file__
print(all(map(pins.kernels_match, pins.PINS)), takes_blocks(la_jax.MODES["hybrid"]))
print(la_jax.source.code_stamp())
"""
    assert python(clone, "-c", script).stdout == f"True True\n{source.code_stamp()}\n"


def test_a_reloaded_module_is_refused():
    script = """
import importlib, la_jax, la_jax.model.qwen2
locator = la_jax.Locator.load("demo")
importlib.reload(la_jax.model.qwen2)
locator.detect("demo", "red square")
"""
    assert "qwen2 was reloaded" in python(ROOT, "-c", script).stderr
