"""Noticing changes to the model's code in a running process.

A traced program keeps the code that it was traced from. So whatever keeps a trace asks here, before
using it, whether that code has been patched or is being intercepted.
"""

import argparse
import inspect
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from functools import cached_property, partial
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
from flax.linen import module as linen

_CONTAINERS = (dict, list, set)
# Those that the model is written in, which are known by name, wherever they are installed.
_LIBRARIES = {"jax", "jaxlib", "jaxtyping", "flax", "optax", "einops", "numpy", "ml_dtypes"}


class _Namespace(NamedTuple):
    """A module or a class, and what it held when it was imported."""

    owner: ModuleType | type
    values: Mapping[str, Any]
    contents: Mapping[str, Any]  # copies of the values that can change in place


_watched: dict[str, _Namespace] = {}

# A hook or an interceptor that records changes its own state. Only while its caller waits is a
# change surely its own.
caller_waits = ContextVar("caller_waits", default=True)


def watch(package: str, *libraries: ModuleType) -> None:
    """Take the present content of a package's modules and classes as the unpatched one."""
    own = [module for name, module in [*sys.modules.items()] if name.startswith(f"{package}.")]
    for module in *own, *libraries:
        members = vars(module).values()
        classes = [c for c in members if isinstance(c, type) and c.__module__ == module.__name__]
        owners: list[ModuleType | type] = [module, *classes]
        for owner in owners:
            values = {name: v for name, v in vars(owner).items() if _is_content(name, v)}
            values |= {"__spec__": module.__spec__} if owner is module else {}
            contents = {name: v.copy() for name, v in values.items() if type(v) in _CONTAINERS}
            _watched.setdefault(repr(owner), _Namespace(owner, values, contents))


def patches() -> list[Any]:
    """The values that have replaced any of those that are watched, each after its name."""
    return [each for pair in _patches().items() for each in pair]


def patched_names() -> list[str]:
    return list(_patches())


def _patches() -> dict[str, Any]:
    found = {}
    for owner, values, contents in _watched.values():
        now = vars(owner)
        names = [name for name, value in values.items() if now.get(name) is not value]
        names += [name for name, content in contents.items() if values[name] != content]
        names += [n for n in sorted(now.keys() - values.keys()) if _is_content(n, now[n])]
        for name in names:
            module = f"{owner.__module__}." if isinstance(owner, type) else ""
            found[f"{module}{owner.__name__}.{name}"] = now.get(name)
    return found


def library_functions() -> list[tuple[str, str]] | None:
    """What each watched name of a library meant at first. None if one was patched even then."""
    found = [
        (name, str(getattr(value, "__module__", "")), str(getattr(value, "__name__", "")))
        for owner, values, _ in _watched.values()
        if isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] in _LIBRARIES
        for name, value in values.items()
        if callable(value)
    ]
    if any(_is_users(module) or module == "unittest.mock" for _, module, _ in found):
        return None
    return [(name, own_name) for name, _, own_name in found]


def missed_by_patches() -> list[tuple[str, str]]:
    """Each name that was patched where it is defined, and a module that keeps the original."""
    modules = [each for each in _watched.values() if isinstance(each.owner, ModuleType)]
    return [
        (f"{home.__name__}.{name}", other.__name__)
        for home, values, _ in modules
        for name, original in values.items()
        if vars(home).get(name) is not original
        and getattr(original, "__module__", "") == home.__name__
        for other, _, _ in modules
        if vars(other).get(name) is original
    ]


def unpatched(owner: ModuleType | type, name: str) -> Any:
    return _watched[repr(owner)].values[name]


def reloaded_modules() -> list[str]:
    return [
        owner.__name__
        for owner, values, _ in _watched.values()
        if isinstance(owner, ModuleType) and owner.__spec__ is not values["__spec__"]
    ]


def is_intercepted() -> bool:
    """Whether this thread is inside `flax.linen.intercept_methods`. Flax has no public way."""
    return len(linen._global_interceptor_stack) > 0


def reachable(*roots: Any) -> list[Any]:
    """`roots` and what they can read: their code, closures, globals, methods and attributes.

    It does not look into installed libraries, or instances of la_jax's own classes.
    """
    found, visited, waiting = [], set(), list(roots)[::-1]
    while waiting:
        found.append(value := waiting.pop())
        if id(value) not in visited:
            visited.add(id(value))
            waiting += list(_read_by(value, any(value is root for root in roots)))[::-1]
    return found


def are_same(these: list[Any], those: list[Any]) -> bool:
    """Compare two results of `reachable`."""
    return len(these) == len(those) and all(
        a is b or (type(a) is type(b) and isinstance(a, int | float | str | bytes) and a == b)
        for a, b in zip(these, those, strict=True)
    )


def functions_in(values: list[Any]) -> list[FunctionType]:
    """Those among a result of `reachable` that it has looked into."""
    opened = {id(value) for value in values if isinstance(value, CodeType)}
    return [f for f in values if isinstance(f, FunctionType) and id(f.__code__) in opened]


def _names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that some code mentions, its inner functions included."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _read_by(value: Any, is_root: bool) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        if is_root or not _is_library(value.__globals__.get("__name__")):
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__, vars(value))
            names = list(_names_in(value.__code__))
            cells = (cell.cell_contents for cell in value.__closure__ or () if _is_set(cell))
            yield from _through_modules([*cells, *map(value.__globals__.get, names)], names, set())
        yield getattr(value, "__wrapped__", None)
    elif isinstance(value, type):
        if is_root or not _is_library(value.__module__):
            yield from value.__bases__
            yield from (v for name, v in vars(value).items() if _is_content(name, v))
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, cached_property):
        yield value.func
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, dict):
        yield from (*value.keys(), *value.values())
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from value
    elif isinstance(value, np.ndarray):
        yield hash(value.tobytes())
    elif callable(value):  # such as a jitted function
        yield inspect.getattr_static(value, "__wrapped__", None)
    is_namespace = isinstance(value, SimpleNamespace | argparse.Namespace)
    if not isinstance(value, type) and (is_namespace or _is_users(type(value).__module__)):
        yield from (type(value), getattr(value, "__dict__", None))
        members = (member for base in type(value).__mro__ for member in vars(base).values())
        slots = (member for member in members if isinstance(member, MemberDescriptorType))
        yield from (getattr(value, slot.__name__, None) for slot in slots)


def _through_modules(values: list[Any], names: list[str], opened: set[int]) -> Iterator[Any]:
    """The values, and those of these names in any of the user's modules among them."""
    for value in values:
        yield value
        if isinstance(value, ModuleType) and _is_users(value.__name__) and id(value) not in opened:
            opened.add(id(value))
            yield from _through_modules(list(map(vars(value).get, names)), names, opened)


def _is_content(name: str, value: Any) -> bool:
    """Python keeps its own notes under double underscores, and submodules come as imported."""
    return callable(value) or not (name.startswith("__") or isinstance(value, ModuleType))


def _is_set(cell: Any) -> bool:
    return cell != type(cell)()


def _is_users(module: str) -> bool:
    return not (_is_library(module) or module.partition(".")[0] == "la_jax")


def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    if package in _LIBRARIES or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    return is_installed and package not in ("la_jax", "__main__")
