"""What searching, its evaluation and its training share: documents, passages, rankings and their metrics."""
