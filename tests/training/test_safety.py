"""Signals, the best checkpoint, stopping early, the curves, and the frozen tower's features."""

import os
import random
import signal
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

from la_jax import convert
from la_jax.checkpoints import open_checkpoint
from la_jax.checkpoints.finetuned import saved_steps
from la_jax.evaluation.outcomes import Outcome, Prediction
from la_jax.training import Recipe, draw_shapes, read_log, read_training_set, step, train
from la_jax.training.step import TrainingState
from tests.support import lengthy
from tests.training.helpers import IN_A_SAVE, IN_A_STEP, assert_same_run, finish, logged, start


@pytest.fixture
def scored(short, command, monkeypatch):
    """Runs `short` with a validation after each step, which takes its score from a list.

    The paired test sees every object found from the score `found_from` up, and none below it.
    """

    def outcomes(dataset, finds_all):
        return [
            Outcome(tuple(Prediction(name, t.box, 1) for name in s.truth for t in s.truth[name]))
            if finds_all
            else Outcome()
            for s in dataset.samples
        ]

    def run(scores, *flags, found_from=0):
        def score(_, dataset, recipe):
            value = scores[len(logged("run", "validation"))]
            value = value() if callable(value) else value
            return SimpleNamespace(score=value, outcomes=outcomes(dataset, value >= found_from))

        monkeypatch.setattr("la_jax.training.loop.validate", score)
        words = "--validation", "demo", "--validate-every", 1, "--output", "run"
        return command(*short.words, *words, *flags)

    return run


@lengthy
def test_sigterm_saves_and_the_rerun_repeats_only_that_step(short, command):
    nth = random.Random(0).choice([2, 4, 6])  # so that no regular checkpoint precedes it
    words = *short.words, "--output", Path("run").resolve()
    ((status, said),) = finish(start(words, [(*IN_A_STEP, nth, signal.SIGTERM)]))
    assert status == 143 and f"Saved step {nth - 1} of 6" in said and "Traceback" not in said
    assert f"Resuming after step {nth - 1} of 6" in command(*words).err
    assert_same_run("run", short.run)


@lengthy
def test_a_second_signal_ends_a_save_and_leaves_the_checkpoint_before(short, command):
    words = *short.words, "--output", Path("run").resolve()
    signals = (*IN_A_STEP, 4, signal.SIGINT), (*IN_A_SAVE, 4, signal.SIGINT)
    ((status, said),) = finish(start(words, signals))
    assert status == -signal.SIGINT and "Traceback" not in said
    assert sorted(saved_steps(Path("run"))) == [2]
    assert command(*words).status == 0
    assert_same_run("run", short.run)


def test_ctrl_c_in_python_saves_and_then_raises(short, tmp_path, monkeypatch):
    advance = TrainingState.advance

    def interrupted(*arguments):
        os.kill(os.getpid(), signal.SIGINT)  # where it must not take effect
        advance(*arguments)

    monkeypatch.setattr(TrainingState, "advance", interrupted)
    recipe = Recipe(rank=2, vision_rank=2, classes_per_query=1, steps=2 * 10**9, batch_size=3)
    with pytest.raises(KeyboardInterrupt):
        train(short.base, read_training_set(short.dataset), tmp_path, recipe, micro_batch_size=2)
    assert sorted(saved_steps(tmp_path)) == [1]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_best_is_kept_beside_the_latest_and_a_worse_model_is_told(short, scored):
    said = scored([0.5, 0.2, 0.3, 0.6, 0.8, 0.8, 0.1]).err
    assert "warning: The tuned model scores 0.100 in validation, and its base 0.500" in said
    assert "Step 4 scored 0.800, which may be chance. For that one, give --model run/best" in said
    assert "To use the tuned model" not in said
    assert_same_run("run", short.run)
    assert sorted(saved_steps(Path("run"), "best")) == [4]
    assert convert.main(["run/best", "merged", "--layout", "peft"]) == 0
    best, fourth = map(open_checkpoint, ("run/best", short.run / "checkpoints/4"))
    assert "step 4" in best.layout and best.adapters.keys() == fourth.adapters.keys()
    for path, pair in fourth.adapters.items():
        assert all(map(np.array_equal, best.adapters[path], pair))
    assert Image.open("run/curves.png").height > Image.open(short.run / "curves.png").height


