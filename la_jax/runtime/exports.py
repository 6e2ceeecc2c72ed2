"""Traced programs, kept on disk, so that a later process need not run the model's Python."""

import contextlib
import hashlib
import re
from collections.abc import Callable
from typing import Any

import einops
import flax
import jax
import jaxlib
import numpy as np

from la_jax import edits, source
from la_jax.errors import LaJaxError
from la_jax.files import atomic
from la_jax.ops import native
from la_jax.runtime import settings

_CHANGE_NO_TRACE = re.compile("log|explain|cache|traceback|dump")  # among JAX's settings


def call_exported(
    function: Callable[..., Any], arguments: Any, platform: str, details: object
) -> list[jax.Array]:
    """The leaves of `function(*arguments)`, under a trace. `details` is all that it closes over."""
    leaves, tree = jax.tree.flatten(arguments)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*jax.tree.unflatten(tree, leaves))))
    types = list(map(jax.typeof, leaves))
    is_on_mesh = any(not each.sharding.mesh.empty for each in types)
    if is_on_mesh or not (key := _key(platform, details, tree, types)):
        return flat(*leaves)
    path = settings.programs_folder() / f"{key}.export"
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            return jax.export.deserialize(bytearray(content[32:])).call(*leaves)
    if not source.is_self_contained():
        return flat(*leaves)
    ours = list(map(jax.export.DisabledSafetyCheck.custom_call, native.TARGETS))
    try:
        exported = jax.export.export(flat, platforms=[platform], disabled_checks=ours)(*types)
    except (NotImplementedError, ValueError):  # it calls back into this process
        return flat(*leaves)
    content = bytes(exported.serialize())
    with contextlib.suppress(LaJaxError), atomic(path) as draft:  # a full disk only costs a trace
        draft.write_bytes(hashlib.sha256(content).digest() + content)
    # Also now, so that the next process finds what XLA compiles from it.
    return exported.call(*leaves)


def _key(*particulars: object) -> str | None:
    code = source.bytes_digest(), edits.library_functions()
    if None in code or not settings.keeps_programs() or jax.config.values["jax_disable_jit"]:
        return None
    values = sorted(
        item for item in jax.config.values.items() if not _CHANGE_NO_TRACE.search(item[0])
    )
    versions = [library.__version__ for library in (jax, jaxlib, flax, einops, np)]
    everything = code, values, versions, particulars
    return hashlib.sha256(repr(everything).encode()).hexdigest()
