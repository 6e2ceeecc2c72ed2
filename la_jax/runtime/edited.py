"""What an edit has changed: the record that weights keep of it, and whether it may see padding."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import flax
import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from la_jax import __version__, edits, source
from la_jax.checkpoints.checkpoint import Checkpoint, Edits
from la_jax.errors import EditError
from la_jax.model.composite import LocateAnything
from la_jax.ops.weights import Params
from la_jax.runtime import programs
from la_jax.runtime.definition import Definition, Interceptor

# With other versions, the same code gives another program.
TRACED_WITH = f"la_jax {__version__}, jax {jax.__version__}, flax {flax.__version__}"

_NOT_IN_TOWER = ("la_jax.decoding.", "la_jax.model.qwen2.", "model/qwen2.py", "model/dropping.py")


def edits_of(definition: Definition, checkpoint: Checkpoint) -> Edits | None:
    """For these weights to keep."""
    model_class, interceptors = type(definition.model), definition.interceptors
    if not (names := _names(model_class, interceptors)):
        return None
    return Edits(names, _program_digest(checkpoint, model_class, interceptors), TRACED_WITH)


def check_edits(
    name: str | os.PathLike[str],
    checkpoint: Checkpoint,
    model_class: type[LocateAnything] = LocateAnything,
    interceptors: Sequence[Interceptor] = (),
) -> None:
    """Refuse weights without the edits that they were made with. Further ones are an experiment."""
    if not (isinstance(model_class, type) and issubclass(model_class, LocateAnything)):
        raise EditError(f"model_class is {model_class!r}: give a subclass of LocateAnything.")
    if not (recorded := checkpoint.edits):
        return
    present = _names(model_class, interceptors)
    if present and set(present) > set(recorded.names):
        return
    is_comparable = bool(present) and recorded.traced_with == TRACED_WITH
    if is_comparable and recorded.program == _program_digest(checkpoint, model_class, interceptors):
        return  # under whatever names
    if lacking := [each for each in recorded.names if each not in present]:
        raise EditError(
            f"{name} was made with edited code: open it in Python by Locator.load, with "
            f"{' and '.join(lacking)} (or with ignore_edits=True)."
        )
    if is_comparable:
        raise EditError(
            f"{name} was made with {' and '.join(recorded.names)}, which computed something else "
            "then: restore that code and its values, or pass ignore_edits=True."
        )


def changes_model(definition: Definition) -> bool:
    """As opposed to how an answer is decoded."""
    return bool(_names(type(definition.model), definition.interceptors))


def changes_tower(definition: Definition, params: Params) -> bool:
    """Such an edit was not written for padded patches, so it is given none."""
    changed = [*edits.patched_names(), *source.edited_model_files()]
    if any(not name.startswith(_NOT_IN_TOWER) for name in changed):
        return True
    model = definition.model
    if type(model) is LocateAnything and not definition.interceptors:
        return False
    side, pixels = model.config.vision.merge_size, 3 * model.config.vision.patch_size**2
    inputs = np.zeros((2 * side**2, pixels), np.float32), np.array([side, 2 * side], np.int32)
    ours, plain = (
        digest_of(each.jitted(programs.encode_image), params, *inputs)
        for each in (definition.unhooked, Definition(LocateAnything(model.config), ()))
    )
    return ours != plain or type(model).embed is not LocateAnything.embed


def digest_of(jitted: Any, *arguments: Any) -> str:
    """Of the function as XLA would get it, which holds every value that it reads, and no name."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
    whole = jax.jit(jitted, keep_unused=True)  # or the text would not tell which are read
    text = whole.trace(*shapes).lower(lowering_platforms=("cpu",)).as_text()
    return hashlib.sha256(text.partition("\n")[2].encode()).hexdigest()[:16]


def _names(
    model_class: type[LocateAnything], interceptors: Sequence[Interceptor]
) -> tuple[str, ...]:
    """Each as what a user must pass or do. How an answer is decoded is nothing to the weights."""
    classes = [each for each in model_class.__mro__ if each not in LocateAnything.__mro__]
    own = [each for each in classes if each.__module__.partition(".")[0] != "la_jax"]
    patched = (name for name in edits.patched_names() if not name.startswith("la_jax.decoding."))
    return (
        *(f"model_class={each.__name__}" for each in own),
        *(f"interceptors=[{getattr(f, '__name__', type(f).__name__)}]" for f in interceptors),
        *(f"its patch of {name}" for name in patched),
        *(f"its edit of la_jax/{file}" for file in source.edited_model_files()),
    )


def _program_digest(
    checkpoint: Checkpoint, model_class: type[LocateAnything], interceptors: Sequence[Interceptor]
) -> str:
    """The same in any layout, type, precision and device."""
    config = checkpoint.config.with_backend("reference")
    stored = {"norm_eps": float(np.float32(config.language.norm_eps))}  # as GGUF has it
    config = replace(config, language=replace(config.language, **stored))  # type: ignore[arg-type]
    shapes = {p: jax.ShapeDtypeStruct(t.shape, np.float32) for p, t in checkpoint.tensors.items()}
    jitted = Definition(model_class(config), interceptors).jitted(programs.both_towers)
    return digest_of(jitted, unflatten_dict(shapes, sep="/"))
