"""What a job reads, asks and writes. It is checked before the model loads."""

import importlib.util
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from la_jax.config import Options, check_count
from la_jax.data.formats.label_studio import TASKS
from la_jax.errors import LaJaxError, OptionError, OutputError, install_extra
from la_jax.files import check_writable, is_stream
from la_jax.filters import Filters
from la_jax.labelling.inputs import InputFile, InputFiles, Reading
from la_jax.labelling.questions import Questions
from la_jax.processing import visual_prompts
from la_jax.processing.folders import SUFFIXES
from la_jax.processing.tiles import Tiling
from la_jax.processing.video import WRITTEN_SUFFIXES, has_video_suffix
from la_jax.runs import history

FIGURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg", ".html")


@dataclass(frozen=True)
class Plan:
    sources: InputFiles
    reading: Reading
    questions: Questions
    options: dict[str, Any]  # for `Locator.ask_many`
    batch_size: int | None
    filters: Filters
    model: str  # its name, for files that may be shared
    restart: bool

    output: Path | None
    prints: bool  # the lines go to stdout
    datasets: dict[str, Path]  # by format
    images: Path | None  # the folder that a COCO file's names start from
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
        video = itertools.islice(filter(has_video_suffix, self.annotated), 1)
        main_files = itertools.starmap(_main_file, self.datasets.items())
        paths = filter(None, (self.output, *main_files, *video))
        return [path for path in paths if not is_stream(path)]

    def check(self, other_inputs: Iterable[Path]) -> None:
        sources, reading = self.sources, self.reading
        check_count("every", reading.every)
        if reading.every > 1 and not (sources.arriving or any(map(reading.has_frames, sources))):
            raise OptionError("--every chooses among frames: give a video, or --all-frames.")
        if self.datasets and any(_asks_for_points(each) for each in self.questions.prompts):
            flag = next(iter(self.datasets))
            raise OptionError(f"A dataset holds boxes, not points: leave out --{flag}.")
        if self.images and not ("coco" in self.datasets and self.images.is_dir()):
            raise OptionError(
                "--images is the folder that the names in --coco start from: give both."
            )
        if yolo := self.datasets.get("yolo"):
            parents = set(map(_identity, {source.path.parent for source in sources}))
            if parents & set(map(_identity, [yolo / "images", *yolo.glob("images/*/")])):
                raise OutputError(f"{yolo}/images holds inputs: give --yolo another folder.")
        main_files = itertools.starmap(_main_file, self.datasets.items())
        outputs = [*filter(None, (self.output, self.attention)), *main_files]
        inputs = [*(source.path for source in sources), *other_inputs]
        check_distinct([*outputs, *self.annotated], inputs)
        folders = [path.parent for path in outputs[len(outputs) - len(self.datasets) :]]
        own = [
            _identity(at) for kind, at in zip(self.datasets, folders, strict=True) if kind != "coco"
        ]
        if len(set(own)) < len(own):
            raise OutputError("Two datasets would share a folder: give each its own.")
        for path in *outputs, *{path.parent: path for path in self.annotated}.values():
            check_writable(path)
        if self.attention:
            _check_attention(self)


def split_options(options: Mapping[str, Any]) -> tuple[Filters, dict[str, Any]]:
    """The filters, and the checked keywords for `Locator.ask` but for a visual prompt's."""
    left = {name: value for name, value in options.items() if name not in visual_prompts.KEYWORDS}
    filters = Filters(**{name: left.pop(name) for name in vars(Filters()) if name in left})
    tiling = Tiling.of(left.pop("tile", None), left.pop("tile_overlap", None))
    if unknown := left.keys() - vars(Options()).keys():
        raise OptionError(f"There is no setting {min(unknown)}: see la-jax detect --help.")
    Options(**left)
    return filters, left | ({"tile": tiling.size, "tile_overlap": tiling.overlap} if tiling else {})


def _asks_for_points(prompt: object) -> bool:
    return getattr(prompt, "coordinates", None) == 2


def _main_file(kind: str, path: Path) -> Path:
    """The one that stands for a dataset."""
    is_file = kind == "coco" or (kind == "label-studio" and path.suffix.lower() == ".json")
    names = {"yolo": "data.yaml", "labelme": history.NAME, "label-studio": TASKS}
    return path if is_file else path / names[kind]


def _check_attention(plan: Plan) -> None:
    if plan.questions.visual:
        raise OptionError("--attention explains one image: leave it out, or the visual prompt.")
    several = len(plan.sources) > 1 or plan.reading.has_frames(plan.sources[0])
    whole = plan.questions.in_groups(usual=len(plan.questions.classes))
    if several or len(whole.prompts) > 1 or "tile" in plan.options:
        raise OptionError(
            "--attention explains one answer: give one image, one query and no --tile."
        )
    if not str(plan.attention).lower().endswith(FIGURE_SUFFIXES):
        raise OptionError(
            f"--attention writes a figure or the explorer: use {', '.join(FIGURE_SUFFIXES)}."
        )
    if importlib.util.find_spec("matplotlib") is None:
        raise LaJaxError(f"--attention needs matplotlib: {install_extra('notebooks')}.")


def check_distinct(outputs: list[Path], inputs: Iterable[Path]) -> None:
    read = set(map(_identity, inputs)) if outputs else set()
    written = set()
    for path in outputs:
        identity = _identity(path)
        if identity in read:
            raise OutputError(f"{path} is an input: write the results somewhere else.")
        if identity in written and not path.is_char_device():
            raise OutputError(f"Two outputs would both be {path}: give each its own name.")
        written.add(identity)


def drawing_places(given: str, sources: list[InputFile]) -> tuple[Path, list[Path]]:
    """The folder of the drawings, and each source's."""
    target = Path(given)
    if not (given.endswith(("/", os.sep)) or target.is_dir()):
        if len(sources) == 1 and sources[0].is_named:
            if sources[0].is_video and target.suffix.lower() not in WRITTEN_SUFFIXES:
                raise OptionError(
                    f"--annotated {given} is not the name of a video: end it in .mp4."
                )
            if has_video_suffix(target) and not sources[0].is_video:
                raise OptionError(
                    f"--annotated {given} names a video, but the input is none: use .png."
                )
            return target.parent, [target]
        if target.suffix.lower() in SUFFIXES or has_video_suffix(target) or target.exists():
            raise OptionError(f"--annotated {given} is one file: give a folder for several inputs.")
    return target, _drawing_paths(target, sources)


def _drawing_paths(folder: Path, sources: Sequence[InputFile]) -> list[Path]:
    """A folder that mirrors that of the inputs."""
    paths, used = [], set()
    for source in sources:
        # Folded, because many file systems take a.png and A.png for the same file.
        free = next(option for option in _names(source) if option.casefold() not in used)
        used.add(free.casefold())
        paths.append(folder / free)
    return paths


def _names(source: InputFile) -> Iterator[str]:
    """Best first. Videos become MP4s, and all images but JPEGs become PNGs."""
    name, suffix = source.name, Path(source.name).suffix
    if suffix.lower() in ((".mp4",) if source.is_video else (".jpg", ".jpeg", ".png")):
        name = name.removesuffix(suffix)
    else:
        suffix = ".mp4" if source.is_video else ".png"
    yield name + suffix
    yield from (f"{name}-{number}{suffix}" for number in itertools.count(2))


def _identity(path: Path) -> object:
    """The same for all the names of one file, whether or not it exists yet."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
