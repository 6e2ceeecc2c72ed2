"""What can be written, and where."""

import os
import re
from pathlib import Path

from la_jax.config import check_choice
from la_jax.errors import OptionError, OutputError
from la_jax.files import cannot_write, check_writable

_FLOATS = ("bf16", "f16", "f32")
TYPES = {
    "huggingface": _FLOATS,
    "gguf": ("f32", "f16", "q8_0", "q6_k", "q5_k", "q4_k"),
    "orbax": _FLOATS,
    "peft": _FLOATS,
}
# A folder's name may have a dot, as in model-v1.5, but these promise another kind of file.
_OTHER_SUFFIXES = re.compile(
    r"\.(onnx|ort|pt[2eh]?|torchscript|bin|ckpt|safetensors?|ggml|guf+|gguff|llamafile|tflite|litert\w*"
    r"|pb|h(df)?5|keras|engine|trt|plan|ml(model|package)c?|coreml|mlx|openvino|xml|ncnn|mnn|rknn"
    r"|np[yz]|pkl|pickle|msgpack|flax|jax|json|ya?ml|txt|zip|tar|t?gz|7z)"
)


def check_target(target: Path, layout: str | None, tensor_type: str | None) -> str:
    """Give the layout, or fail before any work is done. Nothing is ever overwritten."""
    suffix = target.suffix.lower()
    if not (layout or os.path.lexists(target)) and _OTHER_SUFFIXES.fullmatch(suffix):
        raise OptionError(
            f"convert writes no {suffix} file: end the name in .gguf or .orbax, or leave out the "
            "suffix for a Hugging Face folder."
        )
    layout = layout or {".gguf": "gguf", ".orbax": "orbax"}.get(suffix, "huggingface")
    check_choice("layout", layout, tuple(TYPES))
    if tensor_type not in (None, *TYPES[layout]):
        hint = ", or a target that ends in .gguf" if tensor_type in TYPES["gguf"] else ""
        raise OptionError(
            f"The {layout} layout has no type {tensor_type!r}: "
            f"use one of {', '.join(TYPES[layout])}{hint}."
        )
    try:
        is_empty_folder = target.is_dir() and not any(target.iterdir())
        if is_empty_folder and layout != "gguf" and not target.samefile(Path.cwd()):
            check_writable(target.resolve().with_name(".probe"))
        elif target.exists() or target.is_symlink():
            raise OutputError(f"{target} exists already: remove it, or choose another name.")
        else:
            check_writable(target)
    except OSError as error:
        raise cannot_write(target, error) from error
    return layout
