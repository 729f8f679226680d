import contextlib
import http.client
import json
import queue
import threading
import urllib.parse

import pytest

import mlx_mlm
from mlx_mlm.pretrained.sentence_files import recipe_files, replace_files
from mlx_mlm.pretrained.settings import Recipe
from tests.support.checkpoints import copy


class Client:
    def __init__(self, server):
        self.url, self.stop, self.port = server.url, server.stop, urllib.parse.urlsplit(server.url).port

    def send(self, path, body=None, headers=None, method=None):
        """The connection, whose answer has not been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    @staticmethod
    def answer(connection):
        with contextlib.closing(connection):
            response = connection.getresponse()
            return response.status, json.loads(response.read() or "null")

    def call(self, *arguments, **options):
        return self.answer(self.send(*arguments, **options))

    def post(self, path, **fields):
        status, answer = self.call(path, fields)
        assert status == 200, answer
        return answer


@pytest.fixture(scope="session")
def serving():
    """A context manager that runs ``serve`` on a free port of loopback, in a thread."""

    @contextlib.contextmanager
    def serving(model, **options):
        events = queue.SimpleQueue()

        def run():
            try:
                events.put(mlx_mlm.serve(model=model, port=0, ready=events.put, **options))
            except Exception as error:
                events.put(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        if isinstance(server := events.get(timeout=120), Exception):
            raise server
        try:
            yield Client(server)
        finally:
            server.stop()
            assert events.get(timeout=60) is None
            thread.join()

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MLX_MLM_API_KEY", raising=False)
        patch.setenv("no_proxy", "127.0.0.1")
        yield serving


@pytest.fixture(scope="session")
def embedder(tiny_bert, tmp_path_factory):
    folder = copy(tiny_bert, tmp_path_factory.mktemp("served") / "embedder")
    recipe = Recipe(max_seq_length=16, prompts={"query": "it is "}, include_prompt=False)
    replace_files(folder, recipe_files(recipe, 32))
    return folder


@pytest.fixture(scope="module")
def client(serving, embedder):
    with serving(embedder, max_texts=64, max_body_bytes=300_000) as client:
        yield client
