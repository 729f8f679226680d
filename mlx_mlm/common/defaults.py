"""Defaults that more than one job shares."""

DEFAULT_MODEL = "answerdotai/ModernBERT-base"
TAGGER_KEY = "mlx_mlm_tagger"  # in config.json
