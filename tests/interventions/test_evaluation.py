"""An evaluation runs under hooks, and its folder never mixes answers from different ones."""

import pytest

from la_jax import LaJaxError
from tests.edits.helpers import MLP
from tests.edits.test_evaluation import run
from tests.support import lengthy

NAME = "/".join(MLP)


@lengthy
def test_a_run_resumes_only_under_the_same_hooks(tuned_locator, tmp_path):
    def hooked(factor, name=NAME):
        return tuned_locator.with_hooks({name: lambda x, at: factor * x})

    first = run(hooked(-8.0), tmp_path)
    assert first.score < 1  # which the model without hooks gets
    assert run(hooked(-8.0), tmp_path).outcomes == first.outcomes
    for other in tuned_locator, hooked(-8.5), hooked(-8.0, "language/layer_2/mlp"):
        with pytest.raises(LaJaxError, match="another model"):
            run(other, tmp_path)
