"""Write a release's folder of fixtures, once, with that release's own code first on the path:

    PYTHONPATH=RELEASE_CHECKOUT:. python -P tests/released/write_release.py tests/released/NAME

The weights are large enough, and the rows long enough, for a change to dropout's draws or to a window to move a loss.
"""

import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

import mlx_mlm  # noqa: F401 (before MLX)
from tests.released.interface import interface
from tests.support.corpus import SCENES, lines
from tests.support.runs import Job, column

SIZES = {"vocab_size": 300, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 2, "max_position_embeddings": 96, "initializer_range": 0.4, "pad_token_id": 0}
SHAPES = {
    "modernbert": SIZES | {"num_hidden_layers": 3, "max_position_embeddings": 512, "local_attention": 16},
    "bert": SIZES,
    "electra": SIZES | {"embedding_size": 16},
}
OPTIONS = {"steps": 5, "save_every": 2, "dropout": 0.2, "dtype": "float32", "max_seq_length": 96}


def write_data(root):
    texts, rng = lines(60, seed=1), random.Random(0)
    subjects = [next(word for word in text.split() if word in [scene[0] for scene in SCENES]) for text in texts]
    places = {place for _, _, place in SCENES}
    words = [text.replace(".", " .").split() for text in texts]
    asked = [rng.choice([subject, rng.choice(subjects)]) for subject in subjects]
    records = {
        "classify": [{"text": text, "label": "short" if len(text) < 80 else "long"} for text in texts],
        "ner": [{"tokens": each, "tags": ["B-LOC" if word in places else "O" for word in each]} for each in words],
        "embed": [{"anchor": " ".join(text.split()[:6]), "positive": text} for text in texts],
        "rerank": [
            {"query": f"Where is the {subject}?", "passage": text, "label": int(subject in text)}
            for subject, text in zip(asked, texts, strict=True)
        ],
    }
    for task, own in records.items():
        (root / f"{task}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in own))
    long = [" ".join(texts[first : first + 6]) for first in range(0, 60, 6)]
    (root / "corpus.txt").write_text("\n".join([*texts, *long]) + "\n")
    for family, shape in SHAPES.items():
        (root / f"{family}.json").write_text(json.dumps({"model_type": family, **shape}) + "\n")


def jobs(root):
    """The models that fine-tuning starts from are trained on the way."""

    def from_scratch(family, **options):
        return Job(None, root / "corpus.txt", root, **OPTIONS | {"from_scratch": root / f"{family}.json"} | options)

    yield "modernbert", from_scratch("modernbert", max_seq_length=512, batch_size=2)
    yield "electra", from_scratch("electra", objective="electra")
    bases = {family: from_scratch(family)(f"base-{family}").output for family in ("bert", "modernbert")}
    for task, family in {"classify": "bert", "ner": "modernbert", "embed": "modernbert", "rerank": "bert"}.items():
        yield task, Job(bases[family], root / f"{task}.jsonl", root, task, **OPTIONS, batch_size=16)


def main(target):
    target.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        root, losses = Path(scratch).resolve(), {}
        write_data(root)
        for name, job in jobs(root):
            losses[name] = column(job(f"whole-{name}").output, "loss")
            folder = job.halted(3, name)
            shutil.copytree(folder / "checkpoints", target / name / "checkpoints")
            shutil.copy(folder / "metrics.jsonl", target / name)
            (target / name / "run.json").write_text((folder / "run.json").read_text().replace(str(root), "ROOT"))
        for file in root.glob("*.*"):
            shutil.copy(file, target)
    (target / "losses.json").write_text(json.dumps(losses, indent=1) + "\n")
    (target / "interface.json").write_text(json.dumps(interface(), separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
