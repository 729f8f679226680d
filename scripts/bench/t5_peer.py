"""T5's step in transformers on PyTorch: fused AdamW, no Trainer, no masks, and batches that are corrupted already."""

import numpy as np
import torch
import transformers

from bench import peer


class Runner(peer.Runner):
    def __init__(self, workload, _text, batches):
        transformers.logging.disable_progress_bar()
        self.workload, self.most, self.batches = workload, 0, dict(np.load(batches))
        self.device = "mps" if torch.backends.mps.is_available() else "cpu"
        self.model = transformers.T5ForConditionalGeneration.from_pretrained(workload.model, dtype=torch.float32)
        self.model.to(self.device).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-5, weight_decay=0.01, fused=True)
        self.facts = {"torch": torch.__version__, "transformers": transformers.__version__, "device": self.device}
        self.facts["attention"] = self.model.config._attn_implementation

    def step(self, index):
        source, target = (torch.tensor(side[index + 1]).long().to(self.device) for side in self.batches.values())
        loss = self.model(input_ids=source, labels=target, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.device == "mps":
            torch.mps.synchronize()
            self.most = max(self.most, torch.mps.driver_allocated_memory())
        return {"tokens": self.workload.rows * self.workload.length, "loss": loss.item()}
