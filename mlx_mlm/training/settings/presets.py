"""The sizes of ``--from-scratch``, and how each is trained unless the user says otherwise."""

from typing import Any, NamedTuple

DEFAULT_ARCHITECTURE = "modernbert"
# Each architecture, with the kind of tokenizer that is trained for it.
ARCHITECTURES = {
    "modernbert": "bpe",
    "bert": "wordpiece",
    "distilbert": "wordpiece",
    "roberta": "bpe",
    "xlm-roberta": "unigram",
    "camembert": "unigram",
    "albert": "unigram",
    "electra": "wordpiece",
    "deberta-v2": "unigram",
    "t5": "unigram",
}
HEAD_WIDTH = 64


class Preset(NamedTuple):
    width: int
    layers: int
    inner: int  # of the MLP
    vocab_size: int
    learning_rate: float
    row_length: int = 512
    initializer_range: float = 0.02
    window: int = 128  # of ModernBERT's local layers


# base and large have the published shapes. A narrow model needs larger first weights to pass its signal on.
_MODERN = {
    "tiny": Preset(128, 4, 192, 4096, 3e-3, row_length=128, initializer_range=0.05, window=32),
    "small": Preset(384, 7, 576, 16_384, 1e-3, row_length=128, initializer_range=0.03),
    "base": Preset(768, 22, 1152, 50_368, 5e-4),
    "large": Preset(1024, 28, 2624, 50_368, 3e-4),
}
# The post-norm encoders diverge at rates that suit a pre-norm one.
_POST_NORM = {
    "tiny": Preset(128, 2, 512, 4096, 1e-3, row_length=128, initializer_range=0.05),
    "small": Preset(384, 6, 1536, 16_384, 5e-4, row_length=128, initializer_range=0.03),
    "base": Preset(768, 12, 3072, 30_522, 1e-4),
    "large": Preset(1024, 24, 4096, 30_522, 1e-4),
}
# The layers are those of the encoder, and as many again for the decoder.
_T5 = {
    "tiny": Preset(128, 2, 256, 4096, 3e-3, row_length=128),
    "small": Preset(384, 4, 768, 16_384, 1e-3, row_length=128),
    "base": Preset(768, 12, 2048, 32_100, 5e-4),
    "large": Preset(1024, 24, 2816, 32_100, 3e-4),
}
SIZES = tuple(_MODERN)
CONFIG_FILE_RATE = 5e-4


def preset(size: str, architecture: str) -> Preset:
    return {"modernbert": _MODERN, "t5": _T5}.get(architecture, _POST_NORM)[size]


def training_defaults(size: str, architecture: str) -> dict[str, Any]:
    """The settings whose ordinary defaults suit adapting a model, and would leave a new one hardly trained."""
    shared = {"schedule": "wsd", "adam_beta2": 0.98, "adam_epsilon": 1e-6}
    if size not in SIZES:
        return shared | {"learning_rate": CONFIG_FILE_RATE}
    chosen = preset(size, architecture)
    return shared | {"learning_rate": chosen.learning_rate, "max_seq_length": chosen.row_length}
