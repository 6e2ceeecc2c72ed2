import pytest

from la_jax import Locator
from tests.edits.helpers import answer, same, with_mlp_scaled


@pytest.fixture(scope="session")
def plain(tuned_locator):
    return answer(tuned_locator)


@pytest.fixture(scope="session")
def without_mlp(tuned_locator, plain):
    """The answer when the weights of layer 1's MLP are zero."""
    params = with_mlp_scaled(tuned_locator.params, 0)
    found = answer(Locator(tuned_locator.config, params, tuned_locator.tokenizer))
    assert not same(found, plain)
    return found
