"""Measure a model on a dataset, score predictions made elsewhere, or compare two runs.

  la-jax evaluate --model demo --annotations demo --output runs/demo
  la-jax evaluate --annotations instances.json --predictions results.json --output runs/scored
  la-jax evaluate --compare runs/first runs/second

Repeat a command to resume its run.
"""

from la_jax.runs import signals

if __name__ == "__main__":
    signals.exit_when_interrupted()  # before the slow imports

import argparse
import logging
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from la_jax import evaluation
from la_jax.cli import flags
from la_jax.cli.console import collecting_garbage_after, leave, progress, run, show
from la_jax.cli.flags import READING_FLAGS, add_dataset_flags, reading_options
from la_jax.cli.processes import add_process_flags, find_processes, join
from la_jax.evaluation.comparison import RESAMPLES
from la_jax.evaluation.questions import AskFor, Protocol
from la_jax.evaluation.run import Selection
from la_jax.files.paths import public_name
from la_jax.filters import Filters

log = logging.getLogger("la_jax.evaluate")

# The flags that have a meaning without a model.
_SHARED_FLAGS = {"annotations", "images", "output", *READING_FLAGS}
_SCORE_FLAGS = {"predictions", *vars(Selection()), *vars(Filters()), *_SHARED_FLAGS}
_COMPARE_FLAGS = {"compare", "resamples", "seed", *_SHARED_FLAGS}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    given = {name for name, value in vars(args).items() if value != parser.get_default(name)}
    args.command = _cited(sys.argv[1:] if argv is None else argv)
    if args.compare:
        work, needed, unused = _compare, set(), given - _COMPARE_FLAGS
        if not args.annotations:  # each run's dataset is read as that run read it
            unused |= given & {"images", *READING_FLAGS}
    elif args.predictions:
        work, needed, unused = _score, {"output"}, given - _SCORE_FLAGS
    else:
        work, needed, unused = _evaluate, {"annotations", "output"}, given & {"resamples"}
    if given & {"num_processes", "process_id"}:
        needed |= {"num_processes", "process_id"}
    if "subset_seed" in given:
        needed |= {"subset"}
    if args.predictions and args.held_out == "":
        parser.error("give --held-out the fine-tuning run's folder")
    if missing := needed - given:
        parser.error(f"give {_spelled(missing)}")

    def command() -> None:
        if unused:
            log.warning(
                "Ignoring %s, which this form of the command has no use for.", _spelled(unused)
            )
        work(args)

    return run(command)


def _parser() -> argparse.ArgumentParser:
    parser = flags.new_parser("evaluate", __doc__)
    add = parser.add_argument
    add("--output", metavar="RUN", help="the folder for the answers, the metrics and the report")
    choose = parser.add_mutually_exclusive_group().add_argument
    choose("--limit", **_number(), help="take only the first N images")
    choose("--subset", **_number(), help="take only N images, drawn at random")
    add("--subset-seed", **_number(0), default=0, help="for that draw (default: %(default)s)")
    add(
        "--held-out",
        nargs="?",
        const="",
        metavar="RUN",
        help="take only the images that this fine-tuning run validated on (default: --model)",
    )
    add_dataset_flags(parser)

    add = parser.add_argument_group("questions").add_argument
    add(
        "--ask-for",
        choices=get_args(AskFor),
        help="ask each image for all classes, as detect would, for those that it was checked for, "
        "or for those present in it, as the paper does (default: all; on LVIS, checked)",
    )
    add("--classes-per-query", **_number(), help=flags.GROUP_HELP)
    add(
        "--protocol",
        choices=get_args(Protocol),
        default="default",
        help="paper takes the paper's questions, parser, sampling and token limits, with no guard",
    )
    flags.add_filter_flags(parser)
    flags.add_tile_flags(parser)
    flags.add_model_flags(parser)
    flags.add_decoding_flags(parser)

    add_process_flags(parser)

    add = parser.add_argument_group("without a model").add_argument
    add(
        "--predictions",
        metavar="FILE",
        help="score detect's lines, COCO results, the paper's JSONL or a run's",
    )
    add("--compare", nargs=2, metavar="RUN", help="give the second run's metrics minus the first's")
    add("--resamples", **_number(), default=RESAMPLES, help="for --compare (default: %(default)s)")
    return parser


def _number(least: int = 1) -> dict[str, Any]:
    return {"type": flags.count(least), "metavar": "N"}


def _cited(words: Sequence[str]) -> str:
    """The command, without the folders that its paths lie in."""
    flags_and_values = (re.split(r"(?<==)", w, maxsplit=1) if w[:2] == "--" else [w] for w in words)
    return shlex.join(
        ["la-jax", "evaluate", *("".join(map(public_name, w)) for w in flags_and_values)]
    )


def _spelled(names: set[str]) -> str:
    spellings = (name.replace("_", "-").replace("guard", "no-guard") for name in sorted(names))
    return " and ".join(f"--{name}" for name in spellings)


def _evaluate(args: argparse.Namespace) -> None:
    processes = find_processes(args, args.output)
    job = evaluation.Run(
        _dataset(args, args.annotations),
        args.output,
        **_selection(args),
        **flags.filter_options(args),
        command=args.command,
        protocol=args.protocol,
        ask_for=args.ask_for,
        classes_per_query=args.classes_per_query,
        **flags.decoding_options(args),
        **flags.tile_options(args),
    )
    join(processes, args)
    first = processes.index == 0
    locator = flags.load_locator(args)
    bar = progress if first else None
    job.answer(locator, batch_size=args.batch_size, progress=bar, processes=processes)
    processes.leave()
    if first:
        with collecting_garbage_after(0):  # scoring keeps millions of objects
            _show(job.finish(), Path(args.output) / "report.html")


@collecting_garbage_after(0)
def _score(args: argparse.Namespace) -> None:
    dataset = _dataset(args, args.annotations or args.predictions)
    options = _selection(args) | flags.filter_options(args)
    result = evaluation.score(
        args.predictions, dataset, args.output, **options, command=args.command
    )
    _show(result, Path(args.output) / "report.html")


def _compare(args: argparse.Namespace) -> None:
    first, second = args.compare
    dataset = _dataset(args, args.annotations) if args.annotations else None
    seed = flags.decoding_options(args).get("seed", 0)
    comparison = evaluation.compare(
        first, second, dataset, resamples=args.resamples, seed=seed, progress=progress
    )
    if args.output:
        comparison.save(args.output)
    _show(comparison, Path(args.output) / "comparison.html" if args.output else None)


def _dataset(args: argparse.Namespace, annotations: str) -> evaluation.Dataset:
    return evaluation.read_dataset(annotations, args.images, **reading_options(args))


def _selection(args: argparse.Namespace) -> dict[str, Any]:
    chosen = {name: getattr(args, name) for name in vars(Selection())}
    return chosen | {"held_out": args.model if args.held_out == "" else args.held_out}


def _show(result: evaluation.Evaluation | evaluation.Comparison, report: Path | None) -> None:
    show(result)
    if report:
        log.info("The report is %s.", report)


if __name__ == "__main__":
    leave(main())
