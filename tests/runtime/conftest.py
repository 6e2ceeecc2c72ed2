import jax
import ml_dtypes
import numpy as np
import pytest

from la_jax import Locator
from la_jax.ops.weights import Packed


@pytest.fixture(scope="session")
def random_locator(exact_locator):
    """Untrained language weights in the demo's own formats."""
    rng = np.random.default_rng(0)

    def scrambled(leaf):
        if not isinstance(leaf, Packed):
            return leaf
        values = rng.normal(0, 0.08, leaf.shape).astype(ml_dtypes.bfloat16)
        return leaf.replace(data=np.append(np.zeros(leaf.skip, np.uint8), values.view(np.uint8)))

    params = exact_locator.params
    untied = params["language"] | {"head": {"weight": params["language"]["embedding"]}}
    language = jax.tree.map(scrambled, untied, is_leaf=lambda x: isinstance(x, Packed))
    return Locator(exact_locator.config, params | {"language": language}, exact_locator.tokenizer)
