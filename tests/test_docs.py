"""The examples in the README and in docs/ run as written, and their links lead somewhere."""

import re
import shlex
from functools import partial
from importlib import import_module

import pytest

from la_jax import MODES
from la_jax.__main__ import main
from tests.support import ROOT, lengthy

README, DOCS = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))
OTHERS = ROOT / "CHANGELOG.md", ROOT / "benchmarks" / "README.md"
BLOCK = re.compile(r"(<!-- not run -->\n)?```(python|bash|sh)\n(.*?)```", re.DOTALL)


def examples(page):
    blocks = BLOCK.findall(page.read_text("utf-8"))
    return [(language, code) for skipped, language, code in blocks if not skipped]


def run_command(line):
    """In this process, which saves starting JAX for each."""
    match shlex.split(line, comments=True):
        case []:
            return 0
        case ["la-jax", *arguments]:
            return main(arguments)
        case ["python", "-m", module, *arguments] if module.startswith("la_jax."):
            return import_module(module).main(arguments)
    pytest.fail(f"{line!r} is none of our commands: put <!-- not run --> before its block")


def restore_modes(modes):
    MODES.clear()
    MODES.update(modes)


@pytest.mark.parametrize(
    "page",
    [README, *(pytest.param(page, marks=lengthy) for page in DOCS if examples(page))],
    ids=lambda p: p.name,
)
def test_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    request.addfinalizer(partial(restore_modes, dict(MODES)))
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            for line in code.replace("\\\n", " ").splitlines():
                assert run_command(line) == 0, line


@pytest.mark.parametrize("page", [README, *DOCS, *OTHERS], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_ci_runs_the_test_command_of_the_readme():
    command = re.search(r"^python3 .*pytest.*$", README.read_text("utf-8"), re.MULTILINE)[0]
    assert command in (ROOT / ".ci" / "run").read_text("utf-8").splitlines()
