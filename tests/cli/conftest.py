import json
from types import SimpleNamespace

import pytest

from la_jax import detect


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs the detect command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def command(*words):
        try:
            status = detect.main([str(word) for word in words])
        except SystemExit as leaving:
            status = leaving.code
        out, err = capsys.readouterr()
        records = [json.loads(line) for line in out.splitlines()]
        return SimpleNamespace(status=status, records=records, err=err)

    return command
