"""A dataset's images: which file each name means, and which way up its boxes were drawn."""

import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from PIL import Image

from la_jax.data import fields
from la_jax.data.dataset import Dataset, Orientation, Sample, Size
from la_jax.data.fields import Findings, listed
from la_jax.errors import DatasetError, ImageError
from la_jax.processing.folders import SUFFIXES
from la_jax.processing.images import orientation_of, oriented, read_image

log = logging.getLogger("la_jax.data")

LEFT_OUT = "EXIF rotation was left out"  # stored runs know such an image by these words

_MOST_PARTS = 32  # of a name
_OVERHANG = 1.03  # people draw a little past the edge
_UNLESS_UPRIGHT = "if the boxes belong to the upright image, give --orientation upright"
_UNLESS_STORED = "if the boxes belong to the stored pixels, give --orientation stored"


class Framed(NamedTuple):
    """An image turned as it was annotated. Boxes are in pixels of `size`, not of the image."""

    image: Image.Image
    size: Size
    notes: tuple[str, ...]


class Match(NamedTuple):
    path: Path
    dropped: tuple[str, ...]  # leading folders of the name that are not on this machine
    respelled: bool  # in its letter case or its suffix, or taken from a URL

    @property
    def is_guess(self) -> bool:
        return bool(self.dropped) or self.respelled


def check_images(dataset: Dataset) -> dict[str, Path]:
    """`find_files`, but warns of missing and doubtful images, and refuses if there are none."""
    matches, contested = _match_files(dataset)
    missing = [name for name in dataset.by_image if name not in matches]
    finder, causes = Finder(dataset.images), Findings()
    for name in contested:
        causes.add("different names lead to one file: give the folder that they start from", name)
    for name in missing:
        if len(finder.namesakes(name)) > 1:
            causes.add("several files differ only in their suffix: add it to the name", name)
    why = "".join(f"; {line}" for line in causes.lines())
    if not matches:
        raise DatasetError(
            f"None of the images is in {dataset.images.absolute()} ({listed(missing[:3])})"
            f"{why or ': give their folder with --images'}."
        )
    if missing:
        log.warning(
            "%d images are not in %s (%s)%s.", len(missing), dataset.images, listed(missing), why
        )
    for line in _doubts(dataset, matches).lines():
        log.warning("%s.", line)
    return {name: match.path for name, match in matches.items()}


def load_image(sample: Sample, path: Path | None) -> Framed:
    """Read a sample's image from the file that `find_files` gave. May raise `ImageError`."""
    if path is None:
        raise ImageError(f"{sample.file_name} is not in the images' folder: put it there.")
    image = read_image(path.absolute())
    exif = _orientation(path)
    framing = choose_framing(sample, Header(image.size, exif))
    if framing.as_stored:
        # The two quarter turns undo each other, and every other orientation undoes itself.
        image = oriented(image, {6: 8, 8: 6}.get(exif, exif))
    return Framed(image, framing.size, (*_suffix_notes(sample, path), *framing.notes))


def _doubts(dataset: Dataset, matches: Mapping[str, Match]) -> Findings:
    """What `load_image` will assume, said before hours are spent on it."""
    doubts = Findings()
    some_in_place = any(not match.dropped for match in matches.values())
    for name, match in matches.items():
        sample = dataset.samples[dataset.by_image[name][0]]
        if match.dropped and some_in_place:
            doubts.add("Unlike the others, some images were found only without their folders", name)
        header = read_header(match.path)
        notes = choose_framing(sample, header).notes if header else ()
        for note in (*_suffix_notes(sample, match.path), *notes):
            doubts.add(note, name)
    return doubts


def _suffix_notes(sample: Sample, path: Path) -> list[str]:
    written = {PurePosixPath(name).suffix.lower() for name in (sample.file_name, sample.url_name)}
    if written & SUFFIXES and path.suffix.lower() not in written:
        return ["The named file is missing, so one with another suffix was read"]
    return []


