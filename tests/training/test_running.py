"""Interruptions, devices and divergence, through the command."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest

from la_jax import demo
from la_jax.checkpoints import open_checkpoint
from la_jax.checkpoints.finetuned import saved_steps
from la_jax.errors import OptionError, install_extra
from la_jax.training import Recipe, read_training_set, train
from tests.support import ROOT, lengthy
from tests.training.helpers import assert_same_run, logged

# The command, killed just after its n-th call of a method.
KILLED = """
import os, signal, sys
from la_jax import finetune
from la_jax.training.checkpoints import TrainingFolder
from orbax.checkpoint import Checkpointer
owner, name, calls = {}
method = getattr(owner, name)
def counted(*args, **keywords):
    global calls
    method(*args, **keywords)
    if not (calls := calls - 1):
        os.kill(os.getpid(), signal.SIGKILL)
setattr(owner, name, counted)
finetune.main(sys.argv[1:])
"""


@lengthy
def test_a_killed_run_resumes_to_the_same_parameters(short, command, tmp_path):
    run = tmp_path / "run"

    def kill(when):
        words = [sys.executable, "-c", KILLED.format(when), *short.words, "--output", run]
        done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == -signal.SIGKILL, done.stderr

    kill("Checkpointer, 'save', 3")  # step 4 has its weights, and not yet its optimizer
    assert list(run.glob("checkpoints/.partial-*/4/weights"))
    assert "step 2" in open_checkpoint(run).layout
    kill("TrainingFolder, 'log', 3")  # after step 5, between two saves
    assert sorted(saved_steps(run)) == [2, 4]
    with (run / "log.jsonl").open("a") as log:
        log.write('{"step": 6, "lo')

    assert "Resuming after step 4 of 6" in command(*short.words, "--output", run).err
    assert_same_run(run, short.run)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["4", "6"]


@lengthy
def test_two_devices_give_the_loss_of_one(short, tmp_path):
    """A batch of three, so one device also gets an example of padding."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    words = [sys.executable, "-m", "la_jax.finetune", *short.words, "--device", "cpu"]
    done = subprocess.run(
        [*words, "--output", tmp_path], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "2 x cpu" in done.stderr, done.stderr
    for name in "loss", "gradient_norm":
        assert logged(tmp_path, name)[0] == pytest.approx(logged(short.run, name)[0], rel=1e-5)
        assert logged(tmp_path, name) == pytest.approx(logged(short.run, name), rel=1e-3)


@lengthy
def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(short, command, monkeypatch):
    monkeypatch.setattr(Recipe, "rate_at", lambda _, step, __: 1e30 if step == 4 else 1e-3)
    done = command(*short.words, "--output", "run")
    assert "step 5 is not finite" in done.error and "keeps the model of step 2" in done.error
    kept = open_checkpoint("run")  # not step 4, whose weights are finite but ruined
    assert max(np.abs(half).max() for pair in kept.adapters.values() for half in pair) < 1


def test_a_run_that_never_saved_may_start_again_with_other_settings(short, command):
    assert "not finite" in command(*short.words, "--output", "run", "--learning-rate", 1e30).error
    assert command(*short.words, "--output", "run").status == 0
    assert_same_run("run", short.run)


def test_slow_steps_are_saved_without_waiting_for_their_number(short, command, monkeypatch):
    monkeypatch.setattr("la_jax.training.loop._SAVE_SECONDS", -1)
    assert command(*short.words, "--output", "run", "--save-every", 100).status == 0
    assert sorted(saved_steps(Path("run"))) == [5, 6]


def test_a_finished_run_is_left_alone_and_refuses_other_settings(short, command):
    shutil.copytree(short.run, "run")
    said = command(*short.words, "--output", "run").err
    assert "has taken all its 6 steps" in said and "Too few images to hold any out" in said
    for flags, cause in (
        (["--seed", 1], "seed 0, not 1"),
        (["--max-patches", 64], "max_patches 100, not 64"),
        (["--annotations", "demo"], "another dataset"),
        (["--model", demo.MODEL], "another model"),
    ):
        assert cause in command(*short.words, "--output", "run", *flags).error
    assert_same_run("run", short.run)


def test_a_damaged_checkpoint_says_how_to_go_on(short, command, tmp_path):
    run = shutil.copytree(short.run, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/6/state")
    assert "6 is damaged: delete it" in command(*short.words, "--output", run).error
    shutil.rmtree(run / "checkpoints/6")
    assert command(*short.words, "--output", run).status == 0
    assert_same_run(run, short.run)


def test_unreadable_images_are_left_out_and_named_once(short, command, tmp_path):
    folder = shutil.copytree(short.dataset.parent, tmp_path / "set")
    (folder / "0001.png").unlink()
    (folder / "0002.png").write_text("no image")
    done = command(*short.words, "--images", folder, "--output", "run")
    assert done.status == 0 and "0001.png" in done.err
    assert done.err.count("Leaving out sample 2") == 1
    for image in folder.glob("*.png"):
        image.write_text("no image")
    assert "No sample" in command(*short.words, "--images", folder, "--output", "other").error


@pytest.mark.parametrize(
    "flags, status, cause",
    [
        (["--learning-rate", "nan"], 1, "learning_rate is nan"),
        (["--warmup", "1"], 1, "warmup is 1.0"),
        (["--batch-size", "0"], 1, "batch_size is 0"),
        (["--rank", "999"], 1, "wider than"),
        (["--holdout", "10"], 1, "leaves none"),
        (["--holdout", "2", "--validation", "demo"], 1, "drop holdout"),
        (["--epochs", "2"], 2, "not both"),
        (["--method", "full"], 2, "--rank needs"),
        (["--validation-images", "."], 2, "needs --validation"),
        (["--annotations", "missing.json"], 1, "Cannot read"),
        (["--images", "."], 1, "None of the images"),
        (["--output", demo.SAMPLE], 1, "Cannot write"),
    ],
)
def test_refusals(short, command, flags, status, cause):
    done = command(*short.words, "--output", "run", *flags)
    assert done.status == status and cause in done.error


@pytest.mark.parametrize("keyword", ["precision", "vision_precision"])
def test_a_wrong_precision_is_refused_before_the_model_is_looked_for(short, tmp_path, keyword):
    with pytest.raises(OptionError, match="half"):
        train(tmp_path / "absent", read_training_set(short.dataset), tmp_path, **{keyword: "half"})


def test_the_folder_must_be_free(short, command, tmp_path):
    with filelock.FileLock(tmp_path / ".finetune.json.lock"):
        assert "Another command is training" in command(*short.words, "--output", ".").error
    (tmp_path / "config.json").touch()
    assert "holds other files" in command(*short.words, "--output", ".").error
    assert not (tmp_path / "finetune.json").exists()


def test_what_the_machine_lacks_is_named(short, command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("la_jax.training.step._BYTES_PER_WEIGHT", 10**12)
        assert "the device has" in command(*short.words, "--output", "run").error
    monkeypatch.setitem(sys.modules, "optax", None)
    assert install_extra("train") in command(*short.words, "--output", "run").error


def test_the_learning_rate_rises_and_then_follows_a_cosine():
    rates = [Recipe(learning_rate=1, warmup=0.2).rate_at(step, 10) for step in range(1, 11)]
    decay = (1 + np.cos(np.pi * np.arange(1, 9) / 9)) / 2
    assert rates == pytest.approx([0.5, 1, *decay], abs=1e-6)
    assert Recipe(learning_rate=1).rate_at(1, 1) == 1
    assert Recipe(learning_rate=1, warmup=0.5).rate_at(10**12, 4 * 10**12) == 0.5
