import argparse
import json
import os
import pickle
import random
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from mlx_mlm import MlxMlmError
from mlx_mlm.pretrained.loading import load
from mlx_mlm.pretrained.weight_files import list_weights
from tests.support.checkpoints import assert_same_parameters, edit_json, read_json, read_tensors, write_tensors

formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "old format"])


def save_pickle(state, path, zipped):
    import torch

    torch.save(state, path, _use_new_zipfile_serialization=zipped)
    path.with_name("model.safetensors").unlink(missing_ok=True)
    return path


def state_dict(folder):
    """As transformers 4 saved it: tied tensors under both names, sharing their storage."""
    import transformers

    return transformers.AutoModelForMaskedLM.from_pretrained(folder).state_dict()


@pytest.fixture
def sharded(bert, tiny_bert):
    import transformers

    (bert / "model.safetensors").unlink()
    transformers.AutoModelForMaskedLM.from_pretrained(tiny_bert).save_pretrained(bert, max_shard_size="30KB")
    assert len(list(bert.glob("model-*.safetensors"))) > 2
    return bert


def test_shards_load_as_one_file_does(sharded, tiny_bert):
    assert_same_parameters(load(sharded), load(tiny_bert))


def test_a_missing_shard_is_named(sharded):
    shard = next(sharded.glob("model-00002-*"))
    shard.unlink()
    with pytest.raises(MlxMlmError, match=f"{shard.name} is missing"):
        load(sharded)


def test_an_index_cannot_reach_outside_its_folder(sharded):
    edit_json(sharded / "model.safetensors.index.json", weight_map={"a": "../model.safetensors"})
    with pytest.raises(MlxMlmError, match="no file of its own folder"):
        load(sharded)


@formats
def test_a_pickled_state_dict_loads_without_torch(zipped, bert, tiny_bert):
    save_pickle(state_dict(tiny_bert), bert / "pytorch_model.bin", zipped)
    assert_same_parameters(load(bert), load(tiny_bert))
    code = (
        "import sys; from mlx_mlm.pretrained.loading import load; load(sys.argv[1]); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, bert], check=True)


@formats
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
def test_pickled_views_of_one_storage_keep_their_offsets_and_strides(zipped, dtype, bert):
    import torch

    tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in read_tensors(bert).items()}
    write_tensors(bert, tensors)
    expected = load(bert)
    storage = torch.zeros(3 + 2 * sum(t.numel() for t in tensors.values()), dtype=getattr(torch, dtype))
    views, start = {"bert.embeddings.position_ids": torch.arange(160).expand(2, -1)}, 3
    for number, (name, tensor) in enumerate(tensors.items()):
        flat = storage[start :: 1 + number % 2][: tensor.numel()]
        view = flat.view(tensor.shape[::-1]).t() if number % 3 else flat.view(tensor.shape)
        views[name] = torch.nn.Parameter(view.copy_(tensor)) if number % 5 == 0 else view.copy_(tensor)
        start += 2 * tensor.numel()
    save_pickle(views, bert / "pytorch_model.bin", zipped)
    assert_same_parameters(load(bert), expected)


