"""Measure a model on a dataset, score predictions made elsewhere, or compare two runs.

  la-jax evaluate --model demo --annotations demo --output runs/demo
  la-jax evaluate --annotations instances.json --predictions results.json --output runs/scored
  la-jax evaluate --compare runs/first runs/second

Repeat a command to resume its run.
"""

from la_jax.cli import signals

if __name__ == "__main__":
    signals.exit_when_interrupted()  # before the slow imports

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from la_jax import evaluation
from la_jax.cli import flags
from la_jax.cli.running import leave, progress, run
from la_jax.evaluation.comparison import RESAMPLES
from la_jax.evaluation.questions import AskFor, Protocol

log = logging.getLogger("la_jax.evaluate")

# The flags that have a meaning without a model.
_SCORE_FLAGS = {"predictions", "annotations", "images", "output", "limit"}
_COMPARE_FLAGS = {"compare", "annotations", "output", "resamples", "seed"}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    given = {name for name, value in vars(args).items() if value != parser.get_default(name)}
    if args.compare:
        work, needed, unused = _compare, set(), given - _COMPARE_FLAGS
    elif args.predictions:
        work, needed, unused = _score, {"output"}, given - _SCORE_FLAGS
    else:
        work, needed, unused = _evaluate, {"annotations", "output"}, given & {"resamples"}
    if given & {"num_processes", "process_id"}:
        needed |= {"num_processes", "process_id"}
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
    add("--annotations", metavar="FILE", help="COCO, LVIS, MDETR, ODVG, the paper's JSONL, or demo")
    add("--images", metavar="DIR", help="the images' folder (default: that of the annotations)")
    add("--output", metavar="RUN", help="the folder for the answers, the metrics and the report")
    add("--limit", type=flags.count(), metavar="N", help="take only the first N images")

    add = parser.add_argument_group("questions").add_argument
    add(
        "--ask-for",
        choices=get_args(AskFor),
        default="present",
        help="ask each image for the classes present in it, as the paper does, or for all, "
        "as a detector is asked (default: %(default)s)",
    )
    add(
        "--classes-per-query",
        type=flags.count(),
        metavar="N",
        help="split longer lists of classes over several questions (default: ask at once)",
    )
    add(
        "--protocol",
        choices=get_args(Protocol),
        default="default",
        help="paper takes the paper's prompts, parser, sampling and token limits, with no guard",
    )
    flags.add_tile_flags(parser)
    flags.add_model_flags(parser)
    flags.add_decoding_flags(parser)

    add = parser.add_argument_group("several processes (SLURM and MPI set these)").add_argument
    add("--num-processes", type=flags.count(), metavar="N", help="how many share the run")
    add("--process-id", type=flags.count(0), metavar="I", help="which this is, counting from 0")
    add("--coordinator", metavar="HOST:PORT", help="where process 0 waits for the others")

    add = parser.add_argument_group("without a model").add_argument
    add(
        "--predictions",
        metavar="FILE",
        help="score detect's lines, COCO results, the paper's JSONL or a run's",
    )
    add("--compare", nargs=2, metavar="RUN", help="give the second run's metrics minus the first's")
    add(
        "--resamples",
        type=flags.count(),
        default=RESAMPLES,
        metavar="N",
        help="for the comparison's bootstrap (default: %(default)s)",
    )
    return parser


def _spelled(names: set[str]) -> str:
    spellings = (name.replace("_", "-").replace("guard", "no-guard") for name in sorted(names))
    return " and ".join(f"--{name}" for name in spellings)


def _evaluate(args: argparse.Namespace) -> None:
    if args.num_processes:
        processes = evaluation.Processes(args.process_id, args.num_processes, args.coordinator)
    else:
        processes = evaluation.Processes.detect(args.output, args.coordinator)
    job = evaluation.Run(
        evaluation.read_dataset(args.annotations, args.images),
        args.output,
        limit=args.limit,
        protocol=args.protocol,
        ask_for=args.ask_for,
        classes_per_query=args.classes_per_query,
        **flags.decoding_options(args),
        **flags.tile_options(args),
    )
    if processes.count > 1:
        from la_jax.runtime.settings import limit_threads

        limit_threads(args.threads)  # before joining imports JAX
        log.info(
            "Process %d of %d: meeting at %s.",
            processes.index,
            processes.count,
            processes.coordinator,
        )
    processes.join()
    first = processes.index == 0
    locator = flags.load_locator(args)
    bar = progress if first else None
    job.answer(locator, batch_size=args.batch_size, progress=bar, processes=processes)
    processes.leave()
    if first:
        _show(job.finish(), args.output)


def _score(args: argparse.Namespace) -> None:
    dataset = evaluation.read_dataset(args.annotations or args.predictions, args.images)
    _show(evaluation.score(args.predictions, dataset, args.output, limit=args.limit), args.output)


def _compare(args: argparse.Namespace) -> None:
    first, second = args.compare
    dataset = evaluation.read_dataset(args.annotations) if args.annotations else None
    seed = flags.decoding_options(args).get("seed", 0)
    comparison = evaluation.compare(
        first, second, dataset, resamples=args.resamples, seed=seed, progress=progress
    )
    if args.output:
        comparison.save(args.output)
    print(comparison)


def _show(result: evaluation.Evaluation, output: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # names from the dataset may not fit a plain terminal
    print(str(result).encode(encoding, "backslashreplace").decode(encoding))
    log.info("The report is %s.", Path(output) / "report.html")


if __name__ == "__main__":
    leave(main())
