"""`convert` writes a checkpoint in another layout or type, and `describe` sums one up in words.

Each layout has a writer, which takes its tensors' bytes from a `Stream`.
"""

import logging
import math
import os
import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from la_jax.checkpoints import Checkpoint
from la_jax.checkpoints.names import EMBEDDING, HEAD
from la_jax.config import Config, VisionConfig, check_choice
from la_jax.conversion import huggingface, locate_cpp, orbax, peft
from la_jax.conversion.stream import Stream
from la_jax.errors import CheckpointError, EditError, OptionError, OutputError
from la_jax.files import atomic, cannot_write, check_writable, clear_leftovers, free_name, in_bytes
from la_jax.formats import FLOAT_TYPES, Format, Tensor
from la_jax.runs.journal import locked
from la_jax.runtime.settings import cores

log = logging.getLogger(__name__)

__all__ = ["convert", "describe"]

# A folder's name may have a dot, as in model-v1.5, but these promise another kind of file.
_OTHER_SUFFIXES = re.compile(
    r"\.(onnx|ort|pt[2eh]?|torchscript|bin|ckpt|safetensors?|ggml|guf+|gguff|llamafile|tflite|litert\w*"
    r"|pb|h(df)?5|keras|engine|trt|plan|ml(model|package)c?|coreml|mlx|openvino|xml|ncnn|mnn|rknn"
    r"|np[yz]|pkl|pickle|msgpack|flax|jax|json|ya?ml|txt|zip|tar|t?gz|7z)"
)

_FILES_SHOWN = 4


class _Layout(NamedTuple):
    in_words: str
    write: Callable[[Stream, Path], None]
    types: tuple[str, ...] = ("bf16", "f16", "f32")


LAYOUTS = {
    "huggingface": _Layout("a Hugging Face folder", huggingface.write),
    "gguf": _Layout("a GGUF file", locate_cpp.write, locate_cpp.TYPES),
    "orbax": _Layout("an Orbax checkpoint", orbax.write),
    "peft": _Layout("a PEFT adapter", peft.write),
}


def convert(
    checkpoint: Checkpoint,
    target: str | os.PathLike[str],
    tensor_type: str | None = None,
    *,
    layout: str | None = None,
    threads: int = 0,
    progress: bool = False,
) -> None:
    """Write `checkpoint`, with its adapters merged, to a `target` that does not exist yet.

    `layout` is huggingface, gguf or orbax; by default the suffix .gguf or .orbax decides.
    The layout peft merges nothing, and writes only what was trained.
    `tensor_type` defaults to q8_0 for GGUF, and else to the source's float type or bf16.
    """
    target = Path(target)
    layout = check_target(target, layout, tensor_type)
    if checkpoint.edits:
        from la_jax.runtime.edited import check_edits  # imports JAX

        try:
            check_edits("The source", checkpoint)
        except EditError as error:
            raise EditError(f"{error} Its method save then converts it.") from error
    write_checkpoint(checkpoint, target, layout, tensor_type, threads=threads, progress=progress)


def write_checkpoint(
    checkpoint: Checkpoint,
    target: Path,
    layout: str,
    tensor_type: str | None,
    *,
    is_exact: bool = False,
    threads: int = 0,
    progress: bool = False,
) -> None:
    """To a checked target. With `is_exact`, the types are those that round nothing."""
    _check_settings(checkpoint.config)
    if layout == "peft":
        checkpoint = peft.trained_part(checkpoint)
    if is_exact:
        formats = _exact_formats(checkpoint, layout)
    else:
        formats = _choose_formats(checkpoint, layout, tensor_type)
    if layout != "peft":
        formats |= dict.fromkeys(checkpoint.own_paths(), Format.F32)
    quiet = 0.1 if sys.stderr.isatty() else 30  # seconds; a log file gets few updates
    pace: dict[str, Any] = {"delay": 0.5, "mininterval": quiet, "maxinterval": 60}
    bar = tqdm(unit="B", unit_scale=True, disable=not progress, **pace)
    busy = f"Another command is writing {target}: wait, or choose another name."
    with locked(target, busy), bar, ThreadPoolExecutor(threads or cores()) as pool:
        stream = Stream(checkpoint, formats, target, pool, bar.update)
        bar.total = size = sum(map(stream.size, formats))
        if size > (free := shutil.disk_usage(target.resolve().parent).free):
            raise OutputError(
                f"{target} needs {in_bytes(size)} and its disk has {in_bytes(free)} free: "
                "make room, or choose another place or a smaller type."
            )
        clear_leftovers(target.resolve().parent, [target.resolve().name])
        with atomic(target, _move_unless_taken) as draft:
            LAYOUTS[layout].write(stream, draft)
    log.info("Wrote %s, %s with %s of weights.", target, LAYOUTS[layout].in_words, in_bytes(size))


