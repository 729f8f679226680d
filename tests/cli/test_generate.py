"""``mlx-mlm generate``, and the streaming behind it."""

import json
import shutil
from types import SimpleNamespace

import mlx.core as mx
import pytest
import tokenizers
from click.testing import CliRunner

import mlx_mlm
from mlx_mlm.cli import main
from mlx_mlm.inference import generation
from mlx_mlm.inference.generation.diffusion import DiffusionWriter
from mlx_mlm.inference.generation.left_to_right import Writer
from mlx_mlm.inference.generation.prompts import Output
from mlx_mlm.inference.generation.text import _text
from mlx_mlm.ops import device
from mlx_mlm.pretrained.generation_kind import GenerationKind, with_generation_kind
from tests.support.checkpoints import edit_json

PROMPTS = ["The cat sat", "A dog", "It rained in the"]


def marked(source, folder, kind):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    keys = with_generation_kind(json.loads((folder / "config.json").read_text()), GenerationKind(kind))
    (folder / "config.json").write_text(json.dumps(keys))
    return folder


@pytest.fixture(scope="module")
def causal(tiny_modernbert, tmp_path_factory):
    """Its tokens are bytes, so it writes parts of characters and control characters."""
    return marked(tiny_modernbert, tmp_path_factory.mktemp("causal"), "causal")


def run(model, *arguments, **options):
    return CliRunner().invoke(main, ["generate", "--model", str(model), *map(str, arguments)], **options)


