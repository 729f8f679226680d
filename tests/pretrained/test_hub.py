"""Against a mock Hub on loopback. The client reads its address at import, so each call is a process."""

import hashlib
import http.server
import os
import socket
import subprocess
import sys
import threading

import pytest

from mlx_mlm import MlxMlmError
from mlx_mlm.pretrained.hub import find_model
from mlx_mlm.pretrained.loading import load
from mlx_mlm.pretrained.sentence_files import recipe_files, replace_files
from mlx_mlm.pretrained.settings import Recipe
from tests.support.checkpoints import assert_same_parameters, copy, edit_json

PROGRAM = """
import sys
from mlx_mlm import MlxMlmError
from mlx_mlm.pretrained.hub import find_model
for name in sys.argv[1:]:
    try:
        print(find_model(name))
    except MlxMlmError as error:
        print(error)
print("huggingface_hub.file_download" in sys.modules)
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.command, self.path))
        name, _, rest = self.path[1:].partition("/resolve/")
        status, code = {"acme/gated": (401, "GatedRepo"), "acme/down": (503, "")}.get(name, (401, "RepoNotFound"))
        body = b""
        if name in self.server.models:
            path = self.server.models[name] / rest.partition("/")[2]
            status, code, body = (200, "", path.read_bytes()) if path.is_file() else (404, "EntryNotFound", b"")
        self.send_response(status)
        if not self.server.mirror:
            self.send_header("X-Error-Code", code)
        self.send_header("Retry-After", "0")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.models, server.requests, server.mirror = {}, [], False

    def find(*names, port=server.server_port, program=PROGRAM, **variables):
        """What each name gave, and whether the Hub's client was imported."""
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_HOME": str(tmp_path / "home"), "HF_ENDPOINT": f"http://127.0.0.1:{port}"}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", **variables}
        done = subprocess.run(
            [sys.executable, "-c", program, *names], env=environment, cwd=tmp_path, stdout=subprocess.PIPE, check=True
        )
        return done.stdout.decode().splitlines()

    server.find = find
    server.fetched = lambda: {p.rpartition("/")[2] for verb, p in server.requests if verb == "GET" and "resolve" in p}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("mirror", [False, True], ids=["the Hub", "a mirror that gives bare 404s"])
def test_only_the_needed_files_are_fetched_and_then_nothing_is_asked_or_imported(mirror, hub, bert):
    hub.mirror = mirror
    needed = {path.name for path in bert.iterdir()}
    for spare in ("pytorch_model.bin", "tf_model.h5", "vocab.txt", "README.md"):
        (bert / spare).write_text("spare")
    hub.models["acme/tiny"] = bert
    folder, _ = hub.find("acme/tiny")
    assert hub.fetched() == needed
    assert_same_parameters(load(folder), load(bert))
    hub.requests.clear()
    assert hub.find("acme/tiny") == [folder, "False"]
    assert hub.requests == []


def test_a_cached_model_s_pooling_is_fetched_when_needed_and_an_absent_file_is_asked_for_once(hub, bert, tmp_path):
    program = "from mlx_mlm.pretrained.sentence_files import SentenceFiles\n" + PROGRAM.replace(
        "find_model(name)", "SentenceFiles(name, find_model(name)).recipe(160)"
    )
    hub.mirror, hub.models = True, {"acme/plain": copy(bert, tmp_path / "plain"), "acme/pooled": bert}
    recipe = Recipe(pooling=["cls"], normalize=True, max_seq_length=20, prompts={"query": "q: "})
    replace_files(bert, recipe_files(recipe, 32))
    hub.find(*hub.models)
    assert hub.find(*hub.models, program=program) == ["None", str(recipe), "True"]
    hub.requests.clear()
    assert hub.find(*hub.models, program=program) == ["None", str(recipe), "False"]
    assert hub.requests == []


def test_an_adapter_is_fetched_without_the_merged_weights_beside_it(hub, bert, tmp_path):
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (bert / name).write_text("{}")
    alone = copy(bert, tmp_path / "alone")
    (alone / "config.json").unlink()
    hub.models = {"acme/both": bert, "acme/alone": alone}
    *folders, _ = hub.find(*hub.models)
    assert all((tmp_path / folder / "adapter_model.safetensors").is_file() for folder in folders)
    assert "model.safetensors" not in hub.fetched()
    assert hub.find(*hub.models) == [*folders, "False"]


def test_an_interrupted_download_of_shards_is_completed(hub, bert, tiny_bert, tmp_path):
    import transformers

    (bert / "model.safetensors").unlink()
    transformers.AutoModelForMaskedLM.from_pretrained(tiny_bert).save_pretrained(bert, max_shard_size="60KB")
    hub.models["acme/tiny"] = bert
    folder, _ = hub.find("acme/tiny")
    next((tmp_path / folder).glob("model-00002-*")).resolve().unlink()
    hub.requests.clear()
    assert hub.find("acme/tiny")[0] == folder
    assert hub.fetched() == {next(bert.glob("model-00002-*")).name}
    assert_same_parameters(load(folder), load(tiny_bert))


def test_each_failure_has_its_own_message(hub, bert, tmp_path):
    hub.models = {"acme/gpt": copy(bert, tmp_path / "gpt"), "acme/empty": tmp_path / "nothing"}
    edit_json(tmp_path / "gpt" / "config.json", model_type="gpt2")
    mistyped, gated, down, other, empty, _ = hub.find("acme/tniy", "acme/gated", "acme/down", "acme/gpt", "acme/empty")
    assert "acme/tniy" in mistyped and "Check the spelling" in mistyped
    assert "acme/gated is a gated model" in gated and "hf auth login" in gated
    assert "HTTP 503. Try again later" in down
    assert "'gpt2' are not supported" in other
    assert "has no config.json" in empty
    assert hub.fetched() == {"config.json"}


def test_no_network_is_told_from_offline_mode(hub):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        assert "the Hub cannot be reached" in hub.find("acme/tiny", port=closed.getsockname()[1])[0]
    assert "HF_HUB_OFFLINE forbids" in hub.find("acme/tiny", HF_HUB_OFFLINE="1")[0]
    assert hub.requests == []


def test_a_wrong_path_is_never_taken_for_a_hub_id(bert, tmp_path):
    for name, message in [
        (bert / "model.safetensors", "is a file"),
        (tmp_path, "has no config.json"),
        (tmp_path / "absent", "There is no folder"),
        ("./absent", "There is no folder"),
        ("", "empty"),
    ]:
        with pytest.raises(MlxMlmError, match=message):
            find_model(str(name))


def test_the_cache_is_where_the_hubs_client_keeps_it(hub, bert, tmp_path):
    hub.models["acme/tiny"] = bert
    folder, _ = hub.find("acme/tiny", HF_HUB_CACHE=str(tmp_path / "elsewhere"))
    assert folder.startswith(str(tmp_path / "elsewhere"))
    assert hub.find("acme/tiny", HF_HUB_CACHE=str(tmp_path / "elsewhere")) == [folder, "False"]
