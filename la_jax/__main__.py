"""`la-jax COMMAND`, which is the same as `python -m la_jax.COMMAND`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from la_jax.runs import signals

COMMANDS = {
    "detect": "find things in images",
    "dataset": "convert, merge, split and count datasets",
    "serve": "answer requests over HTTP, and show a page to try the model on",
    "evaluate": "score a model on annotated images",
    "finetune": "train a model on your own annotations",
    "convert": "write a model in another layout or quantization",
    "check": "test a model on this machine, and print a report",
}


def main(argv: Sequence[str] | None = None) -> int:
    from la_jax.cli.flags import new_parser

    words = list(sys.argv[1:] if argv is None else argv)
    listing = "\n".join(f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items())
    parser = new_parser("", f"LocateAnything-3B in JAX.\n\ncommands:\n{listing}")
    parser.usage = "la-jax COMMAND [flags]"
    parser.epilog = "la-jax COMMAND --help lists a command's flags."
    parser.add_argument("command", choices=list(COMMANDS), help=argparse.SUPPRESS)
    if not words:
        parser.error(f"give a command: {', '.join(COMMANDS)}")
    command = parser.parse_args(words[:1]).command
    return import_module(f"la_jax.{command}").main(words[1:])


def script() -> None:
    signals.exit_when_interrupted()  # before the slow imports
    from la_jax.cli.console import leave

    leave(main())


if __name__ == "__main__":
    script()
