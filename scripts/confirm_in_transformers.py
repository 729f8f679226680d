#!/usr/bin/env python3
"""Held-out loss of models as transformers computes it, with transformers' own masking and nothing from mlx-mlm."""

import argparse
from pathlib import Path

import torch
import transformers


def held_out_loss(name, lines, length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForMaskedLM.from_pretrained(name, dtype=torch.float32)
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.15)
    torch.manual_seed(0)
    total = targets = 0
    for ids in tokenizer(lines, truncation=True, max_length=length).input_ids:
        batch = collate([{"input_ids": ids}])
        if count := int((batch["labels"] != -100).sum()):
            with torch.inference_mode():
                total, targets = total + model(**batch).loss.item() * count, targets + count
    return total / targets, targets


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", required=True, help="text with a document to a line")
    parser.add_argument("--max-seq-length", type=int, default=512)
    arguments = parser.parse_args()
    lines = [line for line in Path(arguments.data).read_text(encoding="utf-8").split("\n") if line.strip()]
    for name in arguments.models:
        loss, targets = held_out_loss(name, lines, arguments.max_seq_length)
        print(f"{name}: loss {loss:.4f} over {targets:,} targets", flush=True)


if __name__ == "__main__":
    main()
