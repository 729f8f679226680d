"""Load a model and its tokenizer from a Hub id or a folder, in either layout."""

import dataclasses
import functools
import hashlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import PathLike, S
from mlx_mlm.models.config import Ability, EncoderConfig
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.ops.compiling import Traces
from mlx_mlm.ops.dispatch import check_process
from mlx_mlm.pretrained.carried import Carried, pooler_of, rest_of
from mlx_mlm.pretrained.config_files import CONFIG, GENERATION_CONFIG, read_config
from mlx_mlm.pretrained.cross_encoder import follow_cross_encoder
from mlx_mlm.pretrained.dense_weights import load_dense
from mlx_mlm.pretrained.families import FAMILIES, require
from mlx_mlm.pretrained.families.base import ENCODER, MASKED_LM, SENTENCES, SEQUENCE, class_named
from mlx_mlm.pretrained.generation_kind import writes_text
from mlx_mlm.pretrained.hub import find_model
from mlx_mlm.pretrained.matching import Matching
from mlx_mlm.pretrained.matrices import expect_adapters, expect_quantized
from mlx_mlm.pretrained.model_names import located
from mlx_mlm.pretrained.sentence_files import SentenceFiles
from mlx_mlm.pretrained.settings import Recipe
from mlx_mlm.pretrained.stored_model import StoredModel, open_model
from mlx_mlm.pretrained.tasks import build, labels_in, with_labels
from mlx_mlm.pretrained.text_files import read_bytes
from mlx_mlm.pretrained.tokenizer import Tokenizer, without_mask_token
from mlx_mlm.pretrained.tokenizer_files import read_tokenizer
from mlx_mlm.pretrained.weight_files import PEFT_CONFIG, first_weight_file

log = logging.getLogger(__name__)

MAX_SPARE_ROWS = 256
GENERATOR = "generator"  # the subfolder of an ELECTRA discriminator that holds its generator


@dataclass(kw_only=True, eq=False, repr=False)
class Pretrained:
    """A model with its tokenizer. ``config`` is the checkpoint's; ``model.config`` has this run's dropout."""

    model: MaskedLM
    tokenizer: Tokenizer
    config: EncoderConfig
    name: str
    folder: Path
    files: tuple[Path, ...]
    config_keys: dict[str, Any]  # config.json as it was read, so that keys unknown here are saved too
    generation_config: bytes | None = None  # that file of a model that writes text, which is saved as it was read
    task: str = MASKED_LM
    new_head: bool = False  # the masked-LM head was newly initialised
    carried: Carried = field(default_factory=Carried)
    prompts: Recipe = field(default_factory=Recipe)  # only its prompts are set: those of a cross-encoder
    # Whether transformers loads exactly these weights from ``name``. It is False in a modified copy.
    portable: bool = field(default=False, init=False)
    traces: Traces = field(default_factory=Traces, init=False)

    def __post_init__(self) -> None:
        self.model.last_type = self.tokenizer.last_type if self.tokenizer.conventions.token_types else None

    @property
    def labels(self) -> tuple[str, ...]:
        """A classifier's labels, in the order of its outputs."""
        return labels_in(self.config_keys)

    @property
    def fills_masks(self) -> bool:
        """Whether ``fill-mask`` takes it."""
        ways = {Ability.SCORES_MASKS, Ability.FILLS_SPANS, Ability.RESTORES_TEXT}
        return "head" in self.model and bool(self.config.abilities & ways)

    @property
    def default_length(self) -> int:
        """How many tokens of a text are read by default: the tokenizer's model_max_length, within the model's limit."""
        return min(self.config.max_length, self.tokenizer.conventions.max_length or self.config.max_length)

    @functools.cached_property
    def recipe(self) -> Recipe | None:
        """How a sentence-transformers model makes its vectors. None for any other model.

        Reading this also gives ``model`` the recipe's Dense modules, so that the two are never used apart.
        """
        files = SentenceFiles(self.name, self.folder)
        recipe = files.recipe(self.config.max_length)
        if recipe and recipe.dense and "dense" not in self.model:
            self.model.dense = load_dense(files, recipe.dense, self.config.hidden_size * len(recipe.pooling))
        return recipe

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the contents of ``files``. Read it before anything may overwrite them."""
        digests = {}
        for path in self.files:
            digest = hashlib.sha256()
            with path.open("rb") as file:
                while block := file.read(2**20):
                    digest.update(block)
            digests[path.name] = digest.hexdigest()
        return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def config_of(name: str) -> tuple[EncoderConfig, dict[str, Any]]:
    """A model's config and the keys of its file. The weights are fetched only for an adapter."""
    folder = find_model(name, weights=False)
    if (folder / PEFT_CONFIG).is_file():
        stored = open_model(name)
        return stored.config, stored.keys
    return read_config(folder / CONFIG)


