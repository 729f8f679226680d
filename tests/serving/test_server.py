"""Packing, limits, access and stopping."""

import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
import types

import numpy as np
import pytest
from click.testing import CliRunner

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.cli import main
from mlx_mlm.ops import compiling, device
from mlx_mlm.serving import batching, handling, served
from tests.support.corpus import lines

ONE = {"inputs": "a cat"}


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.fixture
def model(monkeypatch):
    """Records the number of texts in each pass. ``busy`` keeps the model in a pass until ``free`` is set."""
    state = types.SimpleNamespace(passes=[], jobs=[], free=threading.Event(), fails_at=None)
    state.free.set()
    vectors, job = served.Embedder.vectors, batching._Job

    def recorded(self, pieces, skipped):
        state.passes.append(len(pieces))
        assert state.free.wait(60)
        if any(len(piece.ids) == state.fails_at for piece in self.tokenizing.pieces(pieces)):
            raise ValueError("Zebulon " + "Quist")
        return vectors(self, pieces, skipped)

    def busy(client):
        state.passes.clear()
        state.free.clear()
        connection = client.send("/embed", ONE)
        wait_for(lambda: state.passes)
        return connection

    def queued(client, body):
        before = len(state.jobs)
        connection = client.send("/embed", body)
        wait_for(lambda: len(state.jobs) > before)
        client.call("/health")  # The event loop has then put the job in the queue.
        return connection

    monkeypatch.setattr(served.Embedder, "vectors", recorded)
    monkeypatch.setattr(batching, "_Job", lambda *parts: state.jobs.append(job(*parts)) or state.jobs[-1])
    state.busy, state.queued = busy, queued
    yield state
    state.free.set()


@pytest.mark.pretend_gpu
def test_requests_that_wait_share_a_pass_and_get_the_answers_that_they_get_alone(serving, embedder, model):
    bodies = [{"inputs": text[:30], "dimensions": 32 - n, "normalize": n % 2 == 0} for n, text in enumerate(lines(12))]
    with serving(embedder) as client:
        alone = [client.post("/embed", **body) for body in bodies]
        first, waiting = model.busy(client), [model.queued(client, body) for body in bodies]
        model.free.set()
        assert client.answer(first)[0] == 200
        for connection, expected in zip(waiting, alone, strict=True):
            np.testing.assert_allclose(client.answer(connection)[1], expected, atol=1e-5)
    assert model.passes == [1, 12]


def test_a_request_that_fails_in_a_shared_pass_fails_alone_and_its_text_is_not_logged(serving, embedder, model, caplog):
    caplog.set_level("DEBUG")
    model.fails_at = 7
    with serving(embedder) as client:
        first = model.busy(client)
        waiting = [model.queued(client, {"inputs": text}) for text in ("a", "Q u i s t", "a cat")]
        model.free.set()
        assert [client.answer(each)[0] for each in (first, *waiting)] == [200, 200, 500, 200]
        with socket.create_connection(("127.0.0.1", client.port)) as raw:
            raw.sendall(b"POST /embed HTTP/1.1\r\nZebulon Quist\r\n\r\n")
            assert b" 400 " in raw.recv(100)
    assert model.passes == [1, 3, 1, 1, 1]
    assert "ValueError" in caplog.text and "Zebulon Quist" not in caplog.text and "Q u i" not in caplog.text


def test_a_large_request_lets_others_pass_and_a_client_that_left_costs_nothing(serving, embedder, model, monkeypatch):
    monkeypatch.setattr(device, "efficient_tokens", lambda: 40)
    texts = [f"{letter} cat" for letter in "abcdefghijklmnopqrstuvwxy"]
    with serving(embedder, normalize=False) as client:
        first, large = model.busy(client), model.queued(client, {"inputs": texts})
        model.queued(client, {"inputs": ["a"] * 2}).close()
        wait_for(model.jobs[-1].future.cancelled)
        small = model.queued(client, ONE)
        model.free.set()
        assert client.answer(first)[0] == client.answer(small)[0] == 200
        vectors = client.answer(large)[1]
    assert model.passes == [1, 10, 1, 10, 5]
    np.testing.assert_allclose(vectors, mlx_mlm.embed(texts, model=embedder), atol=1e-5)


def test_a_pass_waits_for_the_clients_of_the_last_one_but_not_for_ever(serving, embedder, model, monkeypatch):
    monkeypatch.setattr(device, "uses_every_core", lambda: True)
    monkeypatch.setattr(batching, "WAIT_SHARE", 1e9)
    for seconds, returns in ((60, True), (0.001, False)):
        monkeypatch.setattr(batching, "MOST_WAIT", seconds)
        with serving(embedder) as client:
            first, waiting = model.busy(client), [model.queued(client, ONE) for _ in range(3)]
            model.free.set()
            client.answer(first)
            if returns:
                waiting.append(model.queued(client, ONE))
            assert all(client.answer(each)[0] == 200 for each in waiting)
        assert model.passes == [1, 3 + returns]


