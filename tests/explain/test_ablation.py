import jax
import numpy as np
import pytest

from benchmarks.compilations import counting_compilations
from la_jax import unpack
from la_jax.errors import OptionError
from la_jax.explain import without_heads
from tests.edits.helpers import answer, same
from tests.support import SCENES, lengthy


@lengthy
def test_it_equals_zeroing_the_columns_that_read_those_heads(tuned_locator):
    params, plain = jax.tree.map(lambda leaf: leaf, tuned_locator.params), answer(tuned_locator)
    for linear, columns in (
        (params["language"]["layer_1"]["attention"]["o"], np.r_[64:96, 224:256]),
        (params["vision"]["block_0"]["wo"], np.r_[24:48]),
    ):
        linear["weight"] = np.array(unpack(linear["weight"]))
        linear["weight"][:, columns] = 0
    found = answer(without_heads(tuned_locator, [(1, 2), (1, -1)], vision=[(0, 1)]))
    assert same(found, answer(tuned_locator.with_params(params)))
    assert not same(found, answer(without_heads(tuned_locator, [(1, 2), (1, -1)])))
    assert not same(found, plain) and same(answer(tuned_locator), plain)


@lengthy
def test_the_boxes_go_with_the_heads_that_localise(tuned_locator, explanation, query):
    def boxes(heads):
        blinded = without_heads(tuned_locator, heads)
        return blinded.ask(SCENES / "27.png", query, max_new_tokens=64).xyxy.tolist()

    ranking, before = explanation.rank_heads(), explanation.result.xyxy.tolist()
    assert not any(box in before for box in boxes(ranking[:10]))
    with counting_compilations() as compiled:
        boxes(ranking[-1:])
    assert not compiled


@lengthy
def test_a_head_that_is_off_has_an_empty_map(tuned_locator, query):
    blinded = without_heads(tuned_locator, [(2, 5)])
    maps = blinded.explain(SCENES / "27.png", query, max_new_tokens=6).token(0).maps()
    assert np.argwhere(~maps.any(axis=(2, 3))).tolist() == [[2, 5]]


@pytest.mark.parametrize(("heads", "words"), [((1, 2), "list of"), ([(3, 0)], "layer is 3")])
def test_bad_heads_are_refused(tuned_locator, heads, words):
    with pytest.raises(OptionError, match=words):
        without_heads(tuned_locator, heads)
