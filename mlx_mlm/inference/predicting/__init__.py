"""Putting a fine-tuned model to work."""
