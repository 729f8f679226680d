"""Tiny random models and made-up data, for --toy. It shows that a benchmark runs, and its figures mean nothing.

The benchmarks run inside a temporary folder. Each model's path there is its name on the Hub, and a folder is preferred
to the Hub, so the benchmarks need no other names for them.
"""

import csv
import json
import os
import random
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from measuring import BERT, BERT_CASED, CLASSIFIER, EMBEDDER, FLAN_T5, MODERNBERT, T5, TINY, write_lines

ENVIRONMENT = {
    "MLX_MLM_TOY_BENCHMARKS": "1",
    "HF_HUB_OFFLINE": "1",
    "MLX_DISABLE_COMPILE": "1",  # On Linux each fused kernel costs a call of g++.
}


def _make_models():
    from tests.support.inference import with_head
    from tests.support.t5 import make_t5
    from tests.support.tiny import make_tiny

    make_tiny("bert", BERT, max_position_embeddings=512)
    for name in (BERT_CASED, TINY):
        shutil.copytree(BERT, name)
    with_head(Path(BERT), Path(CLASSIFIER), "AutoModelForSequenceClassification")
    with_head(Path(BERT), Path(EMBEDDER), "AutoModel")
    make_tiny("modernbert", MODERNBERT, max_position_embeddings=8192, hidden_size=64, intermediate_size=64)
    make_t5(T5)
    make_t5(FLAN_T5, "1.1", num_decoder_layers=2)


def _write_table(path, rows):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def _make_data():
    from tests.support.corpus import SCENES, lines, sentence

    rng, subjects = random.Random(0), [subject for subject, _, _ in SCENES]
    long_lines = [" ".join(sentence(rng) for _ in range(25)) for _ in range(4)]
    write_lines("text.txt", [*lines(200), *long_lines])
    write_lines("terms.txt", [f"{verb} in the {place}" for _, verb, place in SCENES])
    write_lines("pairs.jsonl", [json.dumps({"good": sentence(rng), "bad": sentence(rng)}) for _ in range(8)])
    paragraphs = [{"context": text, "qas": [{"id": text, "question": sentence(rng)}]} for text in lines(40)]
    write_lines("squad.json", [json.dumps({"data": [{"paragraphs": paragraphs}]})])
    for folder in ("chemprot", "ncbi-disease", "stsb", "trecqa"):
        Path(folder).mkdir()
    for split in ("train", "test"):
        texts = [sentence(rng) for _ in range(40)]
        labelled = [{"text": text, "label": "on" if " on " in text else "in"} for text in texts]
        write_lines(f"chemprot/{split}.txt", map(json.dumps, labelled))
        tagged = [[f"{word}\t{'B-Who' if word in subjects else 'O'}" for word in text.split()] for text in texts]
        write_lines(f"ncbi-disease/{split}.tsv", ["\n".join(words) + "\n" for words in tagged])
        _write_table(f"stsb/stsb-en-{split}.csv", [(text, sentence(rng), rng.randrange(51) / 10) for text in texts])
        answers = [(f"Where is the {subjects[n // 4]}?", int(n % 4 == 0), text) for n, text in enumerate(texts)]
        _write_table(f"trecqa/{split}.csv", [("qtext", "label", "atext"), *answers])
    Path("marked").mkdir()
    for split in ("train", "dev", "test"):
        marked = [{"text": f"<< {rng.choice(subjects)} >> [[ {sentence(rng)} ]]", "label": label} for label in "abab"]
        write_lines(f"marked/{split}.txt", map(json.dumps, marked))
    Path("xquad").mkdir(exist_ok=True)
    asked = [[{"qas": [{"question": sentence(rng)} for _ in range(4)]} for _ in range(4)] for _ in subjects[:2]]
    articles = [{"title": title, "paragraphs": own} for title, own in zip(subjects, asked, strict=False)]
    write_lines("xquad/xquad.en.json", [json.dumps({"data": articles})])


@contextmanager
def made_up_files():
    """Enter a temporary folder with the models and data. It needs a checkout, with the test extra installed."""
    import mlx_mlm

    os.environ.update(ENVIRONMENT)
    sys.path.append(str(Path(__file__).resolve().parents[1]))
    before = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            _make_models()
            _make_data()
            mlx_mlm.train("text.txt", model=TINY, output="finished-run", steps=1, max_seq_length=64)
            yield
        finally:
            os.chdir(before)
