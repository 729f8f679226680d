"""LoRA and freezing: chooses the trained parameters, and saves and loads such a model."""

import logging
from pathlib import Path

from mlx.utils import tree_flatten

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import write_text
from mlx_mlm.common.outputs import expanded
from mlx_mlm.ops import device
from mlx_mlm.pretrained.companion_files import with_sentence_files
from mlx_mlm.pretrained.config_files import CONFIG, read_config
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.families.base import ENCODER, SEQUENCE
from mlx_mlm.pretrained.loading import Pretrained, load_for
from mlx_mlm.pretrained.matrices import add_adapters, make_plain, quantization_of, quantize_model, targeted
from mlx_mlm.pretrained.saving import BASE, MODEL_FILES, fits_peft, save, save_peft
from mlx_mlm.pretrained.text_files import read_object, to_json
from mlx_mlm.tasks.settings import DEFAULT_TARGETS, FinetuneSettings, RunSettings

logger = logging.getLogger(__name__)

# A folder of its own: beside config.json, adapter_config.json would make transformers load the base instead.
ADAPTER = "adapter"
ORIGIN = "origin.json"  # in a LoRA checkpoint: facts about the starting model
SNAPSHOT_FILES = (*MODEL_FILES, ORIGIN)


def adapted(pretrained: Pretrained, settings: RunSettings) -> Pretrained:
    """Prepare the starting model for training: merge old adapters, add new ones, and freeze layers."""
    model = pretrained.model
    frozen = settings.freeze_layers or 0
    if frozen > len(model.layers):
        raise MlxMlmError(f"--freeze-layers is {frozen}, and {pretrained.name} has {len(model.layers)}. Lower it.")
    if model.adapters():
        logger.info("%s is a LoRA checkpoint. Training starts with its adapters merged in.", pretrained.name)
        make_plain(model)
    elif quantization_of(model) and not settings.lora_rank:
        logger.info("%s is quantised, so it is dequantised to be trained. --lora-rank keeps it small.", pretrained.name)
        make_plain(model)
    if settings.lora_rank:
        _add_lora(pretrained, settings, settings.lora_rank)
    _frozen(pretrained, settings)
    if not tree_flatten(model.trainable_parameters()):
        raise MlxMlmError(f"--freeze-layers {frozen} leaves nothing of {pretrained.name} to train. Lower it.")
    return pretrained


def _add_lora(pretrained: Pretrained, settings: RunSettings, rank: int) -> None:
    model = pretrained.model
    if rank > model.config.hidden_size:
        width = model.config.hidden_size
        raise MlxMlmError(f"--lora-rank is {rank}, more than the model's width, {width}. Try {min(8, width)}.")
    layers = targeted(model, settings.lora_targets or DEFAULT_TARGETS, settings.freeze_layers or 0)
    if pretrained.new_head:  # A new head is fully trained, so it needs no adapter.
        layers = [layer for layer in layers if layer is not model.head.get("dense")]
    if not layers:
        advice = "Lower --freeze-layers, or give" if settings.freeze_layers else "A new head is trained whole. Give"
        raise MlxMlmError(f"No layer is left to adapt. {advice} other --lora-targets.")
    if settings.quantize:
        quantize_model(model, settings.quantize, head=not pretrained.new_head)
        pretrained.portable = False
        device.release_memory()
    add_adapters(layers, rank, settings.lora_alpha or 2 * rank, settings.seed)


def _frozen(pretrained: Pretrained, settings: RunSettings) -> Pretrained:
    model = pretrained.model
    if settings.lora_rank:
        model.freeze().unfreeze(keys=["lora_a", "lora_b"])
        if pretrained.new_head:
            model.head.unfreeze()
        if "classifier" in model:
            model.classifier.unfreeze()
        for module in model.get("dense", ()):
            module.unfreeze()
    # Trained embeddings would need the backward pass through every frozen layer.
    if settings.freeze_embeddings or settings.freeze_layers:
        for part in (model.embeddings, *model.layers[: settings.freeze_layers or 0]):
            part.freeze()
    # The loss computes the gradients of the output matrix and its bias together. Freeze both to save that work.
    if "head" in model and not any(part.trainable_parameters() for part in model.output_parts):
        model.head.freeze(keys="bias", recurse=False)
    return pretrained


def save_snapshot(pretrained: Pretrained, folder: Path) -> None:
    """Write a checkpoint's model to ``folder``. Adapters stay unmerged, in the MLX layout."""
    if not pretrained.model.adapters():
        save(pretrained, folder)
        return
    save(pretrained, folder, layout="mlx")
    write_text(folder / ORIGIN, to_json({"new_head": pretrained.new_head, "portable": pretrained.portable}))


def load_snapshot(folder: Path, settings: RunSettings) -> Pretrained:
    """The model as it was when :func:`save_snapshot` wrote it, ready to train."""
    device.release_memory()
    named = read_config(folder / CONFIG)
    task = FAMILIES[named[0].model_type].task_named(named[1])
    pretrained = load_for(folder, task, training=True, dropout=settings.dropout)
    if task == ENCODER and isinstance(settings, FinetuneSettings):
        _ = pretrained.recipe  # It loads any Dense modules.
    elif task != SEQUENCE:  # A cross-encoder's files are written from its prompts.
        with_sentence_files(pretrained)
    if settings.lora_rank:
        origin = read_object(folder / ORIGIN)
        pretrained.new_head = origin["new_head"]
        pretrained.portable = origin["portable"]
    return _frozen(pretrained, settings)


def save_result(pretrained: Pretrained, staging: Path, folder: Path, settings: RunSettings) -> None:
    """Write to ``staging`` what transformers will load from ``folder``. After LoRA, it has a subfolder for PEFT."""
    device.release_memory()
    if settings.lora_rank and not fits_peft(pretrained):
        logger.info(
            "PEFT cannot adapt this model's attention, so only the merged model is saved. "
            "With --lora-targets mlp, you also get an adapter."
        )
    elif settings.lora_rank:
        source = expanded(settings.origin)
        is_local = source.is_dir() or source.is_absolute()
        # PEFT finds a base on the Hub by its id alone, so one with a revision or a subfolder is written out.
        can_be_named = is_local or not {"@", ":"} & set(settings.origin)
        if not (can_be_named and pretrained.portable) or "classifier" in pretrained.model:
            save(pretrained, staging / ADAPTER / BASE, merge=False)
            base = str((folder / ADAPTER / BASE).resolve())
        else:
            base = str(source.resolve()) if is_local else settings.origin
        save_peft(pretrained, staging / ADAPTER, base)  # PEFT would read a relative path from the working folder.
    save(pretrained, staging)
