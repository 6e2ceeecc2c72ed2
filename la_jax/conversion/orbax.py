"""Writing our Orbax layout: a tree of plain arrays that any Orbax user can restore."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from la_jax.checkpoints.names import OWN
from la_jax.checkpoints.orbax import FORMAT, HAS_OWN, MARKER, PARAMS, VERSION, quiet_orbax, writer
from la_jax.conversion.huggingface import write_description, write_json
from la_jax.conversion.stream import Stream
from la_jax.formats import FLOAT_TYPES


@dataclass(frozen=True)
class _Promise:
    """A leaf of the tree whose values are made only when Orbax is ready to write them."""

    stream: Stream
    path: str

    @property
    def nbytes(self) -> int:
        return self.stream.size(self.path)

    def __array__(self, dtype: None = None, copy: bool | None = None) -> NDArray[Any]:
        data = np.concatenate(list(self.stream.pieces(self.path)))
        shape = self.stream.checkpoint.tensors[self.path].shape
        return data.view(FLOAT_TYPES[self.stream.formats[self.path]]).reshape(shape)


def write(stream: Stream, folder: Path) -> None:
    from flax.traverse_util import unflatten_dict  # imports JAX, which other layouts do without

    own = stream.checkpoint.own_paths()
    leaves = {OWN * (path in own) + path: _Promise(stream, path) for path in stream.formats}
    tree = unflatten_dict(leaves, sep="/")
    write_description(stream, folder)
    write_json(
        folder / MARKER, {"format": FORMAT, "version": VERSION} | ({HAS_OWN: True} if own else {})
    )
    with quiet_orbax() as ocp:
        try:
            with ocp.Checkpointer(writer(ocp, _Promise)) as checkpointer:
                checkpointer.save(folder.resolve() / PARAMS, tree)
        except ValueError as error:  # how TensorStore reports a full disk
            raise OSError(" ".join(str(error).split())[:200]) from error
