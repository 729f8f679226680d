"""Vectors from llama.cpp's server, which keeps its model loaded. It listens on a socket in a temporary folder."""

import base64
import http.client
import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import click
import numpy as np
import tokenizers
from measuring import model_file

SERVER = "llama-server"


class Embedder:
    def __init__(self, path, model, length):
        self.path, self.tokenizer = path, tokenizers.Tokenizer.from_file(model_file(model, "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(length)  # llama.cpp refuses a long text, so it is given ids.

    def request(self, method, route, body=None):
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.connect(str(self.path))
            connection.request(method, route, body and json.dumps(body))
            return json.load(connection.getresponse())

    def is_ready(self):
        with suppress(OSError):
            return self.request("GET", "/health").get("status") == "ok"

    def embed(self, texts):
        ids = [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]
        found = self.request("POST", "/v1/embeddings", {"input": ids, "encoding_format": "base64"})["data"]
        return [np.frombuffer(base64.b64decode(each["embedding"]), np.float32) for each in found]

    def timed(self, calls, _size):
        time.sleep(0.2)  # The other side's threads spin for a moment after their last op.
        began = time.perf_counter()
        vectors = [self.embed(texts) for texts in calls]
        return time.perf_counter() - began, np.concatenate(vectors)


@contextmanager
def serving(gguf, model, length, slots):
    """``slots`` texts may share a pass, of at most ``length`` tokens in all."""
    client, threads = Embedder(gguf.with_suffix(".sock"), model, length), os.environ.get("OMP_NUM_THREADS")
    flags = ["-m", gguf, "--host", client.path, "-t", threads or os.cpu_count(), "--embeddings", "--offline"]
    flags += ["-np", slots, "-c", slots * length, "-b", length, "-ub", length, "--cache-ram", 0, "--log-disable"]
    with subprocess.Popen([SERVER, *map(str, flags)], stderr=subprocess.DEVNULL) as server:
        try:
            while not client.is_ready():
                if server.poll() is not None:
                    raise click.ClickException(f"{SERVER} ended with status {server.returncode}.")
                time.sleep(0.1)
            yield client
        finally:
            server.terminate()
