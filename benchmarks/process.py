"""A command's wall time and peak memory."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Measured(NamedTuple):
    seconds: float
    peak_gb: float  # the largest resident set, mapped pages included
    stdout: str


def peak_gb(who: int = resource.RUSAGE_SELF) -> float:
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def measure(command: Sequence[object], environment: Mapping[str, str] | None = None) -> Measured:
    # Through a small process in between, because a child starts with its parent's peak.
    between = [sys.executable, __file__, *map(str, command)]
    done = subprocess.run(between, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed: {done.stderr.strip()[-500:]}")
    return Measured(*json.loads(done.stdout))


if __name__ == "__main__":
    began = time.perf_counter()
    child = subprocess.run(sys.argv[1:], stdout=subprocess.PIPE, text=True)
    seconds = time.perf_counter() - began
    print(json.dumps([seconds, peak_gb(resource.RUSAGE_CHILDREN), child.stdout]))
    sys.exit(child.returncode)
