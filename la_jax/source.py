"""The package's own source as it was imported, and digests of it that no comment changes."""

import ast
import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from la_jax import __version__

_PACKAGE = Path(__file__).parent
_TRACED = ("model/**/*.py", "decoding/**/*.py", "ops/**/*.py", "runtime/programs.py")
_DECIDE_ANSWERS = (
    *_TRACED,
    *("processing/**/*.py", "runtime/**/*.py", "locator.py", "loading.py", "result.py"),
    *("config.py", "formats.py", "modes.py", "prompts.py"),
)

# Of the traced files, these load or choose a back end, and hold none of the model's arithmetic.
_BACK_ENDS = {"native.py", "compiler.py", "cudnn.py", "devices.py", "trial.py", "pins.py"}
_PURE_MODULES = (
    *("jax", "jaxtyping", "flax", "einops", "numpy", "math", "typing", "enum", "dataclasses"),
    *("collections", "contextlib", "contextvars", "functools", "itertools", "operator"),
    *(f"la_jax.{name}" for name in ("model", "decoding", "ops", "processing", "runtime")),
    *(f"la_jax.{name}" for name in ("config", "edits", "errors", "formats", "modes", "prompts")),
    "la_jax.source",
)
_IMPURE_NAMES = {"__import__", "eval", "exec", "open", "input", "print", "breakpoint"}
_IMPURE_NAMES |= {"load", "loadtxt", "genfromtxt", "fromfile", "memmap", "np.random"}


# The model's files as they are shipped. Weights record any that differ; a test gives new digests.
SHIPPED = {
    "model/composite.py": "937c26804546df06",
    "model/dropping.py": "6e2b2114104df23a",
    "model/layers.py": "a50ab2d8ebda8e59",
    "model/moonvit.py": "2ab5924e629cfcbd",
    "model/projector.py": "e6c85c975c131fce",
    "model/qwen2.py": "7aad0a72e44aaac9",
    "ops/reference.py": "1801c426a578c3e1",
}


def _read() -> dict[Path, bytes]:
    paths = sorted({path for pattern in _DECIDE_ANSWERS for path in _PACKAGE.glob(pattern)})
    return {path: path.read_bytes() for path in paths if ".ipynb_checkpoints" not in path.parts}


_AS_IMPORTED = _read()


@cache
def code_stamp() -> str:
    """What a stored run remembers: the version, and a digest of the code that decides answers."""
    return f"{__version__} {_syntax_digest(map(_tree, _AS_IMPORTED))}"


def was_edited_since(stored: object) -> bool:
    """Other code under the same version is an edit. Under another version, it is an upgrade."""
    return str(stored).startswith(f"{__version__} ") and stored != code_stamp()


@cache
def edited_model_files() -> dict[str, str]:
    """With their digests."""
    found = {name: _syntax_digest([_tree(_PACKAGE / name)]) for name in SHIPPED}
    return {name: digest for name, digest in found.items() if digest != SHIPPED[name]}


def functions_digest(functions: Iterable[Any]) -> str:
    """Of their syntax, in any order. A function from anywhere else matches none of ours."""
    codes = {getattr(function, "__code__", None) for function in functions}
    return _syntax_digest(sorted(repr(_syntax(_definition(code) or repr(code))) for code in codes))


def bytes_digest() -> str | None:
    """None once a file has changed on disk, as nobody can tell which version a module has."""
    is_current = _read() == _AS_IMPORTED
    return hashlib.sha256(b"\0".join(_AS_IMPORTED.values())).hexdigest() if is_current else None


@cache
def is_self_contained() -> bool:
    """Whether the source alone decides a trace. An edit may read a file or the environment too."""
    paths = (path for pattern in _TRACED for path in _PACKAGE.glob(pattern))
    checked = (path for path in paths if path in _AS_IMPORTED and path.name not in _BACK_ENDS)
    return all(_is_pure(node) for path in checked for node in ast.walk(_tree(path)))


def _is_pure(node: ast.AST) -> bool:
    match node:
        case ast.Import(names) | ast.ImportFrom(_, names):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            allowed = tuple(f"{module}." for module in _PURE_MODULES)
            return all(f"{prefix}{each.name}.".startswith(allowed) for each in names)
        case ast.Name(name):
            return name not in _IMPURE_NAMES
        case ast.Attribute(ast.Name(owner), name):
            return not {name, f"{owner}.{name}"} & _IMPURE_NAMES
    return True


@cache
def _tree(path: Path) -> ast.Module:
    return ast.parse(_AS_IMPORTED[path])


def _definition(code: Any) -> ast.AST | None:
    """Of a function at the top of one of our files."""
    if code is None or (path := Path(code.co_filename)) not in _AS_IMPORTED:
        return None
    functions = (node for node in _tree(path).body if isinstance(node, ast.FunctionDef))
    return next((node for node in functions if node.name == code.co_qualname), None)


def _syntax_digest(nodes: Iterable[object]) -> str:
    return hashlib.sha256(repr(_syntax(list(nodes))).encode()).hexdigest()[:16]


def _syntax(node: object) -> object:
    """Without docstrings and annotations. Unlike `ast.dump`, it is the same in every Python."""
    if isinstance(node, list):
        return [_syntax(each) for each in node if not _is_docstring(each)]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, _syntax(value)) for name, value in ast.iter_fields(node))
    kept = (pair for pair in fields if pair[0] not in ("annotation", "returns"))
    return type(node).__name__, [pair for pair in kept if pair[1] is not None and pair[1] != []]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
