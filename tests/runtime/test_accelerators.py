"""How weights are placed on devices that are not here, and the benchmark that compiles for them."""

import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from benchmarks.compile import __main__ as benchmark
from benchmarks.compile import targets
from benchmarks.compile.traffic import bytes_moved
from la_jax import loading
from la_jax.checkpoints import open_checkpoint
from la_jax.errors import OptionError
from la_jax.formats import Format
from la_jax.ops import cudnn
from la_jax.ops.devices import choose_backends, find_devices
from la_jax.ops.weights import Packed, Repacked
from tests.support import ROOT, small_gguf

FILES = "small-llama-Q4_K_M.gguf", "mmproj-small-fused.gguf"


@pytest.fixture
def placed(monkeypatch):
    """Each matrix as it is stored and as it is placed, and the types that the device was sent."""

    def place(platform, free=0, precision="tuned"):
        checkpoint, sent, put = (
            open_checkpoint(*map(small_gguf, FILES)),
            set(),
            jax.device_put,
        )
        device = SimpleNamespace(platform=platform, memory_stats=lambda: {"bytes_limit": free})
        device.compute_capability = "8.6" if platform == "gpu" else ""
        monkeypatch.setattr(cudnn, "works", lambda *_: True)
        monkeypatch.setattr(jax, "device_put", lambda x, _: sent.add(x.dtype.name) or put(x))
        config = choose_backends(checkpoint.config, device, precision, precision)
        params = flatten_dict(loading.place(checkpoint, config, device), sep="/")
        matrices = {path: t for path, t in checkpoint.tensors.items() if len(t.shape) == 2}
        return [(path, tensor, params[path]) for path, tensor in matrices.items()], sent

    return place


@pytest.mark.parametrize(("precision", "dtype"), [("tuned", jnp.bfloat16), ("exact", np.float32)])
def test_a_tpu_is_never_sent_packed_bytes(placed, precision, dtype):
    matrices, sent = placed("tpu", precision=precision)
    assert sent == {"float32", "bfloat16"}
    for _, tensor, weight in matrices:
        np.testing.assert_array_equal(np.asarray(weight, dtype), tensor.values().astype(dtype))


@pytest.mark.parametrize("free", [0, 2**40], ids=["no room", "room"])
def test_a_card_without_room_repacks_the_language_model(placed, monkeypatch, free):
    monkeypatch.setattr(loading, "repacking_works", lambda _: True)
    matrices, _ = placed("gpu", free)
    assert Format.Q6_K in {tensor.format for _, tensor, _ in matrices}
    for path, tensor, weight in matrices:
        kind = Repacked if tensor.format == Format.Q4_K and path != "language/embedding" else Packed
        is_plain = free or loading.narrowed(tensor).format == Format.BF16
        assert isinstance(weight, jax.Array if is_plain else kind)


def test_a_missing_tpu_names_its_extra():
    with pytest.raises(OptionError, match=r"no tpu device.*(tpu extra|JAX_PLATFORMS)"):
        find_devices("tpu")


def launched(monkeypatch, may_unshare):
    """What the benchmark would start if libtpu were installed. Nothing is started."""
    calls = []

    def run(command, env=None, **_):
        calls.append((command, env))
        return SimpleNamespace(returncode=int(not may_unshare))

    monkeypatch.setattr(targets, "is_installed", lambda package: package == "libtpu")
    monkeypatch.setattr(benchmark.shutil, "which", lambda name: name)
    monkeypatch.setattr(benchmark.subprocess, "run", run)
    status = benchmark.main(["--targets", "v5e"])
    return status, [call for call in calls if sys.executable in call[0]]


def test_libtpu_starts_only_without_a_network(monkeypatch):
    status, [(command, variables)] = launched(monkeypatch, may_unshare=True)
    assert status == 0 and command[0] == "unshare" and command[1] in ("-n", "-rn")
    assert (variables["TPU_SKIP_MDS_QUERY"], variables["JAX_PLATFORMS"]) == ("1", "cpu")
    assert (variables["TPU_WORKER_ID"], variables["TPU_WORKER_HOSTNAMES"]) == ("0", "localhost")
    assert variables["TPU_ACCELERATOR_TYPE"]


def test_libtpu_does_not_start_otherwise(monkeypatch, capsys):
    assert launched(monkeypatch, may_unshare=False) == (1, [])
    assert "unshare -n" in capsys.readouterr().err
    monkeypatch.setattr(benchmark.os, "environ", targets.environment(targets.TARGETS["v5e"]))
    monkeypatch.setattr(targets.socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    monkeypatch.setitem(sys.modules, "benchmarks.compile.stages", None)
    assert benchmark.main(["--child", "v5e"]) == 1
    assert "could reach the network" in capsys.readouterr().err


def test_the_benchmark_decides_that_before_it_imports_jax():
    script = "import sys, benchmarks.compile.__main__; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


def test_bytes_moved_counts_each_turn_of_a_loop_and_only_its_slice():
    def scaled_rows(x):
        return jax.lax.fori_loop(0, 50, lambda row, total: total + 2 * x[row], jnp.zeros(10_000))

    text = jax.jit(scaled_rows).lower(np.zeros((100, 10_000), np.float32)).compile().as_text()
    # Each turn reads a row and the total, and writes the total.
    assert bytes_moved(text) == pytest.approx(50 * 3 * 40_000, rel=0.05)
