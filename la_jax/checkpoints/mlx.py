"""MLX's variant of the Hugging Face layout: other names, and matrices quantized in groups."""

from collections.abc import Mapping

import numpy as np

from la_jax.checkpoints.checkpoint import match_tensors, tensor_of
from la_jax.checkpoints.containers import CODES, Fields, damaged, quoted, release
from la_jax.config import Config
from la_jax.errors import CheckpointError
from la_jax.formats import MLX_TYPES, Tensor

_PATCH_KERNEL = "vision_tower.patch_embed.proj.weight"
_SUPPORTED = {"mode": ("affine",), "bits": tuple(MLX_TYPES), "group_size": (64, 128)}


def has_its_names(stored: Mapping[str, Tensor]) -> bool:
    return any(name.startswith("vision_tower.") for name in stored)


def check_quantization(settings: Fields) -> None:
    """Before the weights are fetched or read, whose types would be refused less clearly."""
    quantization = settings.section("quantization", {})
    overrides = [name for name, value in quantization.values.items() if isinstance(value, dict)]
    for fields in (quantization, *map(quantization.section, overrides)):
        for key, allowed in _SUPPORTED.items():
            if (value := fields.get(key, allowed[0])) not in allowed:
                raise CheckpointError(
                    f"{settings.source} has {quoted(fields.prefix + key)} = {quoted(value)}: "
                    "use an MLX build in bf16, or in 4 or 8 affine bits with groups of 64 or 128."
                )


def match(
    source: object, config: Config, settings: Fields, stored: dict[str, Tensor], may_tie: bool
) -> dict[str, Tensor]:
    """Key the tensors by parameter path. This empties `stored` of the quantized ones' parts."""
    suffix, quantization = ".weight" + CODES, settings.section("quantization", {})
    for module in [name.removesuffix(suffix) for name in stored if name.endswith(suffix)]:
        own = quantization.get(module)
        fields = quantization.section(module) if isinstance(own, dict) else quantization
        stored[f"{module}.weight"] = _joined(source, module, fields, stored)
    if _PATCH_KERNEL in stored:  # MLX has the channels last
        width, patch = config.vision.width, config.vision.patch_size
        kernel = tensor_of(source, stored, _PATCH_KERNEL, (width, patch, patch, 3))
        items = np.moveaxis(kernel.data.reshape(*kernel.shape, -1), 3, 1)
        stored[_PATCH_KERNEL] = Tensor(kernel.format, items.shape[:-1], items.flatten())
    return match_tensors(source, config, stored, "mlx", may_tie=may_tie)


def _joined(source: object, module: str, fields: Fields, stored: dict[str, Tensor]) -> Tensor:
    """A matrix's codes, copied into blocks with their scales and biases."""
    bits, group = fields.count("bits"), fields.count("group_size")
    codes, kind = stored.pop(f"{module}.weight{CODES}"), MLX_TYPES[bits]
    rows, width = codes.shape[0], codes.shape[-1] * 32 // bits
    if len(codes.shape) != 2 or width % group:
        raise damaged(source, f"holds {quoted(module)} in no whole groups of {group} codes")
    blocks = np.empty((rows * width // kind.block_weights, kind.block_bytes // 4), np.uint32)
    for column, name in enumerate((f"{module}.scales", f"{module}.biases")):
        part = tensor_of(source, stored, name, (rows, width // group))
        del stored[name]
        if not np.isfinite(values := part.values()).all():
            raise damaged(source, f"holds NaN or infinity in {quoted(name)}")
        blocks[:, column] = values.repeat(group // kind.block_weights).view(np.uint32)
    blocks[:, 2:] = codes.data.view(np.uint32).reshape(len(blocks), -1)
    release(codes.data)
    return Tensor(kind, (rows, width), blocks.view(np.uint8).ravel())
