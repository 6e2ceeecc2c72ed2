"""Chat records, whose questions and answers are written out: ShareGPT's, OpenAI's, ms-swift's."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from la_jax.data import fields
from la_jax.data.context import ReadContext
from la_jax.data.dataset import Box, Dataset, Exchange, Orientation, Sample, Size, Target, Task
from la_jax.data.fields import Invalid, Record
from la_jax.data.images import Finder, choose_framing, find_files, read_header
from la_jax.data.text_files import Records, document_of, has_key, read_records
from la_jax.errors import DatasetError
from la_jax.processing.chat import PLACEHOLDER
from la_jax.prompts import COORDINATE_SCALE

_POINT_REACH = 25  # thousandths; validation counts a point this close to the true one as a hit
_OBJECT_KEYS = {"ref", "bbox"}
_MARKUP = re.compile(
    r"<ref>(?P<label>.*?)</ref>|<box>(?P<place>.*?)</box>|</?(?:ref|box)>", re.DOTALL
)
_COORDINATE = r"<(?:1000|0|[1-9][0-9]{0,2})>"
_PLACE = re.compile(rf"[Nn]one|(?:{_COORDINATE}{_COORDINATE}){{1,2}}")

Place = Box | tuple[float, ...]  # a box, or a point

_ROLES = {"human": "user", "gpt": "assistant"}
_IMAGE_MARK = re.compile(r"\s*<image(?:-\d+)?>\s*")
_SWIFT_MARK = re.compile("<ref-object>|<bbox>")
_MOST_REPEATS = 1000
_CHOICES = ("visual_prompt", "data_augment")


def is_chat(records: Records) -> bool:
    return has_key(records, "conversations", "messages")


def read_chat(records: Records, context: ReadContext) -> Dataset:
    """One sample for each exchange. Its truth is the answer's, in thousandths of the sides."""
    finder = Finder(context.folder)
    samples: list[Sample] = []
    for place, value in records:
        with context.left_out.at(place):
            record = fields.mapping(value, "the record")
            name, *further = _image_names(record)
            if further and not context.keep_conversations:
                raise Invalid("a record has several images, which only finetune takes")
            exchanges, orientation = _exchanges(record, 1 + len(further)), context.orientation
            if isinstance(objects := record.get("objects"), dict) and objects.keys() & _OBJECT_KEYS:
                places = _places(objects, context, place)
                size, orientation = _frame(name, objects, places, finder, orientation)
                exchanges = _filled(exchanges, objects, places, size)
            elif any(_SWIFT_MARK.search(answer) for _, answer in exchanges):
                context.notes.add("Answers have placeholders, but no objects to fill them", place)
            found = [_sample(len(samples) + n, name, each) for n, each in enumerate(exchanges, 1)]
            samples += [
                replace(s, orientation=orientation, further_images=tuple(further)) for s in found
            ]
    return Dataset(tuple(samples), "paper", images=context.folder)


def _sample(number: int, file_name: str, exchange: Exchange) -> Sample:
    truth: dict[str, tuple[Target, ...]] = {}
    label, pointing = "", False
    for part in _MARKUP.finditer(exchange.answer):
        if part["label"] is not None:
            label = part["label"].strip()
            continue
        if part["place"] is None:
            raise Invalid("an answer has a <ref> or a <box> without its other end")
        if not _PLACE.fullmatch(part["place"]):
            raise Invalid(f"a box holds neither None nor 2 or 4 of <0> to <{COORDINATE_SCALE}>")
        truth.setdefault(label, ())
        match [int(digits) for digits in re.findall(r"\d+", part["place"])]:
            case [x, y]:
                box = x - _POINT_REACH, y - _POINT_REACH, x + _POINT_REACH, y + _POINT_REACH
                truth[label] += (Target(box),)
                pointing = True
            case [x1, y1, x2, y2]:
                truth[label] += (Target((min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))),)
    task: Task = "point_refer" if pointing else "phrases"
    return Sample(
        number, file_name, task, tuple(truth), truth, in_thousandths=True, exchange=exchange
    )


def as_phrases(chat: Dataset, context: ReadContext) -> Dataset:
    """For evaluation: each answer's labels are phrases to find, and its boxes are in pixels."""
    headers = {name: read_header(path) for name, path in find_files(chat).items()}
    samples = []
    for sample in chat.samples:
        if not (sample.exchange and sample.truth):
            context.notes.add("Exchanges with no box or point are not scored", sample.file_name)
            continue
        header = headers.get(sample.file_name)
        size = choose_framing(sample, header).size if header else (COORDINATE_SCALE,) * 2
        across, down = (side / COORDINATE_SCALE for side in size)
        truth = {
            label or sample.exchange.prompt: tuple(
                Target((x1 * across, y1 * down, x2 * across, y2 * down))
                for x1, y1, x2, y2 in (target.box for target in targets)
            )
            for label, targets in sample.truth.items()
        }
        task_name = "phrase_grounding" if sample.task == "phrases" else "pointing_referring"
        sample = replace(sample, labels=tuple(truth), truth=truth, size=size, task_name=task_name)
        samples.append(replace(sample, in_thousandths=False, exchange=None))
    if chat.samples and not samples:
        raise DatasetError(
            f"No answer in {context.path} has a box: write them as <box><x1><y1><x2><y2></box> in "
            "thousandths, or as <bbox> with objects."
        )
    return Dataset(tuple(samples), "odvg", images=chat.images)


