import pytest

import la_jax

IMAGE = la_jax.demo.SCENES / "27.png"
QUERY = la_jax.prompts.detect(["red square", "green circle", "blue triangle"])


@pytest.fixture(scope="session")
def core(exact_locator):
    return exact_locator.config, exact_locator.params, exact_locator.tokenizer


@pytest.fixture(scope="session")
def scene(exact_locator):
    return exact_locator.encode(IMAGE)


@pytest.fixture(scope="session")
def answer(exact_locator, scene):
    return exact_locator.ask(scene, QUERY, mode="slow")