def head_of(name: str) -> str | None:
    """The task of a model's head. The weights are fetched only if config.json names no class that we know."""
    config, keys = config_of(name)
    named = FAMILIES[config.model_type].task_named(keys)
    if named and not first_weight_file(find_model(name, weights=False)):
        return named
    return open_model(name).task


def named_parameters(model: MaskedLM) -> dict[str, mx.array]:
    return dict(tree_flatten(model.parameters()))


def load(model: PathLike, *, training: bool = False, seed: int = 0, dropout: float | None = None) -> Pretrained:
    """:func:`load_for` a masked LM."""
    return load_for(model, MASKED_LM, training=training, seed=seed, dropout=dropout)


def settings_and_model(kind: type[S], options: Mapping[str, Any]) -> tuple[S, Pretrained | None]:
    """The settings from keyword arguments, and the ``model`` keyword if it is a loaded model."""
    options = kind.canonical(options)
    loaded = options.pop("model") if isinstance(options.get("model"), Pretrained) else None
    if loaded:
        located(loaded, options.get("revision"), options.get("subfolder"))  # It refuses them.
    return kind(**options), loaded


def as_masked_lm(model: PathLike | Pretrained, *, mapped: bool = False) -> Pretrained:
    """Load ``model`` unless it is loaded already. One without a masked-LM head is refused."""
    if not isinstance(model, Pretrained):
        return load_for(model, MASKED_LM, mapped=mapped)
    if "head" not in model.model:
        raise _no_head(model.name, model.folder)
    return model


def _no_head(name: str, folder: Path) -> MlxMlmError:
    other = f"its generator, {folder / GENERATOR}" if (folder / GENERATOR / CONFIG).is_file() else "another model"
    return MlxMlmError(
        f"{name} has no masked-LM head: it is an encoder alone, or a model for another task. "
        f"Choose {other}, or give this one a head with `mlx-mlm train`."
    )


