"""The shapes and training defaults of models from scratch. ``--help`` reads this file, so it imports nothing heavy."""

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
    "mpnet": "wordpiece",
    "mobilebert": "wordpiece",
    "nomic_bert": "wordpiece",
    "gte": "unigram",
    "xlnet": "unigram",
    "t5": "unigram",
    "bart": "bpe",
}
HEAD_WIDTH = 64


class Preset(NamedTuple):
    width: int
    layers: int
    inner: int  # the MLP's width
    vocab_size: int
    learning_rate: float
    row_length: int = 512
    initializer_range: float = 0.02
    window: int = 128  # of ModernBERT's local layers


# base and large have the published shapes. A narrow model needs larger initial weights, or its activations vanish.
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
# base is the published shape. The family derives the bottleneck and the heads from the width.
_MOBILE = {
    "tiny": Preset(128, 4, 128, 4096, 3e-3, row_length=128, initializer_range=0.05),
    "small": Preset(256, 12, 256, 16_384, 1e-3, row_length=128, initializer_range=0.03),
    "base": Preset(512, 24, 512, 30_522, 3e-4),
    "large": Preset(1024, 24, 1024, 30_522, 1e-4),
}
# The encoder and the decoder each have this number of layers.
_T5 = {
    "tiny": Preset(128, 2, 256, 4096, 3e-3, row_length=128),
    "small": Preset(384, 4, 768, 16_384, 1e-3, row_length=128),
    "base": Preset(768, 12, 2048, 32_100, 5e-4),
    "large": Preset(1024, 24, 2816, 32_100, 3e-4),
}
_BART = {
    "tiny": _POST_NORM["tiny"],
    "small": _POST_NORM["small"]._replace(layers=3),
    "base": _POST_NORM["base"]._replace(layers=6, vocab_size=50_265),
    "large": _POST_NORM["large"]._replace(layers=12, vocab_size=50_265),
}
SIZES = tuple(_MODERN)
CONFIG_FILE_RATE = 5e-4


def preset(size: str, architecture: str) -> Preset:
    return {"modernbert": _MODERN, "mobilebert": _MOBILE, "t5": _T5, "bart": _BART}.get(architecture, _POST_NORM)[size]


def training_defaults(size: str, architecture: str, rate_from: str | None) -> dict[str, Any]:
    """Defaults for training from scratch. The usual ones are for a pre-trained model, and would train too slowly.

    ``rate_from`` is another architecture, whose learning rate is taken.
    """
    shared = {"schedule": "wsd", "adam_beta2": 0.98, "adam_epsilon": 1e-6}
    if size not in SIZES:
        return shared | {"learning_rate": CONFIG_FILE_RATE}
    rate = preset(size, rate_from or architecture).learning_rate
    return shared | {"learning_rate": rate, "max_seq_length": preset(size, architecture).row_length}
