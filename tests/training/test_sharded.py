"""Full training over several devices and processes, against one device."""

import shutil
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from la_jax import finetune
from la_jax.checkpoints import open_checkpoint
from la_jax.checkpoints.finetuned import saved_steps
from la_jax.errors import LaJaxError
from la_jax.evaluation import Processes
from la_jax.training import draw_shapes
from tests.support import ROOT, lengthy, slow
from tests.training.helpers import IN_A_STEP, finish, logged, start

# On four devices: how much of the state each holds, and a Locator with sharded parameters.
SHARDED = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
from la_jax import Locator, unpack
from la_jax.loading import open_model
from la_jax.training import Recipe
from la_jax.training.sharding import Placement
from la_jax.training.step import TrainingState

base, config, devices = open_model("demo", None, None, "exact", None, "cpu")
state = TrainingState(base, config, Recipe(method="full"), Placement(devices, True))
arrays = jax.tree.leaves((state.trainable, state.optimizer))
whole = sum(array.nbytes for array in arrays)
for at in range(4):
    assert 0.25 <= sum(array.addressable_data(at).nbytes for array in arrays) / whole < 0.26

plain = Locator.load("demo", precision="exact", device="cpu:0")
mesh = jax.make_mesh((4,), ("mine",))
def put(array):
    spec = jax.P("mine") if array.ndim == 2 and len(array) % 4 == 0 else jax.P()
    return jax.device_put(array, jax.NamedSharding(mesh, spec))
sharded = Locator(config, jax.tree.map(put, unpack(plain.params)), plain.tokenizer)
weight = sharded.params["projector"]["fc1"]["weight"]
assert weight.addressable_data(0).size * 4 == weight.size and "4 x cpu" in sharded.backend
items = [("demo", "Point to: red square."), ("demo", "Point to: green circle.")]
for ours, theirs in zip(sharded.ask_many(items), plain.ask_many(items), strict=True):
    assert ours.answer == theirs.answer and len(ours)
assert sharded.score(*items[0], theirs).total < -1
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def two_processes(words, signals=((), ()), devices=1):
    flags = "--num-processes", 2, "--coordinator", free_address()
    return finish(
        *(start([*words, *flags, "--process-id", i], signals[i], devices) for i in range(2))
    )


def assert_same_losses(run, alone):
    for name in "loss", "gradient_norm":
        assert logged(run, name) == pytest.approx(logged(alone, name), rel=1e-3)


@pytest.fixture(scope="module")
def full(short):
    """One sample cannot be read, so that the processes must agree on another."""
    images = shutil.copytree(short.dataset.parent, short.folder / "images")
    (images / "0003.png").write_text("no image")
    words = ["--model", short.base, "--annotations", short.dataset, "--images", images]
    words += ["--method", "full", "--precision", "exact", "--classes-per-query", 1, "--steps", 4]
    words += ["--batch-size", 3, "--learning-rate", 1e-3, "--save-every", 2, "--max-side", 56]
    run = short.folder / "full"
    assert finetune.main([*map(str, words), "--output", str(run)]) == 0
    return SimpleNamespace(words=words, run=run)


@lengthy
def test_four_devices_give_the_losses_of_one_and_one_resumes_them(full, command, tmp_path):
    words = *full.words, "--output", tmp_path / "run"
    ((status, said),) = finish(start([*words, "--shard"], devices=4))
    assert status == 0 and "holds 1/4" in said, said
    assert_same_losses("run", full.run)
    shutil.rmtree("run/checkpoints/4")
    assert "Resuming after step 2" in command(*words).err
    assert_same_losses("run", full.run)


@slow
def test_a_device_holds_a_quarter_and_a_locator_leaves_it_there():
    done = subprocess.run([sys.executable, "-c", SHARDED], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@slow
def test_two_processes_lose_nothing_to_a_signal_or_a_kill(full, short, tmp_path):
    words = *full.words, "--output", tmp_path, "--shard"
    for status, said in two_processes(words, ((), [(*IN_A_STEP, 1, signal.SIGTERM)])):
        assert status == 143 and "Traceback" not in said, said
    assert sorted(saved_steps(tmp_path)) == [1]

    (status, said), _ = two_processes(words, ((), [(*IN_A_STEP, 3, signal.SIGKILL)]))
    assert status == 1 and "error: Another process of the run has ended" in said, said
    assert "step 2" in open_checkpoint(tmp_path).layout

    other = draw_shapes(short.folder / "other", 2, seed=5)
    flags = "--validation", other, "--validation-images", other.parent, "--validate-every", 9
    done = two_processes([*words, *flags], devices=2)
    assert [status for status, _ in done] == [0, 0], done
    assert_same_losses(tmp_path, full.run)
    assert "step 4" in open_checkpoint(tmp_path / "best").layout


@slow
def test_two_processes_train_adapters_and_are_refused_together(short, tmp_path):
    words = *short.words, "--output", tmp_path, "--vision-rank", 0, "--batch-size", 1, "--steps", 2
    assert [status for status, _ in two_processes(words)] == [0, 0]  # though one has no example
    assert len(logged(tmp_path, "loss")) == 2
    for status, said in two_processes([*words, "--seed", 1]):
        assert status == 1 and "seed 0, not 1" in said.splitlines()[-1]


@lengthy
@pytest.mark.parametrize("index", [0, 1])
def test_a_peer_that_never_arrives_gives_one_line(short, tmp_path, index):
    flags = "--num-processes", 3, "--process-id", index, "--coordinator", free_address()
    ((status, said),) = finish(
        start([*short.words, "--output", tmp_path, *flags, "--start-timeout", 2])
    )
    assert status == 1 and "error: Not all 3 processes" in said.splitlines()[-1], said


def test_a_port_in_use_is_named():
    taken = socket.create_server(("127.0.0.1", 0))
    with taken, pytest.raises(LaJaxError, match="Cannot listen"):
        Processes(0, 2, f"127.0.0.1:{taken.getsockname()[1]}").join(timeout=1)


@pytest.mark.parametrize(
    ("environ", "gpus"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_STEP_TASKS_PER_NODE": "1(x2),2"}, (2, 3)),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "2"}, None),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_STEP_TASKS_PER_NODE": "4(x3)"}, None),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_STEP_TASKS_PER_NODE": "1(x4)"}, None),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x3)"}, (1,)),
    ],
)
def test_a_task_takes_its_share_of_the_gpus(environ, gpus):
    slurm = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "1"}
    assert (
        Processes.detect("run", "head:61000", slurm | environ | {"SLURM_NODEID": "2"}).gpus == gpus
    )
