"""What concerns the whole process: caches, missing kernels, Ctrl-C and long waits."""

import json
import os
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import seeded
from la_jax.ops import compiler, native
from la_jax.processing.patches import resized_size
from la_jax.runtime import buckets, programs, settings
from tests.environment import as_a_user_has_it
from tests.support import ROOT, lengthy

CPU = SimpleNamespace(platform="cpu")


@lengthy
def test_detect_runs_without_kernels_or_a_writable_cache(tmp_path):
    (tmp_path / "file").touch()
    environment = as_a_user_has_it(
        LA_JAX_CACHE=str(tmp_path / "file" / "cache"), LA_JAX_KERNELS="none"
    )
    flags = ["--model", "demo", "--classes", "red square", "--mode", "slow", "--threads", "1"]
    command = [sys.executable, "-m", "la_jax.detect", *flags, "--device", "cpu"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert [each["label"] for each in json.loads(done.stdout)["detections"]] == ["red square"]
    _, notice, backend, _ = done.stderr.splitlines()
    assert "without the native kernels" in notice
    assert backend == "Back end: float32 on cpu"


def test_a_damaged_cache_entry_only_costs_a_compilation(tmp_path):
    script = """
import jax, numpy
from la_jax.runtime.settings import keep_compiled_programs
keep_compiled_programs()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
print(jax.jit(lambda x: x + 1)(numpy.int32(1)))
"""
    environment = as_a_user_has_it(LA_JAX_CACHE=str(tmp_path))
    for _ in "written", "damaged":
        done = subprocess.run(
            [sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True
        )
        assert (done.stdout, done.stderr) == (b"2\n", b"")
        [entry] = tmp_path.glob("compiled/*-cache")
        entry.write_bytes(b"rubbish")


def test_the_cache_drops_empty_entries_and_those_unused_for_longest(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "CACHE_BYTES", 25)
    for age, (name, size) in enumerate({"empty": 0, "new": 10, "used": 10, "old": 10}.items()):
        (tmp_path / name).write_bytes(bytes(size))
        os.utime(tmp_path / name, (1000 - age, 1 if name == "used" else 1000 - age))
    settings._make_room(tmp_path)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["new", "used"]


def test_a_missing_compiler_is_an_obstacle_and_no_failure(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.delenv("LA_JAX_KERNELS", raising=False)
    monkeypatch.setattr(compiler, "library_name", lambda: "never-built.so")
    assert "no-such-compiler was not found" in native.support.__wrapped__().obstacle


def test_ctrl_c_ends_a_long_answer(random_locator, monkeypatch):
    chunks, decode = [], programs.decode
    # Compiling ahead needs the real program, so let it happen before that is replaced.
    random_locator.ask("demo", "go on", mode="slow", max_new_tokens=5)

    def interrupted(*arguments):
        chunks.append(arguments)
        if len(chunks) == 2:
            threading.Thread(target=os.kill, args=(os.getpid(), signal.SIGINT)).start()
        return decode(*arguments)

    monkeypatch.setattr(programs, "decode", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            random_locator.ask("demo", "go on", mode="slow", max_new_tokens=30_000)
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(chunks) <= 3
    assert len(random_locator.ask("demo", "go on", mode="slow", max_new_tokens=5).token_ids) == 5


def test_buckets_are_few_and_near():
    vision = seeded.real_config().vision
    sizes = np.random.default_rng(0).integers(300, 701, (500, 2))
    patches = [np.prod(resized_size(*size, vision)).item() // 14**2 for size in sizes]
    rows = [buckets.patches(count, 4) for count in patches]
    waste = np.divide(rows, patches) - 1
    assert len(set(rows)) <= 12
    assert waste.min() >= 0
    assert waste.mean() < 0.15