def _orientation(path: Path) -> int:
    try:
        with Image.open(path) as image:
            return orientation_of(image)
    except Exception:  # whatever damaged metadata raises, the image was read as stored
        return 1


# Finding the files. Two names never share one by a guess.


def find_files(dataset: Dataset) -> dict[str, Path]:
    """The file of each image name that has one."""
    return {name: match.path for name, match in _match_files(dataset)[0].items()}


def _match_files(dataset: Dataset) -> tuple[dict[str, Match], list[str]]:
    """The names that have a file, and those whose only candidate may be another name's."""
    finder = Finder(dataset.images)
    samples = {name: dataset.samples[at[0]] for name, at in dataset.by_image.items()}
    matches = {name: finder.match_sample(sample) for name, sample in samples.items()}
    # The rightful owner may be outside this part of the dataset.
    if guessed := {_stem(m.path.name) for m in matches.values() if m and m.is_guess}:
        for sample in dataset.whole:
            if sample.file_name not in matches and not guessed.isdisjoint(_stems(sample)):
                matches[sample.file_name] = finder.match_sample(sample)
    claims: dict[Path, dict[tuple[str, ...], Match]] = defaultdict(dict)
    for name, match in matches.items():
        if match:
            claims[match.path][tuple(parts_of(name))] = match
    found, contested = {}, []
    for name in samples:
        if match := matches[name]:
            own, rivals = tuple(parts_of(name)), claims[match.path].items()
            if all(_outranks(match, rival) for parts, rival in rivals if parts != own):
                found[name] = match
            else:
                contested.append(name)
    return found, contested


def _outranks(match: Match, rival: Match) -> bool:
    """Of export/a.png and export/trip/a.png, the file a.png is the first."""
    if not match.is_guess:
        return True
    if match.dropped == rival.dropped:
        return rival.respelled and not match.respelled
    return rival.dropped[: len(match.dropped)] == match.dropped


class Finder:
    """Looks for names under one folder, and nowhere else."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._own_parts = tuple(parts_of(Path(os.path.normpath(folder.absolute())).as_posix()))
        self._listings: dict[Path, tuple[dict[str, Path], dict[str, list[Path]]]] = {}

    def match(self, name: str, second_name: str = "") -> Match | None:
        for any_suffix in False, True:
            for each in filter(None, (name, second_name)):
                for dropped, parts in self._guesses(each):
                    if path := self._file(parts, any_suffix):
                        respelled = each != name or path != self._folder.joinpath(*parts)
                        # A name that spells out the folder's own path is no guess.
                        is_own = self._own_parts[-len(dropped) :] == dropped
                        return Match(path, () if is_own else dropped, respelled)
        return None

    def match_sample(self, sample: Sample) -> Match | None:
        if sample.path:
            return Match(sample.path, (), False) if sample.path.is_file() else None
        return self.match(sample.file_name, sample.url_name)

    def namesakes(self, name: str) -> list[Path]:
        """The images that differ from a name at most in their suffix."""
        parts = parts_of(name)[-_MOST_PARTS:]
        folders = (self._walk(parts[start:-1]) for start in range(len(parts)))
        folder = next(filter(None, folders), None)
        return self._by_stem(folder, parts[-1]) if folder else []

    def _guesses(self, name: str) -> Iterator[tuple[tuple[str, ...], list[str]]]:
        """Exports keep the exporting machine's folders, so drop those one by one."""
        parts = parts_of(name)[-_MOST_PARTS:]
        for start in range(len(parts)):
            yield tuple(parts[:start]), parts[start:]
            if start == 0:
                yield (), ["\\".join(parts)]  # outside Windows, a backslash may be part of a name
            if (folder := self._walk(parts[start:-1])) and os.path.isdir(folder):  # noqa: PTH112
                return  # its folder is here, so a file of that name further up is another image

    def _file(self, parts: list[str], any_suffix: bool) -> Path | None:
        if any_suffix:
            folder = self._walk(parts[:-1])
            found = self._by_stem(folder, parts[-1]) if folder else []
            path = found[0] if len(found) == 1 else None
        else:
            path = self._walk(parts)
        return path if path and os.path.isfile(path) else None  # noqa: PTH113

    def _walk(self, parts: list[str]) -> Path | None:
        path = self._folder
        for part in parts:
            # A dataset made on Windows or macOS may spell a name in another case or normal form.
            if os.path.exists(path / part):  # noqa: PTH110 (Path.exists raises on an overlong name)
                path = path / part
            elif found := self._listing(path)[0].get(_folded(part)):
                path = found
            else:
                return None
        return path

    def _by_stem(self, folder: Path, name: str) -> list[Path]:
        stems = self._listing(folder)[1]
        return stems.get(_folded(name)) or stems.get(_stem(name), [])

    def _listing(self, folder: Path) -> tuple[dict[str, Path], dict[str, list[Path]]]:
        """A folder's entries by name, and its images by stem."""
        if folder not in self._listings:
            try:
                paths = sorted(folder.iterdir())
            except OSError:
                paths = []
            stems = defaultdict(list)
            for path in paths:
                if path.suffix.lower() in SUFFIXES:
                    stems[_folded(path.stem)].append(path)
            self._listings[folder] = {_folded(path.name): path for path in paths}, dict(stems)
        return self._listings[folder]


