"""Finding, reading and writing configs, weights and tokenizers."""