def test_on_a_gpu_any_traffic_compiles_few_shapes(serving, embedder, as_on_gpu, monkeypatch):
    traces, trace = [], compiling._Trace
    monkeypatch.setattr(compiling, "_Trace", lambda: traces.append(None) or trace())
    monkeypatch.setattr(compiling, "UNCOMPILED_PASSES", 0)
    rng, texts = random.Random(0), [text[: 5 + n % 30] for n, text in enumerate(lines(40))]
    with serving(embedder) as client:
        for count in range(1, 41):
            found = client.post("/embed", inputs=rng.sample(texts, count), dimensions=rng.randint(1, 32))
            assert len(found) == count
        found, compiled = client.post("/embed", inputs=texts, normalize=False), len(traces)
    assert 0 < compiled <= 14
    np.testing.assert_allclose(found, mlx_mlm.embed(texts, model=embedder), atol=1e-5)


def test_a_full_queue_gets_429_while_the_model_is_still_busy(serving, embedder, model):
    with serving(embedder, max_requests=2) as client:
        accepted = [model.busy(client), model.queued(client, ONE)]
        status, answer = client.call("/embed", ONE)
        assert (status, answer["error_type"]) == (429, "Overloaded")
        assert client.call("/v1/embeddings", {"input": "a"})[1]["error"]["code"] == "rate_limit_exceeded"
        model.free.set()
        assert [client.answer(each)[0] for each in accepted] == [200, 200]
        assert client.call("/embed", ONE)[0] == 200


def test_a_body_that_is_sent_in_chunks_counts_at_its_own_size(serving, embedder, model, monkeypatch):
    monkeypatch.setattr(handling, "FULL_BODIES", 2)
    with serving(embedder, max_body_bytes=1000) as client:
        accepted = [model.busy(client), *(model.queued(client, iter([json.dumps(ONE).encode()])) for _ in range(3))]
        accepted.append(model.queued(client, json.dumps(ONE).ljust(1000).encode()))
        assert client.call("/embed", json.dumps(ONE).ljust(1000).encode())[0] == 429
        model.free.set()
        assert [client.answer(each)[0] for each in accepted] == [200] * 5