def parts_of(name: str) -> list[str]:
    return [part for part in name.split("/") if part not in ("", ".", "..")]


def _stems(sample: Sample) -> Iterator[str]:
    for name in filter(None, (sample.file_name, sample.url_name)):
        yield _stem(name.rpartition("/")[2])


def _stem(name: str) -> str:
    """Without an image's suffix. Other dots belong to the name."""
    stem, dot, suffix = _folded(name).rpartition(".")
    return stem if dot + suffix in SUFFIXES else stem + dot + suffix


def _folded(name: str) -> str:
    """Bytes that are not UTF-8 become U+FFFD, as they do in the names that are read."""
    return fields.verbatim(name, "a name").casefold()


# Rotated photos. Boxes were drawn after the EXIF rotation, or on the pixels as stored.


class Header(NamedTuple):
    upright: Size
    exif: int = 1  # the orientation tag

    @property
    def stored(self) -> Size:
        return _swapped(self.upright) if self.exif >= 5 else self.upright


class Framing(NamedTuple):
    as_stored: bool
    size: Size  # of the frame that the boxes are in
    notes: tuple[str, ...]


def read_header(path: Path) -> Header | None:
    """None if the image cannot be read. Most files need not be decoded for this."""
    try:
        with Image.open(path) as image:
            # Pillow would decode a whole PNG, in case a tag follows its pixels.
            is_bare = image.format == "PNG" and not any(
                word in str(key).lower() for key in image.info for word in ("exif", "xmp")
            )
            exif = 1 if is_bare else orientation_of(image)
            is_turned = exif >= 5 and image.format != "TIFF"  # whose size is upright already
            return Header(_swapped(image.size) if is_turned else image.size, exif)
    except Exception:  # a format that `read_image` registers, or whatever damage raises
        try:
            return Header(read_image(path.absolute()).size)
        except ImageError:
            return None


