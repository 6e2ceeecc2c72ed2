"""Convert a checkpoint to another layout or type. With no target, describe it.

examples:
  la-jax convert demo
  la-jax convert demo demo-q4_k.gguf --type q4_k
  la-jax convert my-run my-model
  la-jax convert my-run my-adapter --layout peft
  la-jax convert nvidia/LocateAnything-3B model.orbax
"""

from la_jax.runs import signals

if __name__ == "__main__":
    signals.exit_when_interrupted()  # before the slow imports

import argparse
from collections.abc import Sequence
from pathlib import Path

from la_jax.checkpoints import open_checkpoint
from la_jax.cli.console import leave, run
from la_jax.cli.flags import count, new_parser
from la_jax.conversion import LAYOUTS, check_target, convert, describe


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.target is None and (args.type or args.layout):
        parser.error("--type and --layout need a target")
    return run(lambda: _convert(args))


def _convert(args: argparse.Namespace) -> None:
    if args.target is not None:
        check_target(args.target, args.layout, args.type)  # before any download
    checkpoint = open_checkpoint(args.source, args.mmproj, args.revision, base=args.base)
    if args.target is None:
        print(describe(checkpoint))
    else:
        options = {"layout": args.layout, "threads": args.threads, "progress": True}
        convert(checkpoint, args.target, args.type, **options)


def _parser() -> argparse.ArgumentParser:
    parser = new_parser("convert", __doc__)
    add = parser.add_argument
    add("source", help="a folder, a GGUF file, a fine-tuned run, an adapter, a Hub id, or demo")
    add(
        "target",
        nargs="?",
        type=Path,
        help="NAME.gguf for locate-anything.cpp's layout, NAME.orbax for an Orbax checkpoint, "
        "NAME for a Hugging Face folder",
    )
    add(
        "--type",
        type=str.lower,
        choices=list(dict.fromkeys(name for layout in LAYOUTS.values() for name in layout.types)),
        help="of the weights (default: q8_0 for GGUF; else the source's float type, or bf16)",
    )
    add(
        "--layout",
        choices=list(LAYOUTS),
        help="to write, whatever the target's name; peft keeps a LoRA run's adapters unmerged",
    )
    add("--mmproj", metavar="FILE", help="the vision half of a llama.cpp pair of files")
    add(
        "--base", metavar="MODEL", help="the model under a PEFT adapter (default: the one it names)"
    )
    add("--revision", help="the branch, tag or commit of a Hub model")
    add("--threads", type=count(0), default=0, metavar="N", help="CPU threads (default: 0, all)")
    return parser


if __name__ == "__main__":
    leave(main())
