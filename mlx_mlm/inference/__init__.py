"""Using a model without training it: fill-mask, score, embed, evaluate and compare."""
