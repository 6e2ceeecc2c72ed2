"""An evaluation's folder: its settings and its answers so far, and whether they still hold."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from la_jax import demo
from la_jax.data import fields
from la_jax.data.dataset import Dataset, Id, Sample
from la_jax.data.fields import listed
from la_jax.data.images import Finder, find_files, parts_of, turned_otherwise
from la_jax.data.read import read_dataset
from la_jax.errors import DatasetError, OutputError
from la_jax.evaluation.citation import SETUP, Citation
from la_jax.evaluation.outcomes import VERSION, Outcome, check_version
from la_jax.files import check_writable, clear_leftovers, write_text
from la_jax.files.digests import file_digest
from la_jax.files.paths import found_from, seen_from
from la_jax.filters import Filters
from la_jax.runs.identity import UNRECORDED, Identity, check_same_run
from la_jax.runs.journal import Journal, locked, read_journal
from la_jax.runs.ledger import set_aside
from la_jax.source import code_stamp, was_edited_since

log = logging.getLogger("la_jax.evaluation")


Stored = Iterable[tuple[int, Outcome]]  # each with the position of its sample

_PLACES = {"images", "class_names"}  # among a dataset's options
# An identity leaves these out when they are off. Each is known once the field beside it is.
_OPTIONAL = {
    "max_side": "max_patches",
    "hooks": "model",
    "tile": "protocol",
    "tile_overlap": "protocol",
}


def stamp(identity: Identity) -> str:
    """A digest of the run, stored in every line so that another run's lines are noticed."""
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]


def upgrade(record: dict[str, Any]) -> dict[str, Any]:
    """A run.json of any version with today's fields."""
    citation = record.get("citation")
    setup = dict.fromkeys(SETUP, UNRECORDED) | (citation if isinstance(citation, dict) else {})
    return {"source": "", "code": "", "options": {}, "filters": {}} | record | {"citation": setup}


