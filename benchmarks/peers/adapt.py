"""Masked LM in transformers as run_mlm.py does it, on documents joined into full rows, but with no Trainer."""

import math
import random
import time

import torch
import transformers
from measuring import read_lines

from peers.steps import DEVICE


class Adapting:
    def __init__(self, model, text, clock):
        self.model = model
        self.clock = getattr(time, clock)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.length = min(512, self.tokenizer.model_max_length)
        ids = [token for document in self.tokenizer(read_lines(text)).input_ids for token in document]
        self.rows = [ids[first : first + self.length] for first in range(0, len(ids) - self.length + 1, self.length)]

    def train(self, tokens, seed, settings, output):
        """Train a new copy of the model, and save it. Returns the seconds of the steps."""
        torch.manual_seed(seed)
        config = transformers.AutoConfig.from_pretrained(self.model)
        if settings["dropout"] is not None:
            rates = [name for name, value in vars(config).items() if "dropout" in name and value is not None]
            config.update(dict.fromkeys(rates, settings["dropout"]))
        model = transformers.AutoModelForMaskedLM.from_pretrained(self.model, config=config, dtype=torch.float32)
        model.to(DEVICE).train()
        collate = transformers.DataCollatorForLanguageModeling(self.tokenizer, mlm_probability=settings["mask_rate"])
        size = min(settings["batch_size"], len(self.rows))
        steps = math.ceil(tokens / (size * self.length))
        optimizer = torch.optim.AdamW(model.parameters(), lr=settings["learning_rate"], weight_decay=0, fused=True)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, int(settings["warmup"] * steps), steps)
        order = random.Random(seed).sample(self.rows, len(self.rows)) * math.ceil(steps * size / len(self.rows))
        began = self.clock()
        for step in range(steps):
            batch = collate([{"input_ids": row} for row in order[step * size : (step + 1) * size]]).to(DEVICE)
            batch.pop("attention_mask", None)
            model(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if DEVICE == "mps":
            torch.mps.synchronize()
        seconds = self.clock() - began
        model.save_pretrained(output)
        self.tokenizer.save_pretrained(output)
        return seconds
