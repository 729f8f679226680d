"""Training a tokenizer, and adding a domain's words to a model's."""