def test_arguments_lines_and_a_table_give_the_texts_of_python(causal, tmp_path):
    results = mlx_mlm.load(causal).generate(PROMPTS, max_tokens=30, temperature=2.0, seed=3)
    (tmp_path / "prompts.csv").write_text("id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(PROMPTS)))
    flags = "--max-tokens", 30, "--temperature", 2, "--seed", 3
    for done in (
        run(causal, *flags, "--json", *PROMPTS),
        run(causal, *flags, "--json", input="\n".join(PROMPTS)),
        run(causal, *flags, "--json", "--data", tmp_path / "prompts.csv"),
    ):
        assert [mlx_mlm.Generated(**json.loads(line)) for line in done.stdout.splitlines()] == results
    printed = run(causal, *flags, *PROMPTS).stdout
    assert any(character < "\t" for result in results for character in result.text)
    assert min(printed) >= "\t" and printed.count("\n") == 3 + sum(result.text.count("\n") for result in results)


@pytest.mark.pretend_gpu
@pytest.mark.parametrize("options", [{"temperature": 2.0}, {"beams": 2, "no_repeat_ngram_size": 1}])
def test_a_text_comes_in_parts_before_it_is_done(causal, options, monkeypatch):
    steps, inputs = [], Writer.inputs
    monkeypatch.setattr(Writer, "inputs", lambda *arguments: steps.append(1) or inputs(*arguments))
    text, prompts, first = "", [], None
    for part in mlx_mlm.stream_text(PROMPTS, model=causal, max_tokens=40, min_tokens=40, **options):
        text, first = text + part.text, first or len(steps)
        if part.result:
            assert text == part.result.text
            text, prompts = "", [*prompts, part.result.prompt]
    assert prompts == PROMPTS and first < 20 and len(steps) == 40


@pytest.mark.parametrize(("token", "whole"), [("##ing", "the catinging"), ("dog", "the cat dog dog")])
def test_the_prompt_and_the_text_join_up(tiny_bert, tmp_path, token, whole):
    model = mlx_mlm.load(marked(tiny_bert, tmp_path, "unilm"))
    model.model.head.bias[model.tokenizer.backend.token_to_id(token)] = 100
    (result,) = model.generate("the cat", max_tokens=2)
    assert result.prompt + result.text == whole


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantize": 8}])
def test_fewer_bits_write_the_same_where_the_model_is_sure(causal, options):
    model = mlx_mlm.load(causal)
    model.model.head.bias[100:103] = mx.array([30.0, 60.0, 90.0])
    (result,) = model.generate("The", max_tokens=3, no_repeat_ngram_size=1, **options)
    assert result.text == model.tokenizer.backend.decode([102, 101, 100])


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        (None, [], "was not trained to write text"),
        ("causal", ["--temperature", 1, "--beams", 2], "Keep one"),
        ("causal", ["--top-k", 5], "Add --temperature"),
        ("causal", ["--min-tokens", 65], "above the limit, 64"),
        ("causal", ["--length-penalty", 2], "Add --beams"),
        ("causal", ["--tokens-per-step", 2], "takes no --tokens-per-step"),
        ("diffusion", ["--beams", 2], "takes no --beams"),
        ("unilm", ["--max-seq-length", 10**6], "reads at most"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_reason(tiny_bert, tmp_path, kind, flags, message):
    done = run(marked(tiny_bert, tmp_path, kind) if kind else tiny_bert, *flags, "The cat")
    assert done.exit_code == 1 and message in done.output


def test_damaged_weights_are_an_error(causal):
    model = mlx_mlm.load(causal)
    model.model.head.bias[5] = mx.nan
    with pytest.raises(mlx_mlm.MlxMlmError, match="NaN"):
        model.generate("The")


@pytest.mark.parametrize(
    ("kind", "options"), [("causal", {"temperature": 1.0}), ("unilm", {"beams": 3}), ("diffusion", {})]
)
def test_a_gpu_traces_a_step_once_and_gets_each_step_before_the_last_is_read(
    tiny_bert, tmp_path, as_on_gpu, monkeypatch, kind, options
):
    model, events = mlx_mlm.load(marked(tiny_bert, tmp_path, kind)), []
    model.model.head.bias[model.tokenizer.suffix[0]] = -100

    def note(owner, name, event):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: events.append(event) or function(*arguments))

    for writer in (Writer, DiffusionWriter):
        note(writer, "_step", "trace ")
        note(writer, "_read", "read ")
    note(mx, "async_eval", "start ")
    model.generate(PROMPTS, max_tokens=12, **options)
    assert "".join(events).removeprefix("start ") == "trace start " + "start read " * 11 + "read "


@pytest.mark.parametrize(
    "row",
    [
        {"source": "cat", "target": "The cat sat on the mat."},
        {"id": "7", "Prompt": "The cat sat on it", "Completion": "The cat sat on the mat."},
        {"keyword": "cat", "summary": "The cat sat on the mat."},
        {"article": "The cat sat on it", "title": "The dog sat on the mat"},
        {"body": "The cat sat on it", "source": "wikipedia"},
        {"summary": "The cat sat on it", "year": 2020},
    ],
)
def test_the_prompt_of_a_pair_is_its_source(causal, tmp_path, row):
    (tmp_path / "pairs.jsonl").write_text(json.dumps(row))
    (result,) = mlx_mlm.generate(model=causal, data=tmp_path / "pairs.jsonl", max_tokens=1)
    assert result.prompt in ("cat", "The cat sat on it")
    if "target" in row:
        for table in ([row], {name: [value] for name, value in row.items()}):
            assert mlx_mlm.generate(table, model=causal, max_tokens=1) == [result]


def test_the_default_length_in_an_old_config_does_not_cut_a_text(tiny_bert, tmp_path):
    edit_json(marked(tiny_bert, tmp_path, "causal") / "config.json", max_length=20, min_length=0, num_beams=1)
    assert mlx_mlm.generate("the cat " * 15, model=tmp_path, min_tokens=64)[0].tokens == 64


def test_unknown_tokens_and_the_models_own_limit_get_warnings(tiny_bert, tmp_path, caplog):
    mlx_mlm.generate("the ☃", model=marked(tiny_bert, tmp_path, "causal"), max_tokens=10**9, min_tokens=1000)
    assert "reads 1 of 2 tokens as unknown" in caplog.text and "Stopped at the model's length of 160" in caplog.text


@pytest.mark.parametrize("family", ["bert", "deberta-v2"])
def test_beams_that_cannot_fit_are_refused_with_a_cache_and_without(tiny_of, tmp_path, monkeypatch, family):
    monkeypatch.setattr(device, "usable_memory", lambda: 2**27)
    monkeypatch.setattr(generation, "MAX_CACHE", 2**27)
    done = run(marked(tiny_of(family), tmp_path, "causal"), "--beams", 256, "--max-tokens", 1000, "The cat")
    assert done.exit_code == 1 and "Lower --max-tokens or --beams" in done.output


@pytest.mark.parametrize("prompt", ["你好你好", "a \ufffd"])
def test_characters_that_are_spelled_in_bytes_are_continued_whole(prompt):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    before, new = list(prompt.encode()), list("界😀".encode())
    texts = [_text(SimpleNamespace(backend=backend), before, Output(new[:count])) for count in (2, 3, 7)]
    assert texts == ["", "界", "界😀"]
