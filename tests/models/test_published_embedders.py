"""Nomic BERT, GTE, mmBERT and Ettin with the keys and tensor names of their checkpoints, on small random weights."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.pretrained.config_files import read_config
from tests.support.checkpoints import (
    bits,
    copy,
    edit_json,
    our_logits,
    read_json,
    read_tensors,
    their_logits,
    write_tensors,
)
from tests.support.corpus import lines
from tests.support.gradients import assert_same_logits_and_gradients
from tests.support.runs import Job
from tests.support.sentences import TEXTS, assert_same_vectors, their_vectors
from tests.support.tiny import make_tiny

NOMIC = {  # nomic-ai/nomic-embed-text-v1.5, as first published
    "model_type": "nomic_bert",
    "architectures": ["NomicBertModel"],
    "auto_map": {"AutoModel": "nomic-ai/nomic-bert-2048--modeling_hf_nomic_bert.NomicBertModel"},
    **{"n_embd": 768, "n_head": 12, "n_inner": 3072, "n_layer": 12, "vocab_size": 30528, "type_vocab_size": 2},
    **{"n_positions": 8192, "max_trained_positions": 2048, "pad_vocab_size_multiple": 64},
    **{"activation_function": "swiglu", "layer_norm_epsilon": 1e-12, "rotary_emb_base": 1000, "rotary_emb_fraction": 1},
    **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    **dict.fromkeys(("rotary_emb_scale_base", "rotary_scaling_factor", "bos_token_id", "eos_token_id")),
    **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"), False),
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False),
    **dict.fromkeys(("fused_bias_fc", "fused_dropout_add_ln", "use_flash_attn", "use_cache"), True),
}
GTE = {  # Alibaba-NLP/gte-multilingual-base
    "model_type": "new",
    "architectures": ["NewModel", "NewForTokenClassification"],
    "auto_map": {"AutoModel": "Alibaba-NLP/new-impl--modeling.NewModel"},
    **{"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072, "num_hidden_layers": 12},
    **{"vocab_size": 250048, "type_vocab_size": 1, "pad_token_id": 1, "max_position_embeddings": 8192},
    **{"position_embedding_type": "rope", "rope_theta": 20000, "rope_scaling": {"factor": 8.0, "type": "ntk"}},
    **{"hidden_act": "gelu", "layer_norm_type": "layer_norm", "layer_norm_eps": 1e-12, "pack_qkv": True},
    **{"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.0, "id2label": {"0": "LABEL_0"}},
    **dict.fromkeys(("logn_attention_scale", "logn_attention_clip1", "unpad_inputs"), False),
}
GTE_ENGLISH = GTE | {"type_vocab_size": 0, "rope_theta": 500000, "rope_scaling": {"factor": 2.0, "type": "ntk"}}
ETTIN = {  # jhu-clsp/ettin-encoder-17m
    "model_type": "modernbert",
    "architectures": ["ModernBertForMaskedLM"],
    **{"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 384, "num_hidden_layers": 7},
    **{"vocab_size": 50368, "pad_token_id": 50283, "max_position_embeddings": 7999, "norm_eps": 1e-5},
    **{"global_attn_every_n_layers": 3, "local_attention": 128, "position_embedding_type": "sans_pos"},
    **{"global_rope_theta": 160000.0, "local_rope_theta": 160000.0, "classifier_pooling": "mean"},
    **{"is_causal": False, "causal_mask": False, "decoder_bias": True, "sparse_prediction": False},
}
MMBERT = {key: value for key, value in ETTIN.items() if "causal" not in key} | {  # jhu-clsp/mmBERT-small
    **{"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1152, "num_hidden_layers": 22},
    **{"vocab_size": 256000, "pad_token_id": 0, "max_position_embeddings": 8192},
    **{"cls_token_id": 1, "sep_token_id": 1, "eos_token_id": 1, "bos_token_id": 2, "mask_token_id": 4},
}


def parsed(keys, folder):
    (folder / "config.json").write_text(json.dumps(keys))
    return read_config(folder / "config.json")[0]


def published_gte(folder, keys):
    """A tiny masked LM as transformers holds it, and the same in the published spelling."""
    base, factor = keys["rope_theta"], keys["rope_scaling"]["factor"]
    rotary = {"rope_type": "linear", "rope_theta": base * factor, "factor": factor ** (2 / 8)}
    options = {"type_vocab_size": keys["type_vocab_size"], "hidden_act": "gelu", "layer_norm_eps": 1e-12}
    theirs = make_tiny("gte", folder / "theirs", rope_parameters=rotary, **options)
    published, tiny = copy(theirs, folder / "published"), read_json(theirs / "config.json")
    sizes = {key: value for key, value in tiny.items() if key.endswith(("_size", "_heads", "_layers", "pad_token_id"))}
    (published / "config.json").write_text(json.dumps(keys | sizes | {"architectures": ["NewForMaskedLM"]}))
    write_tensors(published, {name.replace("gte.", "new."): tensor for name, tensor in read_tensors(theirs).items()})
    return theirs, published


@pytest.mark.parametrize("keys", [GTE, GTE_ENGLISH], ids=["multilingual", "english"])
def test_a_published_gte_is_read_and_converted_to_one_that_needs_no_code(keys, tmp_path, caplog):
    theirs, published = published_gte(tmp_path, keys)
    np.testing.assert_allclose(our_logits(mlx_mlm.load(published)), their_logits(theirs), atol=1e-4)
    back = mlx_mlm.convert(mlx_mlm.convert(published, tmp_path / "mlx"), tmp_path / "hf", to="hf")
    assert bits(read_tensors(back)) == bits(read_tensors(theirs))
    np.testing.assert_allclose(their_logits(back), their_logits(theirs), atol=1e-6)
    assert "auto_map" not in caplog.text + (back / "config.json").read_text()


def test_a_conversion_is_not_replaced_by_a_narrower_copy_of_its_published_source(tmp_path):
    published = published_gte(tmp_path, GTE)[1]
    converted = mlx_mlm.convert(published, tmp_path / "hf", to="hf")
    write_tensors(published, {name: tensor.half() for name, tensor in read_tensors(published).items()})
    with pytest.raises(MlxMlmError, match="float32"):
        mlx_mlm.convert(published, converted, to="hf", overwrite=True)


def test_gtes_second_head_does_not_make_it_a_tagger(tmp_path):
    theirs, published = published_gte(tmp_path, GTE)
    encoder = {name: tensor for name, tensor in read_tensors(published).items() if name.startswith("new.")}
    write_tensors(published, encoder | {"classifier.weight": torch.ones(1, 32), "classifier.bias": torch.ones(1)})
    edit_json(published / "config.json", architectures=GTE["architectures"])
    assert "classifier" not in mlx_mlm.load(published).model
    np.testing.assert_allclose(mlx_mlm.embed(TEXTS, model=published), their_vectors(theirs), atol=2e-5)


def test_another_familys_classifier_is_recognised_whatever_classes_it_names(tiny_bert, tmp_path):
    folder = copy(tiny_bert, tmp_path / "model")
    transformers.AutoModelForTokenClassification.from_pretrained(folder).save_pretrained(folder)
    edit_json(folder / "config.json", architectures=["BertModel", "BertForTokenClassification"])
    assert mlx_mlm.task_of(folder) == "ner"


@pytest.mark.parametrize(
    ("family", "layer"), [("nomic_bert", "encoder.layers.1.attn"), ("gte", "encoder.layer.1.attention")]
)
def test_an_unknown_tensor_in_a_layer_of_a_bare_encoder_is_refused(family, layer, tiny_of, tmp_path):
    folder, prefix = copy(tiny_of(family), tmp_path / "model"), f"{family}."
    bare = {name.removeprefix(prefix): each for name, each in read_tensors(folder).items() if name.startswith(prefix)}
    write_tensors(folder, bare | {f"{layer}.rotary_emb.inv_freq": torch.ones(4)})
    assert read_tensors(mlx_mlm.convert(folder, tmp_path / "hf", to="hf")).keys() == bare.keys()
    write_tensors(folder, bare | {f"{layer}.q_norm.weight": torch.ones(8)})
    with pytest.raises(MlxMlmError, match="q_norm"):
        mlx_mlm.embed(TEXTS, model=folder)


def test_a_published_nomic_bert_has_no_biases_in_its_head_and_keeps_its_keys(tiny_of, tmp_path):
    theirs, published = (copy(tiny_of("nomic_bert"), tmp_path / name) for name in ("theirs", "published"))
    tensors, absent = read_tensors(theirs), ("cls.predictions.bias", "cls.predictions.transform.dense.bias")
    write_tensors(theirs, tensors | {name: 0 * tensors[name] for name in absent})
    (published / "model.safetensors").unlink()
    renamed = {name.replace("nomic_bert.", "bert."): tensor for name, tensor in tensors.items() if name not in absent}
    by_columns = {name: tensor.t().contiguous().t() for name, tensor in renamed.items()}
    torch.save(by_columns, published / "pytorch_model.bin")
    tiny = {"n_embd": 32, "n_head": 4, "n_inner": 56, "n_layer": 2, "layer_norm_epsilon": 1e-3, "rotary_emb_base": 50}
    tiny |= {"vocab_size": len(renamed["bert.embeddings.word_embeddings.weight"]), "pad_vocab_size_multiple": 1}
    tiny |= {"type_vocab_size": 3, "architectures": ["NomicBertForPreTraining"]}
    (published / "config.json").write_text(json.dumps(NOMIC | tiny))

    np.testing.assert_allclose(our_logits(mlx_mlm.load(published)), their_logits(theirs), atol=1e-4)
    back = mlx_mlm.convert(published, tmp_path / "hf", to="hf")
    np.testing.assert_allclose(their_logits(back), their_logits(theirs), atol=1e-6)
    assert read_json(back / "config.json")["n_embd"] == 32


@pytest.mark.parametrize("family", ["nomic_bert", "gte"])
def test_the_tensor_names_that_transformers_uses_in_memory_are_read_too(family, tiny_of, tmp_path):
    folder = copy(tiny_of(family), tmp_path / "model")
    transformers.AutoModelForMaskedLM.from_pretrained(folder).save_pretrained(folder, save_original_format=False)
    assert any("q_proj" in name for name in read_tensors(folder))
    np.testing.assert_allclose(our_logits(mlx_mlm.load(folder)), their_logits(tiny_of(family)), atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (NOMIC, (8192, 1000, 1, 30528)),
        (NOMIC | {"rotary_scaling_factor": 2, "vocab_size": 30522}, (2048, 1000, 1, 30528)),
        (NOMIC | {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 9, "factor": 2}}, (2048, 9, 1, 30528)),
        (GTE, (8192, 160000, 8 ** (1 / 32), 250048)),
        (GTE | {"model_type": "gte", "rope_theta": 160000, "rope_scaling": None}, (8192, 160000, 1, 250048)),
    ],
)
def test_the_length_is_the_longest_at_which_the_rotations_are_fixed(keys, expected, tmp_path):
    config = parsed(keys, tmp_path)
    assert (config.max_length, config.rope_theta, config.rope_factor, config.vocab_size) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("keys", "key", "value"),
    [
        *((NOMIC, key, True) for key in ("prenorm", "qkv_proj_bias", "rotary_emb_interleaved", "causal")),
        (NOMIC, "moe_every_n_layers", 2),
        (NOMIC, "rotary_emb_fraction", 0),
        (NOMIC, "activation_function", "gelu"),
        (NOMIC, "head_dim", 32),
        (NOMIC, "rope_parameters", {"rope_type": "yarn"}),
        (NOMIC, "rope_parameters", [1]),
        (GTE, "logn_attention_scale", True),
        (GTE, "layer_norm_type", "rms_norm"),
        (GTE, "position_embedding_type", "absolute"),
        (GTE, "rope_scaling", {"type": "ntk", "factor": 2, "mixed_b": 0.6}),
        (GTE, "rope_scaling", {"type": "ntk"}),
        ({"model_type": "mpnet"}, "relative_attention_num_buckets", 16),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(keys, key, value, tmp_path):
    with pytest.raises(MlxMlmError, match=key):
        parsed(keys | {key: value}, tmp_path)


def test_a_joined_matrix_of_the_wrong_size_is_refused(tiny_of, tmp_path):
    folder, name = copy(tiny_of("gte"), tmp_path / "model"), "gte.encoder.layer.1.attention.qkv_proj.weight"
    for rows, message in ((32, r"it lacks .*k_proj"), (99, r"has the shape \(33, 32\)")):
        write_tensors(folder, read_tensors(folder) | {name: torch.ones(rows, 32)})
        with pytest.raises(MlxMlmError, match=message):
            mlx_mlm.load(folder)


@pytest.mark.parametrize("keys", [ETTIN, MMBERT], ids=["ettin", "mmbert"])
def test_ettin_and_mmbert_are_modernberts(keys, tiny_modernbert, tmp_path):
    """Only the sizes are made small. The text is longer than half the window."""
    folder, tiny = copy(tiny_modernbert, tmp_path / "model"), read_json(tiny_modernbert / "config.json")
    small = {key: value for key, value in tiny.items() if key.endswith(("_size", "_heads", "_layers", "_token_id"))}
    small.pop("global_attn_every_n_layers", None)
    assert parsed(keys, tmp_path).local_rope_theta == 160_000
    parsed(keys | small, folder)
    reference = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    assert_same_logits_and_gradients(mlx_mlm.load(folder), reference, np.random.default_rng(0).integers(5, 99, (2, 80)))


def test_a_modernbert_with_gemmas_kind_of_tokenizer_fills_masks_and_trains(tiny_modernbert, corpus, tmp_path):
    """mmBERT's has other special tokens, marks spaces with ▁, and falls back to bytes."""
    roles = {"pad": "<pad>", "eos": "<eos>", "bos": "<bos>", "unk": "<unk>", "mask": "<mask>"}
    merges = [("▁", "c"), ("a", "t"), ("▁c", "at")]
    tokens = [*roles.values(), *(f"<0x{byte:02X}>" for byte in range(256)), *"▁acehist", *map("".join, merges)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    backend.normalizer, backend.pre_tokenizer = normalizers.Replace(" ", "▁"), pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens([AddedToken(token, lstrip=token == "<mask>") for token in roles.values()])
    backend.post_processor = processors.TemplateProcessing(
        "<bos> $A <eos>", "<bos> $A <eos> $B <eos>", [("<bos>", 2), ("<eos>", 1)]
    )
    named = {f"{role}_token": token for role, token in (roles | {"cls": "<bos>", "sep": "<eos>"}).items()}
    folder = copy(tiny_modernbert, tmp_path / "model")
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named).save_pretrained(folder)
    edit_json(folder / "config.json", **{key: value for key, value in MMBERT.items() if key.endswith("_token_id")})

    output, text = Job(folder, corpus, tmp_path, steps=1, valid_fraction=0)().output, "The <mask> é sat."
    (expected,) = transformers.pipeline("fill-mask", str(output), device="cpu")(text, targets=["▁cat"])
    (found,) = mlx_mlm.fill_mask(text, model=output, targets=["cat"])[0].masks[0]
    assert (found.token_id, found.score) == (vocabulary["▁cat"], pytest.approx(expected["score"], rel=1e-3))


