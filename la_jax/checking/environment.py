"""The software, the machine and the model, in words."""

import os
import platform
from importlib import metadata
from pathlib import Path

import jax

from la_jax import __version__, edits
from la_jax.config import Config, precision_of
from la_jax.files import in_bytes
from la_jax.formats import Format
from la_jax.locator import Locator
from la_jax.ops.weights import Packed
from la_jax.runtime.settings import cores

_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "tokenizers", "huggingface_hub")
_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin", "nvidia-cudnn-cu12", "libtpu")
# Only these, because other variables may hold secrets.
_VARIABLES = (
    *("LA_JAX_KERNELS", "JAX_PLATFORMS", "XLA_FLAGS"),
    *("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_PREALLOCATE"),
)


def describe_system() -> dict[str, str]:
    """It starts no device, so it can be told even where that fails."""
    edited = ", with edited model code" if edits.is_edited() else ""
    variables = " ".join(f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ)
    return {
        "la-jax": f"{__version__}{edited}, on Python {platform.python_version()}",
        "with": ", ".join(filter(None, map(_version, (*_LIBRARIES, *_PLUGINS)))),
        "system": f"{platform.system()} {platform.machine()}, {_processor()}, {cores()} threads",
        **({"set": variables} if variables else {}),
    }


def describe_model(name: str, locator: Locator) -> dict[str, str]:
    config = locator.config
    size = sum(file.stat().st_size for file in locator.files if file.is_file())
    formats = {kind.name.lower() for kind in weight_formats(locator)} or {"unpacked"}
    language, vision = (precision_of(part.backend) for part in (config.language, config.vision))
    precision = language if vision == language else f"{language}, vision {vision}"
    return {
        "model": f"{Path(name).resolve().name if Path(name).exists() else name}, {in_bytes(size)}, "
        f"{_layers(config)}, weights {' and '.join(sorted(formats))}",
        "runs as": f"{precision}: {locator.backend}{_memory(device_of(locator))}",
    }


def weight_formats(locator: Locator) -> set[Format]:
    """Of the matrices that are still packed as their file has them."""
    leaves = jax.tree.leaves(locator.params, is_leaf=lambda leaf: isinstance(leaf, Packed))
    return {leaf.format for leaf in leaves if isinstance(leaf, Packed)}


def device_of(locator: Locator) -> jax.Device:
    return jax.tree.leaves(locator.params)[0].device


def _layers(config: Config) -> str:
    return f"{config.vision.layers} + {config.language.layers} layers"


def _memory(device: jax.Device) -> str:
    stats = device.memory_stats() or {}
    if not {"bytes_in_use", "bytes_limit"} <= stats.keys():
        return ""
    return f", {in_bytes(stats['bytes_in_use'])} of {in_bytes(stats['bytes_limit'])} in use"


def _version(package: str) -> str | None:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return None


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text("utf-8").splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or "unknown processor")
