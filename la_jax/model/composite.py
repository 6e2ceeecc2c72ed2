"""LocateAnything: a vision tower, a projector and a language model."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from la_jax.config import Config
from la_jax.errors import PromptError
from la_jax.model import moonvit, projector, qwen2
from la_jax.model.moonvit import Grid
from la_jax.model.qwen2 import Hidden, KVCache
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
        fits = check_image_tokens(self.config, token_ids, self.config.vision.image_tokens(grid))
        hidden, _ = self.prefill(token_ids, self.encode_image(patches, grid))
        return jnp.where(fits, self.language.logits(hidden[-1]), jnp.nan)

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


def check_image_tokens(config: Config, token_ids: Array, expected: int) -> Bool[Array, ""]:
    """Raise unless a prompt has one <IMG_CONTEXT> for each token of its image.

    Traced ids cannot raise. For those, the result says whether they have.
    """
    if (found := _concrete_count(config, token_ids)) not in (None, expected):
        raise PromptError(
            f"The prompt has {found} <IMG_CONTEXT> tokens, but the image gives {expected}: "
            "make both with la_jax.prepare, from the same image."
        )
    return jnp.sum(token_ids == config.tokens.image) == expected


def _concrete_count(config: Config, token_ids: Array) -> int | None:
    if isinstance(token_ids, jax.core.Tracer):
        return None
    return int(np.sum(np.asarray(token_ids) == config.tokens.image))
