"""The real huggingface_hub, talking to a Hub of our own on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

from la_jax.checkpoints import open_checkpoint
from tests.checkpoints.helpers import FUSED, LLAMA, MODEL, SINGLE, SPLIT, assert_same_model, refusal

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
FOLDER = {path.name: path.read_bytes() for path in MODEL.iterdir()}
REPOSITORIES = {
    "org/folder": FOLDER | {"modeling.py": b"raise SystemExit", "demo.mp4": b"video"},
    "org/other": FOLDER | {"config.json": b'{"model_type": "llama"}'},
    "org/cpp": {f"la-{kind}.gguf": SINGLE.read_bytes() for kind in ("f16", "q8_0", "q4_k")},
    "org/llama": {
        **{f"LA-{kind}.gguf": LLAMA.read_bytes() for kind in ("BF16", "Q4_K_M", "Q4_K_S")},
        "mmproj-LA-F16.gguf": SPLIT.read_bytes(),
        "mmproj-LA-BF16.gguf": FUSED.read_bytes(),
    },
    "org/nested": {"files/la-q4_k.gguf": SINGLE.read_bytes()},
    "org/gated": {"la-q8_0.gguf": b""},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.is_down:
            return None  # hang up without an answer
        match unquote(urlsplit(self.path).path).split("/")[1:]:
            case ["api", "models", owner, name, "revision", revision]:
                return self.serve(f"{owner}/{name}", revision, None)
            case [owner, name, "resolve", revision, *file]:
                return self.serve(f"{owner}/{name}", revision, "/".join(file))
        return self.reply(404)

    def do_HEAD(self):
        self.do_GET()

    def serve(self, repo, revision, file):
        commit = COMMITS.get(revision, revision)
        if repo == "org/busy":
            return self.reply(429)
        if repo == "org/disabled":
            return self.reply(403, {"X-Error-Message": "Access to this resource is disabled."})
        if repo not in REPOSITORIES:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if commit not in COMMITS.values():
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if file is None:
            siblings = [{"rfilename": name} for name in REPOSITORIES[repo]]
            info = {"id": repo, "sha": commit, "siblings": siblings}
            return self.reply(200, body=json.dumps(info).encode())
        if repo == "org/gated":
            return self.reply(403, {"X-Error-Code": "GatedRepo"})
        body = REPOSITORIES[repo][file]
        self.server.asked_for.add(file)
        etag = hashlib.sha256(file.encode() + body).hexdigest()
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, body)

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def set_offline(monkeypatch, offline):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    if huggingface_hub.__version__.startswith("0."):  # these note the mode in their session
        huggingface_hub.utils.reset_sessions()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked_for, server.is_down = set(), False
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_TOKEN_PATH": str(tmp_path / "token"),
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    set_offline(monkeypatch, False)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_folder_is_fetched_without_code_or_media(hub):
    checkpoint = open_checkpoint("org/folder")
    assert hub.asked_for == FOLDER.keys() - {"tokenizer_config.json"}
    assert all(path.is_symlink() for path in checkpoint.files)
    assert_same_model(checkpoint, open_checkpoint(MODEL))


def test_another_model_is_refused_before_its_weights_are_fetched(hub):
    assert "model_type = 'llama'" in refusal("org/other")
    assert hub.asked_for == {"config.json"}


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("org/cpp", ["la-q8_0.gguf"]),
        ("org/cpp:Q4_K", ["la-q4_k.gguf"]),
        ("org/cpp:la-f16.gguf", ["la-f16.gguf"]),
        ("org/cpp/la-f16.gguf", ["la-f16.gguf"]),
        ("org/nested", ["files/la-q4_k.gguf"]),
        ("org/nested/files/la-q4_k.gguf", ["files/la-q4_k.gguf"]),
        ("org/llama:q4_k", ["LA-Q4_K_M.gguf", "mmproj-LA-BF16.gguf"]),
        ("org/llama:bf16", ["LA-BF16.gguf", "mmproj-LA-BF16.gguf"]),
    ],
)
def test_only_the_chosen_files_are_fetched(hub, name, files):
    snapshot = f"snapshots/{COMMITS['main']}/"
    assert [path.as_posix().split(snapshot)[1] for path in open_checkpoint(name).files] == files
    assert hub.asked_for == set(files)


def test_mmproj_may_be_local_or_in_the_repository(hub):
    assert open_checkpoint("org/llama:bf16", SPLIT).files[1] == SPLIT
    open_checkpoint("org/llama:bf16", "mmproj-LA-F16.gguf")
    assert hub.asked_for == {"LA-BF16.gguf", "mmproj-LA-F16.gguf"}


def test_revisions(hub):
    for name, revision in ("org/cpp:q4_k@v1", None), ("org/cpp", "v1"), ("org/cpp", COMMITS["v1"]):
        assert open_checkpoint(name, revision=revision).files[0].parent.name == COMMITS["v1"]
    assert "disagree" in refusal("org/cpp@v1", revision="main")


@pytest.mark.parametrize("cause", ["HF_HUB_OFFLINE", "cannot be reached"])
def test_the_cache_serves_without_the_hub(hub, monkeypatch, cause):
    names = ["org/folder", "org/cpp:q4_k@v1", "org/llama:q4_k", f"org/nested@{COMMITS['v1']}"]
    online = [open_checkpoint(name).files for name in names]
    hub.is_down = True
    set_offline(monkeypatch, cause == "HF_HUB_OFFLINE")
    assert [open_checkpoint(name).files for name in names] == online
    online[0][0].unlink()  # as an interrupted download leaves it
    for name in ("org/folder", "org/cpp:q8_0@v1", "org/cpp:q4_k", "org/new"):
        message = refusal(name)
        assert cause in message
        assert "local checkpoint" in message
        assert "--model demo" in message


def test_a_cache_that_lists_more_files_than_it_holds(hub, monkeypatch):
    files = open_checkpoint("org/cpp:q4_k").files
    listing = {"size": 1, "blob_id": "0" * 40}
    trees = pytest.importorskip("huggingface_hub._tree_cache")
    entries = dict.fromkeys(["la-q4_k.gguf", "README.md"], trees.TreeCacheEntry(**listing))
    trees.write_tree_cache(str(files[0].parents[2]), COMMITS["main"], entries)
    set_offline(monkeypatch, True)
    assert open_checkpoint("org/cpp:q4_k").files == files


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("models/typo", "the Hub has no public models/typo"),
        ("org/gated", "is gated"),
        ("org/busy", "HTTP 429"),
        ("org/disabled", "has been disabled"),
        ("org/cpp@v9", "no revision 'v9'"),
        ("org/a--b", "no valid Hub id"),
        ("org/cpp:q2_k", "put one of la-f16.gguf, la-q4_k.gguf, la-q8_0.gguf"),
        ("org/llama:f16", "no file for 'f16'"),
        ("org/llama", "no default model"),
        ("org/folder:q8_0", "no file for 'q8_0'"),
    ],
)
def test_refusals_allow_for_a_mistyped_path(hub, name, cause):
    message = refusal(name)
    assert message.startswith(f"There is no file or folder {name!r}, and ") == (":" not in name)
    assert name in message
    assert cause in message


def test_a_cache_that_cannot_be_written(hub, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert "set HF_HUB_CACHE" in refusal("org/cpp")
