#!/usr/bin/env python3
"""A masked-LM step against transformers, on random weights in the shape of DeBERTa-v3-xsmall.

The method is that of benchmark.py. The tokenizer is BERT's, which changes no size: the table keeps all its rows.
"""

import argparse
import tempfile
from pathlib import Path

import transformers
from bench.workers import Worker
from bench.workloads import Workload, write_documents
from benchmark import comparison, interleaved

TOKENIZER = "google-bert/bert-base-cased"
XSMALL = {
    "hidden_size": 384,
    "num_hidden_layers": 12,
    "num_attention_heads": 6,
    "intermediate_size": 1536,
    "relative_attention": True,
    "position_buckets": 256,
    "share_att_key": True,
    "pos_att_type": "p2c|c2p",
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--medquad", required=True, help="MedQuAD's answers, one to a line")
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512], help="of rows, 1,024 tokens in all")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        model, text = Path(temporary, "model"), Path(temporary, "text.txt")
        transformers.DebertaV2ForMaskedLM(transformers.DebertaV2Config(**XSMALL)).save_pretrained(model)
        transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(model)
        for length in arguments.lengths:
            rows = max(1, 1024 // length)
            workload = Workload(f"{rows} full rows of {length}", str(model), "medquad", rows, length, full=True)
            write_documents(workload, arguments.medquad, text)
            with (
                Worker("ours", workload, text) as ours,
                Worker("peer", workload, text, rounds=arguments.rounds) as peer,
            ):
                print(f"{workload.title}: {comparison(*interleaved([ours, peer], arguments.rounds))}", flush=True)


if __name__ == "__main__":
    main()
