"""Runs the programs of llama.cpp that are on the PATH.

Vectors come from llama-server. llama-embedding is simpler, but it can exit before it has printed them all.
"""

import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from mlx_mlm.common.errors import MlxMlmError

SERVER, TOKENIZE = "llama-server", "llama-tokenize"
INSTALL = "brew install llama.cpp, or conda install -c conda-forge llama.cpp"
_SECONDS = 600  # to load a model, and for each answer


def is_installed() -> bool:
    return all(map(shutil.which, (SERVER, TOKENIZE)))


def _environment() -> dict[str, str]:
    """Variables such as LLAMA_ARG_POOLING would overrule what the file says."""
    return {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}


def _failure(program: str, printed: bytes) -> MlxMlmError:
    lines = printed.decode(errors="replace").strip().splitlines() or ["it gave no reason"]
    cause = next((line for line in lines if re.search("error|assert", line, re.IGNORECASE)), lines[-1])
    return MlxMlmError(f"{program} could not run the export ({cause[-300:]}). Install a newer llama.cpp.")


def token_ids(model: Path, text: str) -> list[int]:
    """With the special tokens around it. ``model`` needs no weights."""
    command = [TOKENIZE, "--model", str(model), "--stdin", "--no-escape", "--ids"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, env=_environment())
    if done.returncode:
        raise _failure(TOKENIZE, done.stderr)
    return list(json.loads(done.stdout))


class Server:
    """A running llama-server."""

    def __init__(self, address: Path, log: Path) -> None:
        self.address, self.log = address, log

    def _request(self, route: str, body: Any = None) -> tuple[int, bytes]:
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(_SECONDS)
            connection.sock.connect(str(self.address))
            connection.request("POST" if body else "GET", route, json.dumps(body) if body else None)
            response = connection.getresponse()
            return response.status, response.read()

    def is_ready(self) -> bool:
        try:
            return self._request("/health")[0] == http.client.OK
        except (OSError, http.client.HTTPException):
            return False

    def post(self, route: str, body: Any) -> Any:
        try:
            status, answer = self._request(route, body)
        except (OSError, http.client.HTTPException):
            raise _failure(SERVER, self.log.read_bytes()) from None
        if status != http.client.OK:
            raise _failure(SERVER, answer)
        return json.loads(answer)

    def vector(self, text: str, *, normalize: bool) -> list[float]:
        """Of a classifier, the first numbers are the labels' scores."""
        answer = self.post("/v1/embeddings", {"input": text, "embd_normalize": 2 if normalize else -1})
        return list(answer["data"][0]["embedding"])

    def score(self, query: str, passage: str) -> float:
        return self.post("/v1/rerank", {"query": query, "documents": [passage]})["results"][0]["relevance_score"]


@contextmanager
def serving(command: Sequence[str]) -> Iterator[Server]:
    """Run a llama-server ``command``. It opens no port, but a socket in a folder that only this user can enter."""
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder) / "llama.sock", Path(folder) / "log")
        with server.log.open("wb") as log:
            command = [*command, "--host", str(server.address)]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=_environment())
        try:
            deadline = time.monotonic() + _SECONDS
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise _failure(SERVER, server.log.read_bytes())
                time.sleep(0.02)
            yield server
        finally:
            process.kill()
            process.wait()
