"""Downloads that fail, are interrupted or do not fit, over HTTP and from Xet storage."""

import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from la_jax.checkpoints import open_checkpoint
from tests.checkpoints.helpers import SHARD, refusal
from tests.checkpoints.mock_hub import COMMITS, FOLDER, set_offline
from tests.support import ROOT

MODEL, FILE = "org/cpp:q8_0", "la-q8_0.gguf"
NEXT = "c" * 40


def publish(hub, repo, *files):
    """A new commit on main that changes `files`."""
    hub.commits |= {"before": hub.commits["main"], "main": NEXT}
    for file in files:
        hub.files[repo][file] += b" " * 32


def set_free_space(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))


def settings_for(hub, tmp_path):
    return {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
        "PYTHONPATH": str(ROOT),
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "1",
        "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms",
    }


@pytest.fixture
def convert_by_xet(hub, tmp_path):
    """In a process of its own, since hf_xet reads its settings only once."""
    pytest.importorskip("hf_xet")
    hub.has_xet = True
    settings = settings_for(hub, tmp_path)

    def convert(*models, first="", **more):
        code = f"import sys; from la_jax.convert import main; {first}\n"
        code += "sys.exit(sum(main([model]) for model in sys.argv[1:]))"
        command = [sys.executable, "-c", code, *models]
        done = subprocess.run(command, env=settings | more, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        errors = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
        assert len(errors) == done.returncode, done.stderr
        return errors

    return convert


def test_each_failure_of_xet_storage_is_named(hub, convert_by_xet):
    causes = {
        401: "Xet storage denied access (HTTP 401): log in",
        403: "Xet storage denied access (HTTP 403): log in",
        429: "too many requests from here (HTTP 429): wait",
        503: "out of service (HTTP 503): try again later",
        "hang up": "the download failed",
    }
    hub.faults = {f"{number}.gguf": fault for number, fault in enumerate(causes)}
    hub.files["org/cpp"] |= dict.fromkeys(hub.faults, b"GGUF")
    errors = convert_by_xet(MODEL, *(f"org/cpp:{file}" for file in hub.faults))
    for error, cause in zip(errors, causes.values(), strict=True):
        assert cause in error
        assert "HF_HUB_DISABLE_XET=1" in error


def test_a_disk_that_refuses_xet_is_not_taken_for_the_network(convert_by_xet):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))"
    (error,) = convert_by_xet(MODEL, first=limit)
    assert "cannot be written (File too large): set HF_HUB_CACHE" in error


@pytest.mark.parametrize(
    ("status", "cause"), [(403, "denied access (HTTP 403)"), (503, "out of service (HTTP 503)")]
)
def test_a_failure_over_http_does_not_blame_xet(hub, monkeypatch, status, cause):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the library's tries
    hub.faults[FILE] = status
    message = refusal(MODEL)
    assert cause in message
    assert "XET" not in message


def test_ctrl_c_does_not_wait_for_the_download(hub, tmp_path):
    asked, ended = threading.Event(), threading.Event()
    hub.faults[FILE] = lambda: (asked.set(), ended.wait(60))
    code = "import signal as s; s.signal(s.SIGINT, s.default_int_handler)"  # it may be ignored
    code += f"; from la_jax.convert import main; raise SystemExit(main([{MODEL!r}]))"
    settings = settings_for(hub, tmp_path) | {"HF_HUB_DOWNLOAD_TIMEOUT": "60"}
    with subprocess.Popen([sys.executable, "-c", code], env=settings) as process:
        try:
            assert asked.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 130
        finally:
            ended.set()


def test_room_for_all_shards_is_checked_before_the_first(hub, monkeypatch, tmp_path):
    blobs = tmp_path / "cache" / "models--org--folder" / "blobs"
    blobs.mkdir(parents=True)
    (blobs / "left.incomplete").write_bytes(bytes(5000))
    set_free_space(monkeypatch, len(FOLDER[SHARD]) + 1)
    message = refusal("org/folder")
    assert f"needs 4.4 MB and {blobs} has 2.9 MB free (5.0 kB are in unfinished" in message
    assert not list(tmp_path.rglob("*.safetensors"))


def test_unchanged_weights_need_no_room_at_a_new_commit(hub, monkeypatch):
    open_checkpoint(MODEL)
    publish(hub, "org/cpp")
    set_free_space(monkeypatch, 0)
    assert open_checkpoint(MODEL).files[0].parent.name == NEXT


@pytest.mark.parametrize(
    ("name", "file"),
    [(MODEL, FILE), ("org/folder", SHARD), ("org/llama:q4_k", "mmproj-LA-BF16.gguf")],
)
def test_a_failed_update_keeps_the_whole_model(hub, monkeypatch, caplog, tmp_path, name, file):
    files = open_checkpoint(name).files
    publish(hub, name.partition(":")[0], file)
    hub.faults[file] = 403
    with caplog.at_level(logging.WARNING):
        assert open_checkpoint(name).files == files
    assert re.search(f"cached .*{COMMITS['main']}.*, since the Hub denied access", caplog.text)
    (ref,) = tmp_path.glob("cache/*/refs/main")
    assert ref.read_text() == COMMITS["main"]
    set_offline(monkeypatch, True)
    assert open_checkpoint(name).files == files
    ref.write_text(NEXT)  # as the Hub's library leaves it when another program's update fails
    assert open_checkpoint(name).files == files


def test_no_other_model_stands_in_for_a_failed_download(hub):
    open_checkpoint("org/cpp:q4_k")
    hub.faults[FILE] = 403
    assert "denied access (HTTP 403): log in" in refusal("org/cpp")


def test_an_update_of_one_model_does_not_hide_another(hub, monkeypatch):
    old = open_checkpoint(MODEL).files
    open_checkpoint("org/cpp:q4_k")
    open_checkpoint("org/cpp:f16@v1")
    publish(hub, "org/cpp")
    new = open_checkpoint("org/cpp:q4_k").files
    assert new[0].parent.name == NEXT
    set_offline(monkeypatch, True)
    assert (open_checkpoint(MODEL).files, open_checkpoint("org/cpp:q4_k").files) == (old, new)
    for name in "org/cpp:f16", f"{MODEL}@v1", f"{MODEL}@{NEXT}":
        assert "the cache has no file for" in refusal(name)
