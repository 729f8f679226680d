import json
import logging

import pytest
import tokenizers

from mlx_mlm import MlxMlmError
from mlx_mlm.pretrained.loading import load
from mlx_mlm.pretrained.saving import save
from mlx_mlm.pretrained.tokenizer_files import read_tokenizer
from tests.support.checkpoints import copy, edit_json, read_json

TEXTS = ["The cat unhappily sat in Paris, ok.", "Café naïve 東京 12", "cat", "the dog " * 150]
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def ours(folder, texts=TEXTS, family=None):
    tokenizer, _ = read_tokenizer(folder, family or read_json(folder / "config.json")["model_type"])
    return [tokenizer.backend.encode(text).ids for text in texts]


def theirs(folder, texts=TEXTS, kind="AutoTokenizer"):
    import transformers

    return getattr(transformers, kind).from_pretrained(folder)(texts)["input_ids"]


def keep_vocabulary_only(folder):
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    return folder


def test_every_family_gives_the_ids_of_transformers_before_and_after_saving(tiny, tmp_path):
    pretrained = load(tiny)
    texts = [*TEXTS, f"It is {pretrained.tokenizer.special_tokens['mask_token']}."]
    save(pretrained, tmp_path)
    assert ours(tiny, texts) == theirs(tiny, texts) == ours(tmp_path, texts) == theirs(tmp_path, texts)
    assert load(tmp_path).tokenizer.fingerprint == pretrained.tokenizer.fingerprint


@pytest.mark.parametrize(("family", "mask"), [("bert", "[MASK]"), ("roberta", "<mask>")])
def test_vocabulary_files_alone_give_the_same_ids(family, mask, tiny_of, tmp_path):
    folder, texts = keep_vocabulary_only(copy(tiny_of(family), tmp_path / "old")), [*TEXTS, f"It is {mask}."]
    assert ours(folder, texts) == theirs(tiny_of(family), texts)
    save(load(folder), tmp_path / "out")
    assert theirs(tmp_path / "out", texts) == theirs(tiny_of(family), texts)


@pytest.mark.parametrize(
    ("encoding", "newline", "end"),
    [("utf-8-sig", "\r\n", ""), ("utf-16", "\r\n", "\r\n"), ("utf-8", "\r", "\r"), ("utf-8", " \n", "\n\n\n")],
)
def test_a_vocabulary_reads_the_same_however_it_was_saved(encoding, newline, end, tmp_path):
    tokens = [*SPECIALS, "\u2028", "\x85", '"', "ø", "cat"]
    (tmp_path / "vocab.txt").write_bytes((newline.join(tokens) + end).encode(encoding))
    assert read_tokenizer(tmp_path, "bert")[0].backend.get_vocab() == {token: i for i, token in enumerate(tokens)}


def test_a_repeated_line_shifts_no_id_and_leaves_no_gap(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*SPECIALS, "cat", "dog", "cat", "sat"]))
    assert ours(tmp_path, ["dog cat sat"], "bert") == [[2, 6, 7, 8, 3]]
    assert read_tokenizer(tmp_path, "bert")[0].size == 9


@pytest.mark.parametrize(
    ("words", "stated", "expected", "notice"),
    [
        (["paris", "Paris"], None, 6, "keeps its case"),
        (["paris", "rome"], None, 5, "is lower-cased"),
        (["paris", "Paris"], True, 5, None),
        (["paris", "rome"], False, 1, None),
    ],
)
def test_case_follows_the_config_or_else_the_vocabulary(words, stated, expected, notice, bert, tmp_path, caplog):
    (keep_vocabulary_only(bert) / "vocab.txt").write_text("\n".join(SPECIALS + words))
    if stated is not None:
        (bert / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": stated}))
    with caplog.at_level(logging.INFO, "mlx_mlm"):
        save(load(bert), tmp_path / "out")
    assert notice in caplog.text if notice else "do_lower_case" not in caplog.text
    for kind in ("AutoTokenizer", "BertTokenizer"):
        assert theirs(tmp_path / "out", ["Paris"], kind) == ours(bert, ["Paris"]) == [[2, expected, 3]]


@pytest.mark.parametrize(
    ("family", "keys"), [("bert", {"do_lower_case": False}), ("roberta", {"add_prefix_space": True})]
)
def test_the_config_of_a_named_class_overrules_the_file_as_in_transformers(family, keys, tiny_of, tmp_path):
    folder = copy(tiny_of(family), tmp_path / "changed")
    edit_json(folder / "tokenizer_config.json", **keys)
    save(load(folder), tmp_path / "out")
    assert ours(folder) == theirs(folder) == theirs(tmp_path / "out") != ours(tiny_of(family))


def test_stored_padding_and_truncation_govern_nothing_and_are_not_saved(bert, tiny_bert, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(bert / "tokenizer.json"))
    backend.enable_padding(length=128)
    backend.enable_truncation(128)
    backend.save(str(bert / "tokenizer.json"))
    assert ours(bert) == ours(tiny_bert)
    save(load(bert), tmp_path / "out")
    written = read_json(tmp_path / "out" / "tokenizer.json")
    assert (written["padding"], written["truncation"]) == (None, None)


def test_special_tokens_come_from_the_map_then_the_config_then_the_family(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*SPECIALS, "<a>", "<b>", "<c>", "<d>"]))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"mask_token": {"content": "<a>"}}))
    old = {"mask_token": "<b>", "pad_token": "<c>", "additional_special_tokens": ["<d>"]}
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(old))
    tokenizer, _ = read_tokenizer(tmp_path, "bert")
    assert (tokenizer.mask_id, tokenizer.pad_id, tokenizer.unk_id) == (6, 7, 1)
    assert tokenizer.special_ids == {1, 2, 3, 6, 7, 8}
    assert theirs(tmp_path, ["<a> <b>"], "BertTokenizer") == ours(tmp_path, ["<a> <b>"], "bert")


