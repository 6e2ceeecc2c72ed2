"""LocateAnything: a vision tower, a projector and a language model."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from la_jax.config import Config
from la_jax.errors import EditError, PromptError
from la_jax.model import moonvit, projector, qwen2
from la_jax.model.moonvit import Grid
from la_jax.model.qwen2 import Hidden, KVCache
from la_jax.ops import hook_points
from la_jax.ops.masks import causal
from la_jax.processing.patches import to_patches

ImageTokens = Float[Array, "image_tokens width"]


class LocateAnything(nn.Module):
    config: Config

    def setup(self) -> None:
        self.vision = moonvit.MoonViT(self.config.vision)
        self.projector = projector.Projector(self.config)
        self.language = qwen2.Qwen2(self.config.language)

    def __call__(
        self, pixels: Float[Array, "y x 3"], token_ids: Int[Array, " tokens"]
    ) -> Float[Array, " vocabulary"]:
        """The logits of the token that follows `token_ids`."""
        patches, grid = to_patches(pixels, self.config.vision)
        prompt = checked_prompt(self.config, token_ids, self.config.vision.image_tokens(grid))
        hidden, _ = self.prefill(prompt.ids, encoded(self, patches, grid), end=prompt.length)
        return jnp.where(prompt.fits, self.language.logits(hidden[prompt.length - 1]), jnp.nan)

    def encode_image(self, patches: Float[Array, "patches pixels"], grid: Grid) -> ImageTokens:
        """One token for each 2×2 patches."""
        return self.projector(self.vision(patches, grid), grid)

    def prefill(
        self,
        token_ids: Int[Array, " tokens"],
        image_tokens: ImageTokens | None = None,
        cache: KVCache | None = None,
        first_slot: ArrayLike = 0,
        end: ArrayLike | None = None,
    ) -> tuple[Hidden, KVCache]:
        """Read a prompt, or the part of it from `first_slot` on. From `end` on it is padding."""
        slots = jnp.arange(len(token_ids)) + first_slot
        x = self.embed(token_ids, image_tokens)
        with hook_points.reading(*hook_points.sequence.get() or (token_ids, len(token_ids))):
            return self.language(x, cache, first_slot, slots, causal(slots, end))

    def embed(
        self, token_ids: Int[Array, " tokens"], image_tokens: ImageTokens | None = None
    ) -> Hidden:
        """Embed the tokens, putting the image's tokens, in order, where <IMG_CONTEXT> stands."""
        x = self.language.embed(token_ids)
        if image_tokens is None:
            return x
        if _concrete_count(self.config, token_ids):  # a stretch of plain text has none
            check_image_tokens(self.config, token_ids, len(image_tokens))
        is_image = token_ids == self.config.tokens.image
        seen = jnp.take(image_tokens, jnp.cumsum(is_image) - 1, axis=0, fill_value=jnp.nan)
        return jnp.where(is_image[:, None], seen, x)


def encoded(model: LocateAnything, patches: Array, grid: Grid) -> ImageTokens:
    """`encode_image` of the bound model, which an edit may have changed."""
    tokens = model.encode_image(patches, grid)
    if len(tokens) != (expected := len(patches) // model.config.vision.merge_size**2):
        raise EditError(
            f"encode_image gives {len(tokens)} tokens, and the prompt has places for {expected}: "
            "to drop some, subclass la_jax.Dropping."
        )
    return tokens


class CheckedPrompt(NamedTuple):
    ids: Int[Array, " tokens"]  # with zeros for padding
    length: Int[Array, ""]
    fits: Bool[Array, ""]  # traced ids cannot raise, so this says whether they should have


def checked_prompt(config: Config, token_ids: Array, image_tokens: int) -> CheckedPrompt:
    """Any -1, 0 and <|endoftext|> at its end are padding, as the template ends in none of them."""
    check_image_tokens(config, token_ids, image_tokens)
    xp: Any = jnp if isinstance(token_ids, jax.core.Tracer) else np
    ids = xp.asarray(token_ids, xp.int32)
    is_used = xp.cumsum(((ids > 0) & (ids != config.tokens.pad))[::-1])[::-1] > 0
    starts_well = (ids[0] > 0) & (ids[0] != config.tokens.pad) & ~(is_used & (ids < 0)).any()
    if xp is np and not starts_well:
        raise PromptError("The prompt has padding before its end: pad it on the right, with -1.")
    fits = starts_well & (xp.sum(ids == config.tokens.image) == image_tokens)
    return CheckedPrompt(xp.where(is_used, ids, 0), is_used.sum(dtype=xp.int32), fits)


def check_image_tokens(config: Config, token_ids: Array, expected: int) -> None:
    """Raise unless a prompt has one <IMG_CONTEXT> for each token of its image, or is traced."""
    if (found := _concrete_count(config, token_ids)) not in (None, expected):
        raise PromptError(
            f"The prompt has {found} <IMG_CONTEXT> tokens, but the image gives {expected}: "
            "make both with la_jax.prepare, from the same image."
        )


def _concrete_count(config: Config, token_ids: Array) -> int | None:
    if isinstance(token_ids, jax.core.Tracer):
        return None
    return int(np.sum(np.asarray(token_ids) == config.tokens.image))
