"""What this machine can do at best."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from la_jax.ops.weights import Params


def float32_rate() -> float:
    """Operations a second in XLA's float32 matmul."""
    square, product = jnp.ones((2048, 2048)), jax.jit(jnp.matmul)
    return 2 * 2048**3 / least_seconds(lambda: product(square, square).block_until_ready())


def bandwidth(threads: int) -> float:
    """Bytes a second, for threads that only read 2 GB."""
    parts = np.ones((threads, 2**28 // threads), np.uint64)
    with ThreadPoolExecutor(threads) as pool:
        return parts.nbytes / least_seconds(lambda: list(pool.map(np.bitwise_or.reduce, parts)))


def step_bytes(params: Params) -> int:
    """The weights that one decoding step reads: the language model without its embedding."""
    read = {name: part for name, part in params["language"].items() if name != "embedding"}
    return sum(leaf.nbytes for leaf in jax.tree.leaves(read))


def least_seconds(work: Callable[[], object], tries: int = 5) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return min(once() for _ in range(tries))
