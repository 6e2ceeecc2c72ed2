"""Compiling the C++ kernels. The package's build runs this file too, so it needs only the
standard library and jaxlib's headers."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "kernels"
FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing"]

# Only these files get wider instructions; dispatch.cc picks among them at run time.
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
INSTRUCTION_SETS = {
    "x86_64": {"avx2.cc": _AVX2, "avx_vnni.cc": _AVX2, "avx512.cc": _AVX512},
    "aarch64": {"neon.cc": ["-march=armv8.2-a+dotprod"]},
}


class CompileError(Exception):
    """The kernels could not be built here."""


def library_name() -> str:
    """Named after its sources, so that a stale build is never loaded."""
    digest = hashlib.sha256(repr((FLAGS, INSTRUCTION_SETS, machine())).encode())
    for source in sorted([*SOURCES.glob("*.cc"), *SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    return f"kernels-{digest.hexdigest()[:16]}.so"


def machine() -> str:
    return platform.machine().replace("arm64", "aarch64")


def build(folder: Path) -> Path:
    """Compile the library into `folder` with $CXX, or else `c++`."""
    jaxlib = find_spec("jaxlib")
    if machine() not in INSTRUCTION_SETS or os.name != "posix" or not (jaxlib and jaxlib.origin):
        raise CompileError(f"there are none for {platform.system()} on {platform.machine()}")
    headers = ["-isystem", str(Path(jaxlib.origin).parent / "include")]
    units = {"bindings.cc": [*headers, "-O1"], "dispatch.cc": [], **INSTRUCTION_SETS[machine()]}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch, ThreadPoolExecutor() as pool:

        def compile_unit(name: str) -> str:
            target = f"{scratch}/{name}.o"
            common = [*FLAGS, "-fPIC", "-fvisibility=hidden"]
            _run_compiler(*common, *units[name], "-c", str(SOURCES / name), "-o", target)
            return target

        draft = Path(scratch) / library_name()
        _run_compiler("-shared", "-pthread", *pool.map(compile_unit, units), "-o", str(draft))
        return draft.replace(folder / draft.name)


def _run_compiler(*arguments: str) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    try:
        subprocess.run([*compiler, *arguments], check=True, capture_output=True, text=True)
    except OSError as error:
        raise CompileError(f"the compiler {compiler[0]} was not found") from error
    except subprocess.CalledProcessError as error:
        lines = [line for line in error.stderr.splitlines() if "error" in line]
        raise CompileError(
            f"{compiler[0]} failed: {lines[0] if lines else 'no message'}"
        ) from error
