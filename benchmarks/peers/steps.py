"""A training step of transformers on PyTorch at its best: SDPA, fused AdamW, sparse prediction, and no Trainer."""

import random

import numpy as np
import torch
import transformers
from measuring import MODERNBERT, read_lines, resident_peak
from workloads import Side

BATCH = 16  # documents, where they are padded
DEVICE = "mps" if torch.backends.mps.is_available() else "cpu"

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def padded_batches(documents, grouped, rounds):
    """``rounds`` batches at evenly spaced quantiles of an epoch. A few random ones would not be typical."""
    random.Random(0).shuffle(documents)
    if grouped:  # As the Trainer's group_by_length does.
        groups = (documents[first : first + 50 * BATCH] for first in range(0, len(documents), 50 * BATCH))
        documents = [document for group in groups for document in sorted(group, key=len)]
    batches = [documents[first : first + BATCH] for first in range(0, len(documents) - BATCH, BATCH)]
    batches.sort(key=lambda batch: sum(map(len, batch)) / (1 if grouped else max(map(len, batch))))
    return [batches[int((index + 0.5) / rounds * len(batches))] for index in range(rounds)]


class Step(Side):
    def __init__(self, workload, model):
        self.workload = workload
        self.model = model.to(DEVICE).train(workload.training)
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0.01, fused=True)
        self.device_peak = 0
        self.facts = {"torch": str(torch.__version__), "transformers": transformers.__version__, "device": DEVICE}
        self.facts["trained"] = sum(parameter.numel() for parameter in model.parameters())

    def finish(self, loss, tokens):
        if self.workload.training:
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
        if DEVICE == "mps":
            torch.mps.synchronize()
            self.device_peak = max(self.device_peak, torch.mps.driver_allocated_memory())
        return {"tokens": tokens, "loss": loss.item()}

    def after_timing(self):
        return {"memory": max(resident_peak(), self.device_peak)}


class MaskedStep(Step):
    def __init__(self, workload, text, rounds, grouped=False, autocast=False):
        self.autocast = autocast
        tokenizer, lines = transformers.AutoTokenizer.from_pretrained(workload.model), read_lines(text)
        if workload.full:
            ids = [token for line in tokenizer(lines[:300], add_special_tokens=False).input_ids for token in line]
            room = workload.length - 2
            rows = [ids[row * room : (row + 1) * room] for row in range(workload.rows)]
            self.batches = [[[tokenizer.cls_token_id, *row, tokenizer.sep_token_id] for row in rows]] * rounds
        else:
            documents = tokenizer(lines, truncation=True, max_length=workload.length).input_ids
            self.batches = padded_batches(documents, grouped, rounds)
        self.collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=workload.mask_rate)
        options = {"sparse_prediction": True} if workload.model == MODERNBERT else {}
        # SDPA is the default wherever a family has it.
        model = transformers.AutoModelForMaskedLM.from_pretrained(workload.model, dtype=torch.float32, **options)
        super().__init__(workload, model)

    def step(self, index):
        documents = self.batches[index if index >= 0 else len(self.batches) // 2]
        batch = self.collate([{"input_ids": document} for document in documents]).to(DEVICE)
        if self.workload.full:
            batch.pop("attention_mask")
        with torch.inference_mode(not self.workload.training), torch.autocast(DEVICE, torch.bfloat16, self.autocast):
            loss = self.model(**batch).loss
        return self.finish(loss, sum(map(len, documents))) | {"slots": batch["input_ids"].numel()}


class SpanCorruptionStep(Step):
    """T5, with no masks, on batches that our side has corrupted already."""

    def __init__(self, workload, batches):
        self.batches = dict(np.load(batches))
        model = transformers.T5ForConditionalGeneration.from_pretrained(workload.model, dtype=torch.float32)
        super().__init__(workload, model)
        self.facts["attention"] = model.config._attn_implementation

    def step(self, index):
        source, target = (torch.tensor(side[index + 1]).long().to(DEVICE) for side in self.batches.values())
        loss = self.model(input_ids=source, labels=target, use_cache=False).loss
        return self.finish(loss, self.workload.rows * self.workload.length)


class ElectraStep(Step):
    """A new ELECTRA, whose generator computes logits at the targets alone."""

    def __init__(self, workload, text, shape, generator_size):
        self.tokenizer = tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
        ids = [token for line in tokenizer(read_lines(text)[:300]).input_ids for token in line]
        self.ids = torch.tensor(ids[: workload.rows * workload.length], device=DEVICE).view(workload.rows, -1)
        common = shape | {"vocab_size": len(tokenizer), "attn_implementation": "sdpa"}
        whole = transformers.ElectraConfig(**common)
        sizes = ("hidden_size", "num_attention_heads", "intermediate_size")
        narrow = {name: round(generator_size * getattr(whole, name)) for name in sizes}
        self.discriminator = transformers.ElectraForPreTraining(whole)
        self.generator = transformers.ElectraForMaskedLM(transformers.ElectraConfig(**common | narrow))
        for name in ("word_embeddings", "position_embeddings", "token_type_embeddings"):
            setattr(self.discriminator.electra.embeddings, name, getattr(self.generator.electra.embeddings, name))
        super().__init__(workload, torch.nn.ModuleList([self.discriminator, self.generator]))

    def step(self, _index):
        ids, generator = self.ids, self.generator
        chosen, hidden = (torch.rand(ids.shape, device=DEVICE) < rate for rate in (0.15, 0.85))
        states = generator.electra(ids.masked_fill(chosen & hidden, self.tokenizer.mask_token_id))[0]
        logits = generator.generator_lm_head(generator.generator_predictions(states[chosen]))
        with torch.no_grad():  # One random number a row, where torch.multinomial draws one for every logit.
            sums = logits.softmax(1).cumsum_(1)
            samples = torch.searchsorted(sums, torch.rand_like(sums[:, :1]) * sums[:, -1:])
            del sums
        filled = ids.masked_scatter(chosen, samples)
        loss = torch.nn.functional.cross_entropy(logits, ids[chosen])
        del logits
        return self.finish(loss + 50 * self.discriminator(filled, labels=filled != ids).loss, ids.numel())
