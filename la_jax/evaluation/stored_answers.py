"""Whether the answers that a run has stored are still about the images on disk."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from la_jax.data.dataset import Dataset, Sample
from la_jax.data.fields import listed
from la_jax.data.images import Finder, find_files, parts_of, turned_otherwise
from la_jax.errors import OutputError
from la_jax.evaluation.outcomes import Outcome
from la_jax.files.digests import file_digest

log = logging.getLogger("la_jax.evaluation")


class ImageCheck:
    """Each file is read once, however often its answers are checked."""

    def __init__(self, dataset: Dataset, files: Mapping[str, Path], folder: Path) -> None:
        self._dataset, self._files, self._folder = dataset, files, folder
        self._finder = Finder(dataset.images)
        self._digest = cache(file_digest)
        self._has_warned = False

    def __call__(self, stored: Iterable[tuple[int, Outcome]]) -> list[tuple[int, Outcome]]:
        """Refuse answers about other images, and drop those about an image turned another way.

        An answer that was stored without its image's digest gets today's.
        """
        valid = []
        changed: dict[str, None] = {}
        unchecked: dict[str, None] = {}
        for position, outcome in stored:
            sample = self._dataset.samples[position]
            if outcome.answers and (path := self._files.get(sample.file_name)):
                same_size = outcome.picture_bytes in (0, path.stat().st_size)
                if not same_size or outcome.image_digest not in ("", self._digest(path)):
                    changed[sample.file_name] = None
                elif turned_otherwise(sample, path, outcome.notes):
                    continue
                elif not outcome.image_digest:
                    unchecked[sample.file_name] = None
                    outcome = replace(outcome, image_digest=self._digest(path))
            elif outcome.answers and not outcome.image_digest and self._was_guessed(sample):
                continue
            valid.append((position, outcome))
        if changed:
            raise OutputError(
                f"{self._folder} holds answers about other images ({listed(list(changed))}): "
                "give the same --images, or choose another --output."
            )
        if unchecked and not self._has_warned:
            self._has_warned = True
            log.warning(
                "An earlier release kept only the file size of %d images (%s): "
                "if any was edited since, choose another --output.",
                len(unchecked),
                listed(list(unchecked)),
            )
        return valid

    def _was_guessed(self, sample: Sample) -> bool:
        """For a missing image, the first release took any file that ended its name."""
        if sample.file_name in self._found:  # it is only outside this run's subset
            return False
        names = map(parts_of, (sample.file_name, sample.url_name))
        ends = ("/".join(parts[start:]) for parts in names for start in range(len(parts)))
        return any(map(self._finder.match, ends))

    @cached_property
    def _found(self) -> Mapping[str, Path]:
        return find_files(self._dataset)
