"""Check that a model computes correctly on this machine. Prints a report to put in a bug report.

examples:
  la-jax check --model demo
  la-jax check --model my-model.gguf --precision int8
  la-jax check --image parity_image.png

The exit status is 1 if any part fails.
"""

from la_jax.runs import signals

if __name__ == "__main__":
    signals.exit_when_interrupted()  # before the slow imports

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from PIL import Image

from la_jax import demo, prompts
from la_jax.cli import flags
from la_jax.cli.console import leave, run
from la_jax.processing.images import read_image
from la_jax.runtime.settings import limit_threads

if TYPE_CHECKING:
    from la_jax.checking.report import Part
    from la_jax.locator import Locator


def main(argv: Sequence[str] | None = None) -> int:
    parser = flags.new_parser("check", __doc__ or "")
    parser.add_argument(
        "--image",
        metavar="FILE",
        default=demo.SAMPLE,
        help="to check and time the model on (default: the demo's sample); with "
        "locate-anything.cpp's parity_image.png, the published boxes are compared too",
    )
    flags.add_model_flags(parser)
    args = parser.parse_args(argv)
    return run(lambda: _check(args))


def _check(args: argparse.Namespace) -> int:
    image = read_image(demo.resolve(args.image, demo.SAMPLE))  # before any download
    limit_threads(args.threads)  # before the next imports start JAX
    import jax

    from la_jax.checking.report import Report, describe_model, describe_system, device_of

    report = Report()
    try:
        with report.keeping_warnings():
            report.facts |= describe_system()
            with report.attempting("loading"):
                locator = flags.load_locator(args)
                report.facts |= describe_model(args.model, locator)
            if report.failures:
                return 1
            with jax.default_device(device_of(locator)):
                report.run(_parts(locator, args, image))
    finally:  # after Ctrl-C too: a part that hangs must not hide the others
        print(report)
    return 1 if report.failures else 0


def _parts(locator: "Locator", args: argparse.Namespace, image: Image.Image) -> list["Part"]:
    from la_jax.checking import answers
    from la_jax.checking.arithmetic import operation_parts, stage_parts
    from la_jax.checking.report import Finding, Part

    def demo_boxes() -> Finding:
        choices = {
            name: getattr(args, name) for name in ("precision", "vision_precision", "device")
        }
        return answers.demo_boxes(locator.load(demo.MODEL, **choices))

    classes = (answers.PUBLISHED if answers.is_cats(image) else answers.DEMO).classes
    return [
        *operation_parts(locator.config, locator.params),
        *stage_parts(locator, image, prompts.detect(classes)),
        Part("demo model's boxes", demo_boxes),
        Part("published boxes", lambda: answers.published_boxes(locator, image)),
        Part("speed", lambda: answers.speed(locator, image, classes)),
    ]


if __name__ == "__main__":
    leave(main())
