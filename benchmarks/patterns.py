"""The speed of causal, UniLM and diffusion training, against transformers."""

import dataclasses

import click
from measuring import BERT, FILE, at_toy_size, benchmark, rounds_option, worker
from steps import TOY_SHAPE, comparison, documents, random_model, take_turns
from workloads import Workload

BERT_MINI = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
# Each case has its objective and its workload. The workload's model is replaced by one with random weights.
CASES = {
    "causal": ("causal", Workload(BERT, 3, 256, corpus="chemprot")),
    "causal-full": ("causal", Workload(BERT, 2, 512, full=True, corpus="chemprot")),
    "unilm": ("unilm", Workload(BERT, 3, 256, corpus="chemprot")),
    "diffusion": ("diffusion", Workload(BERT, 3, 256, corpus="chemprot")),
    "diffusion-full": ("diffusion", Workload(BERT, 8, 128, full=True, corpus="chemprot")),
}
PEERS = {
    "causal": "peers.patterns.CausalStep",
    "unilm": "peers.patterns.UniLMStep",
    "diffusion": "peers.patterns.DiffusionStep",
}


@benchmark
@click.argument("chemprot", type=FILE)
@click.option("--only", type=click.Choice(CASES), multiple=True, default=list(CASES))
@rounds_option(7)
def patterns(chemprot, only, rounds):
    """Causal, UniLM and diffusion steps, on random weights in the shape of BERT-mini. CHEMPROT is its train.txt."""
    with random_model("BertForMaskedLM", **TOY_SHAPE if at_toy_size() else BERT_MINI) as model:
        for name in only:
            objective, workload = CASES[name]
            options = {"model": model, "objective": objective, "dropout": workload.dropout}
            options["packing"] = "concat" if workload.full else "documents"
            with (
                documents(workload, chemprot) as text,
                worker("our_step.Step", workload, text, **options) as ours,
                worker(PEERS[objective], dataclasses.replace(workload, model=model), text, rounds) as peer,
            ):
                batching = f"{workload.rows} full rows of {workload.length}" if workload.full else "sentences"
                yield {"case": f"{objective}, {batching}"} | comparison(*take_turns([ours, peer], rounds))
