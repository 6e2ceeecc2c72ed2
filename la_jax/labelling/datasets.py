"""The datasets that a job adds to. `data/writer.py` has the rule that they follow."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from la_jax.data.fields import listed
from la_jax.data.formats.coco import CocoWriter
from la_jax.data.formats.label_studio import LabelStudioWriter
from la_jax.data.formats.labelme import LabelMeWriter
from la_jax.data.formats.yolo import YoloWriter
from la_jax.data.writer import NewImage, Outcome, Writer
from la_jax.errors import DatasetError
from la_jax.files import is_stream
from la_jax.labelling.plan import Plan
from la_jax.labelling.questions import Record, labels_of
from la_jax.labelling.store import Store
from la_jax.labelling.upgrade import add_history
from la_jax.processing.frames import frame_name
from la_jax.processing.images import Frame
from la_jax.runs import signals

log = logging.getLogger("la_jax")

WRITERS: dict[str, Callable[[Path, Sequence[str], bool], Writer]] = {
    "coco": CocoWriter,
    "yolo": YoloWriter,
    "labelme": LabelMeWriter,
    "label-studio": LabelStudioWriter,
}


class Datasets:
    _store: Store

    def __init__(self, plan: Plan) -> None:
        """Refuses one that does not fit the job, and writes nothing."""
        self._plan, self._was_saved, classes = plan, False, plan.questions.labels
        self._writers = [WRITERS[k](at, classes, plan.restart) for k, at in plan.datasets.items()]
        for writer in self._writers:
            add_history(writer)
            writer.check_classes()
            writer.model, writer.is_offered = plan.model, self._is_offered
            writer.offers = self._offers
            writer.inputs = [source.path for source in plan.sources]
            if isinstance(writer, CocoWriter):
                writer.find_images(self._input_folder(), plan.images)

    def attach(self, store: Store, settings: str) -> None:
        self._store = store
        for writer in self._writers:
            writer.settings = settings

    def want(self, source: int, number: int, frame: Frame | None) -> bool:
        if not self._writers:
            return False
        image = self._image(source, number, frame)
        return any([writer.wants(image) for writer in self._writers])

    def lack_pixels(self, source: int, number: int) -> bool:
        """A writer reads a whole file for itself, but not a frame or a damaged image."""
        reading = self._plan.reading
        if not (reading.allow_truncated or reading.has_frames(self._plan.sources[source])):
            return False
        image = self._image(source, number, None)
        return any(writer.lacks_file(image) for writer in self._writers)

    def put(self, source: int, record: Record, frame: Frame | None) -> None:
        if not self._writers:
            return
        image = self._image(source, record.get("frame", 0), frame)
        for writer in self._writers:
            if writer.wants(image):
                with signals.postponed():
                    writer.put(image, labels_of(record))
        self.restore_frame(source, record.get("frame", 0), frame)

    def restore_frame(self, source: int, number: int, frame: Frame | None) -> None:
        for writer in self._writers if frame and frame.number is not None else ():
            writer.restore(self._image(source, number, frame))

    def save(self, complete: bool, is_last: bool) -> None:
        is_first, self._was_saved = not self._was_saved, True
        for writer in self._writers:
            can_wait = is_stream(writer.path) or (is_first and writer.history.was_read)
            try:
                if is_last or not can_wait:
                    with signals.postponed():
                        writer.save(complete)
            except DatasetError as error:  # its owner may be in the middle of an edit
                if is_last:
                    raise
                log.warning("%s", error)

    def report(self) -> dict[Path, Counter[Outcome]]:
        for writer in self._writers:
            unfinished = [
                str(path) for (path, _), o in writer.outcomes.items() if o == "unfinished"
            ]
            if unfinished:
                log.warning(
                    "%s leaves out %d images whose answer was cut short or missed a class (%s): "
                    "raise --max-new-tokens, or lower --classes-per-query.",
                    *(writer.path, len(unfinished), listed(unfinished)),
                )
            if names := writer.changed_files:
                log.warning(
                    "%s keeps your labels of %d images whose files have changed (%s): check them.",
                    *(writer.path, len(names), listed(names)),
                )
            if remark := writer.remark():
                log.warning("%s", remark)
        return {writer.path: writer.counts() for writer in self._writers}

    def close(self) -> None:
        for writer in self._writers:
            writer.close()

    def _image(self, source: int, number: int, frame: Frame | None) -> NewImage:
        file = self._plan.sources[source]
        page = frame.number if frame else number if self._plan.reading.has_frames(file) else None
        name, pixels = frame_name(file.name, page), frame.image if frame else None
        digest = self._store.content(source) or NewImage.digest_of(pixels)
        return NewImage(file.path, name, digest, page, pixels)

    def _input_folder(self) -> Path | None:
        sources = self._plan.sources
        if sources.arriving and Path(sources.root).is_relative_to(Path.cwd()):
            return Path.cwd()  # the paths to come are likely to be anywhere below it
        if all(source.is_video for source in sources):
            return None
        return Path(os.path.realpath(sources.root))

    def _offers(self) -> Iterator[NewImage]:
        self._store.take_in()
        return (self._image(source, 0, None) for source in range(len(self._plan.sources)))

    def _is_offered(self, name: str, digest: str) -> bool:
        return any(self._store.content(source) == digest for source in self._by_name.get(name, ()))

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for index, source in enumerate(self._plan.sources):
            found[source.path.name].append(index)
        return found
