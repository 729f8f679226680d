"""Load the weights of an embedder's Dense modules, each of which has a folder of its own."""

from collections.abc import Sequence

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.models.config import DenseConfig
from mlx_mlm.models.dense import Dense
from mlx_mlm.pretrained.arrays import read_arrays
from mlx_mlm.pretrained.sentence_files import SentenceFiles
from mlx_mlm.pretrained.tensor_names import first_names
from mlx_mlm.pretrained.text_files import GET_AGAIN
from mlx_mlm.pretrained.weight_files import FLOATS, WEIGHTS, list_file


def load_dense(files: SentenceFiles, configs: Sequence[DenseConfig], width: int) -> list[Dense]:
    """The modules, in float32. ``width`` is that of the pooled vectors."""
    modules = []
    for place, config in zip(files.dense_places, configs, strict=True):
        if config.in_features != width:
            raise MlxMlmError(
                f"The module {place} of {files.name} takes {config.in_features:,} numbers, and what comes before it "
                f"gives {width:,}. Check that its files come from the same model."
            )
        path = files.find(f"{place}/{WEIGHTS}") or files.find(f"{place}/pytorch_model.bin")
        if path is None:
            raise MlxMlmError(f"{files.name} lacks {place}/{WEIGHTS}, the weights of a Dense module. {GET_AGAIN}")
        module, stored = Dense(config), list_file(path, pickled=path.name != WEIGHTS)[0]
        wanted = {(name, array.shape) for name, array in dict(tree_flatten(module.parameters())).items()}
        found = {(name, tensor.shape if tensor.dtype in FLOATS else None) for name, tensor in stored.items()}
        if wrong := {name for name, _ in wanted ^ found}:
            raise MlxMlmError(
                f"{path} does not fit the config.json beside it, in {first_names(wrong)}. "
                "Check that both files come from the same model."
            )
        module.update(tree_unflatten([(name, array.astype(mx.float32)) for name, array in read_arrays(stored).items()]))
        mx.eval(module.parameters())
        modules.append(module)
        width = config.out_features
    return modules
