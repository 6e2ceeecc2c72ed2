"""How many answers decode together: as many as asked for, or as the device's memory holds."""

import logging
import math
from collections.abc import Sequence
from functools import lru_cache

import jax

from la_jax.config import Config, Options, check_count
from la_jax.decoding.state import STEP_SLOTS
from la_jax.errors import LaJaxError
from la_jax.model.qwen2 import empty_cache
from la_jax.ops.devices import free_bytes
from la_jax.runtime import buckets
from la_jax.runtime.engine import Engine
from la_jax.runtime.requests import Question

log = logging.getLogger(__name__)

_BATCH_PER_DEVICE = {"cpu": 4}
_BATCH_PER_CARD = 16
_SIZES = (1, 2, 3, 4, 6, 8, 12, _BATCH_PER_CARD)  # few, because each is compiled
_TILE_BYTES = 2**29  # for the tiles of decoded weights and of attention's scores
_LOGIT_COPIES = 4  # that sampling makes


class Sizing:
    """The batch size for one stream of questions. It is fitted to memory only if none is wanted."""

    def __init__(self, engine: Engine, options: Options, wanted: int | None) -> None:
        self.most = batch_size_for(engine, wanted)
        self._engine, self._options = engine, options
        self._free = free_bytes(engine.devices[0]) if wanted is None else 0  # 0 sets no limit
        self._fitting: dict[int, int] = {}  # by a question's number

    def size_for(self, running: Sequence[Question], waiting: Sequence[Question], now: int) -> int:
        """Every answer in a batch takes the memory of the longest. This waits for the images."""
        size = min(self.most, batch_size_for(self._engine, max(now, len(waiting), 1)))
        if not self._free:
            return size
        known = self._fitting
        self._fitting = {
            q.number: known.get(q.number) or self._fit(q) for q in (*running, *waiting)
        }
        return min([size, *self._fitting.values()])

    def lower(self, failed: int) -> None:
        """After a batch of this size has run out of memory."""
        devices = len(self._engine.devices)
        self.most = max(failed // devices // 2 * devices, 1)
        log.warning("Out of memory with a batch of %d: going on with %d.", failed, self.most)

    def _fit(self, question: Question) -> int:
        try:
            length = question.prompt_length(self._engine, self._options.template)
        except LaJaxError:  # it is told in the question's turn
            return self.most
        size = size_that_fits(self._engine.config, buckets.cache_slots(length), self._free)
        return max(size * len(self._engine.devices), 1)


def batch_size_for(engine: Engine, wanted: int | None) -> int:
    """One, or the same number for each device."""
    devices = engine.devices
    if wanted is None:
        return len(devices) * _BATCH_PER_DEVICE.get(devices[0].platform, _BATCH_PER_CARD)
    check_count("batch_size", wanted)
    return 1 if wanted == 1 else -(-int(wanted) // len(devices)) * len(devices)


def size_that_fits(config: Config, slots: int, free: int) -> int:
    """For one device, which may be 0. `benchmarks.compile` holds it against the compilers."""
    vision, language, cache = config.vision, config.language, cache_bytes(config, slots)
    # While the batch waits, the next image is encoded, into a scene and then a cache of its own.
    tower = vision.merge_size**2 * (2 * vision.mlp_width + 2 * vision.width)
    joining = 4 * slots * max(tower, 3 * language.mlp_width) + _TILE_BYTES + 2 * cache
    # A batch is copied when its cache changes size, and a scene waits for a second question.
    each = 3 * cache + 4 * _LOGIT_COPIES * STEP_SLOTS * language.vocab_size
    return max((size for size in _SIZES if joining + size * each <= free), default=0)


@lru_cache(maxsize=64)
def cache_bytes(config: Config, slots: int) -> int:
    shapes = jax.tree.leaves(jax.eval_shape(lambda: empty_cache(config.language, slots)))
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in shapes)
