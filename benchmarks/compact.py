"""Compact encoders: the speed of MobileBERT, and what each way to distil gives a narrow student."""

import json
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import click
from measuring import BERT, COUNT, TINY, at_toy_size, benchmark, model_file, rounds_option, text_argument, worker
from small_models import FOLDER, QUIET
from steps import OUR_STEP, PEER_STEP, comparison, documents, take_turns
from workloads import Workload

import mlx_mlm

TOY_MOBILEBERT = {"hidden_size": 32, "embedding_size": 8, "intra_bottleneck_size": 16, "intermediate_size": 32}
TOY_MOBILEBERT |= {"num_hidden_layers": 2}


@benchmark
@text_argument
@click.option("--rows", type=COUNT, default=8, help="Of 128 tokens, in a step.")
@rounds_option(5)
def mobilebert(text, rows, rounds):
    """A masked-LM step against transformers, on random weights in MobileBERT's published shape.

    Rows are full, so packing gains nothing. Both sides have the same dropout everywhere.
    """
    import transformers

    with tempfile.TemporaryDirectory() as model:
        workload, tokenizer = Workload(model, rows, 128, full=True), transformers.AutoTokenizer.from_pretrained(BERT)
        shape = {"vocab_size": len(tokenizer), "hidden_dropout_prob": workload.dropout}
        shape |= TOY_MOBILEBERT if at_toy_size() else {}
        transformers.MobileBertForMaskedLM(transformers.MobileBertConfig(**shape)).save_pretrained(model)
        tokenizer.save_pretrained(model)
        with (
            documents(workload, text) as file,
            worker(OUR_STEP, workload, file) as ours,
            worker(PEER_STEP, workload, file, rounds) as peer,
        ):
            results = take_turns([ours, peer], rounds)
            yield {"case": f"{rows} full rows of 128", **comparison(*results), "peer": peer.describe()}


# The options of `train`. The others are compared with the first.
METHODS = {
    "predictions": {},
    "predictions-and-states": {"hidden_weight": 1.0},
    "tinybert": {"objective": "tinybert"},
    "minilm": {"objective": "minilm"},
    "no-teacher": {"teacher": None},
    "untrained": {"teacher": None, "steps": 1, "learning_rate": 1e-12},
}
TRIAL_STEPS, WARM_STEPS = 12, 4


def _timed(text, **options):
    """A run, and the processor time at the end of each step. On a GPU it is the time that has passed."""
    from mlx_mlm.ops import device

    clock, times = time.perf_counter if device.on_gpu() else time.process_time, {}
    run = mlx_mlm.train(text, callback=lambda entry: times.setdefault(entry["step"], clock()), **options, **QUIET)
    return run, times


def _summary(values):
    return asdict(mlx_mlm.Spread.of(values)) if len(values) > 1 else {"values": values}


@benchmark
@text_argument
@click.argument("data", type=FOLDER)
@click.option("--teacher", default=TINY, help="A BERT with its masked-LM head.")
@click.option("--width", type=COUNT, default=64, help="The student's. It has as many heads as the teacher.")
@click.option("--layers", type=COUNT, default=2, help="The student's.")
@click.option("--seconds", default=20.0, help="Of processor time, for the steps of each distillation.")
@click.option("--learning-rate", default=3e-3, help="Of every distillation.")
@click.option("--tuning-steps", type=COUNT, default=600)
@click.option("--seeds", type=COUNT, default=3, help="Each is that of a distillation and of its fine-tuning.")
@click.option("--methods", type=click.Choice(METHODS), multiple=True, default=list(METHODS))
def distil_encoder(text, data, teacher, width, layers, seconds, learning_rate, tuning_steps, seeds, methods):
    """A new student learns from TEXT for equal time by each method, and is then fine-tuned as a tagger.

    DATA holds train.tsv and test.tsv. A short trial finds how many steps fit the time.
    """
    heads = json.loads(Path(model_file(teacher, "config.json")).read_text("utf-8"))["num_attention_heads"]
    shape = {"model_type": "bert", "hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    shape |= {"intermediate_size": 4 * width, "initializer_range": 0.05}
    tuning = {"valid_data": data / "test.tsv", "steps": tuning_steps, "batch_size": 16, "learning_rate": 2e-3}
    scores = {}
    with tempfile.TemporaryDirectory() as folder:
        config, student, tuned = (Path(folder, name) for name in ("config.json", "student", "tuned"))
        config.write_text(json.dumps(shape))
        common = {"from_scratch": config, "teacher": teacher, "tokenizer": teacher, "output": student}
        common |= {"batch_size": 8, "max_seq_length": 128, "learning_rate": learning_rate, "dropout": 0.0}
        common |= {"split_by": "line", "valid_fraction": 0}
        for method in methods:
            options = common | METHODS[method]
            if "steps" not in options:
                times = _timed(text, steps=TRIAL_STEPS, **options)[1]
                step_seconds = (times[TRIAL_STEPS] - times[WARM_STEPS]) / (TRIAL_STEPS - WARM_STEPS)
                options["steps"] = max(1, round(seconds / step_seconds))
            scores[method], spent = [], []
            for seed in range(seeds):
                run, times = _timed(text, seed=seed, **options)
                spent.append(times[max(times)] - times[1])
                tagger = mlx_mlm.finetune(
                    "ner", data / "train.tsv", model=student, output=tuned, seed=seed, **tuning, **QUIET
                )
                scores[method].append(tagger.after["f1"])
            result = {"case": method, "tokens": run.tokens, "seconds": spent, "f1": _summary(scores[method])}
            if method != methods[0]:
                gains = [own - first for own, first in zip(scores[method], scores[methods[0]], strict=True)]
                result[f"gain_over_{methods[0]}"] = _summary(gains)
            yield result
