"""A ceiling for fuzzed input, so that a runaway fails its test and spares the machine."""

import re
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

MORE_BYTES = 2**29
CPU_SECONDS = 20  # a thousand times what one case needs


@contextmanager
def capped():
    """Memory is capped only on Linux. Past it, an allocation raises MemoryError."""
    limits, status = resource.getrlimit(resource.RLIMIT_DATA), Path("/proc/self/status")
    if status.exists() and limits[0] == resource.RLIM_INFINITY:
        used = int(re.search(r"VmData:\s*(\d+)", status.read_text())[1]) * 1024
        resource.setrlimit(resource.RLIMIT_DATA, (used + MORE_BYTES, limits[1]))
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("the input ran away"))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def scrambled(data, rng):
    """`data` with a few bytes changed, dropped or repeated, or with its end cut off."""
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        piece = data[start : start + rng.choice([1, 1, 4, 50, len(data)])]
        new = rng.choice([b"", piece * 2, rng.randbytes(min(len(piece), 4)), b"9", b"\xff" * 4])
        data = data[:start] + new + data[start + len(piece) :]
    return data
