"""Convert, merge and split datasets. With no --format, count their images and boxes.

examples:
  la-jax dataset demo
  la-jax dataset demo shapes --format yolo --val 0.2
  la-jax dataset monday.json review/ merged --format coco
  la-jax dataset labels.json --review
"""

from la_jax.runs import signals

if __name__ == "__main__":
    signals.exit_when_interrupted()  # before the slow imports

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from la_jax.cli import flags
from la_jax.cli.console import leave, progress, run, show
from la_jax.data.read import read_splits
from la_jax.data.write import FORMATS, Counts, check_target, gather, review_order, write_dataset
from la_jax.errors import OptionError


def main(argv: Sequence[str] | None = None) -> int:
    parser = flags.new_parser("dataset", __doc__)
    parser.usage = "%(prog)s SOURCE... [TARGET --format FORMAT] [flags]"
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="datasets in any format, and then a new folder")
    add("--format", choices=list(FORMATS), help="of the new folder")
    add("--val", type=float, metavar="SHARE", help="of the images (default: as in the sources)")
    add("--test", type=float, metavar="SHARE", help="likewise")
    add("--seed", type=flags.count(0), default=0, metavar="N", help="for those splits (default: 0)")
    add(
        "--review",
        action="store_true",
        help="put first the images most likely to be wrong; with no --format, list them",
    )
    flags.add_reading_flags(parser.add_argument_group("sources"), "all")
    args = parser.parse_intermixed_args(argv)
    if args.format and len(args.paths) < 2:
        parser.error("give a source and a target")
    if not args.format and (args.val is not None or args.test is not None):
        parser.error("--val and --test need a target and --format")
    return run(lambda: _run(args), also_on=[signal.SIGTERM])


def _run(args: argparse.Namespace) -> None:
    paths, shares = list(args.paths), {"val": args.val, "test": args.test, "seed": args.seed}
    if "" in paths:
        raise OptionError("A path is empty: name a dataset or a folder.")
    if args.format:
        target = check_target(paths.pop(), args.format, **shares)
    elif len(paths) > 1 and not os.path.lexists(paths[-1]):
        raise OptionError(f"{paths[-1]} is not there: to write it, give --format.")
    sources = [read_splits(path, args.images, **flags.reading_options(args)) for path in paths]
    if args.format:
        options = {"review_first": args.review, "progress": progress, **shares}
        show(write_dataset(sources, target, args.format, **options))
    elif args.review:
        for path, confidence in review_order(sources):
            sys.stdout.buffer.write(
                b"%.4f\t%s\n" % (confidence, os.fsencode(os.path.relpath(path)))
            )
    else:
        show(Counts.of(*gather(sources)))


if __name__ == "__main__":
    leave(main())
