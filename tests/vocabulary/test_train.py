import json
import random
import subprocess
import sys
import tracemalloc

import pytest
from click.testing import CliRunner

from mlx_mlm import MlxMlmError
from mlx_mlm.cli import main
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.tokenizing import load_tokenizer
from mlx_mlm.vocabulary.settings import KINDS
from mlx_mlm.vocabulary.train import read_sample, train_tokenizer
from tests.support.checkpoints import copy
from tests.support.corpus import lines

TYPED = "Type [MASK] or <mask>, [SEP] or </s>, [UNK] or <unk>, where l'été is."


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """Made-up words add many pairs that are equally common, where an unsteady trainer would show."""
    rng, path = random.Random(0), tmp_path_factory.mktemp("text") / "text.txt"
    made_up = [" ".join(["".join(rng.choices("abcdefghijklmnop", k=6))] * 3) for _ in range(150)]
    path.write_text("\n".join([*lines(150), *made_up, *[TYPED] * 20]), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def trained(text, tmp_path_factory):
    return {k: train_tokenizer(text, kind=k, vocab_size=330, output=tmp_path_factory.mktemp(k)) for k in KINDS}


@pytest.mark.parametrize("kind", KINDS)
def test_transformers_loads_a_trained_tokenizer_with_the_same_ids(kind, trained):
    import transformers

    result = trained[kind]
    ours, theirs = load_tokenizer(str(result.output))[0], transformers.AutoTokenizer.from_pretrained(result.output)
    assert type(ours.backend.model).__name__.lower() == kind
    assert result.vocab_size == len(theirs) <= 330
    texts = [*lines(5, seed=1), "l'été  à 東京", f"It is {theirs.mask_token}."]
    assert theirs(texts)["input_ids"] == [ours.backend.encode(text).ids for text in texts]
    assert theirs(texts[-1])["input_ids"][-3] == theirs.mask_token_id
    ids = theirs("The doctor worked in the hospital")["input_ids"]
    assert (ids[0], ids[-1]) == (theirs.cls_token_id, theirs.sep_token_id)
    assert len(theirs.tokenize("The in the")) == 3
    assert theirs.decode(ids, skip_special_tokens=True) == "The doctor worked in the hospital"


@pytest.mark.parametrize("kind", KINDS)
def test_special_tokens_typed_in_the_corpus_stay_text(kind, trained):
    tokenizer = load_tokenizer(str(trained[kind].output))[0]
    tokenizer.backend.encode_special_tokens = True
    ids = tokenizer.backend.encode(TYPED, add_special_tokens=False).ids
    assert tokenizer.special_ids == set(range(5)) and min(ids) >= 5
    assert tokenizer.backend.decode(ids).replace(" ", "") == TYPED.replace(" ", "")


def test_another_process_learns_the_same_bytes(text, trained, tmp_path):
    program = f"""from mlx_mlm.vocabulary.train import train_tokenizer
for kind in {KINDS}: train_tokenizer({str(text)!r}, kind=kind, vocab_size=330, output=kind)"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    for kind, result in trained.items():
        assert (tmp_path / kind / "tokenizer.json").read_bytes() == (result.output / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("kind", ["wordpiece", "unigram"])
def test_an_alphabet_larger_than_the_vocabulary_keeps_its_commonest_letters(kind, tmp_path, caplog):
    (tmp_path / "text.txt").write_text("Été été\n" * 9 + " ".join(map(chr, range(0x4E00, 0x4E80))), encoding="utf-8")
    result = train_tokenizer(tmp_path / "text.txt", kind=kind, vocab_size=40, lowercase=True, output=tmp_path / "out")
    backend = load_tokenizer(str(result.output))[0].backend
    assert result.vocab_size <= 40 and "unknown tokens" in caplog.text
    assert backend.decode(backend.encode("ÉTÉ").ids) == "été"


def test_a_sample_is_drawn_from_the_whole_corpus_in_bounded_memory(tmp_path):
    def peak(count):
        path = tmp_path / f"{count}.txt"
        path.write_text("".join(f"{number} {'word ' * 190}.\n" for number in range(count)))
        tracemalloc.start()
        try:
            return read_sample([str(path)], ReadOptions(split_by="line"), 200_000), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    (_, small), (sample, large) = peak(5000), peak(20_000)
    assert large < 1.3 * small
    assert 198_000 < sum(map(len, sample)) <= 200_000
    assert {int(part.split()[0]) // 2000 for part in sample} == set(range(10))


def test_only_the_training_split_is_read_and_long_documents_are_cut_between_words(tmp_path):
    words = [f"w{number}" for number in range(2000)]
    (tmp_path / "train.jsonl").write_text(json.dumps({"id": 1, "text": " ".join(words)}))
    (tmp_path / "test.jsonl").write_text(json.dumps({"id": 2, "text": "secret"}))
    sample = read_sample([str(tmp_path)], ReadOptions(), 10**6)
    assert len(sample) > 5 and sorted(word for part in sample for word in part.split()) == sorted(words)


def test_the_command_reads_standard_input_and_counts_tokens_per_word(tmp_path):
    flags = ["tokenizer", "train", "--data", "-", "--output", str(tmp_path), "--kind", "wordpiece", "--json"]
    done = CliRunner().invoke(main, flags, input="one two, one two,\n")
    assert done.exit_code == 0, done.output
    assert json.loads(done.stdout)["tokens_per_word"] == 6 / 4


def test_bad_requests_are_refused_and_nothing_is_lost(text, tiny_bert, tmp_path):
    model, empty = copy(tiny_bert, tmp_path / "model"), tmp_path / "empty.txt"
    empty.write_text("\n")
    for options, message in [
        ({"output": model}, "not empty"),
        ({"output": model, "overwrite": True}, "mlx-mlm did not write it"),
        ({"output": empty}, "is a file"),
        ({"vocab_size": 100}, "at least 261"),
        ({"data": empty}, "no text"),
        ({"data": tmp_path / "absent"}, "no file or folder"),
    ]:
        with pytest.raises(MlxMlmError, match=message):
            train_tokenizer(**{"data": text, "output": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists()
    assert (model / "tokenizer.json").read_bytes() == (tiny_bert / "tokenizer.json").read_bytes()
