"""A second masked LM that reads the same rows as the one that is trained: a teacher, or a generator."""

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.tokenizer_sources import load_tokenizer
from mlx_mlm.pretrained.loading import Pretrained, config_of
from mlx_mlm.training.settings import TrainSettings
from mlx_mlm.training.settings.objectives import ENCODERS


def check_companion(settings: TrainSettings, role: str, pretrained: Pretrained) -> int:
    """Refuse an unfit model in the setting ``role``, before its weights are fetched. Returns the rows' length."""
    name = getattr(settings, role)
    config = config_of(name)[0]
    if config.model_type not in ENCODERS:
        raise MlxMlmError(f"--{role} {name} is a {config.model_type}. Choose one of type {', '.join(ENCODERS)}.")
    ours, theirs = (tokenizer.backend.get_vocab() for tokenizer in (pretrained.tokenizer, load_tokenizer(name)[0]))
    if ours != theirs:
        alike = sum(theirs.get(token) == index for token, index in ours.items())
        raise MlxMlmError(
            f"--{role} {name} has another vocabulary than {settings.origin}: {len(theirs):,} tokens against "
            f"{len(ours):,}, and {alike:,} with the same id in both. Choose a {role} with the same tokenizer; or "
            f"use --from-scratch with no --tokenizer, which takes the {role}'s."
        )
    if (settings.max_seq_length or 0) > config.max_length:
        raise MlxMlmError(
            f"--max-seq-length is {settings.max_seq_length}, but --{role} {name} reads at most "
            f"{config.max_length} tokens. Lower it."
        )
    return min(settings.row_length(pretrained.config.max_length), config.max_length)
