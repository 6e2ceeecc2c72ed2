"""A second process traces nothing, and never takes a stored program for other code's."""

import json

import pytest

from tests.edits.test_source import clone, edit, python  # noqa: F401
from tests.support import ROOT, lengthy, slow

# It prints how often the model's Python ran, and the sum of the image's tokens.
COUNTED = """
import json, sys, jax, la_jax
{}
ran = []
def note(frame, *_):
    if frame.f_code.co_name == "__call__" and "la_jax/model" in frame.f_code.co_filename:
        ran.append(1)
locator = la_jax.Locator.load("demo")
sys.settrace(note)
scene = locator.encode("demo")
{}
print(json.dumps([len(ran), float(abs(scene.image_tokens).sum())]))
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("LA_JAX_CACHE", str(tmp_path / "cache"))

    def run(folder=ROOT, before="", after=""):
        done = python(folder, "-c", COUNTED.format(before, after))
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@lengthy
def test_a_second_process_runs_none_of_the_models_python(run):
    ask = "assert locator.detect(scene, 'red square').labels == ['red square']"
    (traced, total), second = run(after=ask), run(after=ask)
    assert traced > 100 and second == [0, total]


@slow
def test_a_damaged_program_or_a_patch_is_traced(run, tmp_path):
    _, total = run()
    for patch in "lambda x, **_: x", "jax.nn.softplus":  # made before la_jax can see the original
        assert run(before=f"jax.nn.gelu = lambda x, **_: ({patch})(x)")[1] != total
    for entry in (tmp_path / "cache").rglob("*.export"):
        entry.write_bytes(entry.read_bytes()[:-9])
    (traced, again), third = run(), run()
    assert traced and again == total and third == [0, total]


@slow
def test_an_edit_that_reads_the_environment_is_traced_every_time(run, clone, monkeypatch):  # noqa: F811
    file = clone / "la_jax/model/projector.py"
    edit(file, "import jax\n", "import os\nimport jax\n")
    edit(file, 'name="fc1")(x)', 'name="fc1")(x) * int(os.environ["FACTOR"])')
    totals = []
    for factor in "12":
        monkeypatch.setenv("FACTOR", factor)
        totals.append(run(clone)[1])
    assert totals[1] == 2 * totals[0]