# A record's turns and images.


def _exchanges(record: Record, images: int) -> list[Exchange]:
    """The model has its own system prompt, so a record's is dropped."""
    turns = [(_role(turn), turn) for turn in _turns(record) if _role(turn) != "system"]
    if not turns or [role for role, _ in turns] != ["user", "assistant"] * (len(turns) // 2):
        raise Invalid("the turns are not pairs from human and then gpt, or user and then assistant")
    questions = [turn for _, turn in turns[::2]]
    if images == 1:
        prompts = [_IMAGE_MARK.sub(" ", _words(turn, "a question")) for turn in questions]
    else:
        prompts = _with_placeholders(questions, images, in_turns=not _listed_images(record))
    found = []
    for prompt, (_, answered) in zip(prompts, turns[1::2], strict=True):
        fields.text(_IMAGE_MARK.sub("", prompt), "a question")
        answer = fields.text(_words(answered, "an answer"), "an answer").removesuffix("<|im_end|>")
        found.append(Exchange(fields.text(prompt, "a question"), fields.text(answer, "an answer")))
    return found


def _with_placeholders(questions: list[Record], images: int, in_turns: bool) -> list[str]:
    """Each bare <image> is the next image, and so is each part that holds one."""
    texts = [_words(turn, "a question") for turn in questions]
    if in_turns and not any(map(_IMAGE_MARK.search, texts)):
        texts = [_words(turn, "a question", image="<image>") for turn in questions]
    numbers = count(1)
    texts = [re.sub("<image>", lambda _: f"<image-{next(numbers)}>", text) for text in texts]
    if not all(1 <= int(n) <= images for text in texts for n in PLACEHOLDER.findall(text)):
        raise Invalid("a question places an image that its record does not have")
    return texts


def _turns(record: Record) -> list[Record]:
    name = "conversations" if "conversations" in record or "messages" not in record else "messages"
    return [fields.mapping(turn, "a turn") for turn in fields.sequence(record.get(name), name)]


def _role(turn: Record) -> str:
    role = str(turn.get("from") or turn.get("role")).strip().lower()
    return _ROLES.get(role, role)


def _parts(turn: Record) -> list[Record] | None:
    content = turn.get("content")
    return [fields.mapping(p, "a part") for p in content] if isinstance(content, list) else None


def _words(turn: Record, name: str, image: str = "") -> str:
    """`image` is written for each part that holds one."""
    if (parts := _parts(turn)) is None:
        return fields.verbatim(turn.get("value", turn.get("content")), name)
    words = (part.get("text") or (_image_in(part) and image) for part in parts)
    return ("" if image else " ").join(fields.verbatim(each, name) for each in words if each)


def _image_names(record: Record) -> list[str]:
    """At least one. The answers are about the first."""
    named = _listed_images(record) or list(_images_in_turns(record)) or None
    return list(map(_image_name, named if isinstance(named, list) else [named]))


def _listed_images(record: Record) -> Any:
    return record.get("image") or record.get("images") or record.get("image_list")


def _image_name(named: Any) -> str:
    if isinstance(named, dict):
        named = named.get("path") or named.get("url")
    name = fields.file_name(named, "image")
    if name.startswith("data:"):
        raise Invalid("an image is inside its record, and not a file")
    return unquote(name.removeprefix("file://")) if name.startswith("file://") else name


def _images_in_turns(record: Record) -> Iterator[Any]:
    for turn in _turns(record):
        yield from filter(None, map(_image_in, _parts(turn) or []))


def _image_in(part: Record) -> Any:
    return next(filter(None, map(part.get, ("image", "image_url", "path", "url"))), "")


# ms-swift's placeholders, which its `objects` fill.


def _places(objects: Record, context: ReadContext, place: str) -> list[Place]:
    if any(fields.optional_sequence(objects, "image_id")):
        raise Invalid("a box is in a further image, and the model answers only about the first")
    box_format = context.boxes_are("xyxy")
    return [
        fields.numbers(value, "bbox", (2,))
        if isinstance(value, list) and len(value) == 2
        else context.box(value, box_format, place)
        for value in fields.optional_sequence(objects, "bbox")
    ]


def _frame(
    name: str,
    objects: Record,
    places: list[Place],
    finder: Finder,
    orientation: Orientation,
) -> tuple[Size, Orientation]:
    """The size that ms-swift's boxes are measured in, and which way up that is."""
    if (kind := objects.get("bbox_type") or "real") not in ("real", "norm1"):
        raise Invalid("bbox_type is neither real nor norm1")
    if kind == "norm1":
        return (1, 1), orientation
    match = finder.match(name)
    if not (header := match and read_header(match.path)):
        # The image will be listed as missing, and any size that holds its boxes will do.
        side = math.ceil(max((value for place in places for value in place), default=0))
        return (max(side, 1),) * 2, orientation
    targets = tuple(Target((0, 0, place[-2], place[-1])) for place in places)
    sample = Sample(0, name, "phrases", (), {"": targets}, orientation=orientation)
    framing = choose_framing(sample, header)
    return framing.size, "upright" if header.exif != 1 and not framing.as_stored else orientation


def _filled(
    written: list[Exchange], objects: Record, found: Sequence[Place], size: Size
) -> list[Exchange]:
    """With the model's markup for each placeholder. Each kind is filled in its own order."""
    refs = [fields.label(ref, "a ref") for ref in fields.optional_sequence(objects, "ref")]
    boxes = [f"<box>{_thousandths(place, size)}</box>" for place in found]
    marks = [mark for pair in written for text in pair for mark in _SWIFT_MARK.findall(text)]
    if (marks.count("<ref-object>"), marks.count("<bbox>")) != (len(refs), len(boxes)):
        raise Invalid("objects has not one ref for each <ref-object> and one bbox for each <bbox>")
    next_ref, next_box = iter(refs), iter(boxes)
    asked: list[str] = []

    def in_question(mark: re.Match[str]) -> str:
        if mark[0] == "<bbox>":
            return next(next_box)
        asked.append(next(next_ref))
        return asked[-1]

    def in_answer(mark: re.Match[str]) -> str:
        return next(next_box) if mark[0] == "<bbox>" else f"<ref>{next(next_ref)}</ref>"

    result = []
    for question, answer in written:
        asked.clear()
        question = _SWIFT_MARK.sub(in_question, question)
        answer = _SWIFT_MARK.sub(in_answer, answer)
        if len(asked) == 1 and "<ref>" not in answer:  # the model names what it has found
            answer = answer.replace("<box>", f"<ref>{asked[0]}</ref><box>", 1)
        result.append(Exchange(question, answer))
    return result


def _thousandths(place: Place, size: Size) -> str:
    scaled = (round(v / size[at % 2] * COORDINATE_SCALE) for at, v in enumerate(place))
    return "".join(f"<{min(max(value, 0), COORDINATE_SCALE)}>" for value in scaled)


# The official trainer's recipe, which mixes files of chats.


class _MixturePart(NamedTuple):
    files: list[Path]
    root: Path  # the images' folder
    repeats: float
    choices: dict[str, Any]  # fields of its samples


def is_mixture(records: Records) -> bool:
    parts = document_of(records).values()
    return bool(parts) and all(isinstance(part, dict) and "annotation" in part for part in parts)


def read_mixture(records: Records, context: ReadContext) -> Dataset:
    if not context.keep_conversations:
        raise DatasetError(f"{context.path} mixes files to train on: give one of those files.")
    parts = [_mixture_part(name, entry, context) for name, entry in document_of(records).items()]
    folder, given = Path(os.path.commonpath([part.root for part in parts])), context.images
    samples: list[Sample] = []
    for part in parts:
        lines = [(f"{f.name}, {at}", line) for f in part.files for at, line in read_records(f)]
        context.images = part.root
        for sample in _repeated(read_chat(lines, context).samples, part.repeats):
            first, *rest = (_name_from(folder, part.root, s.file_name) for s in sample.each_image())
            sample = replace(sample, file_name=first, further_images=tuple(rest), **part.choices)
            samples.append(replace(sample, id=len(samples) + 1))
    context.images = given
    return Dataset(tuple(samples), "paper", images=folder)


def _mixture_part(name: str, entry: Record, context: ReadContext) -> _MixturePart:
    try:
        named = entry["annotation"]
        listed = named if isinstance(named, list) else [named]
        files = [_existing_path(each, "annotation", context.path.parent) for each in listed]
        root = _existing_path(entry.get("root") or ".", "root", context.folder)
        repeats = fields.number(entry.get("repeat_time", 1), "repeat_time")
        if not 0 <= repeats <= _MOST_REPEATS:
            raise Invalid(f"repeat_time is not from 0 to {_MOST_REPEATS}")
        choices = {key: fields.flag(entry.get(key), key) for key in _CHOICES}
    except Invalid as error:
        raise DatasetError(f"In {name!r} of {context.path}, {error}: mend it there.") from error
    return _MixturePart(files, root, repeats, choices)


def _existing_path(value: Any, name: str, folder: Path) -> Path:
    """Beside the recipe, or else from the working folder, where the official trainer looks."""
    written = fields.file_name(value, name)
    found = next(filter(os.path.exists, (folder / written, Path(written))), None)
    if found is None:
        raise Invalid(f"{name} is {written[:200]!r}, which does not exist")
    return Path(os.path.normpath(found.absolute()))


def _repeated(samples: tuple[Sample, ...], times: float) -> list[Sample]:
    """A fraction of a time takes evenly spaced samples."""
    count = round(len(samples) * times)
    return [samples[at * len(samples) // count] for at in range(count)]


def _name_from(folder: Path, root: Path, name: str) -> str:
    """An image's name as seen from the folder that holds all the roots."""
    path = root / name
    return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else name
