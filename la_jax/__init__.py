"""LocateAnything-3B in JAX: a picture and a few words in, labelled boxes out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from la_jax import demo, prompts
    from la_jax.config import Config, Options
    from la_jax.decoding.generate import Generation, generate
    from la_jax.errors import LaJaxError
    from la_jax.loading import load
    from la_jax.locator import Locator
    from la_jax.model.composite import LocateAnything
    from la_jax.model.moonvit import MoonViT
    from la_jax.model.projector import Projector
    from la_jax.model.qwen2 import Qwen2
    from la_jax.ops.weights import unpack
    from la_jax.processing.inputs import Inputs, prepare
    from la_jax.processing.patches import to_patches
    from la_jax.result import Result
    from la_jax.runtime.scene import Scene

# Names are imported on first use, so that `--help` never waits for JAX.
_HOMES = {
    "Config": "config",
    "Generation": "decoding.generate",
    "Inputs": "processing.inputs",
    "LaJaxError": "errors",
    "LocateAnything": "model.composite",
    "Locator": "locator",
    "MoonViT": "model.moonvit",
    "Options": "config",
    "Projector": "model.projector",
    "Qwen2": "model.qwen2",
    "Result": "result",
    "Scene": "runtime.scene",
    "generate": "decoding.generate",
    "load": "loading",
    "prepare": "processing.inputs",
    "to_patches": "processing.patches",
    "unpack": "ops.weights",
}

__all__ = [
    "Config",
    "Generation",
    "Inputs",
    "LaJaxError",
    "LocateAnything",
    "Locator",
    "MoonViT",
    "Options",
    "Projector",
    "Qwen2",
    "Result",
    "Scene",
    "demo",
    "generate",
    "load",
    "prepare",
    "prompts",
    "to_patches",
    "unpack",
]


def __getattr__(name: str) -> Any:
    if name in ("demo", "prompts"):
        return import_module(f"la_jax.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'la_jax' has no attribute {name!r}")
    return getattr(import_module(f"la_jax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
