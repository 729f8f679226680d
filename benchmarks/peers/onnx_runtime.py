"""Inference in ONNX Runtime, from text to result."""

import os
import time

import numpy as np
import onnxruntime
import tokenizers
from measuring import model_file


class Session:
    def __init__(self, model, file, length):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count())
        self.session = onnxruntime.InferenceSession(model_file(model, file), options, ["CPUExecutionProvider"])
        self.inputs = [each.name for each in self.session.get_inputs()]
        self.tokenizer = tokenizers.Tokenizer.from_file(model_file(model, "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(length)

    def run(self, ids, mask):
        feed = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}
        return self.session.run(None, {name: feed[name] for name in self.inputs})[0]

    def timed(self, calls, size):
        began = time.perf_counter()
        results = [self(texts, size) for texts in calls]
        return time.perf_counter() - began, np.concatenate(results)


class Embedder(Session):
    """Mean-pooled unit vectors, in batches of texts that are sorted by length."""

    def __call__(self, texts, size):
        ids = [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(each) for each in ids])
        vectors = []
        for first in range(0, len(texts), size):
            batch = [ids[index] for index in order[first : first + size]]
            mask = np.arange(len(batch[-1])) < np.array([len(each) for each in batch])[:, None]
            padded = np.zeros(mask.shape, np.int64)
            padded[mask] = np.concatenate(batch)
            vectors.append(np.einsum("btw,bt->bw", self.run(padded, mask), mask.astype(np.float32)))
        sums = np.concatenate(vectors)[np.argsort(order)]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


class Predictor(Session):
    """The highest probability for one text: of a class, or of a token at its mask."""

    def __call__(self, texts, _size):
        ids = np.array([self.tokenizer.encode(*texts).ids])
        (logits,) = self.run(ids, np.ones_like(ids))
        if logits.ndim == 2:
            (logits,) = logits[ids[0] == self.tokenizer.token_to_id("[MASK]")]
        return [1 / np.exp(logits - logits.max()).sum()]
