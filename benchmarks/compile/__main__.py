"""Compile every stage at full size for accelerators that need not be there. Nothing is run.

    python -m benchmarks.compile [--targets t4 a100 h100 v5e]
    python -m benchmarks.compile --targets a100 --training 8

It prints each stage's memory and the bytes that it moves. The exit status is 1 if a stage does not
fit, or a target cannot be compiled for. The cards need the cuda extra, and the TPU the tpu extra.
"""

import argparse
import os
import shutil
import subprocess
import sys

from benchmarks.compile import targets

STAGES = ["load", "vision", "image", "query", "step", "batch"]


def main(words: list[str]) -> int:
    args = _parser().parse_args(words)
    if args.child:
        return _compile(args)
    failed = False
    for name in args.targets:
        target = targets.TARGETS[name]
        prefix = _cutting_off() if targets.is_installed("libtpu") else []
        if obstacle := targets.obstacle(target) or (_NO_NAMESPACE if prefix is None else None):
            print(f"error: {name} is not compiled, because {obstacle}.", file=sys.stderr)
            failed = True
            continue
        command = [*(prefix or []), sys.executable, "-m", __package__, *words, "--child", name]
        failed |= subprocess.run(command, env=targets.environment(target)).returncode != 0
    return int(failed)


_NO_NAMESPACE = (
    "libtpu is installed and may only start with no network: allow `unshare -n`, or run as root"
)


def _cutting_off() -> list[str] | None:
    """What starts a command in a network namespace with no way out, if that is allowed here.

    Importing JAX can load libtpu, which asks the cloud's metadata service at start-up.
    """
    if not shutil.which("unshare"):
        return None
    prefix = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    return None if subprocess.run([*prefix, "true"], capture_output=True).returncode else prefix


def _compile(args: argparse.Namespace) -> int:
    wanted = {**targets.TPU_VARIABLES, "JAX_PLATFORMS": "cpu"}
    is_safe = targets.is_cut_off() and wanted.items() <= os.environ.items()
    if targets.is_installed("libtpu") and not is_safe:
        print("error: libtpu could reach the network: leave out --child.", file=sys.stderr)
        return 1
    from benchmarks.compile import stages, training  # the first to import JAX

    report = training.report if args.training else stages.report
    return int(not report(args.child, args))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--targets", nargs="+", choices=targets.TARGETS, default=list(targets.TARGETS))
    add("--stages", nargs="+", choices=STAGES, default=STAGES)
    add("--format", choices=["bf16", "q8_0", "q6_k", "q5_k", "q4_k"], default="q8_0")
    add(
        "--weights",
        choices=["default", "packed"],
        default="default",
        help="packed: as on a card without room to widen",
    )
    add("--image", nargs=2, type=int, default=[4032, 3024], metavar=("WIDTH", "HEIGHT"))
    add("--training", type=int, metavar="DEVICES", help="compile sharded full training instead")
    add("--child", choices=targets.TARGETS, help=argparse.SUPPRESS)
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
