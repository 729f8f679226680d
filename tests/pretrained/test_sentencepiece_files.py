"""Checkpoints whose only vocabulary is DeBERTa's spm.model or ALBERT's spiece.model."""

import io
import json

import pytest
import sentencepiece
import transformers

from mlx_mlm import MlxMlmError
from mlx_mlm.pretrained.tokenizer_files import read_tokenizer
from tests.support.corpus import lines

TEXTS = [
    "The cat unhappily sat (in Paris), ok.",
    "  Café naïve ﬁn ① 東京\t12 \n",
    "``It's'' the  [MASK]. [MASK][MASK] dog[SEP]cat",
    "",
]
FILES = {"deberta-v2": "spm.model", "albert": "spiece.model"}
TRAINING = {
    "deberta-v2": {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "byte_fallback": True, "vocab_size": 380}
    | {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"},
    "albert": {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1, "vocab_size": 120}
    | {"control_symbols": ["[CLS]", "[SEP]", "[MASK]"], "user_defined_symbols": list('()"-.')},
}


def write_model(family, folder, **options):
    model = io.BytesIO()
    options = TRAINING[family] | {"hard_vocab_limit": False, "num_threads": 1, "minloglevel": 2} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines()), model_writer=model, **options)
    (folder / FILES[family]).write_bytes(model.getvalue())
    (folder / "config.json").write_text(json.dumps({"model_type": family}))


def assert_same_ids(folder, family):
    ours, theirs = read_tokenizer(folder, family)[0], transformers.AutoTokenizer.from_pretrained(folder)
    assert (ours.size, ours.mask_id, ours.special_ids) == (len(theirs), theirs.mask_token_id, {*theirs.all_special_ids})
    for text in TEXTS:
        assert ours.backend.encode(text).ids == theirs(text).input_ids
        pair, expected = ours.backend.encode(text, "a dog"), theirs(text, "a dog", return_token_type_ids=True)
        assert (pair.ids, pair.type_ids) == (expected.input_ids, expected.token_type_ids)


@pytest.mark.parametrize(
    ("family", "keys", "rule"),
    [
        ("deberta-v2", {"do_lower_case": False, "vocab_type": "spm"}, "nmt_nfkc"),
        ("deberta-v2", {"do_lower_case": True, "split_by_punct": True}, "identity"),
        ("albert", {}, "nmt_nfkc"),
        ("albert", {"do_lower_case": False, "keep_accents": True}, "identity"),
    ],
)
def test_the_ids_are_those_of_transformers(family, keys, rule, tmp_path):
    write_model(family, tmp_path, normalization_rule_name=rule)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(keys))
    assert_same_ids(tmp_path, family)


def test_a_model_of_byte_pairs_is_refused(tmp_path):
    write_model("albert", tmp_path, model_type="bpe")
    with pytest.raises(MlxMlmError, match="only as the unigram model"):
        read_tokenizer(tmp_path, "albert")


@pytest.mark.hub
def test_the_published_albert_needs_no_tokenizer_json(tmp_path):
    from huggingface_hub import hf_hub_download

    for file in ("config.json", "spiece.model"):
        (tmp_path / file).symlink_to(hf_hub_download("albert/albert-base-v2", file))
    assert_same_ids(tmp_path, "albert")
