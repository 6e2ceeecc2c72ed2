"""Every notebook runs as it is, and is committed with outputs that are fit to read."""

import os
import re

import pytest

from tests.support import ROOT, lengthy, slow

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
MARKS = {0: ()}  # the later ones take up to a few minutes each


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def images(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, marks=MARKS.get(at, slow)) for at, path in enumerate(NOTEBOOKS)],
    ids=lambda path: path.stem,
)
@lengthy
def test_it_runs_and_draws_what_it_was_committed_with(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    notebook = nbformat.read(path, as_version=4)
    committed = images(notebook)
    nbclient.NotebookClient(notebook, startup_timeout=600).execute(cwd=tmp_path)
    assert images(notebook) == committed > 0


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_its_outputs_are_small_and_name_no_machine(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert path.stat().st_size < 400_000
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    for output in outputs(notebook):
        text = output.get("text", "") + output.get("data", {}).get("text/plain", "")
        assert output.output_type != "error"
        assert not re.search(r"(?<![\w<.])/\w+/", text)
