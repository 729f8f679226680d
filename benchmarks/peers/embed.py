"""Mean-pooled unit vectors from ONNX Runtime, in batches of texts that are sorted by length."""

import os
import time

import numpy as np
import onnxruntime
import tokenizers
from measuring import model_file


class Embedder:
    def __init__(self, model, file, length):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count())
        self.session = onnxruntime.InferenceSession(model_file(model, file), options, ["CPUExecutionProvider"])
        self.tokenizer = tokenizers.Tokenizer.from_file(model_file(model, "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(length)

    def embed(self, texts, size):
        ids = [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(each) for each in ids])
        vectors = []
        for first in range(0, len(texts), size):
            batch = [ids[index] for index in order[first : first + size]]
            mask = np.arange(len(batch[-1])) < np.array([len(each) for each in batch])[:, None]
            padded = np.zeros(mask.shape, np.int64)
            padded[mask] = np.concatenate(batch)
            feed = {"input_ids": padded, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * padded}
            vectors.append(np.einsum("btw,bt->bw", self.session.run(None, feed)[0], mask.astype(np.float32)))
        sums = np.concatenate(vectors)[np.argsort(order)]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def timed(self, calls, size):
        began = time.perf_counter()
        vectors = [self.embed(texts, size) for texts in calls]
        return time.perf_counter() - began, np.concatenate(vectors)
