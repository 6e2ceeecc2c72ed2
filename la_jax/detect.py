"""Find things in images. Prints one line of JSON for each image.

examples:
  la-jax detect --model demo --classes "red square" "green circle" --annotated annotated.png
  la-jax detect --input photos/ --classes cat remote --coco labels.json
  la-jax detect --input screen.png --task gui --query "the search button"
"""

import argparse
import importlib.util
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from typing import TYPE_CHECKING, Any

from la_jax.cli import flags
from la_jax.cli.places import Places, add_place_flags, read_places
from la_jax.cli.questions import Questions, add_question_flags, read_questions
from la_jax.cli.running import leave, progress, run
from la_jax.cli.writers import JsonLines, save_image
from la_jax.data.coco_writer import CocoExport
from la_jax.errors import LaJaxError, OptionError, install_extra
from la_jax.processing.images import ImageLike, read_image
from la_jax.result import Result

if TYPE_CHECKING:
    from la_jax.locator import Locator

log = logging.getLogger("la_jax")

FIGURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")

Outcome = list[Result] | LaJaxError  # an image's answer to each prompt, or why it has none


def main(argv: Sequence[str] | None = None) -> int:
    parser = flags.new_parser("detect", __doc__ or "")
    parser.usage = "%(prog)s --input PATH... (--classes | --query | --prompt) TEXT... [flags]"
    add_question_flags(parser)
    add_place_flags(parser)
    flags.add_model_flags(parser)
    flags.add_decoding_flags(parser)
    args = parser.parse_args(argv)
    return run(lambda: _detect(args))


def _detect(args: argparse.Namespace) -> int:
    # Loading may mean a download of gigabytes, so whatever can fail without it fails first.
    questions = read_questions(args)
    options = flags.decoding_options(args)
    if args.coco and args.task == "point":
        raise OptionError("COCO annotations hold boxes, not points: leave out --coco.")
    places = read_places(args)
    if places.attention:
        _check_attention(places, questions)
    if not places.lone and not any(path.exists() for path in places.images):
        read_image(places.images[0])  # raises, with the reason
    images: Sequence[ImageLike] = [read_image(places.images[0])] if places.lone else places.images

    locator = flags.load_locator(args)
    if not places.attention:
        outcomes = _ask(locator, images, questions, args.batch_size, options)
        return _report(outcomes, questions, places, args.model)
    explanation = locator.explain(images[0], questions.prompts[0], **options)
    status = _report([[explanation.result]], questions, places, args.model)
    explanation.save(places.attention)
    log.info("Wrote %s", places.attention)
    return status


def _check_attention(places: Places, questions: Questions) -> None:
    if len(places.images) > 1 or len(questions.prompts) > 1:
        raise OptionError("--attention explains one answer: give one image and one query.")
    if not str(places.attention).lower().endswith(FIGURE_SUFFIXES):
        raise OptionError(f"--attention writes a figure: use {', '.join(FIGURE_SUFFIXES)}.")
    if importlib.util.find_spec("matplotlib") is None:
        remedy = install_extra("notebooks")
        raise LaJaxError(f"--attention needs matplotlib: {remedy}.")


def _ask(
    locator: "Locator",
    images: Sequence[ImageLike],
    questions: Questions,
    batch_size: int | None,
    options: dict[str, Any],
) -> Iterator[Outcome]:
    # An image's prompts follow one another, so they share its encoding.
    items = [(image, prompt) for image in images for prompt in questions.prompts]
    answers = locator.ask_many(items, batch_size=batch_size, **options)
    while group := list(islice(answers, len(questions.prompts))):
        errors = [answer for answer in group if isinstance(answer, LaJaxError)]
        yield errors[0] if errors else [answer for answer in group if isinstance(answer, Result)]


def _report(outcomes: Iterable[Outcome], questions: Questions, places: Places, model: str) -> int:
    """Write each image's results as they come. The status is 1 if any image failed."""
    total, failures = len(places.images), 0
    with ExitStack() as stack:
        lines = stack.enter_context(closing(JsonLines(places.output)))
        coco = places.coco and CocoExport(places.coco, questions.classes, total, model)
        if coco:
            stack.callback(coco.close)
        for index, outcome in enumerate(progress(outcomes, total, "image")):
            path = str(places.images[index])
            if isinstance(outcome, LaJaxError):
                if places.lone:
                    raise outcome
                failures += 1
                log.error("%s", outcome if path in str(outcome) else f"{path}: {outcome}")
                lines.write({"image": {"path": path}, "error": str(outcome)})
                continue
            result, record = questions.combine(outcome)
            record["image"]["path"] = path
            if coco:
                coco.add(places.names[index], record)
            lines.write(record)
            if places.annotated:
                save_image(result.draw(), places.annotated[index])
    if places.annotated and places.lone:
        log.info("Wrote %s", places.annotated[0])
    if failures:
        log.error("%d of %d images failed, for the reasons above.", failures, total)
    return 1 if failures else 0


if __name__ == "__main__":
    leave(main())
