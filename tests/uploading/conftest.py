"""A stand-in for the Hub on loopback, which keeps what is uploaded to it."""

import base64
import collections
import hashlib
import http.server
import json
import threading
import time
import types

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from mlx_mlm.pretrained import hub_retries

TOKEN, USER = "hf_stand_in", "ann"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        steps = ("create", "validate-yaml", "preupload", "batch", "blob", "commit", "whoami")
        step = next((step for step in steps if f"/{step}" in path), "info")
        hub.requests[step] += 1
        hub.received += body
        failure = hub.failure(step, hub.requests[step])
        if failure == "hang up":
            return
        if failure:
            status, answer = failure, {"error": "Not now"}
        elif step != "blob" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            status, answer = 401, {"error": "Invalid username or password."}
        else:
            status, answer = getattr(self, step.replace("-", "_"))("/".join(path.split("/")[3:5]), body)
        data = json.dumps(answer).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(data), "Content-Type": "application/json", "Retry-After": 7}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_PUT = do_POST

    def create(self, _, body):
        asked = json.loads(body)
        repo = f"{asked.get('organization') or USER}/{asked['name']}"
        answer = {"url": f"{self.server.address}/{repo}"}
        if repo in self.server.private:
            return 409, answer | {"error": "You already created this model repo"}
        self.server.private[repo] = asked.get("private") is True or asked.get("visibility") == "private"
        return 200, answer

    def whoami(self, *_):
        return 200, {"name": USER}

    def info(self, repo, _):
        files = [{"rfilename": name} for name in self.server.files[repo]]
        return 200, {"id": repo, "private": self.server.private[repo], "sha": "0" * 40, "siblings": files}

    def validate_yaml(self, _, body):
        return (400, {"errors": [{"message": "unknown licence"}]}) if b"license: mine" in body else (200, {})

    def preupload(self, _, body):
        paths = [file["path"] for file in json.loads(body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        return 200, {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}

    def batch(self, _, body):
        objects = json.loads(body)["objects"]
        for each in objects:
            if each["oid"] not in self.server.blobs:
                each["actions"] = {"upload": {"href": f"{self.server.address}/blob"}}
        return 200, {"objects": objects}

    def blob(self, _, body):
        self.server.blobs[hashlib.sha256(body).hexdigest()] = body
        return 200, {}

    def commit(self, repo, body):
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                self.server.files[repo][value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                self.server.files[repo][value["path"]] = self.server.blobs[value["oid"]]
        return 200, {"commitUrl": f"{self.server.address}/{repo}/commit/{'0' * 40}", "commitOid": "0" * 40}

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    """``failure`` gives a status or "hang up" for a step and its count. ``waits`` are the seconds we would sleep."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.address = f"http://127.0.0.1:{server.server_port}"
    server.private, server.blobs, server.files = {}, {}, collections.defaultdict(dict)
    server.requests, server.received, server.waits = collections.Counter(), b"", []
    server.failure = lambda step, count: None
    monkeypatch.setattr(constants, "ENDPOINT", server.address)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for name in ("XET", "TELEMETRY", "IMPLICIT_TOKEN"):
        monkeypatch.setattr(constants, f"HF_HUB_DISABLE_{name}", name != "IMPLICIT_TOKEN")
    clock = types.SimpleNamespace(**vars(time) | {"sleep": server.waits.append})
    monkeypatch.setattr(hub_retries, "time", clock)
    monkeypatch.setattr(_http, "time", clock)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()
