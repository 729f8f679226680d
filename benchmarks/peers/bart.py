"""A step of BART's text infilling in transformers, on documents that our side has corrupted already."""

import json

import torch
import transformers
from measuring import read_lines
from torch.nn.utils.rnn import pad_sequence

from peers.steps import DEVICE, Step, padded_batches


class InfillingStep(Step):
    """Sentences are grouped by length, so they need little padding."""

    def __init__(self, workload, pairs, rounds):
        self.sources = {tuple(target): source for source, target in map(json.loads, read_lines(pairs))}
        targets = list(self.sources)
        self.batches = [targets[: workload.rows]] * rounds if workload.full else padded_batches(targets, True, rounds)
        super().__init__(workload, transformers.BartForConditionalGeneration.from_pretrained(workload.model))
        self.facts["attention"] = self.model.config._attn_implementation

    def step(self, index):
        """The decoder needs no mask, since its padding comes last."""
        targets, pad = self.batches[index if index >= 0 else len(self.batches) // 2], self.model.config.pad_token_id
        source = _padded([self.sources[target] for target in targets], pad)
        loss = self.model(source, attention_mask=source != pad, labels=_padded(targets, -100), use_cache=False).loss
        return self.finish(loss, sum(map(len, targets)))


def _padded(documents, value):
    return pad_sequence([torch.tensor(ids) for ids in documents], batch_first=True, padding_value=value).to(DEVICE)
