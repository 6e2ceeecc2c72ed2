"""Where the test data lives."""

import json
import os
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"
DEMO = ROOT / "la_jax" / "demo"
SCENES = DEMO / "scenes"
FIELD = DATA / "field"

IS_SLOW = bool(os.environ.get("LA_JAX_SLOW"))
slow = pytest.mark.skipif(not IS_SLOW, reason="set LA_JAX_SLOW=1 to run the slow tests")
lengthy = pytest.mark.skipif(
    not (IS_SLOW or os.environ.get("LA_JAX_LENGTHY")),
    reason="set LA_JAX_LENGTHY=1 to run the tests that CI adds",
)


def reference(relative):
    """A file too large, or not ours, to keep in the repository. Skips the test without it."""
    folder = os.environ.get("LA_JAX_REFERENCE")
    if not folder or not (Path(folder) / relative).exists():
        pytest.skip(f"set LA_JAX_REFERENCE to a folder that holds {relative}")
    return Path(folder) / relative


def small_gguf(name):
    path = DATA / "small" / "gguf" / name
    return path if path.exists() else reference(f"small/gguf/{name}")


def read_jsonl(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)
