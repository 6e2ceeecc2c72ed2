"""Where la_jax keeps what it can make again."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("LA_JAX_CACHE") or platformdirs.user_cache_dir("la_jax"))
