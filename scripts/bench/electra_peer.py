"""The same step from transformers' models, at its best: SDPA, fused AdamW, and logits at the targets alone."""

from pathlib import Path

import torch
import transformers

from bench.peer import resident_peak


class Runner:
    def __init__(self, workload, text, share):
        transformers.logging.set_verbosity_error()
        self.device, self.most = "mps" if torch.backends.mps.is_available() else "cpu", 0
        self.tokenizer = tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
        lines = Path(text).read_text(encoding="utf-8").split("\n")[:300]
        ids = [token for line in tokenizer(lines).input_ids for token in line]
        self.ids = torch.tensor(ids[: workload.rows * workload.length], device=self.device).view(workload.rows, -1)
        common = {"vocab_size": len(tokenizer), "attn_implementation": "sdpa"}
        whole = transformers.ElectraConfig(**common)
        sizes = ("hidden_size", "num_attention_heads", "intermediate_size")
        narrow = transformers.ElectraConfig(**common, **{name: round(share * getattr(whole, name)) for name in sizes})
        self.judge, self.generator = transformers.ElectraForPreTraining(whole), transformers.ElectraForMaskedLM(narrow)
        for name in ("word_embeddings", "position_embeddings", "token_type_embeddings"):
            setattr(self.judge.electra.embeddings, name, getattr(self.generator.electra.embeddings, name))
        self.both = torch.nn.ModuleList([self.judge, self.generator]).to(self.device).train()
        self.optimizer = torch.optim.AdamW(self.both.parameters(), lr=5e-5, weight_decay=0.01, fused=True)
        self.facts = {"torch": torch.__version__, "transformers": transformers.__version__, "device": self.device}
        self.facts["trained"] = sum(parameter.numel() for parameter in self.both.parameters())

    def step(self, _index):
        ids, generator = self.ids, self.generator
        chosen, hidden = (torch.rand(ids.shape, device=self.device) < rate for rate in (0.15, 0.85))
        states = generator.electra(ids.masked_fill(chosen & hidden, self.tokenizer.mask_token_id))[0]
        logits = generator.generator_lm_head(generator.generator_predictions(states[chosen]))
        with torch.no_grad():  # One random number a row, where torch.multinomial draws one for every logit.
            sums = logits.softmax(1).cumsum_(1)
            samples = torch.searchsorted(sums, torch.rand_like(sums[:, :1]) * sums[:, -1:])
            del sums
        filled = ids.masked_scatter(chosen, samples)
        loss = torch.nn.functional.cross_entropy(logits, ids[chosen])
        del logits
        loss = loss + 50 * self.judge(filled, labels=filled != ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.both.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.device == "mps":
            torch.mps.synchronize()
            self.most = max(self.most, torch.mps.driver_allocated_memory())
        return {"tokens": ids.numel(), "loss": loss.item()}

    def after_timing(self):
        return {"memory": max(resident_peak(), self.most)}