def choose_framing(sample: Sample, header: Header) -> Framing:
    """The flag or the dataset's evidence decides, then the sample's boxes, then its size."""
    notes = []
    way = sample.orientation if sample.orientation != "auto" else _shown_by_boxes(sample, header)
    by_size = _shown_by_size(sample, header)
    # With no size to go by, follow the paper's code, which never reads EXIF.
    as_stored = header.exif != 1 and (way or by_size or (not sample.size and "stored")) == "stored"
    actual = header.stored if as_stored else header.upright
    size = sample.size or actual
    if way and by_size and way != by_size:
        size = _swapped(size)

    written = sample.as_written[1] if sample.as_written else sample.size
    if as_stored and sample.orientation == "stored":
        notes.append(f"{LEFT_OUT}, as asked")
    elif as_stored:
        notes.append(f"{LEFT_OUT}, to follow the annotations; {_UNLESS_UPRIGHT}")
    elif written and written != size:
        notes.append(
            f"EXIF rotation was applied, though the annotated size is the stored one; "
            f"{_UNLESS_STORED}"
        )
    elif header.exif != 1 and not way and not by_size:
        notes.append(
            f"EXIF rotation was applied, though the annotated size fits either way; "
            f"{_UNLESS_STORED}"
        )
    if _swapped(size) == actual != size:
        notes.append(
            "The annotated width and height are the file's height and width, so the image may "
            "have been turned since it was annotated"
        )
    if size != actual:
        notes.append("The file's size is not the annotated one, so boxes were scaled to the latter")
    return Framing(as_stored, size, tuple(notes))


def turned_otherwise(sample: Sample, path: Path, notes: Iterable[str]) -> bool:
    """Whether an answer with these notes is about the image turned another way than it is now."""
    header = read_header(path)
    if header is None or header.exif == 1:
        return False
    was_stored = any(note.startswith(LEFT_OUT) for note in notes)
    return was_stored != choose_framing(sample, header).as_stored


def settle_orientation(dataset: Dataset, choice: Orientation, drawn_upright: bool) -> Dataset:
    """Apply the flag, or what some images show, to all. Sizes become those of the boxes' frames.

    `drawn_upright` says that the dataset's tool shows photos upright. Images are opened only if
    there is something to settle.
    """
    if choice == "auto" and not drawn_upright and not any(map(fits_only_swapped, dataset.samples)):
        return dataset
    headers = {name: read_header(path) for name, path in find_files(dataset).items()}
    turned = {name: header for name, header in headers.items() if header and header.exif != 1}
    votes = Counter(
        _shown_by_boxes(sample, turned[sample.file_name])
        for sample in dataset.samples
        if sample.file_name in turned
        and _shown_by_size(sample, turned[sample.file_name]) != "upright"
    )
    is_upright = votes["upright"] + drawn_upright > votes["stored"]

    def settled(sample: Sample) -> Sample:
        if choice != "auto":
            sample = replace(sample, orientation=choice)
        if not (header := turned.get(sample.file_name)):
            return sample
        if choice == "auto" and is_upright and _shown_by_boxes(sample, header) != "stored":
            sample = replace(sample, orientation="upright")
        size = choose_framing(sample, header).size
        return sample.mended(size=size) if sample.size and size != sample.size else sample

    return replace(dataset, samples=tuple(map(settled, dataset.samples)))


def fits_only_swapped(sample: Sample) -> bool:
    """Whether the boxes leave the annotated size, but would not if its sides were swapped."""
    size = sample.size
    return size is not None and not fits(sample, size) and fits(sample, _swapped(size))


def fits(sample: Sample, size: Size) -> bool:
    right, bottom = size[0] * _OVERHANG, size[1] * _OVERHANG
    found = sample.truth.values()
    return not [t for targets in found for t in targets if t.box[2] > right or t.box[3] > bottom]


def _shown_by_boxes(sample: Sample, header: Header) -> Orientation | None:
    if header.stored == header.upright or sample.in_thousandths:
        return None
    upright = sample.size or header.upright
    if _shown_by_size(sample, header) == "stored":
        upright = _swapped(upright)
    if fits(sample, upright) == fits(sample, _swapped(upright)):
        return None
    return "upright" if fits(sample, upright) else "stored"


def _shown_by_size(sample: Sample, header: Header) -> Orientation | None:
    if not sample.size or header.stored == header.upright:
        return None
    is_stored = _misfit(header.stored, sample.size) < _misfit(header.upright, sample.size)
    return "stored" if is_stored else "upright"


def _misfit(actual: Size, annotated: Size) -> float:
    return round(abs(math.log(actual[0] / actual[1] * annotated[1] / annotated[0])), 9)


def _swapped(size: Size) -> Size:
    return size[1], size[0]
