import pytest

from la_jax.checkpoints import open_checkpoint


@pytest.fixture(scope="session")
def checkpoint():
    return open_checkpoint("demo")


@pytest.fixture(scope="session")
def tokenizer(checkpoint):
    return checkpoint.tokenizer
