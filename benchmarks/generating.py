"""The speed of generate, against transformers."""

import logging
import random
import time

import mlx_mlm

# isort: split
import click
from measuring import (
    COUNT,
    FLAN_T5,
    benchmark,
    interleaved,
    ratios,
    read_lines,
    rounds_option,
    spread,
    text_argument,
    worker,
)

# Each case has its prompts and its beams.
CASES = {"greedy": (1, 1), "greedy-batch": (16, 1), "beams": (1, 4), "beams-batch": (8, 4)}


class Writer:
    """Our side of the benchmark."""

    def __init__(self, model):
        self.model = mlx_mlm.load(model)

    def cut(self, texts, length):
        backend = self.model.tokenizer.backend
        return [backend.decode(each.ids[:length]) for each in backend.encode_batch(texts, add_special_tokens=False)]

    def timed(self, prompts, tokens, beams):
        logging.disable(logging.WARNING)  # Every text is stopped by the limit.
        began = time.perf_counter()
        results = self.model.generate(prompts, min_tokens=tokens, max_tokens=tokens, beams=beams)
        seconds = time.perf_counter() - began
        logging.disable(logging.NOTSET)
        return seconds, [result.text for result in results]


@benchmark
@text_argument
@click.option("--model", default=FLAN_T5, help="A T5 or a BART.")
@click.option("--only", type=click.Choice(CASES), multiple=True, default=list(CASES))
@click.option("--length", type=COUNT, default=48, help="Tokens of a prompt.")
@click.option("--tokens", type=COUNT, default=24, help="That are written for each prompt.")
@rounds_option(5)
def generate(text, model, only, length, tokens, rounds):
    """generate with a loaded model, in float32, against transformers' own. It summarises long lines of TEXT.

    The prompts are cut to one length and the outputs are held to another, so the peer does no work on padding.
    """
    lines = sorted(set(read_lines(text)))
    lines = [line for line in lines if len(line.split()) >= length] or lines
    with worker("generating.Writer", model) as ours, worker("peers.generate.Writer", model) as peer:
        for name in only:
            count, beams = CASES[name]
            prompts = ours.cut([f"Summarize: {line}" for line in random.Random(0).choices(lines, k=count)], length)
            work = prompts, tokens, beams
            jobs = {"ours": lambda _, w=work: ours.timed(*w), "peer": lambda _, w=work: peer.timed(*w)}
            own, other = interleaved(jobs, rounds, alternate=True).values()
            if own[0][1] != other[0][1]:
                raise click.ClickException(f"The texts differ: {own[0][1]} against {other[0][1]}.")
            yield {
                "case": f"{name}: prompts {count}, beams {beams}",
                "times_as_fast": ratios((seconds for seconds, _ in other), (seconds for seconds, _ in own)),
                "tokens_per_second": spread(count * tokens / seconds for seconds, _ in own),
                "other_tokens_per_second": spread(count * tokens / seconds for seconds, _ in other),
            }
