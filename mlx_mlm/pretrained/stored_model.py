"""What a model's files hold: its config, its task and the names of its tensors. No tensor is read here."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.models.config import EncoderConfig
from mlx_mlm.pretrained.config_files import CONFIG, read_config
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.families.base import MASKED_LM, BadValue, Family
from mlx_mlm.pretrained.hub import find_model
from mlx_mlm.pretrained.model_names import is_folder, located
from mlx_mlm.pretrained.stored_task import has_masked_lm_head, stored_task
from mlx_mlm.pretrained.tasks import labels_in, with_labels
from mlx_mlm.pretrained.tensor_names import DECODER, EMBEDDING, Named, named_tensors
from mlx_mlm.pretrained.tokenizer_files import vocabulary_files
from mlx_mlm.pretrained.weight_files import PEFT_CONFIG, Listing, first_weight_file, list_weights

if TYPE_CHECKING:
    from mlx_mlm.pretrained.peft_files import Adapter


@dataclass(frozen=True, kw_only=True)
class StoredModel:
    name: str
    folder: Path
    tokenizer_folder: Path  # for an adapter with no tokenizer, that of its base
    base_folder: Path  # that of the weights which an adapter is put on; otherwise ``folder``
    files: tuple[Path, ...]  # those of the config and the weights
    config: EncoderConfig
    keys: dict[str, Any]  # of config.json
    listing: Listing
    named: Named
    adapter: "Adapter | None" = None

    @property
    def family(self) -> Family:
        return FAMILIES[self.config.model_type]

    @property
    def task(self) -> str:
        return stored_task(self.family, self.keys, self.named.tensors)

    @property
    def has_head(self) -> bool:
        """Whether it has a masked-LM head, whatever its task."""
        return has_masked_lm_head(self.family, self.named.tensors)


def open_model(name: str) -> StoredModel:
    """Find the Hub id or folder ``name``. A PEFT adapter is put on the weights beside it, or else on its base."""
    folder = find_model(name)
    if not (folder / PEFT_CONFIG).is_file():
        return _plain(name, folder, folder / CONFIG)
    from mlx_mlm.pretrained.peft_files import Adapter, read_adapter_config  # seldom needed

    keys = read_adapter_config(folder)
    # As in transformers, an adapter on the Hub is always put on the base that it names.
    has_base = is_folder(name) and first_weight_file(folder) and (folder / CONFIG).is_file()
    base_folder = folder if has_base else _find_base(folder, keys)
    base = _plain(name, base_folder, (folder if (folder / CONFIG).is_file() else base_folder) / CONFIG)
    tokenizer_folder = folder if vocabulary_files(folder) else base_folder
    adapted = _with_adapter(base, Adapter(folder, keys, base.family))
    return dataclasses.replace(adapted, folder=folder, tokenizer_folder=tokenizer_folder)


def _plain(name: str, folder: Path, config_file: Path) -> StoredModel:
    config, keys = read_config(config_file)
    listing = list_weights(folder)
    return StoredModel(
        name=name,
        folder=folder,
        tokenizer_folder=folder,
        base_folder=folder,
        files=(config_file, *listing.files),
        config=config,
        keys=keys,
        listing=listing,
        named=named_tensors(listing, FAMILIES[config.model_type], keys),
    )


def _find_base(folder: Path, keys: dict[str, Any]) -> Path:
    base, advice = keys.get("base_model_name_or_path"), f"base_model_name_or_path in {folder / PEFT_CONFIG}"
    if not base or not isinstance(base, str):
        raise MlxMlmError(f"{folder} is a PEFT adapter that names no base model. Set {advice}.")
    if not is_folder(base) and (folder / Path(base).name / CONFIG).is_file():  # It has moved with the adapter.
        base = str(folder / Path(base).name)
    revision = None if is_folder(base) or not keys.get("revision") else str(keys["revision"])
    try:
        found = find_model(located(base, revision, None))
    except MlxMlmError as error:
        raise MlxMlmError(f"{folder} is a PEFT adapter, and its base is named by {advice}. {error}") from None
    if (found / PEFT_CONFIG).is_file():
        raise MlxMlmError(
            f"The base of the adapter {folder} has an adapter too. Merge that with `mlx-mlm convert --to hf`, "
            f"and name the result as {advice}."
        )
    return found


def _with_adapter(base: StoredModel, adapter: "Adapter") -> StoredModel:
    """PEFT saves no config.json, so the head, the number of labels and that of tokens follow from the adapter."""
    family, keys = base.family, base.keys
    tensors, tied = adapter.applied_to(base.named.tensors, tied=base.config.tie_word_embeddings)
    if adapter.architecture:
        keys = keys | {"architectures": [adapter.architecture]}
    task = family.task_named(keys)
    head = family.head(task or MASKED_LM)
    if task and not head.predicts_tokens:  # The base's other heads were no part of the adapted model.
        others = tuple(f"{name}." for other in family.heads.values() for name in other.names.values())
        own = tuple(f"{name}." for name in head.names.values())
        left_out = {name for name in tensors if f"{name}.".startswith(others) and not name.startswith(own)}
        tensors = {name: tensor for name, tensor in tensors.items() if name not in left_out or family.is_pooler(name)}
    if not has_masked_lm_head(family, tensors.keys() - {family.hf_name(DECODER)}):
        tensors.pop(family.hf_name(DECODER), None)
        tied = base.config.tie_word_embeddings
    out = adapter.replaced.get(f"{head.names.get('classifier.out')}.weight")
    if out and out.shape and not head.outputs:
        try:
            if out.shape[0] != len(labels_in(keys)):
                keys = with_labels(keys, labels_in({"num_labels": out.shape[0]}))
        except BadValue as error:
            raise MlxMlmError(f"In the config of {base.name}, {error}. Correct it.") from None
    config = dataclasses.replace(base.config, tie_word_embeddings=tied)
    if (table := adapter.replaced.get(family.hf_name(EMBEDDING))) and table.shape:
        config = dataclasses.replace(config, vocab_size=table.shape[0])
    named = base.named._replace(tensors=tensors, portable=False)
    files = (*base.files, *adapter.files)
    return dataclasses.replace(base, files=files, config=config, keys=keys, named=named, adapter=adapter)
