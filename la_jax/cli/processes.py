"""The flags for several processes on one run, which `detect`, `evaluate` and `finetune` share."""

import argparse
import logging
import os

from la_jax.cli import flags
from la_jax.errors import LaJaxError
from la_jax.runs.processes import START_TIMEOUT, Processes
from la_jax.runtime.settings import limit_threads

log = logging.getLogger("la_jax")


def add_process_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several processes (SLURM and MPI set these)").add_argument
    add("--num-processes", type=flags.count(), metavar="N", help="how many share the run")
    add("--process-id", type=flags.count(0), metavar="I", help="which this is, counting from 0")
    add("--coordinator", metavar="HOST:PORT", help="where process 0 waits for the others")
    add(
        "--start-timeout",
        type=flags.count(),
        default=START_TIMEOUT,
        metavar="SECONDS",
        help="how long to wait for the others to start (default: %(default)s)",
    )


def check_process_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if (args.num_processes is None) != (args.process_id is None):
        parser.error("give both --num-processes and --process-id")


def find_processes(args: argparse.Namespace, output: str) -> Processes:
    if args.num_processes:
        return Processes(args.process_id, args.num_processes, args.coordinator)
    return Processes.detect(output, args.coordinator)


def join(processes: Processes, args: argparse.Namespace, share_arrays: bool = False) -> None:
    if processes.count > 1:
        limit_threads(args.threads)  # before joining imports JAX
        place = processes.index, processes.count, processes.coordinator
        log.info("Process %d of %d: connecting at %s.", *place)
        try:
            processes.join(share_arrays=share_arrays, timeout=args.start_timeout)
        except LaJaxError as error:
            log.error("%s", error)
            os._exit(1)  # a plain exit has JAX complain at length of those that are missing
