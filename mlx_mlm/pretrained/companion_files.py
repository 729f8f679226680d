"""The files beside a model that belong with its copies: those of sentence-transformers, its code, its licence."""

import fnmatch
import logging
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mlx_mlm.pretrained.loading import GENERATOR, Pretrained
from mlx_mlm.pretrained.sentence_files import SentenceFiles
from mlx_mlm.pretrained.tensor_names import first_names
from mlx_mlm.pretrained.text_files import read_bytes
from mlx_mlm.pretrained.tokenizer_files import SIDE_FILES, VOCABULARY_FILES

log = logging.getLogger(__name__)

# Other forms of the model, which would disagree with a converted one, and the state and the logs of its training.
_NOT_COPIED = (
    *(".*", "__pycache__", *SIDE_FILES, *(name for group in VOCABULARY_FILES for name in group)),
    *("model.safetensors*", "model.*.safetensors", "model-*.safetensors", "pytorch_model*", "adapter*"),
    *("*.h5", "*.msgpack", "*.ot", "*.onnx", "*.gguf", "*.tflite", "*.ckpt", "*.ckpt.*", "onnx", "openvino", "coreml"),
    *("optimizer.*", "scheduler.pt", "scaler.pt", "rng_state*", "trainer_state.json", "training_args.bin"),
    *("run.json", "metrics.jsonl", "report.html", "state.json", "origin.json", "objective.safetensors"),
    *("checkpoints", "checkpoint-*", "runs", "tensorboard", "wandb"),
)


def _is_plain_file(path: Path) -> bool:
    """A link could lead to any file of the user's. Those of the Hub's cache lead to its blobs."""
    return path.is_file() and (not path.is_symlink() or path.resolve().parent.name == "blobs")


def _files_under(folder: Path, inner: str) -> Iterator[str]:
    """Their names relative to ``folder``."""
    if not (folder / inner).is_symlink():
        paths = sorted((folder / inner).rglob("[!.]*"))
        yield from (path.relative_to(folder).as_posix() for path in paths if _is_plain_file(path))


def with_sentence_files(pretrained: Pretrained) -> Pretrained:
    """Make the model carry its files for sentence-transformers, if it has any, so that they are saved with it."""
    found = SentenceFiles(pretrained.name, pretrained.folder)
    files = found.contents(pretrained.config.max_length)
    for _, place in found.modules:
        for name in _files_under(pretrained.folder, place) if place else ():
            if name not in files:
                files[name] = read_bytes(pretrained.folder / name)
    pretrained.carried = replace(pretrained.carried, files=files)
    return pretrained


def copy_companions(pretrained: Pretrained, folder: Path) -> None:
    """Add the other files of the model's folder to ``folder``, where the model has been saved."""
    source, read = pretrained.folder, {path.name for path in pretrained.files}
    copied, left_out = [], []
    for path in sorted(source.iterdir()):
        if path.name in read or (folder / path.name).exists() or folder.resolve().is_relative_to(path.resolve()):
            continue
        if any(fnmatch.fnmatchcase(path.name, pattern) for pattern in _NOT_COPIED):
            continue
        if _is_plain_file(path):
            copied.append(path.name)
        elif path.name == GENERATOR:
            copied += _files_under(source, GENERATOR)
        elif not path.is_dir() or any(path.iterdir()):
            left_out.append(path.name)
    for name in copied:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)
    if copied:
        log.info("Copying the model's other files too: %s.", first_names(copied))
    if left_out:
        log.warning("These folders or links in %s are not copied: %s.", source, first_names(left_out))
