"""A small trained checkpoint and some images for it, so that a first run needs no download."""

import os
from pathlib import Path

NAME = "demo"
# The most that it was trained with. Stored runs know the model by its files, so those cannot say.
CLASSES_PER_QUERY = 3

MODEL = Path(__file__).parent / "model"
SAMPLE = Path(__file__).parent / "sample.png"
SCENES = Path(__file__).parent / "scenes"
ANNOTATIONS = SCENES / "instances.json"


def resolve(path: str | os.PathLike[str], packaged: Path) -> Path:
    """`packaged` if `path` is the word "demo" and nothing of that name exists, else `path`."""
    given = Path(path)
    return packaged if given == Path(NAME) and not given.exists() else given
