"""A step of XLNet's permutation language modelling in transformers."""

import torch
import transformers
from measuring import read_lines

from peers.steps import DEVICE, Step


class PermutationStep(Step):
    """Queries and logits are computed at the targets alone. transformers' own collator asks for them at every token."""

    def __init__(self, workload, text, shape):
        tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
        ids = [token for line in tokenizer(read_lines(text)[:300]).input_ids for token in line]
        self.ids = torch.tensor(ids[: workload.rows * workload.length], device=DEVICE).view(workload.rows, -1)
        self.types = torch.zeros_like(self.ids)
        self.types[:, -1] = 2
        config = transformers.XLNetConfig(vocab_size=len(tokenizer), dropout=workload.dropout, **shape)
        super().__init__(workload, transformers.XLNetLMHeadModel(config))

    def step(self, _index):
        rows, length = self.ids.shape
        count = round(self.workload.mask_rate * (length - 2))
        places = torch.rand(rows, length - 2, device=DEVICE).argsort(1)[:, :count]
        turns = torch.arange(1, count + 1, device=DEVICE).expand(rows, -1)
        order = torch.zeros_like(self.ids).scatter(1, places, turns)
        loss = self.model(
            self.ids,
            token_type_ids=self.types,
            perm_mask=((order[:, None] > 0) & (order[:, None] >= order[:, :, None])).float(),
            target_mapping=torch.nn.functional.one_hot(places, length).float(),
            labels=self.ids.gather(1, places),
        ).loss
        return self.finish(loss, self.ids.numel())
