"""A Hub of our own, with its Xet storage, on the loopback interface."""

import copy
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants, file_download

from tests.checkpoints.helpers import FUSED, LLAMA, MODEL, SINGLE, SPLIT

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


def etag_of(file, body):
    return hashlib.sha256(file.encode() + body).hexdigest()


def listed(file, body):
    """The ETag of a large file is its LFS hash, and that of a small one is its Git hash."""
    entry = {"rfilename": file, "size": len(body), "blobId": etag_of(file, body)}
    lfs = {"size": len(body), "sha256": entry["blobId"], "pointerSize": 130}
    return entry | {"blobId": "0" * 40, "lfs": lfs} if len(body) > 10**6 else entry


def xorb(body):
    """Xet's container with no compression, and the number of its chunks."""
    chunks = [body[start : start + 2**16] for start in range(0, len(body), 2**16)]
    headed = (2 * (b"\0" + len(chunk).to_bytes(3, "little")) + chunk for chunk in chunks)
    return b"".join(headed), len(chunks)


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.is_down:
            return None  # hang up without an answer
        match unquote(urlsplit(self.path).path).split("/")[1:]:
            case ["api", "models", owner, name, "revision", revision]:
                return self.serve(f"{owner}/{name}", revision, None)
            case ["xet", "token"]:
                access = {"Cas-Url": self.server.url, "Access-Token": "t"}
                access["Token-Expiration"] = str(2**32)
                return self.reply(200, {f"X-Xet-{key}": value for key, value in access.items()})
            case ["v1", "reconstructions", etag]:
                return self.deliver(etag, self.reconstruction)
            case ["xorbs", etag]:
                return self.reply(206, body=xorb(self.find(etag)[1])[0])
            case [owner, name, "resolve", revision, *file]:
                return self.serve(f"{owner}/{name}", revision, "/".join(file))
        return self.reply(404)

    def do_HEAD(self):
        self.do_GET()

    def serve(self, repo, revision, file):
        commit = self.server.commits.get(revision, revision)
        if repo == "org/busy":
            return self.reply(429)
        if repo == "org/disabled":
            return self.reply(403, {"X-Error-Message": "Access to this resource is disabled."})
        if repo not in self.server.files:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if commit not in self.server.commits.values():
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if file is None:
            siblings = [listed(*each) for each in self.server.files[repo].items()]
            if "blobs=" not in self.path:
                siblings = [{"rfilename": each["rfilename"]} for each in siblings]
            info = {"id": repo, "sha": commit, "siblings": siblings}
            return self.reply(200, body=json.dumps(info).encode())
        if repo == "org/gated":
            return self.reply(403, {"X-Error-Code": "GatedRepo"})
        body = self.server.files[repo][file]
        self.server.asked_for.add(file)
        etag = etag_of(file, body)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}
        if self.server.has_xet:
            headers |= {"X-Xet-Hash": etag, "X-Xet-Refresh-Route": f"{self.server.url}/xet/token"}
        if self.command == "HEAD":
            return self.reply(200, headers, body)
        return self.deliver(etag, lambda *_: self.reply(200, headers, body))

    def find(self, etag):
        files = (each for repo in self.server.files.values() for each in repo.items())
        return next(each for each in files if etag_of(*each) == etag)

    def deliver(self, etag, send):
        """A fault is a status, "hang up", or a function to call before answering."""
        file, body = self.find(etag)
        match self.server.faults.get(file):
            case int(status):
                return self.reply(status)
            case "hang up":
                return None
            case delay if callable(delay):
                delay()
        return send(etag, body)

    def reconstruction(self, etag, body):
        if int(self.headers.get("Range", "=0-").split("=")[1].split("-")[0]) >= len(body):
            return self.reply(416)
        data, chunks = xorb(body)
        span = {"start": 0, "end": chunks}
        place = {"url": f"{self.server.url}/xorbs/{etag}", "range": span}
        place["url_range"] = {"start": 0, "end": len(data) - 1}
        plan = {
            "offset_into_first_range": 0,
            "terms": [{"hash": etag, "unpacked_length": len(body), "range": span}],
            "fetch_info": {etag: [place]},
        }
        return self.reply(200, body=json.dumps(plan).encode())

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


def serving(tmp_path, monkeypatch):
    """The `hub` fixture. Its `files` may be changed, and `faults` meet requests for bytes."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked_for, server.is_down, server.faults, server.has_xet = set(), False, {}, False
    server.files, server.commits = copy.deepcopy(REPOSITORIES), dict(COMMITS)
    server.url = endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_TOKEN_PATH": str(tmp_path / "token"),
    }.items():
        monkeypatch.setattr(constants, name, value)
        if hasattr(file_download, name):  # old releases keep a copy
            monkeypatch.setattr(file_download, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    set_offline(monkeypatch, False)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
