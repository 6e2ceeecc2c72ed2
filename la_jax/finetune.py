"""Train a model on your own annotations: LoRA by default, over a quantized model too.

  la-jax finetune --model demo --annotations demo --output runs/tuned
  la-jax finetune --annotations train.json --images train/ --validation val.json --output runs/mine
  la-jax evaluate --model runs/mine --annotations test.json --output runs/mine-scored

Ctrl-C and SIGTERM save the run. Repeat a command to resume it.
"""

from la_jax.runs import signals

if __name__ == "__main__":
    signals.exit_when_interrupted()  # before the slow imports

import argparse
import dataclasses
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import Any, get_args

from la_jax.cli import flags
from la_jax.cli.console import leave, progress, run
from la_jax.cli.flags import add_dataset_flags, reading_options
from la_jax.cli.processes import add_process_flags, check_process_flags, find_processes, join
from la_jax.config import Template
from la_jax.runtime.settings import limit_threads
from la_jax.training import Recipe, read_training_set, train
from la_jax.training.recipe import Method
from la_jax.training.start import SAVE_EVERY

_LINGERING = 2  # seconds

_PASSED_ON = "validate_every", "save_every", "micro_batch_size", "patience", "shard", "tensorboard"


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    for flag, value in ("images", args.validation_images), ("split", args.validation_split):
        if value and not args.validation:
            parser.error(f"--validation-{flag} needs --validation")
    if args.steps is not None and args.epochs is not None:
        parser.error("give --steps or --epochs, not both")
    if args.rank is not None and args.method not in (None, "lora"):
        parser.error("--rank needs --method lora")
    check_process_flags(parser, args)
    status = run(lambda: _finetune(args), also_on=[signal.SIGTERM])
    if status and (jax := sys.modules.get("jax")) and jax.distributed.is_initialized():
        # A plain exit waits for the others, which may be waiting for this one. And JAX aborts
        # those that outlive the first.
        time.sleep(_LINGERING if find_processes(args, args.output).index == 0 else 0)
        os._exit(status)
    return status


def _finetune(args: argparse.Namespace) -> None:
    values = {field.name: getattr(args, field.name) for field in dataclasses.fields(Recipe)}
    recipe = Recipe(**{name: value for name, value in values.items() if value is not None})
    processes = find_processes(args, args.output)
    dataset = read_training_set(args.annotations, args.images, **reading_options(args))
    validation = None
    if args.validation:
        reading = reading_options(args) | {"split": args.validation_split, "usual_split": "val"}
        images = args.validation_images or args.images
        validation = read_training_set(args.validation, images, **reading)
    limit_threads(args.threads)  # before training starts JAX
    join(processes, args, share_arrays=True)
    if processes.index:  # the first tells of the progress
        logging.getLogger("la_jax").setLevel(logging.WARNING)
    options = {name: getattr(args, name) for name in _PASSED_ON} | flags.model_options(args)
    train(
        args.model,
        dataset,
        args.output,
        recipe,
        validation=validation,
        progress=progress,
        **options,
    )
    processes.leave()


def _parser() -> argparse.ArgumentParser:
    parser = flags.new_parser("finetune", __doc__)
    add = parser.add_argument
    add(
        "--output",
        required=True,
        metavar="RUN",
        help="a new folder for the checkpoints and the log",
    )
    add_dataset_flags(parser, required=True)
    flags.add_model_flags(parser)
    _add_recipe_flags(parser)

    add = parser.add_argument_group("running (these may change when a run is resumed)").add_argument
    number: dict[str, Any] = {"type": flags.count(), "metavar": "N"}
    add("--validation", metavar="FILE", help="annotations to validate on, in place of --holdout")
    add("--validation-images", metavar="DIR", help="their images' folder (default: as --images)")
    add("--validation-split", metavar="NAME", help="their split, if they have some (default: val)")
    add("--validate-every", **number, help="steps between scores (default: a quarter of the run)")
    add(
        "--save-every",
        **number,
        default=SAVE_EVERY,
        help="steps between checkpoints; ten minutes also bring one (default: %(default)s)",
    )
    add(
        "--micro-batch-size",
        **number,
        help="examples that a device takes at once; a step adds up the gradients of as many "
        "micro-batches as it needs (default: chosen by the examples' size)",
    )
    add("--patience", **number, help="stop once this many scores in a row do not beat the best")
    add(
        "--shard",
        action="store_true",
        help="split the weights, their gradients and the optimizer's state over all devices",
    )
    add("--tensorboard", action="store_true", help="also write the log as TensorBoard events")
    add_process_flags(parser)
    return parser


def _add_recipe_flags(parser: argparse.ArgumentParser) -> None:
    """One flag for each field of `Recipe`, left None unless given."""
    group = parser.add_argument_group("recipe")

    def add(flag: str, meaning: str, kind: Any) -> None:
        default = getattr(Recipe, flag.removeprefix("--").replace("-", "_"))
        meaning += "" if default is None else f" (default: {default})"
        if get_args(kind):
            group.add_argument(flag, help=meaning, choices=get_args(kind))
        else:
            group.add_argument(flag, help=meaning, type=kind, metavar="N" if kind is int else "X")

    add("--method", "lora adapts the language model; every method trains the projector", Method)
    add("--rank", "of the language model's adapters", int)
    add("--vision-rank", "of adapters on the vision tower; 0 leaves it frozen", int)
    add("--epochs", "times to go through the dataset", float)
    add("--steps", "optimizer steps, in place of --epochs", int)
    add("--batch-size", "examples in a step, over all devices", int)
    add(
        "--learning-rate",
        "AdamW's, at its peak (default: 2e-05, or more for a narrow model)",
        float,
    )
    add("--warmup", "the share of the steps before that peak; a cosine decay follows", float)
    add("--weight-decay", "on matrices", float)
    add("--clip-norm", "the largest norm of a step's gradient", float)
    add("--classes-per-query", "the most classes in one question (default: the base's)", int)
    add("--absent-classes", "asked for, on average, for each class that is present", float)
    add("--visual-prompts", "the share of questions that show a class, and do not name it", float)
    add("--template", "the chat template; the official trainer's is worker", Template)
    add("--holdout", "images kept for validation (default: 1 in 20, at most 50)", int)
    add("--seed", "for the adapters, the order and the questions", int)


if __name__ == "__main__":
    leave(main())
