"""Edits to the source files, made in a copy of the package."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.edits.helpers import QUESTION, SHORT, same
from tests.support import ROOT

EVALUATE = "-m la_jax.evaluate --model demo --annotations demo --limit 1 --output run --mode slow"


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


def test_the_source_is_the_shipped_one():
    from la_jax import shipped

    assert not shipped.IS_EDITED, "if your change is meant for everyone: python -m la_jax.shipped"
    for file in (ROOT / "la_jax/model").glob("*.py"):  # or its layers could not share a trace
        assert not re.search(r"\.(name|path|parent|scope)\b", file.read_text("utf-8"))


def test_a_layer_may_ask_where_it_is(clone, tuned_locator, without_mlp):
    (clone / "steering.py").write_text("def factor(mlp): return 'layer_1' not in mlp.path")
    gated = "(jax.nn.silu(gate) * up)"
    edit(clone / "la_jax/model/qwen2.py", gated, f"{gated} * __import__('steering').factor(self)")
    line, _ = detect(clone)
    found = line["answer"], [each["score"] for each in line["detections"]]
    assert same(found, (tuned_locator.tokenizer.decode(without_mlp[0]), without_mlp[1]))


def test_an_edited_reference_takes_effect_and_says_so(clone, tuned_locator, plain):
    edit(clone / "la_jax/ops/reference.py", "queries.shape[-1] ** -0.5", "0")
    line, messages = detect(clone)
    assert line["answer"] != tuned_locator.tokenizer.decode(plain[0])
    assert ("reference attention was changed" in messages) == ("native" in tuned_locator.backend)


def test_evaluate_refuses_to_resume_after_the_least_edit(clone):
    assert python(clone, *EVALUATE.split()).returncode == 0
    edit(clone / "la_jax/model/projector.py", 'name="fc1")(x)', 'name="fc1")(0.999 * x)')
    done = python(clone, *EVALUATE.split())
    assert done.returncode == 1 and "another model" in done.stderr


def test_a_reloaded_module_is_refused():
    script = """
import importlib, la_jax, la_jax.model.qwen2
locator = la_jax.Locator.load("demo")
importlib.reload(la_jax.model.qwen2)
locator.detect("demo", "red square")
"""
    assert "qwen2 was reloaded" in python(ROOT, "-c", script).stderr