def test_the_folder_stands_for_the_best_if_the_latest_is_clearly_worse(short, scored, capsys):
    said = scored([0.1, 0.2, 0.3, 0.6, 0.8, 0.7, 0.2], found_from=0.5).err
    assert "clearly less than the 0.800 of step 4, so run stands for that step" in said
    assert "step 6" in open_checkpoint("run/checkpoints/6").layout
    assert convert.main(["run", "shipped", "--layout", "peft"]) == 0
    assert "run stands for its step 4" in capsys.readouterr().err
    shipped, fourth = map(open_checkpoint, ("shipped", short.run / "checkpoints/4"))
    for path, (a, b) in fourth.adapters.items():
        np.testing.assert_allclose(np.dot(*shipped.adapters[path][::-1]), b @ a, atol=1e-7)


@lengthy
def test_a_setback_that_the_run_recovers_from_is_forgotten(scored):
    scored([0.1, 0.8, 0.2, 0.2, 0.2, 0.2, 0.7], found_from=0.5)
    assert "step 6" in open_checkpoint("run").layout


@lengthy
def test_patience_stops_a_run_and_more_patience_goes_on(short, scored):
    scores = [0.1, 0.4, 0.4, 0.3, 0.5, 0.6, 0.7]
    for _ in range(2):
        assert "Stopping after step 3 of 6" in scored(scores, "--patience", 2).err
        assert max(saved_steps(Path("run"))) == 3
    assert "To use the tuned model" in scored(scores, "--patience", 3).err
    assert_same_run("run", short.run)
    assert sorted(saved_steps(Path("run"), "best")) == [6]


@lengthy
def test_a_dropped_validation_is_made_up_for_and_events_show_each_step_once(short, scored):
    def ctrl_c():
        os.kill(os.getpid(), signal.SIGINT)
        pytest.fail("the validation went on")

    assert scored([0, 0.1, 0.2, ctrl_c], "--tensorboard").status == 130
    assert max(saved_steps(Path("run"))) == 3 and logged("run", "validation") == [0, 0.1, 0.2]
    scores = [0, 0.1, 0.2, 0.9, 0.4, 0.5, 0.6]
    assert scored(scores, "--tensorboard").status == 0
    assert logged("run", "validation") == scores
    assert sorted(saved_steps(Path("run"), "best")) == [3]

    (file,) = Path("run/events").iterdir()
    data, shown = file.read_bytes(), []
    while data:  # a record is its length, a checksum, the event and a checksum
        (length,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        shown += [each.simple_value for each in event.summary.value if each.tag == "loss"]
    assert shown == logged("run", "loss")


@lengthy
def test_scores_on_another_dataset_do_not_count_as_best(short, scored):
    scored([0.1, 0.9, 0.2, 0.2], "--patience", 2)
    other = draw_shapes("other", 3, seed=5)
    scored([0] * 4 + [0.3, 0.4, 0.1], "--patience", 2, "--validation", other)
    assert sorted(saved_steps(Path("run"), "best")) == [5]


def test_patience_needs_scores(short, command):
    assert "needs scores" in command(*short.words, "--output", "run", "--patience", 1).error


@lengthy
def test_a_frozen_tower_sees_each_image_once_and_changes_no_loss(short, command, monkeypatch):
    calls, features = [], step._features
    monkeypatch.setattr(step, "_features", lambda *each: calls.append(1) or features(*each))
    words = *short.words, "--vision-rank", 0
    assert command(*words, "--output", "run").status == 0
    assert len(calls) == 10  # for 18 examples
    # The first step of `short` has the same model, and the tower within its program.
    assert read_log("run")[0]["loss"] == pytest.approx(read_log(short.run)[0]["loss"], rel=1e-5)

    monkeypatch.setattr(step, "CACHE_BYTES", 0)
    assert command(*words, "--output", "again").status == 0
    assert len(calls) >= 10 + 17
    assert_same_run("again", "run")


@lengthy
def test_a_full_disk_is_one_line(tmp_path):
    words = "finetune --model demo --annotations demo --steps 1 --batch-size 1 --holdout 0"
    code = f"""
import resource, sys
from la_jax.__main__ import script
from la_jax.training.checkpoints import TrainingFolder
def write(*arguments, real=TrainingFolder._write):
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
    real(*arguments)
TrainingFolder._write, sys.argv[1:] = write, [*{words.split()}, "--output", sys.argv[1]]
script()"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("error: Cannot write")
