"""Several processes on one run. They share a folder, and meet only to start and to finish."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from la_jax.errors import OptionError

LOOPBACK = ("127.0.0.1", "localhost", "[::1]")

_FIRST_PORT = 61000  # Linux hands out no port from here on by itself
_PATIENCE = 30 * 24 * 3600  # seconds that a process waits for the others to finish

# JAX's own detection is private, reads only os.environ, and does not know PMI.
# Each launcher's variables: the rank, the count, and the same two within one machine.
_LAUNCHERS = (
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
)


@dataclass(frozen=True)
class Processes:
    """This process's place among those of a run."""

    index: int = 0
    count: int = 1
    coordinator: str | None = None  # HOST:PORT, where the first process listens
    local_index: int | None = None  # among those on this machine, each of which takes one GPU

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
            host = LOOPBACK[0] if one_machine else _first_host(environ)
            job = f"{environ.get('SLURM_JOB_ID')} {run}".encode(errors="replace")
            guess = host and f"{host}:{_FIRST_PORT + zlib.crc32(job) % 4096}"
            if local_index is None:  # srun can set PMI's first two variables without the others
                local_index = _number(environ.get("SLURM_LOCALID", ""))
            # A launcher that gave each process its own GPU has numbered every one of them 0.
            if "," not in environ.get("CUDA_VISIBLE_DEVICES", ","):
                local_index = None
            return cls(index, count, coordinator or guess, local_index)
        return cls()

    def join(self) -> None:
        """Wait for the others to start. Call it before a model is loaded."""
        if self.count == 1:
            return
        import jax

        # No array passes between the processes, so open no ports for that; and let SIGTERM end us.
        jax.config.update("jax_cpu_collectives_implementation", None)
        jax.config.update("jax_enable_preemption_service", False)
        on_loopback = str(self.coordinator).rpartition(":")[0] in LOOPBACK
        jax.distributed.initialize(
            self.coordinator,
            self.count,
            self.index,
            self.local_index,
            cluster_detection_method="deactivate",  # it would call on cloud providers' servers
            coordinator_bind_address=self.coordinator if on_loopback else None,
            shutdown_timeout_seconds=_PATIENCE,
        )

    def leave(self) -> None:
        """Wait for the others to finish."""
        if self.count > 1:
            import jax

            jax.distributed.shutdown()


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _first_host(environ: Mapping[str, str]) -> str | None:
    if address := re.search(r"tcp://([0-9.]+)", environ.get("OMPI_MCA_orte_hnp_uri", "")):
        return address[1]
    # mpirun starts its daemons as a step that may leave out the first node.
    mpirun = "OMPI_COMM_WORLD_RANK" in environ or "MPI_LOCALRANKID" in environ
    if nodes := environ.get("SLURM_JOB_NODELIST" if mpirun else "SLURM_STEP_NODELIST"):
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # gpu[07-09,12],big1
    return None
