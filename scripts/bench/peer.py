"""transformers on PyTorch at its best: SDPA, fused AdamW, sparse prediction where there is one, no Trainer."""

import random
import resource
import sys
from pathlib import Path

import torch
import transformers

from bench.workloads import MODERNBERT, PEER_BATCH


def resident_peak():
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would start from the size of the parent process.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def padded_batches(documents, grouped, rounds):
    """``rounds`` batches at evenly spaced quantiles of an epoch, since a few random ones would be a lottery."""
    random.Random(0).shuffle(documents)
    if grouped:  # As the Trainer's group_by_length does.
        groups = (documents[first : first + 50 * PEER_BATCH] for first in range(0, len(documents), 50 * PEER_BATCH))
        documents = [document for group in groups for document in sorted(group, key=len)]
    batches = [documents[first : first + PEER_BATCH] for first in range(0, len(documents) - PEER_BATCH, PEER_BATCH)]
    batches.sort(key=lambda batch: sum(map(len, batch)) / (1 if grouped else max(map(len, batch))))
    return [batches[int((index + 0.5) / rounds * len(batches))] for index in range(rounds)]


class Runner:
    def __init__(self, workload, text, rounds, grouped=False):
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.workload, self.most = workload, 0
        self.device = "mps" if torch.backends.mps.is_available() else "cpu"
        tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
        lines = Path(text).read_text(encoding="utf-8").split("\n")[:-1]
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
        self.model = transformers.AutoModelForMaskedLM.from_pretrained(workload.model, dtype=torch.float32, **options)
        self.model.to(self.device).train(workload.training)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-5, weight_decay=0.01, fused=True)
        self.facts = {"torch": torch.__version__, "transformers": transformers.__version__, "device": self.device}

    def step(self, index):
        documents = self.batches[index if index >= 0 else len(self.batches) // 2]
        batch = self.collate([{"input_ids": document} for document in documents]).to(self.device)
        if self.workload.full:
            batch.pop("attention_mask")
        with torch.inference_mode(not self.workload.training):
            loss = self.model(**batch).loss
        if self.workload.training:
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
        if self.device == "mps":
            torch.mps.synchronize()
            self.most = max(self.most, torch.mps.driver_allocated_memory())
        return {"tokens": sum(map(len, documents)), "slots": batch["input_ids"].numel(), "loss": loss.item()}

    def after_timing(self):
        return {"memory": max(resident_peak(), self.most)}
