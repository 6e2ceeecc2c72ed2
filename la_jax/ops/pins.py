"""Which version of the reference the kernels compute.

Each operation is pinned to a digest of the reference's syntax. Once the reference is edited or
patched, the kernels would give another result, so they step aside and the reference runs. Whoever
makes them agree again writes the new digest here, which the warning gives.
"""

import logging
from functools import cache

from la_jax import edits, source
from la_jax.ops import reference

log = logging.getLogger(__name__)

PINS = {
    "attention": "53568e96cecb946a",
    "matmul": "b9347277ed6043a4",
    "matmul_transposed": "bb439f527cdf301f",
}

_NO_ARITHMETIC = ("la_jax.errors", "la_jax.formats", "la_jax.ops.weights")


def kernels_match(operation: str) -> bool:
    found = digest(operation)
    if found != PINS[operation]:
        _say_once(operation, found)
    return found == PINS[operation]


def digest(operation: str) -> str:
    """Of the reference's function, and of every function that it calls."""
    root = getattr(reference, operation)
    called = edits.functions_in(edits.reachable(root))
    kept = [each for each in called if each.__globals__.get("__name__") not in _NO_ARITHMETIC]
    return source.functions_digest([root, *kept])


@cache
def _say_once(operation: str, found: str) -> None:
    log.warning(
        "The reference %s was changed, so it runs in place of the faster "
        "kernels. If they still agree with it, pin %s in la_jax/ops/pins.py.",
        operation,
        found,
    )
