"""The speed and the memory of serve, against embed on the same texts in one call."""

import asyncio
import base64
import json
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import mlx_mlm

# isort: split
import click
import numpy as np
import uvloop
from measuring import (
    COUNT,
    MB,
    benchmark,
    interleaved,
    ratios,
    read_lines,
    rounds_option,
    spread,
    text_argument,
    worker,
)

MOST_DIFFERENCE = 1e-5  # in one number of a unit vector, between its answers alone and among other requests


class Batch:
    def __init__(self, model, options):
        self.options = options | {"model": mlx_mlm.load(model), "normalize": True}

    def seconds(self, texts):
        began = time.perf_counter()
        mlx_mlm.embed(texts, **self.options)
        return time.perf_counter() - began


class Client(asyncio.Protocol):
    """One connection, which sends its next request when the last is answered.

    It is written on bare sockets, and leaves the answers unparsed, because it shares the server's cores.
    """

    def __init__(self, requests, answers):
        self.requests, self.answers = requests, answers
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport = transport
        self._send()

    def _send(self):
        self.number, request = next(self.requests, (None, None))
        if request is None:
            self.transport.close()
            return
        self.received, self.began = b"", time.perf_counter()
        self.transport.write(request)

    def data_received(self, data):
        self.received += data
        head, ended, body = self.received.partition(b"\r\n\r\n")
        if ended and len(body) == int(head.partition(b"Content-Length: ")[2].partition(b"\r")[0]):
            self.answers[self.number] = body, time.perf_counter() - self.began
            self._send()

    def connection_lost(self, _error):
        self.done.set_result(None)


def _request(text):
    """What the openai package asks for."""
    body = json.dumps({"model": "any", "input": text, "encoding_format": "base64"}).encode()
    head = "POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length:"
    return f"{head} {len(body)}\r\n\r\n".encode() + body


def _ask(port, texts, clients):
    """The seconds in all, each text's vector, and each request's seconds."""
    requests, answers = enumerate([_request(text) for text in texts]), [(b"no answer", 0)] * len(texts)

    async def client():
        loop = asyncio.get_running_loop()
        _, protocol = await loop.create_connection(lambda: Client(requests, answers), "127.0.0.1", port)
        await protocol.done

    async def everyone():
        began = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        return time.perf_counter() - began

    seconds = uvloop.run(everyone())
    if failed := [body for body, _ in answers if b'"data"' not in body]:
        raise click.ClickException(f"{len(failed)} requests failed: {failed[0].decode()}")
    encoded = (json.loads(body)["data"][0]["embedding"] for body, _ in answers)
    return (
        seconds,
        np.array([np.frombuffer(base64.b64decode(each), "<f4") for each in encoded]),
        [s for _, s in answers],
    )


@contextmanager
def _server(model, options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "mlx_mlm", "serve", "--model", model, "--port=0", "--auto-truncate", "--json"]
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE) as process:
        try:
            if not (line := process.stdout.readline()):
                raise click.ClickException("The server did not start.")
            yield process.pid, int(json.loads(line)["url"].rpartition(":")[2])
        finally:
            process.terminate()


def _resident_megabytes(pid):
    if sys.platform == "linux":
        return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0]) / MB
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) / MB


@benchmark
@text_argument
@click.option("--model", default="sentence-transformers/all-MiniLM-L6-v2")
@click.option("--clients", type=COUNT, default=32)
@click.option("--requests", "count", type=COUNT, default=2000, help="In a round.")
@click.option("--quantize", type=click.Choice(["8"]), help="On both sides.")
@rounds_option(5)
def serve(text, model, clients, count, quantize, rounds):
    """Clients that each send one random line of TEXT at a time, against embed with all those lines in one call."""
    options = {"quantize": int(quantize)} if quantize else {}
    lines = sorted(set(read_lines(text)))
    texts = random.Random(0).sample(lines, min(count, len(lines)))
    with _server(model, options) as (pid, port), worker("serving.Batch", model, options) as batch:
        seconds, alone, waits = _ask(port, texts, 1)
        yield {"case": "1 client", "requests_per_second": len(texts) / seconds, "median_ms": 1000 * np.median(waits)}

        def together(index):
            order = np.random.default_rng(index + 1).permutation(len(texts))  # So that no pass is the same twice.
            seconds, vectors, waits = _ask(port, [texts[number] for number in order], clients)
            return seconds, float(np.abs(vectors - alone[order]).max()), waits, _resident_megabytes(pid)

        results = interleaved({"serve": together, "embed": lambda _: batch.seconds(texts)}, rounds, alternate=True)
    seconds, differences, waits, megabytes = zip(*results["serve"], strict=True)
    if not max(differences) <= MOST_DIFFERENCE:
        raise click.ClickException(f"An answer differs by {max(differences):.2g} from the one that is given alone.")
    yield {
        "case": f"{clients} clients, {rounds * len(texts):,} requests",
        "share_of_embeds_rate": ratios(results["embed"], seconds),
        "requests_per_second": spread(len(texts) / each for each in seconds),
        "embeds_texts_per_second": spread(len(texts) / each for each in results["embed"]),
        "median_ms": 1000 * np.median(waits),
        "slowest_percent_ms": 1000 * np.percentile(waits, 99),
        "most_difference_from_alone": max(differences),
        "megabytes_after_each_round": list(megabytes),
    }
