import errno
import resource
import signal
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from safetensors import safe_open

from mlx_mlm import MlxMlmError
from mlx_mlm.pretrained.hub import find_model
from mlx_mlm.pretrained.loading import load, named_parameters
from mlx_mlm.pretrained.saving import MODEL_FILES, convert, save
from tests.support.checkpoints import (
    assert_same_parameters,
    bits,
    our_logits,
    read_json,
    read_tensors,
    their_logits,
    write_tensors,
)
from tests.support.tiny import FAMILIES, make_tiny


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def round_trip(source, tmp_path):
    return convert(convert(source, tmp_path / "mlx", to="mlx"), tmp_path / "hf", to="hf")


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("family", FAMILIES)
def test_to_mlx_and_back_returns_every_tensor_bit_for_bit(family, tied, tmp_path):
    source = make_tiny(family, tmp_path / "source", tie_word_embeddings=tied)
    back = round_trip(source, tmp_path)
    assert bits(read_tensors(back)) == bits(read_tensors(source))
    np.testing.assert_array_equal(their_logits(back), their_logits(source))
    assert sorted(contents(back)) == sorted(MODEL_FILES)


def test_mixed_dtypes_and_odd_values_survive_the_round_trip(bert, tmp_path):
    import torch

    dtypes = [torch.float16, torch.float32, torch.bfloat16]
    tensors = {name: tensor.to(dtypes[i % 3]) for i, (name, tensor) in enumerate(read_tensors(bert).items())}
    for tensor in tensors.values():
        tensor.view(-1)[:4] = torch.tensor([-0.0, float("nan"), float("inf"), 1e-40])
    write_tensors(bert, tensors)
    back = round_trip(bert, tmp_path)
    assert bits(read_tensors(back)) == bits(tensors)
    assert read_json(back / "config.json")["dtype"] == "float32"


@pytest.mark.hub
def test_a_published_checkpoint_survives_the_round_trip(tmp_path):
    import transformers

    name = "google/bert_uncased_L-2_H-128_A-2"
    folders = (find_model(name), round_trip(name, tmp_path))
    before, after = (transformers.AutoModelForMaskedLM.from_pretrained(folder).state_dict() for folder in folders)
    assert bits(after) == bits(before)


def test_the_mlx_layout_is_the_models_own_parameters(tiny, tmp_path):
    model = load(tiny).model
    expected = named_parameters(model)
    model.load_weights(str(convert(tiny, tmp_path) / "model.safetensors"), strict=True)
    assert all(mx.array_equal(array, expected[name]) for name, array in named_parameters(model).items())


def test_a_newer_mlx_layout_is_refused_by_name(tiny_bert, tmp_path):
    path = convert(tiny_bert, tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(b'"mlx_mlm_layout":"1"', b'"mlx_mlm_layout":"2"'))
    with pytest.raises(MlxMlmError, match="version '2' of the MLX layout"):
        load(tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_dtype_rounds_as_torch_does_and_is_named_for_both_releases(dtype, tiny_modernbert, tmp_path):
    import torch

    convert(tiny_modernbert, tmp_path, to="hf", dtype=dtype)
    expected = {name: tensor.to(getattr(torch, dtype)) for name, tensor in read_tensors(tiny_modernbert).items()}
    assert bits(read_tensors(tmp_path)) == bits(expected)
    config = read_json(tmp_path / "config.json")
    assert config["dtype"] == config["torch_dtype"] == dtype
    assert safe_open(tmp_path / "model.safetensors", "np").metadata() == {"format": "pt"}
    np.testing.assert_allclose(our_logits(load(tmp_path)), their_logits(tmp_path), atol=1e-4)


def test_a_weight_too_large_for_float16_is_refused_and_nothing_is_lost(bert):
    tensors = read_tensors(bert)
    tensors["cls.predictions.bias"][7] = 1e5
    write_tensors(bert, tensors)
    before = contents(bert)
    with pytest.raises(MlxMlmError, match=r"cls\.predictions\.bias holds values too large"):
        convert(bert, bert, to="hf", dtype="float16", overwrite=True)
    assert contents(bert) == before and not list(bert.glob(".*"))


def test_a_folder_converts_onto_itself(bert, tiny_bert):
    for layout in ("mlx", "hf"):
        assert_same_parameters(load(convert(bert, bert, to=layout, overwrite=True)), load(tiny_bert))
    assert bits(read_tensors(bert)) == bits(read_tensors(tiny_bert))


def test_the_default_destination_is_under_weights(bert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert convert("bert/", dtype="float16") == Path("weights/bert-mlx-float16")
    assert load(tmp_path / "weights/bert-mlx-float16").model.head.bias.dtype == mx.float16


def test_saving_writes_the_present_parameters_whatever_their_strides(tiny_bert, tmp_path):
    pretrained = load(tiny_bert)
    head = pretrained.model.head
    head.dense.weight, head.bias = head.dense.weight.T, mx.broadcast_to(mx.array(0.5), head.bias.shape)
    save(pretrained, tmp_path)
    np.testing.assert_allclose(their_logits(tmp_path), our_logits(pretrained), atol=1e-4)


def test_saving_holds_no_second_copy_of_the_weights(tmp_path):
    pretrained = load(make_tiny("bert", tmp_path / "deep", num_hidden_layers=24))
    size = sum(array.nbytes for array in named_parameters(pretrained.model).values())
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    save(pretrained, tmp_path / "out", dtype="float16")
    assert mx.get_peak_memory() - before < size / 4


def test_a_disk_that_fills_up_is_an_os_error_and_leaves_the_old_model(bert, tiny_modernbert):
    pretrained, before = load(tiny_modernbert), contents(bert)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            save(pretrained, bert)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert raised.value.errno == errno.EFBIG
    assert contents(bert) == before
