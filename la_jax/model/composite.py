"""LocateAnything: the three modules, joined."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from la_jax.config import Config
from la_jax.model.moonvit import Grid, MoonViT
from la_jax.model.projector import Projector
from la_jax.model.qwen2 import Hidden, Qwen2
from la_jax.processing.patches import to_patches


class LocateAnything(nn.Module):
    config: Config

    def setup(self) -> None:
        self.vision = MoonViT(self.config.vision)
        self.projector = Projector(self.config)
        self.language = Qwen2(self.config.language)

    def __call__(
        self, pixels: Float[Array, "height breadth 3"], token_ids: Int[Array, " rows"]
    ) -> Float[Array, " vocabulary"]:
        """The logits of the token that follows `token_ids`."""
        image_vectors = self.see(*to_patches(pixels, self.config.vision))
        hidden, _ = self.language(self.embed(token_ids, image_vectors))
        return self.language.logits(hidden[-1])

    def see(self, patches: Float[Array, "rows pixels"], grid: Grid) -> Float[Array, "tokens width"]:
        return self.projector(self.vision(patches, grid), grid)

    def embed(
        self, token_ids: Int[Array, " rows"], image_vectors: Float[Array, "tokens width"]
    ) -> Hidden:
        """Embed the tokens, putting the image vectors, in order, where <IMG_CONTEXT> stands."""
        is_image = token_ids == self.config.tokens.image
        seen = jnp.take(image_vectors, jnp.cumsum(is_image) - 1, axis=0, mode="clip")
        return jnp.where(is_image[:, None], seen, self.language.embed(token_ids))