def load_for(
    model: PathLike,
    task: str | None,
    *,
    labels: Sequence[str] | None = None,
    training: bool = False,
    seed: int = 0,
    dropout: float | None = None,
    mapped: bool = False,
    prefer_masked_lm: bool = False,
    whole: bool = False,
) -> Pretrained:
    """Load ``model``, a Hub id or a folder, with the head of ``task``. None means the checkpoint's own task.

    With ``prefer_masked_lm``, any checkpoint that has a masked-LM head counts as a masked LM.
    With ``training``, the weights become float32, and missing parts of the head are initialised from ``seed``. A
    classifier's last layer is initialised too, unless it was trained for this task and these ``labels``.
    With ``mapped``, the weights may be views of their files. That saves a copy, but the files must not change.
    With ``whole``, the result carries every other tensor and key, to be saved with it. Otherwise it carries the pooler.
    """
    check_process()
    name = os.fspath(model)
    stored = open_model(name)
    folder, config_keys, listing, stored_task = stored.folder, stored.keys, stored.listing, stored.task
    matching = Matching(stored)
    config = dataclasses.replace(stored.config, tie_word_embeddings=matching.tied)
    if task is None:
        is_masked_lm = stored_task == SENTENCES or (prefer_masked_lm and stored.has_head)
        task = MASKED_LM if is_masked_lm else stored_task
        if not stored.family.has_head(task):  # An encoder-decoder with another head is not a bare encoder.
            known = " or a ".join(head.architecture for head in stored.family.heads.values())
            kind = class_named(config_keys) or "model of another class"
            raise MlxMlmError(f"{name} is a {kind}, which mlx-mlm cannot run. Choose a {known}.")
    if task == ENCODER:
        require(Ability.TAKES_HEADS, config.model_type, name)
    same_classes = whole or task in (stored_task, SENTENCES)
    if labels is not None and same_classes:
        same_classes = with_labels({}, labels)["id2label"] == config_keys.get("id2label")
    if not same_classes or task == SENTENCES:
        config_keys = with_labels(config_keys, labels or ())

    network = build(config, task, config_keys, dropout)
    if listing.mlx_layout:
        expect_quantized(network, listing)
        expect_adapters(network, listing)
    shapes = {key: value.shape for key, value in named_parameters(network).items()}
    tensors = matching.parameters(shapes, task, same_classes=same_classes)
    missing = {key.partition(".")[0] for key in shapes.keys() - tensors.keys() - {*stored.family.zeros_if_absent}}
    # A classifier made from a T5 or a BART still has every tensor of that head.
    is_other_task = "head" in network and not stored.has_head
    if ("head" in missing or is_other_task) and not training:
        raise _no_head(name, folder)
    if missing and not training:
        raise MlxMlmError(f"{name} was not trained for {task}. Choose another model, or use `mlx-mlm finetune`.")
    used = set(tensors.values())
    if not whole:
        matching.report_left_out(used, task, training=training)
    if task == stored_task != stored.family.task_named(config_keys) and "classifier" in network and not whole:
        kind = stored.family.head(task).architecture
        log.info('%s is read as a %s. If it is another, name that in "architectures" of its config.json.', name, kind)
    tokenizer, tokenizer_files = _checked_tokenizer(stored.tokenizer_folder, config)

    arrays = matching.read(tensors, mapped=mapped, to_run=not whole)
    if training:
        for key in arrays:  # one at a time, so that each 16-bit copy is freed before the next is cast
            if arrays[key].dtype != mx.uint32:
                arrays[key] = arrays[key].astype(mx.float32)
                mx.eval(arrays[key])
    if "classifier" in missing:
        if task == SENTENCES:
            log.info("%s has no head for a sentence task. Training starts a new one, with random weights.", name)
        network.initialize(seed + 1, network.classifier)
    network.update(tree_unflatten(list(arrays.items())))
    if "head" in missing:
        log.warning("%s has no masked-LM head. Training starts a new one, so the loss will be high at first.", name)
        network.initialize(seed, network.head)
    mx.eval(network.parameters())
    pretrained = Pretrained(
        model=network,
        tokenizer=tokenizer,
        config=config,
        name=name,
        folder=folder,
        files=(*stored.files, *tokenizer_files),
        config_keys=config_keys,
        generation_config=_generation_config(stored) if "head" in network else None,
        task=task,
        new_head="head" in missing,
        carried=rest_of(matching, used) if whole else pooler_of(matching, used, mapped=mapped),
    )
    if task == SEQUENCE and same_classes:
        follow_cross_encoder(pretrained)
    pretrained.portable = matching.portable and not missing and "model_type" in config_keys
    return pretrained


def _generation_config(stored: StoredModel) -> bytes | None:
    """An adapter that has none writes as its base does."""
    if not writes_text(stored.config, stored.keys):
        return None
    paths = (folder / GENERATION_CONFIG for folder in (stored.folder, stored.base_folder))
    return next((read_bytes(path) for path in paths if path.is_file()), None)


def _checked_tokenizer(folder: Path, config: EncoderConfig) -> tuple[Tokenizer, list[Path]]:
    """MLX does not check indices, so an id beyond the table would read memory that is not the model's."""
    tokenizer, files = read_tokenizer(folder, config.model_type, config)
    # fairseq left the mask out of BART's summarisers, such as bart-large-cnn, but their tokenizers still have it.
    if Ability.RESTORES_TEXT in config.abilities and tokenizer.mask_id == config.vocab_size:
        tokenizer = without_mask_token(tokenizer)
    largest = max(*tokenizer.backend.get_vocab().values(), *tokenizer.prefix, *tokenizer.suffix)
    if largest >= config.vocab_size:
        raise MlxMlmError(
            f"{files[0]} has ids up to {largest}, but the model has embeddings for only {config.vocab_size} tokens. "
            "Check that the tokenizer and the weights come from the same model."
        )
    # Tables are padded to a multiple of 64 or 128. A wider gap suggests a vocabulary that was cut short.
    if largest + MAX_SPARE_ROWS < config.vocab_size - 1:
        log.warning(
            "%s has only %d of the model's %d tokens. Check that it is whole and belongs to this model.",
            files[0],
            largest + 1,
            config.vocab_size,
        )
    return tokenizer, files
