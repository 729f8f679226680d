"""Compact encoders: the speed of MobileBERT, TinyBERT and MiniLM, and what each way to distil gives a student."""

import dataclasses
import json
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import click
from learning import clock_option
from measuring import BERT, COUNT, FILE, TINY, at_toy_size, benchmark, rounds_option, text_argument, worker
from small_models import FOLDER, QUIET, over_seeds
from steps import OUR_STEP, PEER_STEP, TOY_SHAPE, comparison, documents, random_model, take_turns
from workloads import Workload

import mlx_mlm
from mlx_mlm.pretrained.loading import config_of

TOY_MOBILEBERT = TOY_SHAPE | {"embedding_size": 8, "intra_bottleneck_size": 16}
STUDENT = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}


@benchmark
@text_argument
@click.option("--rows", type=COUNT, default=8, help="Of 128 tokens, in a step.")
@rounds_option(5)
def mobilebert(text, rows, rounds):
    """A masked-LM step against transformers, on random weights in MobileBERT's published shape.

    Rows are full, so packing gains nothing. Both sides have the same dropout everywhere.
    """
    workload, shape = Workload(BERT, rows, 128, full=True), TOY_MOBILEBERT if at_toy_size() else {}
    with random_model("MobileBertForMaskedLM", hidden_dropout_prob=workload.dropout, **shape) as model:
        workload = dataclasses.replace(workload, model=model)
        with (
            documents(workload, text) as file,
            worker(OUR_STEP, workload, file) as ours,
            worker(PEER_STEP, workload, file, rounds) as peer,
        ):
            results = take_turns([ours, peer], rounds)
            yield {"case": f"{rows} full rows of 128", **comparison(*results), "peer": peer.describe()}


@benchmark
@click.argument("chemprot", type=FILE)
@click.option("--only", type=click.Choice(["tinybert", "minilm"]), multiple=True, default=["tinybert", "minilm"])
@rounds_option(3)
def distil_steps(chemprot, only, rounds):
    """A TinyBERT step and a MiniLM step against transformers. CHEMPROT is its train.txt.

    BERT-base teaches a new student with 6 layers of width 384.
    """
    with random_model("BertModel", **TOY_SHAPE if at_toy_size() else STUDENT) as model:
        workload = Workload(model, 3, 256, corpus="chemprot")
        common = {"model": model, "teacher": BERT, "dropout": workload.dropout}
        for name in only:
            heads = {"relation_heads": 4 if at_toy_size() else 48} if name == "minilm" else {}
            peer_step = f"peers.imitation.{'MiniLMStep' if name == 'minilm' else 'TinyBertStep'}"
            with (
                documents(workload, chemprot) as text,
                worker("our_step.Step", workload, text, objective=name, **common, **heads) as ours,
                worker(peer_step, workload, text, rounds, BERT, **heads) as peer,
            ):
                results = take_turns([ours, peer], rounds)
            yield {"case": name, **comparison(*results), "last_losses": [side[-1]["loss"] for side in results]}


# The options of `train`. The others are compared with the first.
METHODS = {
    "predictions": {},
    "predictions-and-states": {"hidden_weight": 1.0},
    "tinybert": {"objective": "tinybert"},
    "minilm": {"objective": "minilm"},
    "no-teacher": {"teacher": None},
    "untrained": {"teacher": None, "time": None, "steps": 1, "learning_rate": 0},
}


@benchmark
@text_argument
@click.argument("data", type=FOLDER)
@click.option("--teacher", default=TINY, help="A BERT with its masked-LM head.")
@click.option("--width", type=COUNT, default=64, help="The student's. It has as many heads as the teacher.")
@click.option("--layers", type=COUNT, default=2, help="The student's.")
@click.option("--time", "budget", default="30s", help="The time of each distillation.")
@click.option("--learning-rate", default=3e-3, help="Of every distillation.")
@click.option("--tuning-steps", type=COUNT, default=300)
@click.option("--seeds", type=COUNT, default=3, help="Each is that of a distillation and of its fine-tuning.")
@click.option("--methods", type=click.Choice(METHODS), multiple=True, default=list(METHODS))
@clock_option
def distil_encoder(text, data, teacher, width, layers, budget, learning_rate, tuning_steps, seeds, methods, clock):
    """A new student learns from TEXT for equal time by each method, and is then fine-tuned as a tagger.

    TEXT has a document on each line. DATA holds train.tsv and test.tsv.
    """
    shape = {"model_type": "bert", "hidden_size": width, "num_hidden_layers": layers, "intermediate_size": 4 * width}
    shape |= {"num_attention_heads": config_of(teacher)[0].num_attention_heads, "initializer_range": 0.05}
    tuning = {"valid_fraction": 0, "steps": tuning_steps, "batch_size": 16, "learning_rate": 2e-3, **QUIET}
    scores = {}
    with tempfile.TemporaryDirectory() as folder:
        config, student, tuned = (Path(folder, name) for name in ("config.json", "student", "tuned"))
        config.write_text(json.dumps(shape))
        common = {"from_scratch": config, "teacher": teacher, "tokenizer": teacher, "output": student, "time": budget}
        common |= {"batch_size": 8, "max_seq_length": 128, "learning_rate": learning_rate, "dropout": 0.0}
        common |= {"split_by": "line", "valid_fraction": 0, "deduplicate": False, **QUIET}
        mlx_mlm.train(text, **common | METHODS["untrained"])  # It tokenizes the text, so that no timed run has to.
        for method in methods:
            runs, scores[method] = [], []
            for seed in range(seeds):
                with patch("mlx_mlm.training.timeline.clock", getattr(time, clock)):
                    runs.append(mlx_mlm.train(text, seed=seed, **common | METHODS[method]))
                mlx_mlm.finetune("ner", data / "train.tsv", model=student, output=tuned, seed=seed, **tuning)
                scores[method].append(mlx_mlm.evaluate_task(data / "test.tsv", model=tuned)["f1"])
            result = {"case": method, "tokens": [run.tokens for run in runs], "seconds": [run.seconds for run in runs]}
            result["f1"] = over_seeds(scores[method])
            if method != methods[0]:
                gains = [own - first for own, first in zip(scores[method], scores[methods[0]], strict=True)]
                result[f"gain_over_{methods[0]}"] = over_seeds(gains)
            yield result
