"""Writing our Orbax layout: a tree of plain arrays that any Orbax user can restore."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from la_jax.checkpoints.orbax import FORMAT, MARKER, PARAMS, VERSION, quiet_orbax
from la_jax.conversion.huggingface_settings import write_description, write_json
from la_jax.conversion.stream import Stream
from la_jax.formats import FLOAT_TYPES


@dataclass(frozen=True)
class _Promise:
    """A leaf of the tree whose values are made only when Orbax is ready to write them."""

    stream: Stream
    path: str

    def array(self) -> NDArray[Any]:
        data = np.concatenate(list(self.stream.pieces(self.path)))
        shape = self.stream.checkpoint.tensors[self.path].shape
        return data.view(FLOAT_TYPES[self.stream.formats[self.path]]).reshape(shape)


def write(stream: Stream, folder: Path) -> None:
    write_description(stream, folder)
    write_json(folder / MARKER, {"format": FORMAT, "version": VERSION})
    with quiet_orbax() as ocp:
        registry = ocp.type_handlers.create_type_handler_registry((_Promise, _one_by_one(ocp)))
        handler = ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
        try:
            with ocp.Checkpointer(handler) as checkpointer:
                checkpointer.save(folder.resolve() / PARAMS, _tree(stream))
        except ValueError as error:  # how TensorStore reports a full disk
            raise OSError(" ".join(str(error).split())[:200]) from error


def _tree(stream: Stream) -> dict[str, Any]:
    from flax.traverse_util import unflatten_dict  # imports JAX, which other layouts do without

    return unflatten_dict({path: _Promise(stream, path) for path in stream.formats}, sep="/")


def _one_by_one(ocp: Any) -> Any:
    """Orbax's own handler copies every array before it writes the first."""

    class OneByOne(ocp.type_handlers.NumpyHandler):
        async def serialize(
            self, values: Sequence[_Promise], infos: Sequence[Any], args: Sequence[Any]
        ) -> list[Any]:
            for value, info, arg in zip(values, infos, args, strict=True):
                for commit in await super().serialize([value.array()], [info], [arg]):
                    commit.result()
            return []

        def memory_size(self, values: Sequence[_Promise]) -> list[tuple[int, int]]:
            return [(value.stream.size(value.path),) * 2 for value in values]

    return OneByOne()
