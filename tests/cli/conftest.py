import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from la_jax import detect
from la_jax.cli import flags
from tests.cli.scripted import ScriptedLocator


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


@pytest.fixture
def locator(command, monkeypatch):
    """The command's model, and three images in photos/."""
    scripted = ScriptedLocator()
    monkeypatch.setattr(flags, "load_locator", lambda args: scripted)
    Path("photos/sub").mkdir(parents=True)
    for name in "a.png", "b.webp", "sub/a.png":
        Image.new("RGB", (200, 100)).save(f"photos/{name}")
    return scripted
