"""The speed and memory of BART's text infilling, against transformers."""

import dataclasses
import tempfile

import click
from measuring import BERT, FILE, at_toy_size, benchmark, rounds_option, worker
from steps import comparison, documents, take_turns
from workloads import Workload

# Half the width of bart-base. With BERT's vocabulary, the layers have about the same share of the parameters.
SHAPE = {"d_model": 384, "layers": 6, "attention_heads": 6, "ffn_dim": 1536}
TOY_SHAPE = {"d_model": 32, "layers": 1, "attention_heads": 4, "ffn_dim": 64}
# The workloads' model is replaced by one with random weights.
CASES = {
    "sentences": Workload(BERT, 3, 256, corpus="chemprot"),
    "full": Workload(BERT, 2, 512, full=True, corpus="chemprot"),
}


def save_new_model(folder, d_model, **halves):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    tokenizer.save_pretrained(folder)
    keys = {f"{half}_{name}": size for name, size in halves.items() for half in ("encoder", "decoder")}
    keys |= {"pad_token_id": tokenizer.pad_token_id, "decoder_start_token_id": tokenizer.sep_token_id}
    config = transformers.BartConfig(vocab_size=len(tokenizer), d_model=d_model, **keys)
    transformers.BartForConditionalGeneration(config).save_pretrained(folder)


@benchmark
@click.argument("chemprot", type=FILE)
@click.option("--only", type=click.Choice(CASES), multiple=True, default=list(CASES))
@rounds_option(5)
def bart(chemprot, only, rounds):
    """A step of infilling, on random weights of half the width of bart-base. CHEMPROT is its train.txt."""
    with tempfile.TemporaryDirectory() as model:
        save_new_model(model, **TOY_SHAPE if at_toy_size() else SHAPE)
        for name in only:
            workload = dataclasses.replace(CASES[name], model=model)
            with (
                documents(CASES[name], chemprot) as text,
                worker("our_step.InfillingStep", workload, text, text.with_name("pairs.jsonl")) as ours,
                worker("peers.bart.InfillingStep", workload, text.with_name("pairs.jsonl"), rounds) as peer,
            ):
                results = take_turns([ours, peer], rounds)
                yield {
                    "case": f"{workload.rows} full rows of {workload.length}" if workload.full else name,
                    **comparison(*results),
                    "last_losses": [side[-1]["loss"] for side in results],
                    "peer": peer.describe(),
                }