@pytest.mark.parametrize(
    ("body", "status"),
    [
        *((body, 400) for body in (b"", b"{", b"\xff", b'{"inputs": "\\ud800"}', b'{"inputs": NaN}', b"[" * 10_000)),
        *(({"inputs": inputs}, 400) for inputs in ("", [], ["a", ""])),
        *(({"inputs": inputs}, 422) for inputs in (None, 1, True, [None], [[]], [[-1]], [[1.5]], [1, "a"], {})),
        *((ONE | extra, 422) for extra in ({"normalize": 1}, {"dimensions": 0}, {"prompt_name": "x"})),
        *((ONE | extra, 422) for extra in ({"truncation_direction": "up"}, {"parameters": 1})),
        (b"[]", 422),
        *(({"inputs": inputs}, 413) for inputs in ("a " * 15, [5] * 15, ["a"] * 65, "a" * 300_000)),
        ({"inputs": "a" * 200_001, "truncate": True}, 413),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_gets_a_4xx_with_a_reason(body, status, client):
    found, answer = client.call("/embed", body)
    assert found == status and answer["error"] and answer["error_type"] == "Validation"


def test_a_body_is_refused_before_it_is_read_whole(client, monkeypatch):
    assert client.call("/embed", b"", {"Content-Length": str(10**12)})[0] == 413
    assert client.call("/embed", iter([b" " * 100_001] * 3))[0] == 413
    assert client.call("/embed", iter([b'{"inputs":', b'"a"}']))[0] == 200
    monkeypatch.setattr(handling, "READ_SECONDS", 0.01)
    assert client.call("/embed", b"{", {"Content-Length": "10"})[0] == 408


def test_a_client_that_asks_before_it_sends_a_body_is_told_to_go_on(client):
    body = json.dumps(ONE).encode()
    connection = client.send("/embed", b"", {"Content-Length": str(len(body)), "Expect": "100-continue"})
    assert connection.sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.send(body)
    assert client.answer(connection)[0] == 200


def test_other_paths_and_methods_are_refused(client):
    assert [client.call(path)[0] for path in ("/health", "/embed", "/other")] == [200, 405, 404]
    assert client.call("/rerank", {"query": "a", "texts": ["a"]})[0] == 424


def test_a_web_page_cannot_call_the_server_unless_its_origin_is_allowed(serving, embedder):
    with serving(embedder, allow_origin="http://localhost:3000/") as client:
        for origin in ("https://example.org", "null", client.url):
            assert client.call("/embed", ONE, {"Origin": origin, "Content-Type": "text/plain"})[0] == 403
        for host, status in {
            "example.org": 403,
            "localhost.example.org": 403,
            "localhost:1": 200,
            "[::1]": 200,
        }.items():
            assert client.call("/info", headers={"Host": host})[0] == status
        allowed = {"Origin": "http://localhost:3000", "Access-Control-Request-Headers": "content-type"}
        connection = client.send("/embed", headers=allowed, method="OPTIONS")
        headers = connection.getresponse().headers
        connection.close()
        assert [headers[f"Access-Control-Allow-{name}"] for name in ("Origin", "Headers")] == [*allowed.values()]
        assert client.call("/embed", ONE, allowed)[0] == 200


@pytest.mark.parametrize("options", [{}, {"api_key": "flag"}])
def test_the_key_comes_from_the_flag_or_the_environment(options, serving, embedder, monkeypatch):
    monkeypatch.setenv("MLX_MLM_API_KEY", "variable")
    key = options.get("api_key", "variable")
    with serving(embedder, **options) as client:
        for wrong in ("", key, f"Basic {key}", f"Bearer {key}x", "Bearer \xe9"):
            assert client.call("/embed", ONE, {"Authorization": wrong})[0] == 401
        assert client.call("/embed", ONE, {"Authorization": f"Bearer {key}"})[0] == 200
        assert (client.call("/health")[0], client.call("/info")[0]) == (200, 401)


def test_a_server_that_should_not_start_says_why_before_it_loads_a_model(client, tmp_path, monkeypatch):
    missing = str(tmp_path / "missing")
    result = CliRunner().invoke(main, ["serve", "--model", missing, "--port", str(client.port)])
    assert result.exit_code == 1 and "another --port" in result.stderr

    def never_listen(*_, **__):
        raise OSError(0, "it got this far")

    monkeypatch.setattr(socket, "create_server", never_listen)
    for options, message in [
        ({"host": "0.0.0.0"}, "Give --api-key"),
        ({"host": "::"}, "Give --api-key"),
        ({"host": "0.0.0.0", "api_key": ""}, "--api-key must be"),
        ({"host": "0.0.0.0", "api_key": "key"}, "it got this far"),
        ({"host": "0.0.0.0", "allow_no_key": True}, "it got this far"),
        ({"allow_origin": "*"}, "a scheme and a host"),
    ]:
        with pytest.raises(MlxMlmError, match=message):
            mlx_mlm.serve(model=missing, **options)
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(MlxMlmError, match=r"pip install 'mlx-mlm\[serve\]'"):
        mlx_mlm.serve(model=missing)


def test_stopping_finishes_what_was_accepted_and_takes_no_more(serving, embedder, model):
    with serving(embedder) as client:
        idle = client.send("/health")
        idle.getresponse().read()
        accepted = [model.busy(client), model.queued(client, ONE)]
        client.stop()
        idle.request("POST", "/embed", json.dumps(ONE))
        assert client.answer(idle)[0] == 503
        model.free.set()
        assert [client.answer(each)[0] for each in accepted] == [200, 200]


def test_sigterm_lets_the_command_answer_a_request_that_is_still_arriving(embedder, client):
    command = [sys.executable, "-m", "mlx_mlm", "serve", "--model", str(embedder), "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=os.environ) as process:
        try:
            other = type(client)(types.SimpleNamespace(stop=None, **json.loads(process.stdout.readline())))
            for _ in range(2):
                other.post("/fill-mask", inputs="\u2603 [MASK]")
            body = json.dumps(ONE).encode()
            connection = other.send("/embed", b"", {"Content-Length": str(len(body)), "Expect": "100-continue"})
            connection.sock.recv(100)
            process.send_signal(signal.SIGTERM)
            logged = list(itertools.takewhile(lambda line: b"Stopping" not in line, process.stderr))
            assert sum(b"as unknown" in line for line in logged) == 1
            connection.send(body)
            np.testing.assert_allclose(other.answer(connection)[1], client.post("/embed", **ONE), atol=1e-5)
            assert process.wait(60) == 0 and not process.stderr.read()
        finally:
            process.kill()


def test_a_server_in_8_bits_answers_as_embed_does_in_8_bits(serving, embedder):
    texts = [text[:20] for text in lines(3)]
    with serving(embedder, quantize=8) as client:
        found = np.array(client.post("/embed", inputs=texts, normalize=False))
    np.testing.assert_allclose(found, mlx_mlm.embed(texts, model=embedder, quantize=8), atol=1e-5)
    assert np.abs(found - mlx_mlm.embed(texts, model=embedder)).max() > 1e-4
