"""transformers' own generate, with its cache, and SDPA where the family has it."""

import time

import torch
import transformers

from .steps import DEVICE


class Writer:
    def __init__(self, model):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(model, dtype=torch.float32).to(DEVICE)

    def timed(self, prompts, tokens, beams):
        began = time.perf_counter()
        with torch.inference_mode():
            inputs = self.tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
            ids = self.model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, num_beams=beams)
        texts = [text.strip() for text in self.tokenizer.batch_decode(ids, skip_special_tokens=True)]
        return time.perf_counter() - began, texts
