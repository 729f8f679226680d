"""What a training step is measured on, and what both sides of such a measurement have in common."""

import json
import time
from dataclasses import dataclass

from measuring import MODERNBERT, model_file, read_lines, write_lines


@dataclass(frozen=True)
class Workload:
    """Our step is ``rows`` of ``length`` tokens, and so is the peer's if the rows are ``full``.

    Otherwise the peer pads 16 documents, and ``rows`` is chosen to hold about as many real tokens, so that both sides
    pay for the optimizer equally often. One measurement is ``steps`` steps.
    """

    model: str
    rows: int
    length: int
    full: bool = False
    training: bool = True
    steps: int = 1
    corpus: str = "medquad"

    @property
    def mask_rate(self):
        return 0.3 if self.model == MODERNBERT and self.training else 0.15

    @property
    def dropout(self):
        """That of the model's config, which the peer uses. A short run of ours would choose none."""
        return 0.0 if self.model == MODERNBERT else 0.1

    def write_documents(self, source, target):
        """The text that both sides read, a document to a line. Documents that the peer pads are cut to ``length``."""
        from tokenizers import Tokenizer

        lines = read_lines(source)
        if self.corpus == "chemprot":
            lines = [json.loads(line)["text"] for line in lines]
        lines = lines[:: max(1, len(lines) // 2500)]
        if not self.full:
            tokenizer = Tokenizer.from_file(model_file(self.model, "tokenizer.json"))
            tokenizer.enable_truncation(self.length - 2)
            encodings = tokenizer.encode_batch(lines, add_special_tokens=False)
            lines = [line[: encoding.offsets[-1][1]] for line, encoding in zip(lines, encodings, strict=True)]
        return write_lines(target, lines)


class Side:
    """One side of a comparison. It has a ``workload``, ``facts``, ``step(index)`` and ``after_timing()``."""

    def describe(self):
        return self.facts

    def measure(self, index):
        """The time of round ``index``, and the sums of what its steps return. A warm-up has a negative index."""
        began = time.perf_counter()
        steps = [self.step(index) for _ in range(self.workload.steps)]
        seconds = time.perf_counter() - began
        sums = {key: sum(step[key] for step in steps) for key in steps[0]}
        return {"seconds": seconds} | sums | self.after_timing()
