import json

import numpy as np
import pytest

from mlx_mlm import MlxMlmError
from mlx_mlm.pretrained.config_files import config_json, read_config
from mlx_mlm.pretrained.loading import load
from mlx_mlm.pretrained.saving import save
from tests.support.checkpoints import edit_json, our_logits, read_json, their_logits
from tests.support.tiny import FAMILIES

FULL, SLIDING = "full_attention", "sliding_attention"


@pytest.fixture
def parse(tmp_path):
    def parse(model_type="modernbert", **keys):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **keys}))
        return read_config(tmp_path / "config.json")

    return parse


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_take_the_defaults_of_transformers(family, parse):
    import transformers

    theirs = transformers.AutoConfig.for_model(family).to_dict()
    written = json.loads(json.dumps(config_json(*parse(family), "float32")))
    shared = (written.keys() & theirs.keys()) - {"architectures", "dtype"}
    assert len(shared) >= 13
    assert {key: written[key] for key in shared} == {key: theirs[key] for key in shared}


@pytest.mark.parametrize(
    ("keys", "thetas"),
    [
        ({"global_rope_theta": 5, "local_rope_theta": 7}, (5, 7)),
        ({"rope_parameters": {FULL: {"rope_theta": 5}, SLIDING: {"rope_theta": 7}}}, (5, 7)),
        ({"rope_parameters": {FULL: {"rope_theta": 5}}, "global_rope_theta": 9, "local_rope_theta": 7}, (5, 7)),
        ({"global_rope_theta": 5, "local_rope_theta": None}, (5, 5)),
        ({"global_rope_theta": 5}, (5, 10_000)),
    ],
)
def test_rotary_bases_are_read_in_either_spelling_and_written_in_both(keys, thetas, parse):
    written = config_json(*parse(**keys), "float32")
    assert (written["global_rope_theta"], written["local_rope_theta"]) == thetas
    assert tuple(written["rope_parameters"][kind]["rope_theta"] for kind in (FULL, SLIDING)) == thetas


def test_a_config_in_the_spelling_of_transformers_4_gives_the_same_logits(modernbert):
    expected = their_logits(modernbert)
    old = {"global_rope_theta": 500, "local_rope_theta": 7, "global_attn_every_n_layers": 2, "layer_norm_eps": 0.5}
    edit_json(modernbert / "config.json", ["rope_parameters", "layer_types"], position_embedding_type="absolute", **old)
    np.testing.assert_allclose(our_logits(load(modernbert)), expected, atol=1e-4)


def test_the_list_of_layers_wins_and_a_stale_period_is_rewritten(parse):
    config, source = parse(num_hidden_layers=4, layer_types=[FULL, SLIDING] * 2, global_attn_every_n_layers=3)
    assert config.layer_types == (FULL, SLIDING, FULL, SLIDING)
    assert config_json(config, source, "float32")["global_attn_every_n_layers"] == 2


def test_a_pattern_that_transformers_4_cannot_express_is_warned_of(parse, caplog):
    written = config_json(*parse(num_hidden_layers=2, layer_types=[SLIDING, FULL]), "float32")
    assert written["layer_types"] == (SLIDING, FULL)
    assert "transformers 4 cannot" in caplog.text


def test_loose_values_are_written_as_transformers_5_demands_and_unknown_keys_survive(modernbert, tmp_path):
    edit_json(modernbert / "config.json", norm_eps=1, classifier_dropout=None, sliding_window=99, ours={"a": [1]})
    pretrained = load(modernbert)
    save(pretrained, tmp_path / "out")
    written = read_json(tmp_path / "out" / "config.json")
    assert written["ours"] == {"a": [1]}
    assert "sliding_window" not in written
    np.testing.assert_allclose(their_logits(tmp_path / "out"), our_logits(pretrained), atol=1e-4)


def test_a_config_that_names_only_its_class_is_understood(parse):
    assert parse(None, architectures=["RobertaForMaskedLM"])[0].model_type == "roberta"


@pytest.mark.parametrize(
    ("model_type", "keys", "named"),
    [
        ("gpt2", {}, "'gpt2' are not supported"),
        (None, {}, 'no "model_type"'),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("bert", {"hidden_act": "mish"}, "hidden_act"),
        ("bert", {"hidden_size": "768"}, "hidden_size"),
        ("bert", {"layer_norm_eps": float("nan")}, "layer_norm_eps"),
        ("bert", {"hidden_dropout_prob": 1}, "hidden_dropout_prob"),
        ("bert", {"num_hidden_layers": 10**9}, "num_hidden_layers .* 1 to 1,000"),
        ("bert", {"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ("bert", {"vocab_size": 10, "pad_token_id": 10}, "pad_token_id"),
        ("distilbert", {"n_heads": 7}, "n_heads"),
        ("roberta", {"pad_token_id": 511}, "max_position_embeddings"),
        ("modernbert", {"rope_scaling": {"factor": 2}}, "rope_scaling"),
        ("modernbert", {"rope_parameters": {FULL: {"rope_type": "yarn"}}}, "rope_type"),
        ("modernbert", {"rope_parameters": {"rope_theta": 5}}, "rope_parameters"),
        ("modernbert", {"layer_types": [FULL]}, "layer_types"),
        ("modernbert", {"global_attn_every_n_layers": 0}, "global_attn_every_n_layers"),
    ],
)
def test_what_is_unsupported_or_impossible_is_refused_by_name(model_type, keys, named, parse):
    with pytest.raises(MlxMlmError, match=rf"config\.json.*{named}"):
        parse(model_type, **keys)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(encoding, bert):
    path = bert / "config.json"
    expected = read_config(path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_config(path) == expected


@pytest.mark.parametrize("text", ["", '{"model_type": "be', "[]", "[" * 100_000], ids=["empty", "cut", "list", "deep"])
def test_a_config_that_is_no_json_object_is_refused(text, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(MlxMlmError, match=r"config\.json .*JSON"):
        read_config(tmp_path / "config.json")