def test_added_tokens_of_the_old_files_keep_their_ids(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*SPECIALS, "cat"]))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"zebra": 7, "okapi": 6}))
    assert ours(tmp_path, ["Zebra okapi"], "bert") == [[2, 7, 6, 3]]
    (tmp_path / "added_tokens.json").write_text(json.dumps({"zebra": 9}))
    with pytest.raises(MlxMlmError, match="'zebra' as id 9"):
        read_tokenizer(tmp_path, "bert")


def test_the_saved_config_uses_only_spellings_that_both_releases_read(modernbert, tmp_path):
    stale = {"5": {"content": "stale"}}
    edit_json(modernbert / "tokenizer_config.json", extra_special_tokens=["|||EMAIL|||"], added_tokens_decoder=stale)
    save(load(modernbert), tmp_path / "out")
    assert read_json(tmp_path / "out" / "tokenizer_config.json") == {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": 512,
        "model_input_names": ["input_ids", "attention_mask"],
        "additional_special_tokens": ["|||EMAIL|||"],
        "add_prefix_space": False,
        **{f"{token[1:-1].lower()}_token": token for token in SPECIALS},
    }


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"vocab.json": b"{}"}, "has no tokenizer.*vocab.json with merges.txt"),
        ({"sentencepiece.bpe.model": b"\n\x20cut"}, "not a complete SentencePiece model"),
        ({"tokenizer.json": b'{"version": "1.0", "mod'}, "tokenizer.json cannot be read"),
        ({"vocab.txt": b""}, r"no line '\[UNK\]'"),
        ({"vocab.txt": b"[UNK]\n[PAD]\n"}, r"no token '\[MASK\]'"),
        ({"vocab.txt": b"[UNK]\ncaf\xe9\n"}, "line 2, is not valid UTF-8"),
        ({"vocab.txt": b"a", "tokenizer_config.json": b'{"tokenizer_class": "BertJapaneseTokenizer"}'}, "Japanese"),
        ({"vocab.txt": b"a", "tokenizer_config.json": b'{"do_lower_case": "false"}'}, "do_lower_case"),
        ({"vocab.json": b'{"a": 0}', "merges.txt": b"#version: 0.2\na b\n"}, "merges.txt, line 2"),
    ],
)
def test_an_unusable_tokenizer_is_refused_with_its_cause(files, named, tmp_path):
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(MlxMlmError, match=named):
        read_tokenizer(tmp_path, "bert")


@pytest.mark.hub
def test_sentencepiece_models_get_the_ids_of_the_model_and_not_their_own(tmp_path):
    from huggingface_hub import hf_hub_download

    read, texts = {}, [*TEXTS, "ﬁn  de\tl'été ①", "It is <mask>.", "\U0010fffd"]
    for file in ("tokenizer.json", "sentencepiece.bpe.model"):
        (tmp_path / file).mkdir()
        (tmp_path / file / file).symlink_to(hf_hub_download("FacebookAI/xlm-roberta-base", file))
        tokenizer, _ = read_tokenizer(tmp_path / file, "xlm-roberta")
        assert tokenizer.backend.encode("The cat sat").ids == [0, 581, 7515, 11736, 2]  # raw: 580, 7514, 11735
        assert (tokenizer.mask_id, tokenizer.unk_id) == (250001, 3)
        read[file] = [tokenizer.backend.encode(text, "cat").ids for text in texts]
    assert read["sentencepiece.bpe.model"] == read["tokenizer.json"]
    # CamemBERT adds four to every raw id, those of <s> and </s> too.
    assert ours(tmp_path / file, ["The cat sat"], "camembert") == [[5, 584, 7518, 11739, 6]]


def test_a_vocabulary_far_smaller_than_the_table_is_warned_of(tiny_of, tiny_bert, tmp_path, caplog):
    folder = copy(tiny_of("roberta"), tmp_path / "mixed")
    load(folder)
    assert "has only" not in caplog.text
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((tiny_bert / name).read_bytes())
    load(folder)
    assert "has only 183 of the model's 465 tokens" in caplog.text