@pytest.mark.parametrize("family", ["mpnet", "nomic_bert", "gte"])
def test_peft_loads_the_adapter_of_a_run_with_checkpointed_activations(family, tiny_of, corpus, tmp_path):
    job = Job(tiny_of(family), corpus, tmp_path, steps=2, lora_rank=2, grad_checkpoint=True, valid_fraction=0)
    output = job().output
    import peft

    base = transformers.AutoModelForMaskedLM.from_pretrained(tiny_of(family))
    peft.PeftModel.from_pretrained(base, output / "adapter").merge_and_unload().save_pretrained(tmp_path / "merged")
    expected = their_logits(tmp_path / "merged")
    assert np.abs(expected - their_logits(tiny_of(family))).max() > 0.01
    for folder in (output, output / "adapter"):
        np.testing.assert_allclose(our_logits(mlx_mlm.load(folder)), expected, atol=1e-4)


def test_an_adapter_on_a_joined_matrix_changes_all_its_parts(tiny_of, tmp_path):
    base, module = copy(tiny_of("gte"), tmp_path / "base"), "encoder.layer.0.attention.qkv_proj"
    torch.manual_seed(0)
    a, b = torch.randn(2, 32) / 8, torch.randn(96, 2) / 8
    adapter = copy(base, tmp_path / "adapter")
    factors = {f"base_model.model.new.{module}.lora_{letter}.weight": each for letter, each in (("A", a), ("B", b))}
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4}))
    tensors = load_file(adapter / "model.safetensors")
    write_tensors(base, tensors | {f"gte.{module}.weight": tensors[f"gte.{module}.weight"] + 2 * b @ a})
    np.testing.assert_allclose(our_logits(mlx_mlm.load(adapter)), their_logits(base), atol=1e-4)


