"""Our Orbax layout: the parameter tree in params/, beside the Hugging Face layout's small files."""

import logging
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path, PureWindowsPath
from types import ModuleType
from typing import Any

import numpy as np

from la_jax.checkpoints import huggingface
from la_jax.checkpoints.checkpoint import Checkpoint, Edits, match_tensors
from la_jax.checkpoints.containers import Fields, damaged, quoted
from la_jax.checkpoints.names import tensor_table
from la_jax.errors import CheckpointError, install_extra
from la_jax.formats import FLOAT_TYPES, Tensor

MARKER, PARAMS = "la_jax.json", "params"
HAS_OWN = "has_own_parameters"
FORMAT, VERSION = "la_jax.orbax", 1

Taker = Callable[[np.ndarray], Any]

_WRITTEN_AT_ONCE = 2**26  # bytes, beside one large array
_FORMATS = {np.dtype(dtype): kind for kind, dtype in FLOAT_TYPES.items()}


@contextmanager
def quiet_orbax() -> Iterator[ModuleType]:
    """`orbax.checkpoint`, kept from configuring the root logger, as it does if nobody has."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        try:
            module = import_module("orbax.checkpoint")
        except ImportError as error:
            raise CheckpointError(
                f"Orbax checkpoints need the orbax-checkpoint package: {install_extra('train')}."
            ) from error
        _silence_late_writes()
        yield module
    finally:
        logging.root.removeHandler(placeholder)


@cache
def _silence_late_writes() -> None:
    """After one write has failed, each of the others reports to an event loop that has closed."""
    earlier = sys.unraisablehook

    def hook(report: Any) -> None:
        if (report.exc_type, str(report.exc_value)) != (RuntimeError, "Event loop is closed"):
            earlier(report)

    sys.unraisablehook = hook


def read_marker(path: Path, kind: str, newest: int) -> Fields:
    """The file that marks a folder as one of ours, if this la_jax knows its version."""
    marker = Fields.from_json(path)
    marker.expect("format", kind)
    if (version := marker.count("version")) > newest:
        raise CheckpointError(
            f"{path.parent} has format version {version}, and this la_jax reads up to {newest}: "
            "upgrade la_jax."
        )
    return marker


def read(folder: Path) -> Checkpoint:
    """Unlike the other layouts, this one is compressed, so it is read into memory."""
    marker = read_marker(folder / MARKER, FORMAT, VERSION)
    config, tokenizer = huggingface.read_description(folder)
    weights = sum(math.prod(entry.shape) for entry in tensor_table(config))
    weights *= 2 if marker.get(HAS_OWN) else 1
    stored = {}
    for path, array in restore(folder / PARAMS, weights).items():
        if not isinstance(array, np.ndarray) or array.dtype not in _FORMATS:
            raise damaged(folder, f"holds {quoted(path)} as something other than floats")
        stored[path] = Tensor(_FORMATS[array.dtype], array.shape, array.ravel().view(np.uint8))
    tensors = match_tensors(folder, config, stored, layout=None)
    files = tuple(sorted(path for path in folder.rglob("*") if path.is_file()))
    edits = Edits.among(Fields.from_json(folder / huggingface.CONFIG))
    return Checkpoint(config, tensors, tokenizer, "Orbax", files, edits=edits)


def restore(folder: Path, most_weights: int, take: Taker = np.asarray) -> dict[str, Any]:
    """The saved tree's arrays, by path. Each goes to `take` before the next is read."""
    from flax.traverse_util import flatten_dict  # imports JAX, which other layouts do without

    try:
        with quiet_orbax() as ocp, closing(_reader(ocp, take)) as handler:
            place = import_module("etils.epath").Path(folder.resolve())
            claimed = sum(map(_room, flatten_dict(handler.metadata(place).tree).values()))
            if claimed > most_weights:
                raise ValueError("it claims more weights than config.json describes")
            return flatten_dict(handler.restore(place, args=ocp.args.PyTreeRestore()), sep="/")
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:  # Orbax and TensorStore raise a dozen built-in kinds
        raise damaged(folder, f"cannot be restored ({quoted(str(error))})") from error


def writer(ocp: Any, kind: type) -> Any:
    """For leaves of a `kind` that NumPy can convert. Orbax's own handler copies them all first."""

    class FewAtATime(ocp.type_handlers.NumpyHandler):
        async def serialize(
            self, values: Sequence[Any], infos: Sequence[Any], args: Sequence[Any]
        ) -> list[Any]:
            ends = np.cumsum([value.nbytes for value in values]) // _WRITTEN_AT_ONCE
            cuts = np.flatnonzero(np.diff(ends, prepend=-1)).tolist()
            for few in map(slice, cuts, [*cuts[1:], None]):
                arrays = [np.asarray(value) for value in values[few]]
                for commit in await super().serialize(arrays, infos[few], args[few]):
                    commit.result()
                del arrays
            return []

        def memory_size(self, values: Sequence[Any]) -> list[tuple[int, int]]:
            return [(value.nbytes,) * 2 for value in values]

    registry = ocp.type_handlers.create_type_handler_registry((kind, FewAtATime()))
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry)


def _room(array: Any) -> int:
    """What reading an array takes, in float32 weights. TensorStore reads whole chunks."""
    chunk = (array.storage and array.storage.chunk_shape) or ()
    return max(map(math.prod, (array.shape, chunk))) * -(-np.dtype(array.dtype).itemsize // 4)


def _reader(ocp: Any, take: Taker) -> Any:
    """Reads one array at a time: else one failure makes every pending read print a traceback.

    A bare handler, since a `Checkpointer` would wait for all processes of a `jax.distributed` run.
    """

    class OneByOne(ocp.type_handlers.NumpyHandler):
        async def metadata(self, infos: Sequence[Any]) -> list[Any]:
            for name in (PureWindowsPath(info.name) for info in infos):  # which splits at / too
                if name.anchor or ".." in name.parts:  # Orbax joins it to the folder as it is
                    raise ValueError("an array's name leads out of the folder")
            read_one = super().metadata
            return [(await read_one([info]))[0] for info in infos]

        async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[Any]:
            read_one = super().deserialize
            return [take((await read_one([info]))[0]) for info in infos]

    class SavedFromJax(OneByOne):
        _array_metadata_store = None  # or newer releases warn on every read

        def typestr(self) -> str:
            return "jax.Array"

    handlers = (np.ndarray, OneByOne()), (import_module("jax").Array, SavedFromJax())
    registry = ocp.type_handlers.create_type_handler_registry(*handlers)
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
