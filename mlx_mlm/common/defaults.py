"""Defaults that more than one job shares."""

DEFAULT_MODEL = "answerdotai/ModernBERT-base"
