import numpy as np
import pytest

from la_jax.errors import OptionError
from la_jax.explain import compare_layers

ROWS = np.array([[3.0, 0], [0, 4]])


def test_cosine_misses_a_wrong_scale_and_the_error_does_not():
    (match,) = compare_layers({"a": ROWS}, {"a": 2 * ROWS})
    assert match == ("a", pytest.approx(1), pytest.approx(1), pytest.approx(1))


def test_one_wrong_row_shows():
    (match,) = compare_layers({"a": ROWS}, {"a": ROWS * [[-1], [1]]})
    assert match[1:] == pytest.approx((7 / 25, -1, 6 / 5))


def test_dumps_are_matched_by_name_in_the_references_order(tmp_path):
    np.savez(tmp_path / "port.npz", a=ROWS[None].astype(np.float16), b=ROWS, extra=ROWS)
    with np.load(tmp_path / "port.npz") as port:
        matches = compare_layers({"b": ROWS, "missing": ROWS, "a": ROWS.tolist()}, port)
    assert [(match.name, match.error) for match in matches] == [("b", 0), ("a", 0)]


def test_zeros_agree_and_a_nan_is_not_hidden():
    zeros, broken = compare_layers({"a": 0 * ROWS, "b": ROWS}, {"a": 0 * ROWS, "b": ROWS * np.nan})
    assert zeros == ("a", 1, 1, 0)
    assert np.isnan(broken[1:]).all()


@pytest.mark.parametrize(
    ("other", "words"),
    [({"b": ROWS}, "share no name"), ({"a": ROWS[:1]}, "shapes"), ({"a": "text"}, "numbers")],
)
def test_what_cannot_be_compared_is_refused(other, words):
    with pytest.raises(OptionError, match=words):
        compare_layers({"a": ROWS}, other)
