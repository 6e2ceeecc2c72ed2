"""The text that people paste into a bug report: their system, their model, and the findings."""

import logging
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import jax

from la_jax import edits, source
from la_jax.config import precision_of
from la_jax.errors import LaJaxError
from la_jax.files import in_bytes
from la_jax.files.paths import without_folders
from la_jax.formats import Format
from la_jax.locator import Locator
from la_jax.ops.weights import Packed
from la_jax.runtime.settings import cores

log = logging.getLogger(__name__)

_LONGEST_ERROR = 400  # characters; XLA's can hold a whole program

_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "tokenizers", "huggingface_hub")
_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin", "nvidia-cudnn-cu12", "libtpu")
# Only these, because other variables may hold secrets.
_VARIABLES = (
    *("LA_JAX_KERNELS", "JAX_PLATFORMS", "XLA_FLAGS"),
    *("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_PREALLOCATE"),
)


class Finding(NamedTuple):
    verdict: Literal["ok", "FAILED", "skipped", "timed"]
    text: str

    @classmethod
    def of(cls, holds: bool, text: str) -> "Finding":
        return cls("ok" if holds else "FAILED", text)


class Part(NamedTuple):
    name: str
    run: Callable[[], Finding]


class Report(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.facts: dict[str, str] = {}
        self.findings: dict[str, Finding] = {}
        self._warnings: list[str] = []

    @property
    def failures(self) -> list[str]:
        return [name for name, finding in self.findings.items() if finding.verdict == "FAILED"]

    def run(self, parts: list[Part]) -> None:
        for number, (name, find) in enumerate(parts, 1):
            log.info("Checking %d of %d: %s", number, len(parts), name)
            with self.attempting(name):
                self.findings[name] = find()

    @contextmanager
    def attempting(self, name: str) -> Iterator[None]:
        """Whatever goes wrong in the block is a finding: a bug is what the report is for."""
        try:
            yield
        except Exception as error:
            kind = "" if isinstance(error, LaJaxError) else f"{type(error).__name__}: "
            text = anonymous(kind + " ".join(str(error).split()))
            if len(text) > _LONGEST_ERROR and kind:
                text = f"{text[:_LONGEST_ERROR]} ..."
            self.findings[name] = Finding("FAILED", text)
            log.error("%s", text)
        except KeyboardInterrupt:
            self.findings[name] = Finding("FAILED", "interrupted")
            raise

    @contextmanager
    def keeping_warnings(self) -> Iterator[None]:
        """They say why a kernel is not in use. Those about answers cut short are expected here."""
        ours, parser = logging.getLogger("la_jax"), logging.getLogger("la_jax.result")
        level = parser.level
        ours.addHandler(self)
        parser.setLevel(logging.ERROR)
        try:
            yield
        finally:
            ours.removeHandler(self)
            parser.setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING and record.getMessage() not in self._warnings:
            self._warnings.append(record.getMessage())

    def __str__(self) -> str:
        facts = [*self.facts.items(), *(("warning", text) for text in self._warnings)]
        width = max(map(len, self.findings), default=0)
        sections = (
            [f"{name:<9}{text}" for name, text in facts],
            [f"{f.verdict:<9}{name:<{width}}  {f.text}" for name, f in self.findings.items()],
            [f"FAILED: {', '.join(self.failures)}." if self.failures else "Nothing failed."],
        )
        return anonymous("\n\n".join("\n".join(lines) for lines in sections if lines))


def anonymous(text: str) -> str:
    """Without access tokens, and without the folders of absolute paths, which name their user."""
    for name in "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN":
        if token := os.environ.get(name, "").strip():
            text = text.replace(token, "***")
    text = re.sub(r"\bhf_[A-Za-z0-9]{20,}", "***", text)
    text = re.sub(r"(?<=://)[^/\s]+@", "***@", text)  # a proxy's password
    text = re.sub(r"(://[^\s?]+\?)\S+", r"\1***", text)  # a signed address
    if len((home := Path(os.path.expanduser("~"))).parts) > 1:  # noqa: PTH111 (it never raises)
        text = re.sub(rf"{re.escape(str(home))}(?![\w-])", "~", text)  # it ends in a user's name
    return without_folders(text)


def describe_system() -> dict[str, str]:
    """It starts no device, so it can be told even where that fails."""
    edited = ", patched" if edits.patches() else ""
    variables = " ".join(f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ)
    return {
        "la-jax": f"{source.code_stamp()}{edited}, on Python {platform.python_version()}",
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
        f"{config.vision.layers} + {config.language.layers} layers, "
        f"weights {' and '.join(sorted(formats))}",
        "runs as": f"{precision}: {locator.backend}{_memory(device_of(locator))}",
    }


def weight_formats(locator: Locator) -> set[Format]:
    """Of the matrices that are still packed as their file has them."""
    leaves = jax.tree.leaves(locator.params, is_leaf=lambda leaf: isinstance(leaf, Packed))
    return {leaf.format for leaf in leaves if isinstance(leaf, Packed)}


def device_of(locator: Locator) -> jax.Device:
    return jax.tree.leaves(locator.params)[0].device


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
