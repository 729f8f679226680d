"""Text with entities: tags, CoNLL, CoNLL-U, brat, PubTator, and the offsets of spans."""
