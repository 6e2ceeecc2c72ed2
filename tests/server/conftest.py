import contextlib

import pytest

from tests.server.helpers import serving


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.setenv(name, "127.0.0.1,localhost")


@pytest.fixture
def start(exact_locator):
    """Starts a server on loopback with these settings, and gives a client of it."""
    with contextlib.ExitStack() as stack:
        yield lambda load=None, **settings: stack.enter_context(
            serving(load or (lambda: exact_locator), **settings)
        )


@pytest.fixture(scope="module")
def client(exact_locator):
    with serving(lambda: exact_locator, model="demo") as client:
        yield client
