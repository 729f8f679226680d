"""Causal, UniLM and diffusion steps of BERT in transformers. Documents are grouped by length, to save padding."""

import torch
import transformers
from measuring import read_lines

from peers.steps import DEVICE, MaskedStep, Step, padded_batches


class CausalStep(Step):
    def __init__(self, workload, text, rounds):
        self.tokenizer, lines = transformers.AutoTokenizer.from_pretrained(workload.model), read_lines(text)
        if workload.full:
            ids = [token for line in self.tokenizer(lines[:300]).input_ids for token in line]
            rows = [ids[row * workload.length : (row + 1) * workload.length] for row in range(workload.rows)]
            self.batches = [rows] * rounds
        else:
            documents = self.tokenizer(lines, truncation=True, max_length=workload.length).input_ids
            self.batches = padded_batches(documents, True, rounds)
        super().__init__(workload, transformers.BertLMHeadModel.from_pretrained(workload.model, is_decoder=True))

    def step(self, index):
        """Padding comes last, so no real token sees it. With no mask, SDPA takes its causal path."""
        documents = self.batches[index if index >= 0 else len(self.batches) // 2]
        ids = self.tokenizer.pad({"input_ids": documents}, return_tensors="pt").input_ids.to(DEVICE)
        labels = ids.masked_fill(ids == self.tokenizer.pad_token_id, -100)
        return self.finish(self.model(ids, labels=labels, use_cache=False).loss, sum(map(len, documents)))


class UniLMStep(MaskedStep):
    """transformers has no UniLM. This gives its masked LM a 4-D mask, and computes logits at the targets alone."""

    def __init__(self, workload, text, rounds):
        super().__init__(workload, text, rounds, grouped=True)

    def step(self, index):
        documents = self.batches[index if index >= 0 else len(self.batches) // 2]
        batch = self.collate([{"input_ids": document} for document in documents]).to(DEVICE)
        sizes = batch.attention_mask.sum(1)
        shares = torch.tensor([(0.0, 0.5, 1.0)[row % 3] for row in range(len(sizes))], device=DEVICE)
        sources, places = (shares * sizes)[:, None, None, None], torch.arange(batch.input_ids.shape[1], device=DEVICE)
        seen = (places <= places[:, None]) | (places < sources)
        states, is_target = self.model.bert(batch.input_ids, attention_mask=seen)[0], batch.labels >= 0
        loss = torch.nn.functional.cross_entropy(self.model.cls(states[is_target]), batch.labels[is_target])
        return self.finish(loss, int(sizes.sum()))


class DiffusionStep(MaskedStep):
    """transformers' masked LM, with k of a document's n tokens masked. It computes logits at the masks alone."""

    def __init__(self, workload, text, rounds):
        super().__init__(workload, text, rounds, grouped=True)
        torch.manual_seed(0)

    def step(self, index):
        documents, tokenizer = self.batches[index if index >= 0 else len(self.batches) // 2], self.collate.tokenizer
        batch = tokenizer.pad({"input_ids": documents}, return_tensors="pt").to(DEVICE)
        ids = batch.input_ids
        candidates = ~torch.isin(ids, torch.tensor(tokenizer.all_special_ids, device=DEVICE))
        sizes = candidates.sum(1, keepdim=True)
        counts = 1 + (torch.rand(sizes.shape, device=DEVICE) * sizes).long()
        is_target = (torch.rand(ids.shape, device=DEVICE) + ~candidates).argsort(1).argsort(1) < counts
        mask = None if self.workload.full else batch.attention_mask
        states = self.model.bert(ids.masked_fill(is_target, tokenizer.mask_token_id), attention_mask=mask)[0]
        losses = torch.nn.functional.cross_entropy(self.model.cls(states[is_target]), ids[is_target], reduction="none")
        loss = losses @ (sizes / counts).expand_as(ids)[is_target] / sizes.sum()
        return self.finish(loss, sum(map(len, documents)))
