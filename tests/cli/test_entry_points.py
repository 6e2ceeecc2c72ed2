import subprocess
import sys

import pytest

from la_jax import __version__
from la_jax.__main__ import COMMANDS, main
from tests.support import ROOT


@pytest.mark.parametrize(
    "words", [["la_jax.detect"], ["la_jax.check"], *(["la_jax", name] for name in COMMANDS)]
)
def test_help_answers_without_jax(words):
    command = [sys.executable, "-X", "importtime", "-m", *words, "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert f"usage: la-jax {words[-1].removeprefix('la_jax.')}" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported and "jax" not in imported


@pytest.mark.parametrize(
    "words, status, text",
    [
        (["--version"], 0, __version__),
        (["detect", "--version"], 0, __version__),
        (["--help"], 0, "finetune"),
        ([], 2, "detect, dataset, serve, evaluate, finetune, convert, check"),
        (["detetc"], 2, "invalid choice"),
    ],
)
def test_the_top_command(capsys, words, status, text):
    with pytest.raises(SystemExit) as leaving:
        main(words)
    assert leaving.value.code == status
    assert text in capsys.readouterr()[bool(status)]


ENDLESS_VISION = """
import os, runpy, signal, sys
import jax
from la_jax.runtime import programs

@jax.jit
def endless(x):
    return jax.lax.while_loop(lambda x: x[0, 0] == 0, lambda x: x @ x, x)

def see(*_):
    vectors = endless(jax.numpy.zeros((512, 512)))
    os.kill(os.getpid(), signal.SIGINT)
    return vectors

signal.signal(signal.SIGINT, signal.default_int_handler)
programs.encode_image = see
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.parametrize("words", [["la_jax.detect"], ["la_jax", "detect"]])
def test_ctrl_c_does_not_wait_for_a_stage_to_finish(words):
    command = [sys.executable, "-c", ENDLESS_VISION, *words, "--model", "demo", "--classes", "x"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (130, "Interrupted.")
