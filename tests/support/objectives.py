"""What every objective must show. Each check takes a :class:`Job`, and trains into folders of its own names."""

import collections
import json
import math
import re
import socket
from contextlib import ExitStack
from pydoc_data.topics import topics

import numpy as np
import pytest
import tokenizers

from tests.support.checkpoints import IDS
from tests.support.runs import Job, assert_same_weights, metrics

ROUNDING = 2e-5
_TIMED = ("seconds", "peak_memory")
# A gradient that is zero but for rounding, as a key bias's is, must not be scaled up to a whole step.
_STEADY = {"steps": 2, "batch_size": 4, "adam_epsilon": 1e-3}


def prose():
    """The distinct paragraphs of Python's language reference that are sentences and not code, in lower case."""
    paragraphs = (" ".join(part.split()) for _, topic in sorted(topics.items()) for part in topic.split("\n\n"))
    return list(dict.fromkeys(p.lower() for p in paragraphs if len(p) > 80 and re.fullmatch(r"[A-Z][^>|=]*\.", p)))


def prose_job(root, architecture="modernbert", config=None, **options):
    """A job that trains a narrow model from scratch on real text, in a few seconds. ``config`` adds to config.json.

    ModernBERT passes the unigram entropy within 150 steps. With absolute positions, that takes over 300.
    """
    paragraphs = prose()
    held = paragraphs[::8]
    (root / "train.txt").write_text("\n".join(p for p in paragraphs if p not in held), encoding="utf-8")
    (root / "valid.txt").write_text("\n".join(held), encoding="utf-8")
    shape = {"model_type": architecture, "vocab_size": 600, "hidden_size": 32, "intermediate_size": 64}
    shape |= {"num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.1, "pad_token_id": 0}
    shape |= {"local_attention": 8} if architecture == "modernbert" else {}
    (root / "shape.json").write_text(json.dumps(shape | (config or {})))
    usual = {"from_scratch": root / "shape.json", "valid_data": root / "valid.txt", "split_by": "line", "dropout": 0.0}
    usual |= {"steps": 300, "batch_size": 16, "report_examples": 0}
    usual |= {"learning_rate": 1e-2 if architecture == "modernbert" else 5e-3}  # Post-norm layers need a lower one.
    return Job(None, root / "train.txt", root, **usual | options)


def unigram_entropy(job, result):
    """The lowest loss that a prediction which ignores the context can have on the held-out text."""
    tokenizer = tokenizers.Tokenizer.from_file(str(result.output / "tokenizer.json"))
    lines = job.options["valid_data"].read_text(encoding="utf-8").split("\n")
    counts = collections.Counter(i for e in tokenizer.encode_batch(lines, add_special_tokens=False) for i in e.ids)
    return -sum(count * math.log(count / counts.total()) for count in counts.values()) / counts.total()


def majority_share(labels):
    """The highest accuracy that a constant answer can have."""
    return np.unique(labels, return_counts=True)[1].max() / len(labels)


def assert_beats(result, metric, trivial):
    """The held-out ``metric`` ends better than it began, and better than the ``trivial`` predictor's."""
    sign = -1 if metric.endswith(("loss", "error")) else 1
    before, after = result.before[metric], result.after[metric]
    assert sign * after > max(sign * before, sign * trivial), f"{metric}: {before} to {after}, against {trivial}"


def logged(folder):
    """metrics.jsonl, without what depends on the machine."""
    return [{key: value for key, value in entry.items() if key not in _TIMED} for entry in metrics(folder)]


def assert_same_run(first, second, tolerance=0):
    """The same weights and the same metrics."""
    from mlx_mlm.ops import device

    assert_same_weights(first, second, tolerance)
    close = max(10 * tolerance, 1e-2 * device.on_gpu())
    assert logged(first) == [pytest.approx(entry, rel=close, abs=close) for entry in logged(second)]


def assert_resumes_exactly(job, **options):
    """A run that is lost after step 3 goes on from step 2, and ends as an unbroken one does. Gives that one."""
    options = {"steps": 4, "save_every": 2, "overwrite": True} | options
    whole = job("unbroken", **options)
    job.halted(3, "broken", **options)
    assert_same_run(job("broken", **options | {"resume": True, "overwrite": None}).output, whole.output)
    return whole


def assert_micro_batches_change_nothing(job, **options):
    """Four rows give the same steps at once, one by one, and in twos with activations checkpointed."""
    options = _STEADY | {"overwrite": True} | options
    whole = job("at-once", micro_batch_size=4, grad_checkpoint=False, **options)
    for size, checkpointing in ((1, False), (2, True)):
        split = job("in-parts", micro_batch_size=size, grad_checkpoint=checkpointing, **options)
        assert_same_run(split.output, whole.output, ROUNDING)


def assert_machines_change_nothing(job, **options):
    """Two commands in a ring on the loopback interface take the steps of one."""
    options = _STEADY | {"batch_size": 3, "overwrite": True} | options
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(2)]
    hosts = job.root / "hosts.json"
    hosts.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in ports]))
    alone = job("one-machine", **options)
    shared = {"MLX_HOSTFILE": str(hosts), "OMP_NUM_THREADS": "1"}
    processes = [job.spawn("two-machines", env=shared | {"MLX_RANK": str(rank)}, **options) for rank in range(2)]
    try:
        errors = [process.communicate(timeout=600)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], errors
    assert_same_run(job.root / "two-machines", alone.output, ROUNDING)


def in_transformers(folder, kind="AutoModelForMaskedLM", **options):
    """The model as the class ``kind`` loads it, with no weight missing and none left over."""
    import torch
    import transformers

    options |= {"dtype": torch.float32, "output_loading_info": True}
    model, report = getattr(transformers, kind).from_pretrained(folder, **options)
    assert not any(report.values()), report
    return model.eval()


def assert_loads_in_transformers(folder, kind="AutoModelForMaskedLM", **options):
    """Its first output there is ours: the logits over the vocabulary, or else a token's scores, or else the states."""
    import torch

    from mlx_mlm.models.inputs import Inputs
    from mlx_mlm.pretrained.loading import load_for

    model, inputs = load_for(folder, None).model, Inputs.of(IDS)
    if kind == "AutoModelForCausalLM":
        places = np.indices(IDS.shape)[1]
        inputs = inputs._replace(layout=inputs.layout.with_ranks(places, places))
    ours = model.logits(inputs) if "head" in model else model(inputs)
    ours = model.classifier(ours) if "classifier" in model and "head" not in model else ours
    with torch.no_grad():
        theirs = in_transformers(folder, kind, **options)(torch.tensor(IDS))[0].numpy()
    np.testing.assert_allclose(np.array(ours).reshape(theirs.shape), theirs, atol=2e-4, rtol=1e-4)