@pytest.mark.parametrize("family", ["mpnet", "nomic_bert", "gte"])
def test_a_model_from_scratch_loads_in_transformers(family, corpus, tmp_path):
    options = {"from_scratch": "tiny", "architecture": family, "vocab_size": 300, "valid_fraction": 0}
    output = Job(None, corpus, tmp_path, steps=1, **options)().output
    reference = transformers.AutoModelForMaskedLM.from_pretrained(output)
    ids = transformers.AutoTokenizer.from_pretrained(output)(lines(1), return_tensors="np")["input_ids"]
    assert_same_logits_and_gradients(mlx_mlm.load(output), reference, ids)


def test_a_new_mpnet_needs_a_tokenizer_that_pads_with_1(tiny_bert, corpus, tmp_path):
    with pytest.raises(MlxMlmError, match="takes the id 1 for padding, and this tokenizer pads with 0"):
        Job(None, corpus, tmp_path, from_scratch="tiny", architecture="mpnet", tokenizer=tiny_bert)()


def test_a_gte_learns_to_answer_questions(tiny_of, tmp_path):
    """transformers has no class for this, so the layer is applied here to its encoder's states."""
    record = {"question": "Who?", "context": "The cat sat.", "answers": {"text": ["cat"], "answer_start": [4]}}
    (tmp_path / "qa.jsonl").write_text(json.dumps(record))
    output = Job(
        tiny_of("gte"), tmp_path / "qa.jsonl", tmp_path, "qa", steps=12, valid_fraction=0, dropout=0.0
    )().output
    assert mlx_mlm.predict("The cat sat.", question="Who?", model=output)[0].answer == "cat"
    assert "AutoModelForQuestionAnswering" not in (output / "README.md").read_text()
    inputs = transformers.AutoTokenizer.from_pretrained(output)("Who?", "The cat sat.", return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(output)(**inputs).last_hidden_state[0]
    best = (states @ read_tensors(output)["qa_outputs.weight"].T).argmax(0)
    assert best.tolist() == [inputs.char_to_token(4, sequence_index=1)] * 2


@pytest.mark.hub
def test_all_mpnet_base_v2_gives_its_vectors_beyond_the_last_bucket():
    assert_same_vectors("sentence-transformers/all-mpnet-base-v2", [" ".join(lines(6)), "Où est la gare?", "It"])
