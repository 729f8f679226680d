"""The speed and memory of XLNet's permutation language modelling."""

import json

import click
from measuring import BERT_CASED, COUNT, at_toy_size, benchmark, rounds_option, text_argument, worker, write_lines
from steps import comparison, documents, take_turns
from workloads import Workload

SHAPE = {"d_model": 384, "n_layer": 6, "n_head": 6, "d_inner": 1536}  # that of --from-scratch small
TOY_SHAPE = {"d_model": 32, "n_layer": 2, "n_head": 4, "d_inner": 64}
STEP_TOKENS = 2048


@benchmark
@text_argument
@click.option("--lengths", type=COUNT, multiple=True, default=[128, 512], help="Of rows; a step has 2,048 tokens.")
@rounds_option(3)
def xlnet(text, lengths, rounds):
    """A step of a new XLNet against transformers, with BERT's vocabulary. Rows are full, so packing gains nothing."""
    shape = TOY_SHAPE if at_toy_size() else SHAPE
    for length in lengths:
        workload = Workload(BERT_CASED, 2 if at_toy_size() else max(1, STEP_TOKENS // length), length, full=True)
        with documents(workload, text) as file:
            config = write_lines(file.with_name("config.json"), [json.dumps({"model_type": "xlnet"} | shape)])
            options = {
                "from_scratch": config,
                "tokenizer": BERT_CASED,
                "packing": "concat",
                "dropout": workload.dropout,
            }
            with (
                worker("our_step.Step", workload, file, objective="permutation", **options) as ours,
                worker("peers.xlnet.PermutationStep", workload, file, shape) as peer,
            ):
                if ours.describe()["trained"] != peer.describe()["trained"]:
                    raise click.ClickException(f"The models differ: {ours.describe()}, {peer.describe()}.")
                results = take_turns([ours, peer], rounds)
                yield {
                    "case": f"{workload.rows} full rows of {length}",
                    **comparison(*results),
                    "last_losses": [side[-1]["loss"] for side in results],
                    "peer": peer.describe(),
                }
