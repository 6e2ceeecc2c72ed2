"""Find things in images. Prints one line of JSON for each image.

examples:
  la-jax detect --model demo --classes "red square" "green circle" --annotated annotated.png
  la-jax detect --input photos/ --classes cat remote --coco labels.json
  la-jax detect --input screen.png --task gui --query "the search button"
  la-jax detect --input clip.mp4 --every 10 --classes car --output cars.jsonl --annotated cars.mp4

Repeat a command that writes --output, --coco or --yolo to resume it.
"""

from la_jax.runs import signals

if __name__ == "__main__":
    signals.exit_when_interrupted()  # before the slow imports

import argparse
import importlib.util
import logging
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import filterfalse

from la_jax.cli import flags
from la_jax.cli.console import leave, progress, run
from la_jax.cli.detect_flags import (
    add_place_flags,
    add_question_flags,
    check_distinct,
    read_places,
    read_questions,
)
from la_jax.errors import LaJaxError, OptionError, install_extra
from la_jax.files import is_stream
from la_jax.files.paths import public_name
from la_jax.filters import Filters
from la_jax.labelling.job import Job
from la_jax.labelling.outputs import summary
from la_jax.labelling.plan import Plan
from la_jax.processing.images import Frame
from la_jax.runs.journal import locked

log = logging.getLogger("la_jax")

FIGURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg", ".html")


def main(argv: Sequence[str] | None = None) -> int:
    parser = flags.new_parser("detect", __doc__ or "")
    parser.usage = "%(prog)s --input PATH... (--classes | --query | --prompt) TEXT... [flags]"
    add_question_flags(parser)
    add_place_flags(parser)
    flags.add_filter_flags(parser)
    flags.add_tile_flags(parser)
    flags.add_model_flags(parser)
    flags.add_decoding_flags(parser)
    args = parser.parse_args(argv)
    return run(lambda: _detect(args), quiet=args.quiet, also_on=[signal.SIGTERM])


def _detect(args: argparse.Namespace) -> int:
    # Loading may mean a download of gigabytes, so whatever can fail without it fails first.
    began, plan = time.monotonic(), _read_plan(args)
    with ExitStack() as stack:
        # Of many drawings the first stands for all: runs on other images may share their folder.
        others = filter(None, [*plan.annotated[:1], plan.attention])
        written = list(dict.fromkeys([*plan.resumable, *others]))
        for path in filterfalse(is_stream, written):
            busy = f"Another command is writing {path}: wait for it, or choose other outputs."
            stack.enter_context(locked(path, busy))
        first_image = _first_image(plan)
        locator = flags.load_locator(args)
        check_distinct(written, locator.files)
        job = stack.enter_context(closing(Job(plan, locator, first_image)))
        try:
            job.run(progress)
        finally:
            with signals.postponed():
                job.save()
        if plan.annotated and plan.is_one_image:
            log.info("Wrote %s", plan.annotated[0])
        log.info(
            "%s", summary((record for _, record in job.outputs.records()), time.monotonic() - began)
        )
        return 1 if job.outputs.failures else 0


def _read_plan(args: argparse.Namespace) -> Plan:
    questions = read_questions(args)
    options = flags.decoding_options(args) | flags.tile_options(args)
    filters = Filters(**flags.filter_options(args))
    for flag in "coco", "yolo":
        if getattr(args, flag) and args.task == "point":
            raise OptionError(
                f"{flag.upper()} annotations hold boxes, not points: leave out --{flag}."
            )
    plan = Plan(
        questions=questions,
        options=options,
        batch_size=args.batch_size,
        filters=filters,
        model=public_name(args.model),
        restart=args.restart,
        **read_places(args),
    )
    if plan.attention:
        _check_attention(plan)
    return plan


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


def _first_image(plan: Plan) -> Frame | None:
    """A lone input is tried at once, and so is the first if none exists. Only an image is kept."""
    first, is_alone = plan.sources[0], len(plan.sources) == 1
    if plan.sources.arriving:
        return None
    if is_alone and (plan.is_one_image or plan.attention):
        return next(plan.reading.frames(first))
    if (is_alone and first.is_named and first.path.is_file()) or not any(
        s.path.exists() for s in plan.sources
    ):
        next(plan.reading.frames(first))
    return None


if __name__ == "__main__":
    leave(main())
