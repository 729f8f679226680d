"""Settings that say which parameters are trained."""

from dataclasses import dataclass

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import Settings, setting

DEFAULT_TARGETS = ("attention", "mlp")


@dataclass(frozen=True, kw_only=True)
class AdapterSettings(Settings):
    """By default, all of them."""

    lora_rank: int | None = setting(
        None,
        "Train LoRA adapters of this rank, such as 8, and freeze the rest. "
        "The default --learning-rate is low for them: try 5e-4.",
        aliases=("lora_r",),
        minimum=1,
    )
    lora_alpha: float | None = setting(
        None, "The adapters are scaled by this over the rank. Default: twice the rank.", above=0, maximum=10**6
    )
    lora_targets: tuple[str, ...] = setting(
        (),
        "Where adapters go: attention, mlp, head, or one kind of layer, such as mlp_in. Repeat it, or use commas. "
        f"Default: {','.join(DEFAULT_TARGETS)}.",
        metavar="PART",
    )
    quantize: int | None = setting(None, "Hold the model under the adapters in this many bits.", choices=(4, 8))
    freeze_embeddings: bool = setting(False, "Do not train the embeddings, nor an output layer that is tied to them.")
    freeze_layers: int | None = setting(
        None, "Neither train nor adapt this many of the lowest layers, nor the embeddings below them.", minimum=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        targets = {part.strip() for given in self.lora_targets for part in given.split(",")}
        object.__setattr__(self, "lora_targets", tuple(sorted(targets)))
        for name in ("lora_alpha", "lora_targets", "quantize"):
            if getattr(self, name) and not self.lora_rank:
                raise MlxMlmError(f"--{name.replace('_', '-')} is for LoRA. Add --lora-rank 8, or leave it out.")
