import errno
import subprocess
import sys

import pytest

from la_jax.errors import OutputError
from la_jax.runs.journal import locked
from tests.support import ROOT

HOLDER = """
import sys
from pathlib import Path
from la_jax.runs.journal import locked

with locked(Path(sys.argv[1]), "busy"):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("name", ["", "out.jsonl"], ids=["folder", "file"])
def test_a_lock_lasts_as_long_as_its_process(tmp_path, name):
    command, pipe = [sys.executable, "-c", HOLDER, tmp_path / name], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=ROOT) as holder:
        assert holder.stdout.readline()
        with pytest.raises(OutputError, match="busy"), locked(tmp_path / name, "busy"):
            pass
        with locked(tmp_path / "other.jsonl", "busy"):
            holder.kill()
    with locked(tmp_path / name, "busy"):
        pass


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_blocks_nobody(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, "no locks")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    with locked(tmp_path, "busy"), locked(tmp_path, "busy"):
        pass
