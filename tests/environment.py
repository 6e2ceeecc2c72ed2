"""Variables that make the tests, and the commands that they start, compile less."""

import gc
import os
import sys
from importlib.metadata import version

from tests.support import IS_SLOW, ROOT

# Tests neither read nor fill the user's compilation cache, but share one among themselves.
_CACHE = os.environ.get("LA_JAX_CACHE") or str(ROOT / ".la_jax_cache")
_SHORTCUTS = {
    "JAX_COMPILATION_CACHE_DIR": f"{_CACHE}/tests",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.02",
}
if not IS_SLOW:
    # Most programs here run once, and together these compile them four times as fast.
    _SHORTCUTS["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    _SHORTCUTS["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
    if version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it does not know
        _SHORTCUTS["XLA_FLAGS"] = (
            "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        )


def prepare():
    """Call it before JAX is imported."""
    for name, value in {"LA_JAX_CACHE": _CACHE, **_SHORTCUTS}.items():
        os.environ.setdefault(name, value)
    # Without bytecode, each command that a test starts spends seconds on importing JAX.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    gc.set_threshold(50_000)  # tracing makes many objects and little garbage


def as_a_user_has_it(**variables):
    """The environment for a command that should use la_jax's own cache and XLA's defaults."""
    return {name: value for name, value in os.environ.items() if name not in _SHORTCUTS} | variables
