"""The record in config.json of how an encoder writes text."""

import json
import shutil

import pytest

import mlx_mlm
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.config_files import config_json, read_config
from mlx_mlm.pretrained.families.base import SEQUENCE
from mlx_mlm.pretrained.generation_kind import GENERATION_KEY, GenerationKind, generation_kind, with_generation_kind


def read(folder, keys):
    (folder / "config.json").write_text(json.dumps(keys))
    return read_config(folder / "config.json")


def test_a_causal_bert_of_transformers_is_read_and_written_as_one_until_it_is_trained_otherwise(tmp_path):
    theirs = {"model_type": "bert", "architectures": ["BertLMHeadModel"], "is_decoder": True}
    config, keys = read(tmp_path, theirs)
    assert generation_kind(keys, "it") == GenerationKind("causal")
    assert config_json(config, keys, "float32").items() >= theirs.items()
    for other in (
        config_json(config, with_generation_kind(keys, None), "float32"),
        config_json(config, keys, "float32", SEQUENCE),
    ):
        assert not other["is_decoder"]
        assert generation_kind(read(tmp_path, other)[1], "it") is None


@pytest.mark.parametrize("kind", [GenerationKind("causal", pairs=True), GenerationKind("diffusion")])
def test_a_kind_is_read_as_it_was_saved(kind, tmp_path):
    config, keys = read(tmp_path, {"model_type": "bert"})
    saved = config_json(config, with_generation_kind(keys, kind), "float32")
    assert generation_kind(read(tmp_path, saved)[1], "it") == kind


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"format_version": 2, "kind": "new"}, "format version 2 .* Upgrade"),
        ({"format_version": 1, "kind": "new"}, "damaged"),
        ({"format_version": 1, "kind": "causal", "pairs": "no"}, "damaged"),
        ("causal", "damaged"),
    ],
)
def test_a_newer_or_damaged_record_is_refused(record, message, tmp_path):
    with pytest.raises(MlxMlmError, match=message):
        read(tmp_path, {"model_type": "bert", GENERATION_KEY: record})


@pytest.mark.parametrize(
    ("theirs", "recorded", "expected"),
    [
        ({"model_type": "modernbert", "architectures": ["ModernBertForSequenceClassification"]}, "causal", None),
        ({"model_type": "modernbert", "architectures": ["ModernBertModel"]}, "causal", None),
        ({"model_type": "bert", "architectures": ["BertLMHeadModel"], "is_decoder": True}, "diffusion", "causal"),
    ],
)
def test_the_class_that_transformers_trained_overrules_a_record_that_it_kept(theirs, recorded, expected, tmp_path):
    keys = read(tmp_path, with_generation_kind(theirs, GenerationKind(recorded)))[1]
    assert generation_kind(keys, "it") == (expected and GenerationKind(expected))


def test_a_merge_writes_as_the_model_that_does_in_either_order_and_refuses_two_kinds(tiny_bert, tmp_path):
    kinds = GenerationKind("diffusion"), GenerationKind("diffusion", pairs=True), GenerationKind("unilm")
    plain, paired, other = folders = [shutil.copytree(tiny_bert, tmp_path / name) for name in "abc"]
    for folder, kind in zip(folders, kinds, strict=True):
        read(folder, with_generation_kind(json.loads((folder / "config.json").read_text()), kind))
    for models, kind in (((plain, tiny_bert), kinds[0]), ((tiny_bert, plain), kinds[0]), ((paired, plain), kinds[1])):
        merged = mlx_mlm.merge(*models, output=tmp_path / "merged", overwrite=True).output
        assert generation_kind(read_config(merged / "config.json")[1], "it") == kind
    with pytest.raises(MlxMlmError, match=r"is a diffusion model and .* a unilm one"):
        mlx_mlm.merge(plain, other, output=tmp_path / "refused")
