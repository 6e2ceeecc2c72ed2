"""Reading runs, and starting the command in processes of its own."""

import os
import subprocess
import sys

import numpy as np

from la_jax.checkpoints import open_checkpoint
from la_jax.training import read_log
from tests.support import ROOT

# The command, which sends itself signals in its n-th call of a function.
SIGNALLED = """
import os, pkgutil, signal, sys
from la_jax import finetune
from la_jax.cli.console import leave
def arrange(owner, name, calls, number):
    owner, made = pkgutil.resolve_name(owner), []
    function = getattr(owner, name)
    def counted(*args, **keywords):
        made.append(None)
        if len(made) == calls:
            os.kill(os.getpid(), number)
        return function(*args, **keywords)
    setattr(owner, name, counted)
for each in {}:
    arrange(*each)
leave(finetune.main(sys.argv[1:]))
"""
IN_A_STEP = "la_jax.training.step:TrainingState", "gradient"
IN_A_SAVE = "orbax.checkpoint:Checkpointer", "save"


def start(words, signals=(), devices=1):
    """Each of `signals` is an owner, the name of its function, a call's number and a signal."""
    script = SIGNALLED.format([(*where, int(number)) for *where, number in signals])
    return subprocess.Popen(
        [sys.executable, "-c", script, *map(str, words), "--device", "cpu"],
        cwd=ROOT,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)},
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(*processes):
    """Each one's status and stderr."""
    try:
        said = [each.communicate(timeout=300)[1] for each in processes]
    finally:
        for each in processes:
            each.kill()
    return [(each.returncode, text) for each, text in zip(processes, said, strict=True)]


def logged(run, name):
    return [entry[name] for entry in read_log(run) if name in entry]


def assert_same_run(run, unbroken):
    ours, theirs = open_checkpoint(run), open_checkpoint(unbroken)
    for path, tensor in theirs.tensors.items():
        assert np.array_equal(ours.tensors[path].data, tensor.data)
    for path, pair in theirs.adapters.items():
        assert all(map(np.array_equal, ours.adapters[path], pair))
    assert [entry["step"] for entry in read_log(run) if "loss" in entry] == [1, 2, 3, 4, 5, 6]
    assert logged(run, "loss") == logged(unbroken, "loss")
