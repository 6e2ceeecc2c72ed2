import pytest

from la_jax import prompts
from tests.support import SCENES


@pytest.fixture(scope="session")
def query():
    return prompts.detect(["red square", "green circle", "blue triangle"])


@pytest.fixture(scope="session")
def explanation(tuned_locator, query):
    """A wide image with three boxes, the first of which falls back to single tokens at x2."""
    return tuned_locator.explain(SCENES / "27.png", query)


@pytest.fixture(scope="session")
def pointing(tuned_locator):
    return tuned_locator.explain(SCENES / "00.png", prompts.point("blue triangle"))


@pytest.fixture(scope="session")
def empty(tuned_locator, query):
    return tuned_locator.explain(SCENES / "01.png", query)
