import numpy as np
import pytest

from la_jax import Locator, unpack
from la_jax.errors import OptionError
from la_jax.explain import without_heads
from la_jax.ops.weights import Adapted, Packed
from tests.support import SCENES, small_gguf


def with_lora(locator):
    params, random = without_heads(locator).params, np.random.default_rng(0)
    linear = params["language"]["layer_1"]["attention"]["o"]
    a, b = (random.normal(size=shape).astype(np.float32) for shape in ((2, 256), (256, 2)))
    linear["weight"] = Adapted(linear["weight"], a, b)
    return Locator(locator.config, params, locator.tokenizer)


def outputs(locator):
    language, vision = locator.params["language"]["layer_1"], locator.params["vision"]["block_0"]
    weights = language["attention"]["o"]["weight"], vision["wo"]["weight"]
    return [np.array(unpack(weight)) for weight in weights]


@pytest.mark.parametrize("kind", ["bf16", "q4_k", "lora"])
def test_just_those_heads_columns_become_zero(tuned_locator, kind):
    locator = {
        "bf16": lambda: tuned_locator,
        "q4_k": lambda: Locator.load(small_gguf("small-q4_k.gguf")),
        "lora": lambda: with_lora(tuned_locator),
    }[kind]()
    language, vision = outputs(locator)
    changed = without_heads(locator, [(1, 2), (1, -1)], vision=[(0, 1)])
    assert all(map(np.array_equal, outputs(locator), (language, vision)))
    language[:, 64:96] = language[:, 224:] = vision[:, 24:48] = 0
    assert all(map(np.array_equal, outputs(changed), (language, vision)))


def test_the_boxes_go_with_the_heads_that_localise(tuned_locator, explanation, query):
    blinded = without_heads(tuned_locator, explanation.rank_heads()[:10])
    assert isinstance(blinded.params["language"]["layer_2"]["attention"]["o"]["weight"], Packed)
    boxes = blinded.ask(SCENES / "27.png", query, max_new_tokens=64).xyxy.tolist()
    assert not any(box in boxes for box in explanation.result.xyxy.tolist())


@pytest.mark.parametrize(("heads", "words"), [((1, 2), "list of"), ([(3, 0)], "layer is 3")])
def test_bad_heads_are_refused(tuned_locator, heads, words):
    with pytest.raises(OptionError, match=words):
        without_heads(tuned_locator, heads)
