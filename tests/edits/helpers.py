"""One question, and one edit that can be made in several ways."""

import jax
import numpy as np

import la_jax
from tests.support import SCENES

QUESTION = SCENES / "27.png", la_jax.prompts.detect(["red square", "green circle", "blue triangle"])
SHORT = {"max_new_tokens": 18}
MLP = ("language", "layer_1", "mlp")


def scaling(path, factor):
    """An interceptor that scales one module's output."""

    def interceptor(call, args, kwargs, context):
        out = call(*args, **kwargs)
        return factor * out if context.module.path == path else out

    return interceptor


def with_mlp_scaled(params, factor):
    """The same edit as `scaling(MLP, factor)`, made in the weights."""
    params = jax.tree.map(lambda leaf: leaf, params)
    down = params["language"]["layer_1"]["mlp"]["down"]
    down["weight"] = factor * la_jax.unpack(down["weight"])
    return params


def answer(locator, image=QUESTION[0], **options):
    """To a raw prompt, since a grammar would mend much of what an edit does."""
    result = locator.ask(image, QUESTION[1].text, **SHORT | options)
    return result.token_ids, result.confidence


def same(one, other):
    return one[0] == other[0] and np.allclose(one[1], other[1], atol=2e-3)
