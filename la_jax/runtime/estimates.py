"""Warnings about large images: that one will take minutes, or has lost its small objects."""

import logging
from functools import cache

import jax

from la_jax.config import Config
from la_jax.processing.patches import shrink_factor
from la_jax.runtime.settings import cores

log = logging.getLogger(__name__)

# What one core of a laptop or a plain server sustains, in operations a second.
_CORE_SPEED = {"native": 100e9}
_PLAIN_CORE_SPEED = 50e9
_LONG_SECONDS = 100
_QUICK_PATCHES = 4096


def vision_operations(config: Config, patches: int) -> int:
    vision = config.vision
    weights = vision.width * (4 * vision.width + 2 * vision.mlp_width)
    return vision.layers * 2 * patches * (weights + 2 * patches * vision.width)


def prefill_operations(config: Config, tokens: int) -> int:
    language = config.language
    queries, keys = language.heads * language.head_size, language.kv_heads * language.head_size
    weights = language.width * (2 * queries + 2 * keys + 3 * language.mlp_width)
    return language.layers * 2 * tokens * (weights + tokens * queries)


def warn_if_slow(config: Config, grid: tuple[int, int], device: jax.Device) -> None:
    if device.platform != "cpu":
        return
    patches, tokens = grid[0] * grid[1], config.vision.image_tokens(grid)
    operations = vision_operations(config, patches) + prefill_operations(config, tokens)
    seconds = operations / (cores() * _CORE_SPEED.get(config.vision.backend, _PLAIN_CORE_SPEED))
    if seconds > _LONG_SECONDS:
        _warn_once(patches, round(seconds / 60))


def warn_if_shrunk(config: Config, size: tuple[int, int]) -> bool:
    if is_shrunk := (factor := shrink_factor(*size, config.vision)) <= 0.5:
        log.warning(
            "An image of %dx%d is shrunk to %.0f%% of its side, so small objects may be missed. "
            "To find them, give --tile WxH (tile in Python).",
            *size,
            100 * factor,
        )
    return is_shrunk


@cache
def _warn_once(patches: int, minutes: int) -> None:
    log.warning(
        "An image of %s patches takes about %d minutes on this CPU. To shrink it first, "
        "give --max-patches %d or less (max_patches in Python), or --max-side.",
        f"{patches:,}",
        minutes,
        min(_QUICK_PATCHES, patches // 2),
    )
