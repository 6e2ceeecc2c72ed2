import os

import pytest
from hypothesis import settings

from tests.support import ROOT

# Tests neither read nor fill the user's compilation cache, but share one among themselves.
os.environ.setdefault("LA_JAX_CACHE", str(ROOT / ".la_jax_cache"))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def exact_locator():
    from la_jax import Locator

    return Locator.load("demo", precision="exact")


@pytest.fixture(scope="session")
def tuned_locator():
    from la_jax import Locator

    return Locator.load("demo")
