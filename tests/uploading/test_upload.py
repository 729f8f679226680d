import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from huggingface_hub import ModelCard

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.cli import main
from mlx_mlm.common.settings import TAGGER_KEY
from mlx_mlm.pretrained.families.base import SEQUENCE, TOKEN
from mlx_mlm.pretrained.sentence_files import replace_files
from tests.support.checkpoints import copy, edit_json, their_logits
from tests.support.finetuned import untrained, write_jsonl
from tests.support.runs import contents
from tests.support.sentences import make_embedder

REPO = "ann/notes"
MODEL = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
ADAPTER = ["adapter/adapter_config.json", "adapter/adapter_model.safetensors"]


@pytest.fixture(scope="module")
def run(tiny_bert, corpus, tmp_path_factory):
    """A LoRA run from a local base, with things that a user might leave in its folder."""
    folder = tmp_path_factory.mktemp("Client Acme") / "Acme-run"
    base, data = copy(tiny_bert, folder.parent / "Acme-base"), shutil.copy(corpus, folder.parent / "Zebulon, Q.txt")
    terms = folder.parent / "Zebulon's terms.txt"
    terms.write_text("cat\n")
    options = {"masking": "terms", "terms": terms, "lora_rank": 2}
    mlx_mlm.train([data], model=base, output=folder, steps=1, max_seq_length=32, **options)
    for name in ("predictions.csv", "notes.txt", "train.log", ".env", "vocab.txt", "adapter/notes.json"):
        (folder / name).write_text("Zebulon Quist")
    return folder


@pytest.fixture
def model(tiny_bert, tmp_path):
    return copy(tiny_bert, tmp_path / "my models" / "model")


def downloaded(hub, folder):
    replace_files(folder, hub.files[REPO])
    return folder


def test_a_run_goes_privately_without_its_text_or_paths_and_loads_in_transformers(hub, run, corpus, tmp_path):
    before = contents(run)
    printed = CliRunner().invoke(main, ["upload", str(run), REPO, "--json"])
    result = json.loads(printed.stdout)
    assert result["files"] == sorted(hub.files[REPO]) == ["README.md", *ADAPTER, *MODEL]
    assert hub.private == {REPO: True} and result["url"] == f"{hub.address}/{REPO}"
    assert {"checkpoints/", "run.json", "report.html", "metrics.jsonl", "adapter/notes.json"} <= {*result["left_out"]}
    sent = b"".join(hub.files[REPO].values()) + hub.received
    for secret in (str(tmp_path.parent), "Acme", "Zebulon", *corpus.read_text().splitlines()):
        assert secret.encode() not in sent
    assert contents(run) == before and "base of the adapter" in printed.stderr
    np.testing.assert_array_equal(their_logits(downloaded(hub, tmp_path)), their_logits(run))
    card = ModelCard(result["card"])
    assert (card.data.library_name, card.data.pipeline_tag, card.data.base_model) == ("transformers", "fill-mask", None)
    assert f'pipeline("fill-mask", model="{REPO}")' in card.text and "## Result" in card.text
    assert "A local model, adapted to local files by" in card.text and "| lora-rank | `2` |" in card.text


def test_a_dry_run_lists_the_same_files_and_asks_the_hub_nothing(hub, run):
    printed = CliRunner().invoke(main, ["upload", str(run), REPO, "--dry-run"]).stdout
    assert not hub.requests and "Nothing was sent" in printed
    assert printed.splitlines()[:-2] == mlx_mlm.upload(run, REPO).files