class EvaluationFolder:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        self.record_file = self.path / "run.json"
        self.predictions_file = self.path / "predictions.jsonl"

    def record(self) -> dict[str, Any]:
        try:
            record = fields.mapping(json.loads(self.record_file.read_bytes()), "it")
            check_version(record, self.record_file)
            record = upgrade(record)
            fields.mapping(record.get("identity"), "identity")
            fields.text(record.get("annotations"), "annotations")
            fields.mapping(record["options"], "options")
            Filters(**record["filters"])
        except (OSError, TypeError, ValueError, RecursionError, fields.Invalid) as error:
            raise DatasetError(
                f"{self.path} has no readable run.json, so it is not a run's folder: name another."
            ) from error
        return record

    def questions(self) -> dict[str, Any]:
        """Which classes the stored answers were asked for, and in what groups, if any."""
        identity = self.record()["identity"] if self._has_answers() else {}
        return {k: v for k, v in identity.items() if k in ("ask_for", "classes_per_query")}

    def dataset(self) -> Dataset | None:
        """Read as the run read it. None if its file is not where it was."""
        record = self.record()
        options, annotations = dict(record["options"]), record["annotations"]
        for name in _PLACES & options.keys():
            options[name] = found_from(self.path, str(options[name]))
        path = demo.ANNOTATIONS if annotations == demo.NAME else found_from(self.path, annotations)
        found = next(filter(Path.exists, (path, Path(annotations))), None)
        return read_dataset(found, **options) if found else None

    def check(self, identity: Identity) -> None:
        """Refuse to add to the answers of a run with another identity."""
        check_writable(self.record_file)
        if not self._has_answers():
            return
        before = (record := self.record())["identity"]
        if "model" in identity and was_edited_since(record["code"]):
            raise OutputError(
                f"{self.path} holds a run with another model, for la_jax's source files have been "
                "edited since: undo that to resume it, or choose another --output."
            )
        if ("protocol" in before) != ("protocol" in identity):
            kind = "a model's answers" if "protocol" in before else "predictions made elsewhere"
            raise OutputError(f"{self.path} holds {kind}: choose another --output.")
        off = {name: None for name, beside in _OPTIONAL.items() if beside in identity}
        check_same_run(self.path, before, {**off, **identity})

    def begin(
        self,
        identity: Identity,
        dataset: Dataset,
        source: str,
        citation: Citation,
        filters: Filters,
    ) -> None:
        annotations = seen_from(self.path, dataset.path) if dataset.path else "None"
        record = {
            "version": VERSION,
            "source": source,
            "code": code_stamp(),
            "annotations": demo.NAME if dataset.path == demo.ANNOTATIONS else annotations,
            "options": {
                name: seen_from(self.path, value) if name in _PLACES else value
                for name, value in dataset.options.items()
            },
            "filters": filters.given(),
            "identity": identity,
            "citation": citation,
        }
        if self.record_file.exists():
            try:
                self.record()
            except DatasetError:
                set_aside(self.record_file, "is not a run's record")
        write_text(self.record_file, json.dumps(record, indent=1) + "\n")

    def outcomes(
        self, dataset: Dataset, identity: Identity, valid: Callable[[Stored], Stored] = list
    ) -> dict[int, Outcome]:
        """By the position of their sample. An answer beats a failure, whichever came first."""
        lines, positions = self._lines(stamp(identity)), dataset.positions
        found: dict[int, Outcome] = {}
        for position, outcome in valid((positions[k], o) for k, o in lines if k in positions):
            if position not in found or found[position].error:
                found[position] = outcome
        return found

    @contextlib.contextmanager
    def journal(self, process: int | None) -> Iterator[Callable[[str], object]]:
        """Lock this process's file, and give a function that appends a line to it unbuffered."""
        part = self.path / f"predictions.part{process}.jsonl"
        path = self.predictions_file if process is None else part
        busy = f"Another command is writing to {self.path}: wait, or choose another --output."
        with locked(path, busy), contextlib.closing(Journal(path)) as journal:
            yield journal.append

    def merge(self, dataset: Dataset, outcomes: Mapping[int, Outcome], identity: Identity) -> None:
        """Leave a single file, in the order of the dataset."""
        run = stamp(identity)
        lines = (outcomes[p].to_line(dataset.samples[p], run) for p in sorted(outcomes))
        write_text(self.predictions_file, "".join(lines))
        clear_leftovers(self.path, [self.record_file.name, self.predictions_file.name])
        for file in self._journals():
            if file != self.predictions_file:
                file.unlink(missing_ok=True)

    def _has_answers(self) -> bool:
        return any(file.stat().st_size for file in self._journals())

    def _journals(self) -> list[Path]:
        return sorted(
            [*self.path.glob("predictions.jsonl"), *self.path.glob("predictions.part*.jsonl")]
        )

    def _lines(self, run: str) -> Iterator[tuple[Id, Outcome]]:
        for file in self._journals():
            for number, (_, line) in enumerate(read_journal(file), 1):
                try:
                    record = fields.mapping(line, "the line")
                    key, outcome = fields.key(record.get("id")), Outcome.from_record(record)
                except fields.Invalid:
                    log.warning("Line %d of %s is damaged, and counts as unanswered.", number, file)
                    continue
                if record.get("run") != run:
                    raise OutputError(
                        f"Line {number} of {file} comes from another model, dataset or setting: "
                        "give all processes the same command, and a new --output."
                    )
                yield key, outcome


class ImageCheck:
    """Whether stored answers are still about the images on disk. Each file is read only once."""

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
        """The release that stored no digests took any file that ended a missing image's name."""
        if sample.file_name in self._found:  # it is only outside this run's subset
            return False
        names = map(parts_of, (sample.file_name, sample.url_name))
        ends = ("/".join(parts[start:]) for parts in names for start in range(len(parts)))
        return any(map(self._finder.match, ends))

    @cached_property
    def _found(self) -> Mapping[str, Path]:
        return find_files(self._dataset)
