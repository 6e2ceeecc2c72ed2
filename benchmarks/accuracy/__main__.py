"""Measure the error of the CPU kernels on trained weights. Exits with 1 if a bound fails.

python -m benchmarks.accuracy --photos PICTURE_OR_FOLDER ...
"""

import argparse
import sys
from importlib.util import find_spec

from la_jax.cli.console import run
from la_jax.errors import CheckpointError, LaJaxError
from la_jax.formats import Format
from la_jax.processing.folders import find_images
from la_jax.processing.images import read_image

FORMATS = ("bf16", "q8_0", "q6_k", "q5_k", "q4_k")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument(
        "--photos", nargs="+", default=[], help="without them, the vision model is left out"
    )
    parser.add_argument(
        "--formats",
        nargs="*",
        choices=FORMATS,
        default=["q8_0", "q4_k"],
        help="of the language model's weights; with none, it is left out (default: %(default)s)",
    )
    args = parser.parse_args()
    if not args.photos and not args.formats:
        parser.error("there is nothing to measure: give --photos, or one of the formats")
    return args


def measure(args: argparse.Namespace) -> int:
    images = [read_image(path) for path in find_images(args.photos)] if args.photos else []
    if not (find_spec("torch") and find_spec("transformers")):
        raise LaJaxError('This needs the accuracy extra: pip install ".[accuracy]".')
    import jax
    import torch
    import transformers

    from benchmarks.accuracy import language, vision
    from benchmarks.accuracy.report import Report
    from la_jax.ops import native

    jax.config.update("jax_platforms", "cpu")
    torch.set_num_threads(1)  # its idle threads spin, on the cores that XLA needs
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # it lists each tensor of SigLIP's text tower
    if obstacle := native.support().obstacle:
        raise LaJaxError(f"There are no kernels to measure: {obstacle}.")
    report = Report()
    report.paragraph(f"Kernels: {native.support().instruction_sets[0]}.")
    try:
        if args.formats:
            language.measure(report, [Format[name.upper()] for name in args.formats])
        if images:
            vision.measure(report, images)
    except OSError as error:  # how transformers reports a failed download
        raise CheckpointError(" ".join(str(error).split())) from error
    print("\n".join(f"- FAILED: {failure}" for failure in report.failures) or "All bounds hold.")
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(run(lambda: measure(parse())))
