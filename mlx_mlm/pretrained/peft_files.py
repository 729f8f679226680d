"""Write a model's LoRA adapters as a folder that PEFT loads."""

from pathlib import Path

from mlx_mlm.common.files import replacing, write_text
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.families.base import SEQUENCE, TOKEN
from mlx_mlm.pretrained.loading import Pretrained, named_parameters
from mlx_mlm.pretrained.saving import MODEL_FILES, save, write_tensors
from mlx_mlm.pretrained.text_files import to_json

PEFT_WEIGHTS, PEFT_CONFIG, BASE = "adapter_model.safetensors", "adapter_config.json", "base"
PEFT_FILES = (*(f"{BASE}/{name}" for name in MODEL_FILES), PEFT_WEIGHTS, PEFT_CONFIG)
_TASK_TYPES = {SEQUENCE: "SEQ_CLS", TOKEN: "TOKEN_CLS"}  # PEFT has none for masked language models


def save_peft(pretrained: Pretrained, folder: Path, base: str | None) -> None:
    """``base`` is the Hub id or folder from which transformers gets the model under the adapters.

    If there is none, that model is written too, so that the adapters always have the base that they were trained on.
    """
    family, adapters = FAMILIES[pretrained.config.model_type], pretrained.model.adapters()
    task = pretrained.task
    modules = {family.hf_name(f"{name}.weight", task).removesuffix(".weight"): item for name, item in adapters.items()}
    tensors = {
        f"base_model.model.{module}.lora_{letter}.weight": factor
        for module, adapter in modules.items()
        for letter, factor in (("A", adapter.a), ("B", adapter.b))
    }
    if task in _TASK_TYPES:  # PEFT reads modules of such names from the adapter, and not from its base.
        named = ((family.hf_name(name, task), value) for name, value in named_parameters(pretrained.model).items())
        tensors |= {f"base_model.model.{name}": value for name, value in named if "classifier." in name}
    first = next(iter(adapters.values()))
    rank = first.a.shape[0]
    alpha = round(first.scale * rank, 12)
    config = {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES.get(task),
        "auto_mapping": {"base_model_class": family.heads[task].architecture, "parent_library": "transformers"},
        "base_model_name_or_path": base or str((folder / BASE).resolve()),
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(modules),
        "inference_mode": True,
    }
    folder.mkdir(parents=True, exist_ok=True)
    if base is None:
        save(pretrained, folder / BASE, merge=False)
    with replacing(folder / PEFT_WEIGHTS) as temporary:
        write_tensors(temporary, tensors, {"format": "pt"}, None)
    write_text(folder / PEFT_CONFIG, to_json(config))