@formats
def test_pickled_shards_load(zipped, bert, tiny_bert):
    state = state_dict(tiny_bert)
    places = {name: f"pytorch_model-{number % 3}.bin" for number, name in enumerate(state)}
    for shard in set(places.values()):
        save_pickle({name: state[name] for name in state if places[name] == shard}, bert / shard, zipped)
    (bert / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same_parameters(load(bert), load(tiny_bert))


def test_a_pickle_that_was_zipped_again_with_compression_loads(bert, tiny_bert):
    plain = save_pickle(state_dict(tiny_bert), bert / "plain.bin", True)
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(bert / "pytorch_model.bin", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_same_parameters(load(bert), load(tiny_bert))


@formats
def test_a_pickle_is_never_executed(zipped, bert, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_pickle({"weight": MakesFolder()}, bert / "pytorch_model.bin", zipped)
    with pytest.raises(MlxMlmError, match=r"mkdir' to be run"):
        load(bert)
    assert not (tmp_path / "ran").exists()
    pickle.loads(pickle.dumps(MakesFolder()))  # an ordinary reader does run it
    assert (tmp_path / "ran").exists()


def wrapped(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "model.", "module._orig_mod.net.", "model.model."])
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_weights_saved_from_a_wrapped_model_load(family, prefix, tiny_of, request):
    folder = request.getfixturevalue(family)
    tensors = {
        name.replace("layer.1.", "layer.1._orig_mod.").replace("layers.1.", "layers.1._orig_mod."): tensor
        for name, tensor in read_tensors(folder).items()
    }
    write_tensors(folder, wrapped(tensors, prefix))
    assert_same_parameters(load(folder), load(tiny_of(family)))


@formats
@pytest.mark.parametrize("key", ["state_dict", "model_state_dict", "my_weights"])
def test_the_weights_of_a_training_checkpoint_load(key, zipped, bert, tiny_bert):
    import torch

    settings = argparse.Namespace(root=bert, device=torch.device("cpu"), tags={"a"}, random=np.random.get_state())
    optimizer = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": np.float64(0.1)}]}
    state = wrapped(state_dict(tiny_bert), "model.") | {"loss.weight": torch.ones(2)}
    saved = {"epoch": 3, key: state, "optimizer": optimizer, "hyper_parameters": settings, "loss": torch.tensor(1.0)}
    save_pickle(saved, bert / "pytorch_model.bin", zipped)
    assert_same_parameters(load(bert), load(tiny_bert))


def test_a_file_of_two_models_is_refused_and_names_both(bert):
    tensors = read_tensors(bert)
    save_pickle({"student": tensors, "teacher": tensors}, bert / "pytorch_model.bin", True)
    with pytest.raises(MlxMlmError, match="under 'student', 'teacher'"):
        load(bert)
    write_tensors(bert, wrapped(tensors, "student.") | wrapped(tensors, "teacher."))
    with pytest.raises(MlxMlmError, match="under 'student', 'teacher'"):
        load(bert)


def test_weights_under_another_file_name_are_pointed_out(bert):
    save_pickle({"state_dict": read_tensors(bert)}, bert / "last.ckpt", True)
    with pytest.raises(MlxMlmError, match=r"'last.ckpt' holds them, rename it to pytorch_model.bin"):
        load(bert)


def test_a_pickled_weight_larger_than_its_storage_is_refused(bert):
    tensors = read_tensors(bert)
    tensors["cls.predictions.decoder.bias"] = tensors["cls.predictions.bias"][:1].expand(10**12)
    save_pickle(tensors, bert / "pytorch_model.bin", True)
    with pytest.raises(MlxMlmError, match="more elements than are stored"):
        load(bert)


@pytest.fixture(params=["safetensors", "zip", "old format"])
def weights(request, bert):
    if request.param == "safetensors":
        return bert / "model.safetensors"
    return save_pickle(read_tensors(bert), bert / "pytorch_model.bin", request.param == "zip")


def test_a_file_cut_anywhere_is_refused_by_name(weights):
    whole = weights.read_bytes()
    for length in (0, 5, 100, 3000, len(whole) // 2, len(whole) - 1):
        weights.write_bytes(whole[:length])
        with pytest.raises(MlxMlmError, match=f"{weights.name} is damaged or cut short"):
            load(weights.parent)


def test_a_garbled_header_is_refused_or_describes_bytes_inside_the_file(weights):
    whole, rng, refused = weights.read_bytes(), random.Random(0), 0
    for _ in range(100):
        garbled = bytearray(whole)
        garbled[rng.randrange(4000)] = rng.randrange(256)
        weights.write_bytes(garbled)
        try:
            tensors = list_weights(weights.parent).tensors.values()
        except MlxMlmError:
            refused += 1
        else:
            assert all(tensor.offset + tensor.span <= len(whole) for tensor in tensors)
    assert refused > 30


def test_a_git_lfs_pointer_is_recognised(weights):
    weights.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 440449768\n")
    with pytest.raises(MlxMlmError, match="git lfs pull"):
        load(weights.parent)


def test_a_tensor_in_two_shards_is_refused(sharded):
    index = sharded / "model.safetensors.index.json"
    (sharded / "again.safetensors").write_bytes(next(sharded.glob("model-00001-*")).read_bytes())
    edit_json(index, weight_map=read_json(index)["weight_map"] | {"again": "again.safetensors"})
    with pytest.raises(MlxMlmError, match="is in both"):
        load(sharded)
