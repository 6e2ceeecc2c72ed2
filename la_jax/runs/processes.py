"""Several processes on one run, which share a folder and talk through `jax.distributed`.

`Processes` finds this one's place and joins the others. `Team` lets those that have joined agree.
"""

import json
import os
import re
import socket
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from la_jax.errors import LaJaxError, OptionError, TrainingError

START_TIMEOUT = 300  # seconds that a process waits for the others to start

_BEFORE_ABORT = 30  # seconds more, after which JAX gives up too
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_FIRST_PORT = 61000  # Linux hands out no port from here on by itself
_PATIENCE = 30 * 24 * 3600  # seconds that a process waits for the others to finish

# JAX's own detection is private, reads only os.environ, and does not know PMI.
# Each launcher's variables: the rank, the count, and the same two within one machine.
_LAUNCHERS = (
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
)

Value = TypeVar("Value")

_LOST_CONTACT = re.compile("Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED")
_MESSAGE_BYTES = 1024  # messages are padded to a multiple, because each length compiles


@dataclass(frozen=True)
class Processes:
    """This process's place among those of a run."""

    index: int = 0
    count: int = 1
    coordinator: str | None = None  # HOST:PORT, where the first process listens
    gpus: tuple[int, ...] | None = None  # its share of those that it sees; None for all

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.count:
            raise OptionError(f"There is no process {self.index} of {self.count}: count from 0.")
        address = re.fullmatch(r"\S+:([0-9]{1,5})", self.coordinator or "")
        if self.count > 1 and not (address and 0 < int(address[1]) < 2**16):
            raise OptionError(
                f"{self.count} processes need a place to meet: give --coordinator HOST:PORT, "
                "with the host of the first and a free port."
            )

    @classmethod
    def detect(
        cls, run: str, coordinator: str | None = None, environ: Mapping[str, str] = os.environ
    ) -> "Processes":
        """What SLURM or MPI put in the environment, and nothing else. `run` chooses the port."""
        for names in _LAUNCHERS:
            index, count, local_index, local_count = (_number(environ.get(n, "")) for n in names)
            if index is None or count is None:
                continue
            one_machine = local_count == count or environ.get("SLURM_JOB_NUM_NODES") == "1"
            host = _LOOPBACK[0] if one_machine else _first_host(environ)
            job = f"{environ.get('SLURM_JOB_ID')} {run}".encode(errors="replace")
            guess = host and f"{host}:{_FIRST_PORT + zlib.crc32(job) % 4096}"
            if local_index is None:  # srun can set PMI's first two variables without the others
                local_index = _number(environ.get("SLURM_LOCALID", ""))
            gpus = _own_gpus(environ, local_index, local_count or _slurm_local_count(environ))
            return cls(index, count, coordinator or guess, gpus)
        return cls()

    def share(self, items: Sequence[Value]) -> Sequence[Value]:
        """It does not depend on what is done, so the processes need not agree on that."""
        return items[self.index :: self.count]

    def join(self, *, share_arrays: bool = False, timeout: float = START_TIMEOUT) -> None:
        """Wait for the others to start. Call it before a model is loaded.

        Training needs `share_arrays`, for which the CPU opens further ports. After a failure the
        process must end, or JAX aborts it.
        """
        if self.count == 1:
            return
        host, _, port = str(self.coordinator).rpartition(":")
        if self.index == 0:
            _check_port(host, int(port))
        import jax

        jax.config.update("jax_cpu_collectives_implementation", "gloo" if share_arrays else None)
        jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
        failures: list[Exception] = []

        def connect() -> None:
            try:
                jax.distributed.initialize(
                    self.coordinator,
                    self.count,
                    self.index,
                    self.gpus,
                    cluster_detection_method="deactivate",  # it would call on clouds' servers
                    coordinator_bind_address=self.coordinator if host in _LOOPBACK else None,
                    initialization_timeout=int(timeout) + _BEFORE_ABORT,
                    shutdown_timeout_seconds=_PATIENCE,
                )
            except Exception as error:
                failures.append(error)

        # JAX hears no Ctrl-C while it waits, and ends its wait by aborting with a stack dump.
        thread = threading.Thread(target=connect, daemon=True)
        thread.start()
        thread.join(timeout)
        if thread.is_alive():
            raise LaJaxError(
                f"Not all {self.count} processes have reached {self.coordinator} in {timeout:g} s: "
                "start each once, with the same --coordinator, or raise --start-timeout."
            )
        if failures:
            raise failures[0]

    def leave(self) -> None:
        """Wait for the others to finish."""
        if self.count > 1:
            import jax

            jax.distributed.shutdown()


