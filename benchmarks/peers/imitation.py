"""TinyBERT's and MiniLM's steps with two BERTs of transformers, on documents that are grouped by length."""

import torch
import transformers
from measuring import read_lines

from peers.steps import DEVICE, Step, padded_batches


def _scores(queries, keys, heads):
    q, k = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (queries, keys))
    return (q * q.shape[3] ** -0.5) @ k.mT


def _states(model, layers, batch):
    """The embeddings, and the output of each of the first ``layers``."""
    states, mask = [model.embeddings(batch.input_ids)], batch.attention_mask[:, None, None].bool()
    for layer in model.encoder.layer[:layers]:
        states.append(layer(states[-1], None if mask.all() else mask))
    return states


class _Imitation(Step):
    def __init__(self, workload, text, rounds, teacher):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
        documents = self.tokenizer(read_lines(text), truncation=True, max_length=workload.length).input_ids
        self.batches = padded_batches(documents, True, rounds)
        self.student, self.teacher = (
            transformers.BertModel.from_pretrained(name, add_pooling_layer=False) for name in (workload.model, teacher)
        )
        self.teacher.to(DEVICE).requires_grad_(False)
        self.projection = torch.nn.Linear(self.student.config.hidden_size, self.teacher.config.hidden_size)
        super().__init__(workload, torch.nn.ModuleList([self.student, self.projection]))

    def step(self, index):
        documents = self.batches[index if index >= 0 else len(self.batches) // 2]
        batch = self.tokenizer.pad({"input_ids": documents}, return_tensors="pt").to(DEVICE)
        return self.finish(self.loss(batch, batch.attention_mask.bool()), sum(map(len, documents)))


class TinyBertStep(_Imitation):
    """Attention stays in SDPA. Hooks keep the queries and keys of the layers that are compared."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.stride = len(self.teacher.encoder.layer) // len(self.student.encoder.layer)
        self.kept = []
        for layer in (*self.student.encoder.layer, *self.teacher.encoder.layer[self.stride - 1 :: self.stride]):
            for module in (layer.attention.self.query, layer.attention.self.key):
                module.register_forward_hook(lambda _module, _inputs, output: self.kept.append(output))

    def _values(self, model, batch):
        self.kept = []
        states, heads = _states(model, None, batch), model.config.num_attention_heads
        return states, [_scores(q, k, heads) for q, k in zip(self.kept[::2], self.kept[1::2], strict=True)]

    def loss(self, batch, real):
        (their_states, their_scores), (states, scores) = (self._values(m, batch) for m in (self.teacher, self.student))
        pairs = real[:, None, :, None] & real[:, None, None, :]
        loss = 0
        for ours, theirs in zip(states, their_states[:: self.stride], strict=True):
            loss += torch.nn.functional.mse_loss(self.projection(ours[real]), theirs[real])
        for ours, theirs in zip(scores, their_scores, strict=True):
            loss += ((ours - theirs) * pairs).square().sum() / (pairs.sum() * ours.shape[1])
        return loss


class MiniLMStep(_Imitation):
    """Of each model's last layer, only the queries, keys and values are computed."""

    def __init__(self, *arguments, relation_heads):
        super().__init__(*arguments)
        self.heads = relation_heads

    def _relations(self, model, batch, real):
        x, last = _states(model, -1, batch)[-1], model.encoder.layer[-1].attention.self
        hidden = -1e9 * ~real[:, None, None, :]
        for module in (last.query, last.key, last.value):
            projected = module(x)
            yield (_scores(projected, projected, self.heads) + hidden).log_softmax(3)

    def loss(self, batch, real):
        loss = 0
        for theirs, ours in zip(*(self._relations(m, batch, real) for m in (self.teacher, self.student)), strict=True):
            divergences = torch.nn.functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(3)
            loss += divergences.mean(1)[real].mean()
        return loss