def check_target(target: Path, layout: str | None, tensor_type: str | None) -> str:
    """Give the layout, or fail before any work is done. Nothing is ever overwritten."""
    suffix = target.suffix.lower()
    if not (layout or os.path.lexists(target)) and _OTHER_SUFFIXES.fullmatch(suffix):
        raise OptionError(
            f"convert writes no {suffix} file: end the name in .gguf or .orbax, or leave out the "
            "suffix for a Hugging Face folder."
        )
    layout = layout or {".gguf": "gguf", ".orbax": "orbax"}.get(suffix, "huggingface")
    check_choice("layout", layout, tuple(LAYOUTS))
    if tensor_type not in (None, *LAYOUTS[layout].types):
        hint = ", or a target that ends in .gguf" if tensor_type in LAYOUTS["gguf"].types else ""
        raise OptionError(
            f"The {layout} layout has no type {tensor_type!r}: "
            f"use one of {', '.join(LAYOUTS[layout].types)}{hint}."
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


def _choose_formats(checkpoint: Checkpoint, layout: str, name: str | None) -> dict[str, Format]:
    stored = {tensor.format for tensor in checkpoint.tensors.values()}
    if layout == "gguf":
        formats = locate_cpp.formats(checkpoint, Format[(name or "q8_0").upper()])
    else:
        default = next(iter(stored)) if len(stored) == 1 else None
        name = name or (default.name if default in FLOAT_TYPES else "bf16")
        formats = dict.fromkeys(checkpoint.tensors, Format[name.upper()])
    if any(
        tensor.format not in (*FLOAT_TYPES, formats[path])
        for path, tensor in checkpoint.tensors.items()
    ):
        log.warning("The source is quantized, so the result keeps its rounding errors.")
    return formats


def _exact_formats(checkpoint: Checkpoint, layout: str) -> dict[str, Format]:
    tensors = checkpoint.tensors
    formats = {p: Format.F32 if p in checkpoint.adapters else t.format for p, t in tensors.items()}
    if layout == "gguf":  # which alone can mix types, and leave out a tied head
        if checkpoint.is_tied():
            del formats[HEAD]
        kept = (
            p for p, kind in formats.items() if kind.gguf_id >= 0 and len(tensors[p].shape) == 2
        )
        return dict.fromkeys(formats, Format.F32) | {path: formats[path] for path in kept}
    first, *others = set(formats.values())
    return dict.fromkeys(formats, first if first in FLOAT_TYPES and not others else Format.F32)


def _check_settings(config: Config) -> None:
    if config.vision.norm_eps != VisionConfig.norm_eps or not config.language.qkv_bias:
        raise CheckpointError(
            "No layout holds a vision norm_eps or a qkv_bias of your own: set it in a subclass."
        )


def _move_unless_taken(draft: Path, target: Path) -> None:
    """Converting takes minutes, in which something else may have appeared under the name."""
    is_empty_folder = draft.is_dir() and target.is_dir() and not any(target.iterdir())
    if os.path.lexists(target) and not is_empty_folder:
        other = draft.rename(free_name(target, ".new"))
        raise OutputError(f"{target} appeared while converting: the result is {other} instead.")
    draft.replace(target)


def describe(checkpoint: Checkpoint) -> str:
    """Its layout, sizes, tensor types and the memory that it needs. No weight is read."""
    vision, language = checkpoint.config.vision, checkpoint.config.language
    tensors = dict(checkpoint.tensors)
    if tensors[HEAD] is tensors[EMBEDDING]:
        del tensors[HEAD]
    adapters = [matrix for pair in checkpoint.adapters.values() for matrix in pair]
    weights = sum(tensor.data.size for tensor in tensors.values())
    weights += sum(matrix.nbytes for matrix in adapters)
    cache_per_token = 2 * language.layers * language.kv_heads * language.head_size * 4
    facts = {
        "layout": checkpoint.layout,
        "files": _files(checkpoint),
        "vision": f"{vision.layers} layers, width {vision.width}, {vision.heads} heads, "
        f"up to {vision.max_patches:,} patches of {vision.patch_size}x{vision.patch_size} pixels",
        "language": f"{language.layers} layers, width {language.width}, {language.heads} heads "
        f"({language.kv_heads} for keys and values), context {language.max_positions:,}",
        "vocabulary": f"{language.vocab_size:,} tokens, {len(checkpoint.tokenizer.added):,} added",
        "weights": f"{_weights(list(tensors.values())):,} in {len(tensors)} tensors",
        "adapters": adapters
        and f"{sum(m.size for m in adapters):,} LoRA weights on {len(adapters) // 2} tensors",
        "memory": f"{in_bytes(weights)} of weights as stored, {in_bytes(1000 * cache_per_token)} "
        "of float32 cache per 1,000 tokens, and working space",
    }
    lines = [f"{name:<12}{fact}" for name, fact in facts.items() if fact]
    return "\n".join([*lines, "", *_type_table(tensors)])


def _files(checkpoint: Checkpoint) -> str:
    sizes = {path: path.stat().st_size for path in checkpoint.files}
    names = [path.name for path in sorted(sizes, key=sizes.__getitem__, reverse=True)]
    if len(names) > _FILES_SHOWN:
        names = [f"{len(names)} files under {os.path.commonpath([p.absolute() for p in sizes])}"]
    return f"{in_bytes(sum(sizes.values()))} in {', '.join(names)}"


def _type_table(tensors: dict[str, Tensor]) -> list[str]:
    groups = defaultdict(list)
    for path, tensor in tensors.items():
        groups[path.split("/")[0], tensor.format.name].append(tensor)
    row = "{:<12}{:<6}{:>8}{:>16}{:>11}".format
    return [row("part", "type", "tensors", "weights", "size")] + [
        row(*key, len(group), f"{_weights(group):,}", in_bytes(sum(t.data.size for t in group)))
        for key, group in groups.items()
    ]


def _weights(tensors: list[Tensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)
