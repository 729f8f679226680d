"""The recipes of the finetune benchmark on PyTorch: batches padded to their longest text, fused AdamW, no Trainer.

It shares no code with mlx-mlm, so its scores are a check of ours too.
"""

import argparse
import csv
import itertools
import json
import math
import time
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from sklearn import metrics

DEVICE = "mps" if torch.backends.mps.is_available() else "cpu"


def fit(model, examples, loss_of, arguments):
    """Train with the defaults of mlx-mlm, and return the seconds that the steps took."""
    parameters = list(model.to(DEVICE).parameters())
    groups = [
        {"params": [each for each in parameters if each.ndim > 1], "weight_decay": 0.01},
        {"params": [each for each in parameters if each.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=arguments.learning_rate, fused=True)
    steps = arguments.epochs * math.ceil(len(examples) / arguments.batch_size)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, math.ceil(0.05 * steps), steps)
    model.train()
    began = time.perf_counter()
    for _ in range(arguments.epochs):
        for indices in torch.randperm(len(examples)).split(arguments.batch_size):
            loss = loss_of([examples[index] for index in indices])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            loss.item()
    model.eval()
    return time.perf_counter() - began


def padded(encodings):
    """Tensors from tokenized texts. Every padded value is 0, as in BERT's vocabulary."""
    pad = torch.nn.utils.rnn.pad_sequence
    return {name: pad([each[name] for each in encodings], batch_first=True).to(DEVICE) for name in encodings[0]}


def tokenized(tokenizer, arguments, *texts):
    found = tokenizer(*texts, truncation=True, max_length=arguments.max_seq_length)
    return [{name: torch.tensor(found[name][index]) for name in found} for index in range(len(texts[0]))]


def sequence_task(arguments, train, test, targets, loss, outputs):
    """The seconds of training, and the logits for ``test``. The data is lists of texts: one, or two for pairs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(arguments.model, num_labels=outputs)

    def loss_of(batch):
        encodings, expected = zip(*batch, strict=True)
        return loss(model(**padded(encodings)).logits, torch.tensor(expected, device=DEVICE))

    seconds = fit(model, list(zip(tokenized(tokenizer, arguments, *train), targets, strict=True)), loss_of, arguments)
    model.save_pretrained(arguments.output)
    held = tokenized(tokenizer, arguments, *test)
    with torch.inference_mode():
        logits = [model(**padded(held[first : first + 32])).logits for first in range(0, len(held), 32)]
    return seconds, torch.cat(logits).cpu()


def classify(arguments):
    train, test = (
        [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
        for path in (arguments.data, arguments.valid_data)
    )
    labels = sorted({row["label"] for row in train})
    texts = [[[row["text"] for row in rows]] for rows in (train, test)]
    targets, expected = ([labels.index(row["label"]) for row in rows] for rows in (train, test))
    seconds, logits = sequence_task(arguments, *texts, targets, torch.nn.functional.cross_entropy, len(labels))
    predicted = logits.argmax(1).tolist()
    macro = metrics.f1_score(expected, predicted, average="macro")
    return {"seconds": seconds, "accuracy": metrics.accuracy_score(expected, predicted), "macro_f1": macro}


def rerank(arguments):
    train, test = (
        list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))
        for path in (arguments.data, arguments.valid_data)
    )
    texts = [[[row[name] for row in rows] for name in ("qtext", "atext")] for rows in (train, test)]
    loss = torch.nn.functional.binary_cross_entropy_with_logits
    seconds, logits = sequence_task(arguments, *texts, [[float(row["label"])] for row in train], loss, 1)
    queries = defaultdict(list)
    for row, score in zip(test, logits[:, 0].tolist(), strict=True):
        queries[row["qtext"]].append((-score, int(row["label"])))
    ranked = [[label for _, label in sorted(each)] for each in queries.values()]
    ranked = [labels for labels in ranked if 0 < sum(labels) < len(labels)]
    precisions = [metrics.average_precision_score(labels, range(len(labels), 0, -1)) for labels in ranked]
    reciprocals = [1 / (labels.index(1) + 1) for labels in ranked]
    return {"seconds": seconds, "mrr": sum(reciprocals) / len(ranked), "map": sum(precisions) / len(ranked)}


def ner(arguments):
    from seqeval.metrics import f1_score

    train, test = (
        [
            list(zip(*(line.split("\t") for line in sentence.splitlines()), strict=True))
            for sentence in path.read_text(encoding="utf-8").strip().split("\n\n")
        ]
        for path in (arguments.data, arguments.valid_data)
    )
    labels = sorted({tag for _, tags in train for tag in tags})
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForTokenClassification.from_pretrained(arguments.model, num_labels=len(labels))

    def examples(sentences):
        """As in run_ner.py, a word's first piece has its tag."""
        words = [list(words) for words, _ in sentences]
        found = tokenizer(words, is_split_into_words=True, truncation=True, max_length=arguments.max_seq_length)
        for index, (_, tags) in enumerate(sentences):
            pairs = itertools.pairwise([None, *found.word_ids(index)])
            targets = [-100 if word in (None, last) else labels.index(tags[word]) for last, word in pairs]
            yield {name: torch.tensor(found[name][index]) for name in found}, torch.tensor(targets)

    def inputs(batch):
        encodings, targets = zip(*batch, strict=True)
        targets = torch.nn.utils.rnn.pad_sequence(targets, batch_first=True, padding_value=-100)
        return padded(encodings) | {"labels": targets.to(DEVICE)}

    seconds = fit(model, list(examples(train)), lambda batch: model(**inputs(batch)).loss, arguments)
    model.save_pretrained(arguments.output)
    held, predicted = list(examples(test)), []
    with torch.inference_mode():
        for batch in (inputs(held[first : first + 32]) for first in range(0, len(held), 32)):
            rows = zip(model(**batch).logits.argmax(2), batch["labels"], strict=True)
            predicted += [[labels[tag] for tag in best[targets >= 0].tolist()] for best, targets in rows]
    return {"seconds": seconds, "f1": f1_score([list(tags) for _, tags in test], predicted)}


def embed(arguments):
    import sentence_transformers
    from scipy.stats import spearmanr
    from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss

    train, test = (
        list(csv.reader(path.read_text(encoding="utf-8").splitlines()))
        for path in (arguments.data, arguments.valid_data)
    )
    model = sentence_transformers.SentenceTransformer(arguments.model, device=DEVICE)
    model.max_seq_length, loss = arguments.max_seq_length, CosineSimilarityLoss(model)
    sides = [tokenized(model.tokenizer, arguments, [row[side] for row in train]) for side in (0, 1)]

    def loss_of(batch):
        first, second, scores = zip(*batch, strict=True)
        return loss([padded(first), padded(second)], torch.tensor(scores, device=DEVICE))

    seconds = fit(model, list(zip(*sides, [float(row[2]) / 5 for row in train], strict=True)), loss_of, arguments)
    model.save(str(arguments.output), create_model_card=False)
    cosines = model.similarity_pairwise(*(model.encode([row[side] for row in test]) for side in (0, 1)))
    return {"seconds": seconds, "spearman": spearmanr(cosines, [float(row[2]) for row in test]).statistic}


TASKS = {"classify": classify, "ner": ner, "embed": embed, "rerank": rerank}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    for flag, kind in {"model": str, "data": Path, "valid-data": Path, "output": Path, "learning-rate": float}.items():
        parser.add_argument(f"--{flag}", type=kind, required=True)
    for flag in ("seed", "epochs", "batch-size", "max-seq-length"):
        parser.add_argument(f"--{flag}", type=int, required=True)
    given = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.set_seed(given.seed)
    print(json.dumps(TASKS[given.task](given)))
