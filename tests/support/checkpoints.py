"""Changing the files of a checkpoint, and asking transformers about it."""

import json
import shutil

import numpy as np

IDS = np.random.default_rng(0).integers(5, 170, (2, 40))  # no padding, and longer than the tiny window


def copy(folder, to):
    return shutil.copytree(folder, to)


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def edit_json(path, drop=(), **changes):
    path.write_text(json.dumps({key: value for key, value in read_json(path).items() if key not in drop} | changes))


def read_tensors(folder):
    from safetensors.torch import load_file

    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def bits(tensors):
    import torch

    return {name: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).numpy().tobytes()) for name, t in tensors.items()}


def write_tensors(folder, tensors):
    from safetensors.torch import save_file

    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


def their_logits(folder):
    import torch
    import transformers

    model, report = transformers.AutoModelForMaskedLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    with torch.no_grad():
        return model(torch.tensor(IDS)).logits.numpy()


def our_logits(pretrained):
    from mlx_mlm.models.inputs import Inputs

    return np.array(pretrained.model.logits(Inputs.of(IDS))).reshape(*IDS.shape, -1)


def assert_same_parameters(first, second):
    import mlx.core as mx

    from mlx_mlm.pretrained.loading import named_parameters

    ours, theirs = named_parameters(first.model), named_parameters(second.model)
    assert ours.keys() == theirs.keys()
    for name, array in ours.items():
        assert array.dtype == theirs[name].dtype, name
        assert mx.array_equal(array, theirs[name]), name
