"""A model that drops image tokens, after the projector or after any layer.

A dropped token becomes padding, which the native kernels leave out, and its slot in the later
layers' caches stays empty. The others keep their slots and positions, so prompts, scenes, hooks
and attention maps need no other layout.
"""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool

from la_jax.errors import EditError
from la_jax.model import moonvit, projector, qwen2
from la_jax.model.composite import LocateAnything
from la_jax.model.qwen2 import Hidden, Placement
from la_jax.ops import hook_points
from la_jax.ops.masks import padding_unless

Flags = Bool[Array, " tokens"]


class Dropping(LocateAnything):
    """Subclass it, and override `keeps`."""

    def setup(self) -> None:
        self.vision = moonvit.MoonViT(self.config.vision)
        self.projector = projector.Projector(self.config)
        self.language = DroppingQwen2(self.config.language, self.config.tokens.image, self.keeps)

    def keeps(self, layer: int, x: Hidden, is_image: Flags) -> Flags | None:
        """Which of the tokens `is_image` go on into this layer. None leaves them all.

        Other rows of `x` are zero: a scene serves every question, so the choice cannot read one.
        """
        return None


class DroppingQwen2(qwen2.Qwen2):
    image_token: int
    keeps: Callable[[int, Hidden, Flags], Flags | None]

    @nn.nowrap
    def before_layer(self, index: int, x: Hidden, at: Placement) -> tuple[Hidden, Placement]:
        is_image = self._in_first_image(jnp.arange(len(x)) + at.first_slot) & ~at.is_padding
        kept = self.keeps(index, jnp.where(is_image[:, None], x, 0), is_image)
        if kept is None:
            return x, at
        if jnp.shape(kept) != is_image.shape or kept.dtype != bool:
            raise EditError("keeps must give None, or a bool for each row of x, as is_image has.")
        is_used = ~at.is_padding & (kept | ~is_image)
        at = at._replace(mask=padding_unless(is_used, at.mask), is_padding=~is_used, has_gaps=True)
        return jnp.where(is_used[:, None], x, 0), at

    @nn.nowrap
    def _in_first_image(self, slots: Array) -> Flags:
        """Further images are read in another pass, or in training in the same, so they stay."""
        if (sequence := hook_points.sequence.get()) is None:
            raise EditError("Only prefill knows where the image is: call that, and not language.")
        is_image = jnp.asarray(sequence[0]) == self.image_token
        images_begun = jnp.cumsum(jnp.diff(is_image.astype(jnp.int32), prepend=0) > 0)
        return jnp.take(is_image & (images_begun == 1), slots, fill_value=False)
