"""The loss that a model which ignores context would have on a run's held-out tokens.

    python scripts/unigram_entropy.py weights/french

A model has learned from context only as far as its held-out loss is below these figures. All are in nats.
"""

import argparse
import json

import numpy as np

from mlx_mlm.data.tokenizing import load_tokenizer
from mlx_mlm.tasks.mlm import read_corpus
from mlx_mlm.tasks.train_settings import TrainSettings
from mlx_mlm.training.run_folder import RunFolder


def token_counts(documents, size):
    counts = np.zeros(size)
    for index in range(len(documents)):
        np.add.at(counts, documents[index], 1)
    return counts


def cross_entropy(counts, model_counts):
    seen = counts > 0
    return float(-(counts[seen] * np.log(model_counts[seen] / model_counts.sum())).sum() / counts.sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="the folder of a finished run, whose data is still where it was")
    folder = parser.parse_args().run
    record = RunFolder(folder).read_record()
    if not (record and record.get("result", {}).get("after")):
        parser.error(f"{folder} holds no finished run with held-out text")
    tokenizer, _ = load_tokenizer(folder)
    corpus = read_corpus(TrainSettings.build(record["settings"]), tokenizer)
    train, valid = (token_counts(part, tokenizer.size) for part in (corpus.train, corpus.valid))
    figures = {
        "held_out_tokens": corpus.valid.tokens,
        # The least that any model without context can reach: it knows the held-out frequencies themselves.
        "unigram_entropy": cross_entropy(valid, valid),
        "with_training_frequencies": cross_entropy(valid, train + 1),
        "held_out_loss": record["result"]["after"]["loss"],
    }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
