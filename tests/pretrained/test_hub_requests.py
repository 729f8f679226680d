"""Retries, revisions and subfolders, against a stand-in for the Hub on loopback."""

import collections
import email.utils
import hashlib
import http.server
import json
import threading
import time
import types
import urllib.parse

import huggingface_hub
import numpy as np
import pytest
from click.testing import CliRunner
from huggingface_hub import constants

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.cli import main
from mlx_mlm.pretrained import hub_retries
from mlx_mlm.pretrained.sentence_files import recipe_files, replace_files
from mlx_mlm.pretrained.settings import Recipe
from tests.support.checkpoints import assert_same_parameters, copy, edit_json

NAME, TEXT = "acme/tiny", "The [MASK] sat."


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        server = self.server
        revision, _, file = self.path.partition("/resolve/")[2].partition("/")
        revision = urllib.parse.unquote(revision)
        server.requests[self.command, file] += 1
        branch = next((name for name in server.branches if revision in (name, commit_of(name))), None)
        body = b""
        if failure := server.failure(self.command, file, server.requests[self.command, file]):
            status, headers = failure
        elif branch is None:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif (path := server.branches[branch] / file).is_file():
            body = path.read_bytes()
            status, headers = 200, {"X-Repo-Commit": commit_of(branch), "ETag": hashlib.sha256(body).hexdigest()}
        else:
            status, headers = 404, {"X-Repo-Commit": commit_of(branch), "X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(bert, tmp_path, monkeypatch):
    """Serves ``bert`` as the main branch. ``waits`` are the seconds that we would have slept."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.branches, server.requests, server.waits = {"main": bert}, collections.Counter(), []
    server.failure = lambda verb, file, count: None
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(hub_retries, "time", types.SimpleNamespace(sleep=server.waits.append, time=time.time))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("status", [429, 502])
def test_every_request_is_repeated_after_the_time_that_the_hub_asks_for(status, hub, bert):
    replace_files(bert, recipe_files(Recipe(pooling=["cls"], normalize=True, max_seq_length=20), 32))
    hub.failure = lambda verb, file, count: count <= 2 and (status, {"Retry-After": 7})
    np.testing.assert_array_equal(mlx_mlm.embed(TEXT, model=NAME), mlx_mlm.embed(TEXT, model=bert))
    assert {("GET", "model.safetensors"), ("HEAD", "1_Pooling/config.json")} <= hub.requests.keys()
    assert hub.waits == [7] * 2 * len(hub.requests)


def test_the_wait_is_a_date_or_the_end_of_the_rate_limit_or_else_doubles(hub):
    date = email.utils.formatdate(time.time() + 200, usegmt=True)
    answers = [{}, {}, {"RateLimit": '"resolvers";r=0;t=31'}, {"Retry-After": date}]
    hub.failure = lambda verb, file, count: file == "config.json" and answers and (429, answers.pop(0))
    mlx_mlm.load(NAME)
    assert hub.waits == [0.5, 1, 31, pytest.approx(200, abs=30)]


def test_a_wait_past_the_limit_is_reported_at_once(hub):
    hub.failure = lambda verb, file, count: verb == "GET" and (429, {"Retry-After": 3600})
    with pytest.raises(MlxMlmError, match=r"HTTP 429\. Try again in 3,600 seconds"):
        mlx_mlm.load(NAME)
    assert hub.waits == []


@pytest.mark.parametrize(
    ("file", "status"),
    [("modules.json", 503), ("1_Pooling/config.json", 500), ("2_Normalize/config.json", 403), ("tokenizer.json", 429)],
)
def test_a_file_that_the_hub_fails_to_serve_is_never_taken_for_absent(file, status, hub, bert, tmp_path):
    replace_files(bert, recipe_files(Recipe(pooling=["cls"], normalize=True, max_seq_length=20), 32))
    mlx_mlm.fill_mask(TEXT, model=NAME)
    for cached in (tmp_path / "cache").glob(f"*/snapshots/*/{file}"):  # as if another tool had filled the cache
        cached.unlink()
    hub.failure = lambda verb, asked, count: asked == file and (status, {})
    with pytest.raises(MlxMlmError, match=f"HTTP {status}"):
        mlx_mlm.embed(TEXT, model=NAME)
    assert len(hub.waits) == (0 if status == 403 else 5)
    hub.failure = lambda verb, asked, count: None
    np.testing.assert_array_equal(mlx_mlm.embed(TEXT, model=NAME), mlx_mlm.embed(TEXT, model=bert))


@pytest.fixture
def other(hub, bert, tmp_path):
    """A different model, which is in the folder runs/best of the revision refs/pr/1."""
    folder = copy(bert, tmp_path / "branch" / "runs" / "best")
    edit_json(folder / "config.json", hidden_act="relu")
    edit_json(folder / "tokenizer_config.json", do_lower_case=False)
    replace_files(folder, recipe_files(Recipe(pooling=["max"], max_seq_length=20), 32))
    hub.branches["refs/pr/1"] = tmp_path / "branch"
    return folder


WHERE = {"revision": "refs/pr/1", "subfolder": "runs/best"}


@pytest.mark.parametrize("command", ["fill-mask", "score", "embed", "mask", "eval"])
def test_a_command_uses_the_revision_and_the_subfolder(command, hub, other, bert, tmp_path):
    (tmp_path / "text.txt").write_text("The cat sat on the mat in Paris, and the dog ran to the park.\n" * 3)
    given = ["--data", tmp_path / "text.txt"] if command == "eval" else [TEXT]

    def printed(*flags):
        done = CliRunner().invoke(main, list(map(str, [command, "--json", *given, "--model", *flags])))
        assert done.exit_code == 0, done.output
        return done.stdout

    expected = printed(other)
    assert printed(NAME) == printed(bert) != expected
    assert printed(NAME, "--revision", "refs/pr/1", "--subfolder", "runs/best/") == expected
    hub.requests.clear()
    assert printed(f"{NAME}@{commit_of('refs/pr/1')}:runs/best") == expected
    assert printed(tmp_path / "branch", "--subfolder", "runs/best") == expected
    assert not hub.requests


def test_functions_take_them_too(other, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    converted = mlx_mlm.convert(NAME, **WHERE)
    assert converted.name == "tiny-refs-pr-1-runs-best-mlx"
    for model in (mlx_mlm.load(NAME, **WHERE), mlx_mlm.load_finetuned(NAME, **WHERE), mlx_mlm.load(converted)):
        assert model.config.hidden_act == "relu"
        assert model.recipe.pooling == ["max"]
        assert_same_parameters(model, mlx_mlm.load(other))
    (tmp_path / "text.txt").write_text(corpus.read_text()[:1000] + " zebra zebra")
    assert mlx_mlm.compare(NAME, other, tmp_path / "text.txt", **WHERE).loss_change.value == 0
    mlx_mlm.extend_tokenizer(tmp_path / "text.txt", model=NAME, output="extended", **WHERE)
    assert mlx_mlm.load("extended").config.hidden_act == "relu"


def test_a_run_records_them_and_resumes_only_from_the_same_model(other, corpus, tmp_path):
    output = tmp_path / "run"
    options = {"batch_size": 2, "max_seq_length": 16, "valid_fraction": 0, "lora_rank": 2}
    mlx_mlm.train(corpus, model=NAME, output=output, steps=1, **options, **WHERE)
    with pytest.raises(MlxMlmError, match="--revision was refs/pr/1 and is now main"):
        mlx_mlm.train(output=output, resume=True, steps=2, revision="main", subfolder="")
    assert mlx_mlm.train(output=output, resume=True, steps=2, model=NAME).steps == 2
    assert WHERE.items() <= json.loads((output / "run.json").read_text())["settings"].items()
    assert mlx_mlm.load(output / "adapter" / "base").config.hidden_act == "relu"


def test_a_place_that_cannot_be_meant_is_refused(hub, bert):
    for model, place, message in [
        (NAME, {"revision": "v9"}, "has no revision v9"),
        (NAME, {"subfolder": "absent"}, "acme/tiny:absent on the Hub has no config.json"),
        (NAME, {"subfolder": "../other"}, "--subfolder cannot be"),
        (NAME, {"revision": "../../other"}, "--revision cannot be"),
        (f"{NAME}@main", {"revision": "v2"}, "Keep one"),
        (bert, {"revision": "v2"}, "is for a model on the Hub"),
        (mlx_mlm.load(bert), {"revision": "v2"}, "this one is loaded"),
    ]:
        with pytest.raises(MlxMlmError, match=message):
            mlx_mlm.embed(TEXT, model=model, **place)
