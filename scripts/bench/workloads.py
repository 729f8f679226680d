"""What is measured."""

import json
from dataclasses import dataclass
from pathlib import Path

BERT = "google-bert/bert-base-uncased"
MODERNBERT = "answerdotai/ModernBERT-base"
TINY = "google/bert_uncased_L-2_H-128_A-2"
PEER_BATCH = 16


@dataclass(frozen=True)
class Workload:
    """Our step is ``rows`` of ``length`` tokens, and so is the peer's if the rows are ``full``.

    Otherwise the peer pads 16 documents, and ``rows`` is chosen to hold about as many real tokens, so that both sides
    pay for the optimizer equally often. One measurement is ``steps`` steps.
    """

    title: str
    model: str
    corpus: str
    rows: int
    length: int
    full: bool = False
    training: bool = True
    steps: int = 1

    @property
    def mask_rate(self):
        return 0.3 if self.model == MODERNBERT and self.training else 0.15


WORKLOADS = {
    "bert-chemprot": Workload("BERT-base, ChemProt sentences", BERT, "chemprot", 3, 256),
    "modernbert-medquad": Workload("ModernBERT-base, MedQuAD answers up to 512 tokens", MODERNBERT, "medquad", 8, 512),
    "bert-128": Workload("BERT-base, 16 full rows of 128", BERT, "medquad", 16, 128, full=True),
    "modernbert-128": Workload("ModernBERT-base, 16 full rows of 128", MODERNBERT, "medquad", 16, 128, full=True),
    "modernbert-2048": Workload("ModernBERT-base, one row of 2,048", MODERNBERT, "medquad", 1, 2048, full=True),
    "tiny-128": Workload("Tiny BERT, 32 full rows of 128", TINY, "medquad", 32, 128, full=True, steps=3),
    "evaluation": Workload("Evaluation: BERT-base, ChemProt sentences", BERT, "chemprot", 3, 256, training=False),
}
ABLATION = Workload("ModernBERT-base, MedQuAD answers in one row of 1,024", MODERNBERT, "medquad", 1, 1024)


def write_documents(workload, source, target):
    """The text that both sides read, a document to a line. Documents that the peer pads are cut to the row length."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    lines = [line for line in Path(source).read_text(encoding="utf-8").split("\n") if line.strip()]
    if workload.corpus == "chemprot":
        lines = [json.loads(line)["text"] for line in lines]
    lines = lines[:: max(1, len(lines) // 2500)]
    if not workload.full:
        tokenizer = Tokenizer.from_file(hf_hub_download(workload.model, "tokenizer.json"))
        tokenizer.enable_truncation(workload.length - 2)
        encodings = tokenizer.encode_batch(lines, add_special_tokens=False)
        lines = [line[: encoding.offsets[-1][1]] for line, encoding in zip(lines, encodings, strict=True)]
    Path(target).write_text("\n".join(lines) + "\n", encoding="utf-8")
