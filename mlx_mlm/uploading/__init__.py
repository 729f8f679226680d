"""``upload``: which files of a model go to the Hub, their model card, and sending them."""