def test_an_adapter_goes_with_the_base_in_its_folder_and_loads_from_a_download(hub, tiny_bert, tmp_path):
    data = write_jsonl(tmp_path / "labels.jsonl", [{"text": f"a cat {n}", "label": "ab"[n % 2]} for n in range(20)])
    folder = mlx_mlm.finetune("classify", data, model=tiny_bert, output=tmp_path / "run", steps=1, lora_rank=2).output
    expected = mlx_mlm.predict("a cat", model=folder)[0].score
    mlx_mlm.upload(folder, REPO)
    shutil.rmtree(folder)
    assert json.loads(hub.files[REPO][ADAPTER[0]])["base_model_name_or_path"] == "./adapter/base"
    found = mlx_mlm.predict("a cat", model=downloaded(hub, tmp_path / "copy") / "adapter")[0].score
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("base", ["acme/tiny", "/home/ann/.cache/huggingface/hub/models--acme--tiny/snapshots/abc1"])
def test_an_adapter_alone_names_its_base_on_the_hub(base, hub, run, tmp_path):
    folder = copy(run / "adapter", tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", base_model_name_or_path=base)
    card = ModelCard(mlx_mlm.upload(folder, REPO).card)
    assert json.loads(hub.files[REPO]["adapter_config.json"])["base_model_name_or_path"] == "acme/tiny"
    assert (card.data.library_name, card.data.base_model) == ("peft", "acme/tiny")


def test_an_embedder_keeps_its_modules_and_its_exports(hub, tiny_bert, tmp_path):
    model = make_embedder(tiny_bert, tmp_path / "model", "cls", "Dense", "Normalize", prompts={"query": "/q/ "})
    package = ["m.mlpackage/Manifest.json", "m.mlpackage/tokenizer.json"]
    exports = ["m.gguf", *package, "onnx/model.onnx", "onnx/model_quantized.onnx"]
    others = ["._m.gguf", "1_Pooling/texts.json", "m.mlpackage/notes.txt", "onnx/check.json"]
    replace_files(model, dict.fromkeys(exports + others, b"{}"))
    files = mlx_mlm.upload(model, REPO).files
    assert set(exports) <= set(files) and set(others).isdisjoint(files)
    vectors = (mlx_mlm.embed("a cat", model=each, prompt_name="query") for each in (model, downloaded(hub, tmp_path)))
    np.testing.assert_array_equal(*vectors)
    assert mlx_mlm.upload(model / "m.gguf", REPO, dry_run=True).files == ["README.md", "m.gguf"]
    alone = mlx_mlm.upload(model / "m.mlpackage", REPO, dry_run=True)
    assert (alone.files, alone.left_out) == (["README.md", *package], ["m.mlpackage/notes.txt"])


def test_an_early_taggers_words_and_a_configs_paths_stay_here(hub, tiny_bert, tmp_path):
    folder = untrained(tiny_bert, tmp_path / "tagger", ["O", "B-/person/artist"], head=TOKEN)
    rules = {"joins": [], "exceptions": ["Zorb."], "abbreviations": ["Zorb"], "window": 32}
    edit_json(folder / "config.json", _name_or_path="/Users/ann/base", **{TAGGER_KEY: rules})
    loading = {"tokenizer_file": "/Users/ann/Zorb.json", "vocab_file": "Zorb/vocab.txt", "use_auth_token": "hf_Zorb"}
    edit_json(folder / "tokenizer_config.json", origin="/Users/ann/base", **loading)
    assert ModelCard(mlx_mlm.upload(folder, REPO).card).data.pipeline_tag == "token-classification"
    sent = b"".join(hub.files[REPO].values())
    assert b"Zorb" not in sent and b"/Users" not in sent
    assert mlx_mlm.predict("a cat", model=downloaded(hub, tmp_path / "copy")) == mlx_mlm.predict("a cat", model=folder)


def test_a_users_card_keeps_all_but_its_local_paths(model):
    (model / "README.md").write_text(
        "---\nlicense: mit\nbase_model: [/Users/ann/base, acme/tiny]\ndatasets: [/home/ann/notes.csv]\n---\n"
        f"From `/Users/ann/Client Acme/a.txt`, ~/acme/b.txt, C:\\acme\\c.txt and {model.parent}/acme/d.txt.\n"
        "See https://example.org/home/page and/or POST /v1/embeddings.\n"
    )
    card = ModelCard(mlx_mlm.upload(model, REPO, dry_run=True).card)
    assert (card.data.license, card.data.base_model, card.data.datasets) == ("mit", "acme/tiny", ["notes.csv"])
    assert card.text.strip().splitlines() == [
        "From `a.txt`, b.txt, c.txt and d.txt.",
        "See https://example.org/home/page and/or POST /v1/embeddings.",
    ]
    (model / "README.md").write_text("---\nlicense: [mit\n---\n")
    with pytest.raises(MlxMlmError, match="The header of"):
        mlx_mlm.upload(model, REPO, dry_run=True)


@pytest.mark.parametrize("tag", ["dataset_size:100", "generated_from_setfit_trainer"])
def test_the_examples_that_another_trainer_put_in_its_card_stay_here(tag, model):
    header = f"license: mit\ntags: [{tag}]\nwidget: [{{source_sentence: Zebulon}}]"
    (model / "README.md").write_text(f"---\n{header}\n---\nSamples: Zebulon\n")
    card = mlx_mlm.upload(model, REPO, dry_run=True).card
    assert "Zebulon" not in card and "license: mit" in card


def test_the_card_of_a_converted_run_does_not_claim_that_transformers_loads_it(run, tmp_path):
    folder = mlx_mlm.convert(run, tmp_path / "mlx")
    card = ModelCard(mlx_mlm.upload(folder, REPO, dry_run=True, license="apache-2.0").card)
    assert (card.data.library_name, card.data.license) == ("mlx", "apache-2.0")
    assert f'mlx_mlm.load("{REPO}")' in card.text and "import pipeline" not in card.text
    assert card.text.strip().startswith(f"# {REPO}\n") and "Acme" not in card.text and "Zebulon" not in card.text


def test_a_runs_card_keeps_the_names_of_what_is_on_the_hub(run, model):
    card = (run / "README.md").read_text().replace("tags:", 'base_model: "bert-base-cased"\ntags:')
    card = card.replace("Acme-base", "bert-base-cased@v1").replace("Zebulon, Q.txt", "hf:acme/notes")
    rows = {"teacher": "acme/large", "valid-data": "hf:a/b, Zebulon.txt", "annotator": "Zebulon", "sheet": "Zebulon"}
    (model / "README.md").write_text(card + "".join(f"| {name} | `{value}` |\n" for name, value in rows.items()))
    text = mlx_mlm.upload(model, REPO, dry_run=True).card
    assert "`bert-base-cased@v1`, adapted to `hf:acme/notes` by" in text and "| data | `hf:acme/notes` |" in text
    assert "| teacher | `acme/large` |" in text and "Zebulon" not in text


@pytest.mark.parametrize("head", [SEQUENCE, TOKEN, "question answering"])
def test_the_code_in_a_new_card_runs(head, tiny_bert, tmp_path):
    folder = untrained(tiny_bert, tmp_path, ["O", "B-X"] if head != "question answering" else None, head=head)
    code = mlx_mlm.upload(folder, REPO, dry_run=True).card.split("```")[1].removeprefix("python")
    names = {}
    exec(code.replace(REPO, str(folder)), names)
    assert names["model"] is not None


def test_a_link_is_never_followed(hub, model, tmp_path):
    secret = tmp_path / "blobs" / "secret"
    replace_files(tmp_path, {"blobs/secret": b"Zebulon", "elsewhere/config.json": b'{"name": "Zebulon"}'})
    for name in ("README.md", "LICENSE"):
        (model / name).symlink_to(secret)
    (model / "generator").symlink_to(tmp_path / "elsewhere")
    assert mlx_mlm.upload(model, REPO).files == ["README.md", *MODEL]
    assert b"Zebulon" not in b"".join(hub.files[REPO].values())
    (model / "tokenizer.json").unlink()
    (model / "tokenizer.json").symlink_to(secret)
    with pytest.raises(MlxMlmError, match=r"tokenizer\.json is a link"):
        mlx_mlm.upload(model, REPO)


@pytest.mark.parametrize("name", [REPO, "notes"])
def test_a_public_repository_needs_public(name, hub, model):
    hub.private[REPO] = False
    with pytest.raises(MlxMlmError, match="exists, and is public"):
        mlx_mlm.upload(model, name)
    assert hub.requests.keys() <= {"create", "whoami", "info"}
    result = mlx_mlm.upload(model, name, public=True)
    assert not result.private and sorted(hub.files[REPO]) == result.files and f'"{REPO}"' in result.card


def test_public_publishes_only_a_new_repository(hub, model, caplog):
    hub.private[REPO], hub.files[REPO] = True, {"modules.json": b"[]"}
    assert mlx_mlm.upload(model, REPO, public=True).private
    assert "stays so" in caplog.text and "modules.json" in caplog.text
    assert not mlx_mlm.upload(model, "ann/new", public=True).private
    assert hub.private == {REPO: True, "ann/new": False}


def test_each_request_is_repeated_after_a_429(hub, model):
    hub.failure = lambda step, count: count == 1 and 429
    mlx_mlm.upload(model, REPO)
    assert hub.waits == [7] * 6 and hub.files[REPO]["model.safetensors"] == (model / "model.safetensors").read_bytes()
    hub.failure = lambda step, count: 429
    with pytest.raises(MlxMlmError, match=r"HTTP 429\. Try again in 7 seconds"):
        mlx_mlm.upload(model, REPO)


@pytest.mark.parametrize("broken", ["blob", "commit"])
def test_an_interrupted_upload_commits_nothing_and_goes_on_when_run_again(broken, hub, model):
    hub.failure = lambda step, count: step == broken and "hang up"
    with pytest.raises(MlxMlmError, match=r"was interrupted.*Run the command again"):
        mlx_mlm.upload(model, REPO)
    assert not hub.files[REPO]
    hub.failure = lambda step, count: None
    hub.requests.clear()
    assert mlx_mlm.upload(model, REPO).files == sorted(hub.files[REPO])
    assert hub.requests["blob"] == (broken == "blob")


def test_each_refusal_says_what_to_do(hub, model, tmp_path, monkeypatch):
    for arguments, message in [
        ((tmp_path, REPO), "holds no model's weights"),
        (("acme/tiny", REPO), "is not a folder"),
        ((model, "https://example.org/ann/notes"), "Give OWNER/NAME"),
    ]:
        with pytest.raises(MlxMlmError, match=message):
            mlx_mlm.upload(*arguments)
    assert not hub.requests
    with pytest.raises(MlxMlmError, match=r"(?s)refuses the model card.*unknown licence"):
        mlx_mlm.upload(model, REPO, license="mine")
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    with pytest.raises(MlxMlmError, match="hf auth login"):
        mlx_mlm.upload(model, REPO)
