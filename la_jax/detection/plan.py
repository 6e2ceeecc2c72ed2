"""What a job reads, asks and writes. All of it is settled before the model loads."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from la_jax.detection.questions import Questions
from la_jax.detection.sources import Reading, Sources
from la_jax.files import is_stream
from la_jax.filters import Filters
from la_jax.processing.video import is_video


@dataclass(frozen=True)
class Plan:
    sources: Sources
    reading: Reading
    questions: Questions
    options: dict[str, Any]  # for `Locator.ask_many`
    batch_size: int | None
    filters: Filters
    model: str  # its name, for files that may be shared
    restart: bool

    output: Path | None
    coco: Path | None
    yolo: Path | None
    attention: Path | None
    annotated: list[Path]  # one for each source, or none
    annotated_folder: Path | None

    @property
    def is_one_image(self) -> bool:
        first, *others = self.sources[:2]
        is_alone = not (others or self.sources.arriving)
        return is_alone and first.is_named and not self.reading.has_frames(first)

    @property
    def resumable(self) -> list[Path]:
        """The outputs that a journal is kept beside."""
        video = itertools.islice(filter(is_video, self.annotated), 1)
        dataset = [self.yolo / "data.yaml"] if self.yolo else []
        paths = filter(None, (self.output, self.coco, *video, *dataset))
        return [path for path in paths if not is_stream(path)]