class Team:
    """The processes that have joined, or this one alone. All make the same calls, in one order."""

    def __init__(self) -> None:
        import jax

        joined = jax.distributed.is_initialized()
        self.index: int = jax.process_index() if joined else 0
        self.count: int = jax.process_count() if joined else 1
        self.is_first = self.index == 0

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, which JSON must be able to hold."""
        if self.count == 1:
            return [value]
        from jax.experimental import multihost_utils

        text = json.dumps(value).encode()
        longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
        padded = np.frombuffer(text.ljust(longest + -longest % _MESSAGE_BYTES), np.uint8)
        return [json.loads(each.tobytes()) for each in multihost_utils.process_allgather(padded)]

    def largest(self, *numbers: int) -> list[int]:
        return [max(each) for each in zip(*self.gather([*map(int, numbers)]), strict=True)]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block is refused in any process it is in all, so that none waits for ever."""
        try:
            yield
        except LaJaxError as error:
            self.gather(str(error))
            raise
        for index, refusal in enumerate(self.gather("")):
            if refusal:
                raise TrainingError(f"In process {index}: {refusal}")

    def by_first(self, work: Callable[..., Value], *arguments: Any) -> Value:
        """Only the first process does it. All get the result."""
        with self.together():
            result: Any = work(*arguments) if self.is_first else None
        return self.gather(result)[0]

    @contextmanager
    def in_contact(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            if self.count == 1 or not _LOST_CONTACT.search(str(error)):
                raise
            raise TrainingError(
                "Another process of the run has ended, or cannot be reached: "
                "start them all again, and the run resumes."
            ) from error


def _check_port(host: str, port: int) -> None:
    """JAX can crash on one that is taken."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    address = host.strip("[]") if host in _LOOPBACK else "", port
    try:
        socket.create_server(address, family=family).close()
    except OSError as error:
        raise LaJaxError(
            f"Cannot listen at {host}:{port} ({error.strerror}): choose another --coordinator."
        ) from error


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _own_gpus(
    environ: Mapping[str, str], local_index: int | None, local_count: int | None
) -> tuple[int, ...] | None:
    """Of those that this process sees, or None if all are its own."""
    listed = environ.get("CUDA_VISIBLE_DEVICES")
    seen = len(listed.split(",")) if listed is not None else 0  # 0 for an unknown number
    # A launcher that gave each process its own GPUs has numbered them from 0 in every one.
    per_task = "SLURM_GPUS_PER_TASK" in environ or "gpu" in environ.get("SLURM_TRES_PER_TASK", "")
    if local_index is None or local_count == 1 or seen == 1 or per_task:
        return None
    if seen and local_count and seen < local_count:
        return None  # too few to be the whole machine's
    each = seen // local_count if seen and local_count else 1
    return tuple(range(local_index * each, (local_index + 1) * each))


def _slurm_local_count(environ: Mapping[str, str]) -> int | None:
    """From a list such as 2(x3),1, which has a count for each machine."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, machines in runs for _ in range(int(machines or 1))]
    machine = _number(environ.get("SLURM_NODEID", "")) or 0
    return counts[machine] if machine < len(counts) else None


def _first_host(environ: Mapping[str, str]) -> str | None:
    if address := re.search(r"tcp://([0-9.]+)", environ.get("OMPI_MCA_orte_hnp_uri", "")):
        return address[1]
    # mpirun starts its daemons as a step that may leave out the first node.
    mpirun = "OMPI_COMM_WORLD_RANK" in environ or "MPI_LOCALRANKID" in environ
    if nodes := environ.get("SLURM_JOB_NODELIST" if mpirun else "SLURM_STEP_NODELIST"):
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # gpu[07-09,12],big1
    return None
