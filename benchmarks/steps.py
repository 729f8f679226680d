"""The speed and memory of training. On a Mac, MLX uses the GPU and PyTorch uses MPS."""

import dataclasses
import functools
import json
import statistics
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
from measuring import (
    BERT,
    BERT_CASED,
    COUNT,
    FILE,
    GB,
    MB,
    MODERNBERT,
    T5,
    TINY,
    at_toy_size,
    benchmark,
    interleaved,
    ratios,
    read_lines,
    rounds_option,
    run_json,
    spread,
    text_argument,
    worker,
    write_lines,
)
from workloads import Workload

WORKLOADS = {
    "bert-chemprot": Workload(BERT, 3, 256, corpus="chemprot"),
    "modernbert-medquad": Workload(MODERNBERT, 8, 512),
    "bert-128": Workload(BERT, 16, 128, full=True),
    "modernbert-128": Workload(MODERNBERT, 16, 128, full=True),
    "modernbert-2048": Workload(MODERNBERT, 1, 2048, full=True),
    "tiny-128": Workload(TINY, 32, 128, full=True, steps=3),
    "evaluation": Workload(BERT, 3, 256, training=False, corpus="chemprot"),
}
# Each saving, and what is off on both sides. A GPU has no native kernels, so block attention is compared with dense
# attention where both are plain MLX.
SAVINGS = {
    "packing": [],
    "targets-only last layer": [],
    "fused loss": [],
    "native kernels": [],
    "block attention": ["native kernels"],
}
OBJECTIVES = {
    "nsp": {"sentence_task": "nsp"},
    "sop": {"sentence_task": "sop"},
    **{name: {"objective": name} for name in ("spanbert", "mae-lm", "exlm", "electra")},
    "causal": {"objective": "causal", "mask_rate": None},
    "unilm": {"objective": "unilm"},
    "diffusion": {"objective": "diffusion", "mask_rate": None},
    "span-corruption": {"objective": "span-corruption", "architecture": "t5", "tokenizer": T5},
}
DEBERTA_XSMALL = {
    "hidden_size": 384,
    "num_hidden_layers": 12,
    "num_attention_heads": 6,
    "intermediate_size": 1536,
    "relative_attention": True,
    "position_buckets": 256,
    "share_att_key": True,
    "pos_att_type": "p2c|c2p",
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}
TOY_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}

BASE_SIZE = [name for name, workload in WORKLOADS.items() if workload.training and workload.model != TINY]
# These hold the matrix products of both sides to AVX2. Each library reads only its own.
AVX2 = {"OPENBLAS_CORETYPE": "Haswell", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}

OUR_STEP, PEER_STEP = "our_step.MaskedStep", "peers.steps.MaskedStep"


@contextmanager
def documents(workload, source):
    """The file that both sides read. It lies in a temporary folder, which has room for other files."""
    with tempfile.TemporaryDirectory() as folder:
        yield workload.write_documents(source, Path(folder, "text.txt"))


@contextmanager
def random_model(kind, **shape):
    """The folder of a new model of transformers' class ``kind``, with BERT's tokenizer."""
    import transformers

    tokenizer, model = transformers.AutoTokenizer.from_pretrained(BERT), getattr(transformers, kind)
    with tempfile.TemporaryDirectory() as folder:
        model(model.config_class(vocab_size=len(tokenizer), **shape)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        yield folder


def take_turns(sides, rounds):
    """Warm each side up, and return a list of measurements for each."""
    for side in sides:
        first = side.measure(-1)
        if side.describe()["device"] == "mps":  # It compiles for each shape.
            for index in range(rounds):
                side.measure(index)
        elif first["seconds"] < 5:
            side.measure(-1)
    jobs = {place: side.measure for place, side in enumerate(sides)}
    return list(interleaved(jobs, rounds, warm_ups=0, alternate=True).values())


def speeds(results):
    return [result["tokens"] / result["seconds"] for result in results]


def overall(results, part, whole):
    return sum(result[part] for result in results) / sum(result[whole] for result in results)


def comparison(ours, other):
    return {
        "times_as_fast": ratios(speeds(ours), speeds(other)),
        "tokens_per_second": overall(ours, "tokens", "seconds"),
        "other_tokens_per_second": overall(other, "tokens", "seconds"),
        "memory_ratio": ours[-1]["memory"] / other[-1]["memory"],
        "peak_gb": ours[-1]["memory"] / GB,
        "other_peak_gb": other[-1]["memory"] / GB,
    }


def workload_options(default):
    def decorate(function):
        for option in (
            click.option("--only", type=click.Choice(WORKLOADS), multiple=True, default=default),
            click.option("--medquad", type=FILE, required=True, help="MedQuAD's answers, one to a line."),
            click.option("--chemprot", type=FILE, required=True, help="ChemProt's train.txt, which is JSON Lines."),
        ):
            function = option(function)
        return function

    return decorate


@benchmark
@workload_options(list(WORKLOADS))
@click.option("--also", multiple=True, metavar="NAME=VALUE", help="Also run our side with this in its environment.")
@rounds_option(3)
def steps(only, also, rounds, **sources):
    """Masked-LM training and evaluation, against transformers on PyTorch."""
    if not all("=" in item for item in also):
        raise click.BadParameter("write it as NAME=VALUE.", param_hint="--also")
    environments = {"": {}} | {f", with {item}": dict([item.split("=", 1)]) for item in also}
    best_rates = dict.fromkeys(environments, 0)  # of one large product so far
    for name in only:
        workload = WORKLOADS[name]
        with documents(workload, sources[workload.corpus]) as text, ExitStack() as stack:
            ours = [stack.enter_context(worker(OUR_STEP, workload, text, environment=e)) for e in environments.values()]
            for batching in ["full"] if workload.full else ["padded", "length-grouped"]:
                with worker(PEER_STEP, workload, text, rounds, grouped=batching == "length-grouped") as peer:
                    *results, theirs = take_turns([*ours, peer], rounds)
                    facts = {"device": ours[0].describe()["device"], "peer": peer.describe()}
                for label, own in zip(environments, results, strict=True):
                    best_rates[label] = max(best_rates[label], *(result["product_rate"] for result in own))
                    yield {
                        "case": f"{name}, against {batching} batches{label}",
                        **comparison(own, theirs),
                        "peer_real_token_share": overall(theirs, "tokens", "slots"),
                        "best_gflops": best_rates[label] / 1e9,
                        "useful_share_of_best": overall(own, "flops", "seconds") / best_rates[label],
                        "time_share_of_batching": overall(own, "preparing", "seconds"),
                        **facts,
                    }


@benchmark
@workload_options(BASE_SIZE)
@rounds_option(3)
def product_share(only, rounds, **sources):
    """The useful FLOPs of our step, as a share of the rate of the fastest large product beside it."""
    for name in only:
        workload = WORKLOADS[name]
        with documents(workload, sources[workload.corpus]) as text, worker(OUR_STEP, workload, text) as side:
            (results,) = take_turns([side], rounds)
        rate = max(result["product_rate"] for result in results)
        yield {
            "case": name,
            "useful_share_of_best": spread(result["flops"] / result["seconds"] / rate for result in results),
            "best_gflops": rate / 1e9,
            "tokens_per_second": spread(speeds(results)).median,
            "peak_gb": results[-1]["memory"] / GB,
        }


@benchmark
@workload_options(["bert-chemprot", "bert-128"])
@rounds_option(3)
def bfloat16(only, rounds, **sources):
    """A step with --dtype bfloat16, against our float32 and against transformers under PyTorch's autocast."""
    for name in only:
        workload = WORKLOADS[name]
        with (
            documents(workload, sources[workload.corpus]) as text,
            worker(OUR_STEP, workload, text, dtype="bfloat16") as narrow,
            worker(OUR_STEP, workload, text) as wide,
            worker(PEER_STEP, workload, text, rounds, autocast=True) as peer,
        ):
            ours, float32, theirs = take_turns([narrow, wide, peer], rounds)
        yield {"case": f"{name}, against float32", **comparison(ours, float32)}
        yield {"case": f"{name}, against autocast", **comparison(ours, theirs)}


@benchmark
@workload_options(["bert-chemprot", "modernbert-128"])
@click.option("--tokens", type=COUNT, default=8192, help="About how many each side trains on.")
@click.option("--avx2", is_flag=True, help="Hold the matrix products of both sides to AVX2.")
@rounds_option(3)
def whole_run(only, tokens, avx2, rounds, **sources):
    """`mlx-mlm train` against transformers, from process start to exit, with the models in the cache.

    Loading, tokenizing, the first step and saving all count. Only our side also saves a checkpoint.
    """
    environment = {"HF_HUB_OFFLINE": "1"} | (AVX2 if avx2 else {})

    def ours(workload, text, steps, output):
        flags = {"model": workload.model, "data": text, "split-by": "line", "valid-fraction": 0, "dtype": "float32"}
        flags |= {"batch-size": workload.rows, "max-seq-length": workload.length, "steps": steps, "output": output}
        flags |= {"mask-rate": workload.mask_rate, "dropout": workload.dropout, "learning-rate": 5e-5}
        flags |= {"packing": "concat" if workload.full else "documents"}
        arguments = [f"--{flag}={value}" for flag, value in flags.items()]
        seconds, result = run_json("-m", "mlx_mlm", "train", "--json", *arguments, environment=environment)
        memory = json.loads(read_lines(Path(output, "metrics.jsonl"))[-1])["peak_memory"]
        return {"seconds": seconds, "tokens": result["tokens"], "memory": memory}

    def theirs(workload, *arguments):
        script, described = Path(__file__).parent / "peers" / "train.py", json.dumps(dataclasses.asdict(workload))
        seconds, result = run_json(script, described, *arguments, environment=environment)
        return {"seconds": seconds} | result

    def once(side, workload, text, steps, _index):
        with tempfile.TemporaryDirectory() as output:
            return side(workload, text, steps, output)

    for name in only:
        workload = WORKLOADS[name]
        steps = max(1, tokens // (workload.rows * workload.length))
        with documents(workload, sources[workload.corpus]) as text:
            jobs = {side: functools.partial(once, side, workload, text, steps) for side in (ours, theirs)}
            results = list(interleaved(jobs, rounds, warm_ups=0, alternate=True).values())
        seconds, other_seconds = (spread(result["seconds"] for result in side) for side in results)
        yield {
            "case": f"{name}, {steps} steps",
            **comparison(*results),
            "seconds": seconds,
            "other_seconds": other_seconds,
        }


@benchmark
@text_argument
@click.option("--only", type=click.Choice(SAVINGS), multiple=True, default=list(SAVINGS))
@rounds_option(3)
def savings(text, only, rounds):
    """ModernBERT-base on one row of 1,024 tokens, with each saving on against off."""
    workload = Workload(MODERNBERT, 1, 1024)
    with documents(workload, text) as text:
        for name in only:
            both_off = SAVINGS[name]
            with_it = without_it = workload
            if name == "packing":  # Rows as long as the longest answers, and about as many answers a step on each side.
                with_it, without_it = Workload(MODERNBERT, 2, 512), Workload(MODERNBERT, 4, 512)
            with (
                worker(OUR_STEP, with_it, text, without=both_off, isolated=bool(both_off)) as on,
                worker(OUR_STEP, without_it, text, without=[*both_off, name], isolated=True) as off,
            ):
                yield {"case": f"{name}, in plain MLX" if both_off else name} | comparison(
                    *take_turns([on, off], rounds)
                )


@benchmark
@text_argument
@click.option("--lengths", type=COUNT, multiple=True, default=[2048, 4096, 8192])
def long_rows(text, lengths):
    """The memory of training ModernBERT-base on one long row, with --grad-checkpoint."""
    workload = WORKLOADS["modernbert-2048"]
    with documents(workload, text) as text:
        for length in lengths:
            with worker(OUR_STEP, dataclasses.replace(workload, length=length), text, grad_checkpoint=True) as side:
                result = side.measure(0)
                yield {
                    "case": f"{length:,} tokens",
                    "peak_gb": result["memory"] / GB,
                    "activations_and_gradients_gb": (result["memory"] - side.describe()["resting"]) / GB,
                    "seconds": result["seconds"],
                }


@benchmark
@text_argument
@click.option("--lengths", type=COUNT, multiple=True, default=[128, 512], help="Of rows; a step has 1,024 tokens.")
@rounds_option(5)
def deberta(text, lengths, rounds):
    """A masked-LM step against transformers, on random weights in the shape of DeBERTa-v3-xsmall.

    The tokenizer is BERT's, which changes no size: the embedding table keeps all its rows.
    """
    import transformers

    shape = DEBERTA_XSMALL | TOY_SHAPE | {"vocab_size": 256} if at_toy_size() else DEBERTA_XSMALL
    with tempfile.TemporaryDirectory() as model:
        transformers.DebertaV2ForMaskedLM(transformers.DebertaV2Config(**shape)).save_pretrained(model)
        transformers.AutoTokenizer.from_pretrained(BERT_CASED).save_pretrained(model)
        for length in lengths:
            workload = Workload(model, max(1, 1024 // length), length, full=True)
            with (
                documents(workload, text) as file,
                worker(OUR_STEP, workload, file) as ours,
                worker(PEER_STEP, workload, file, rounds) as peer,
            ):
                yield {"case": f"{workload.rows} full rows of {length}"} | comparison(*take_turns([ours, peer], rounds))


@benchmark
@text_argument
@click.option("--rows", type=COUNT, default=16, help="Of 128 tokens, in a step.")
@click.option("--generator-size", type=click.Choice(["0.25", "0.5", "1"]), default="0.25")
@rounds_option(7)
def electra(text, rows, generator_size, rounds):
    """A step of a new ELECTRA-small against transformers. Rows are full, so packing gains nothing."""
    workload, generator_size = Workload(BERT, rows, 128, full=True), float(generator_size)
    shape = TOY_SHAPE if at_toy_size() else {}  # The defaults are ELECTRA-small's.
    with documents(workload, text) as text:
        config = write_lines(text.with_name("config.json"), [json.dumps({"model_type": "electra"} | shape)])
        options = {"from_scratch": config, "tokenizer": BERT, "generator_size": generator_size, "packing": "concat"}
        with (
            worker("our_step.Step", workload, text, objective="electra", **options) as ours,
            worker("peers.steps.ElectraStep", workload, text, shape, generator_size) as peer,
        ):
            if ours.describe()["trained"] != peer.describe()["trained"]:
                raise click.ClickException(f"The sides train different models: {ours.describe()}, {peer.describe()}.")
            results = take_turns([ours, peer], rounds)
            yield {
                "case": f"{rows} full rows of 128, with a generator of {generator_size:g} the width",
                **comparison(*results),
                "last_losses": [side[-1]["loss"] for side in results],
                "peer": peer.describe(),
            }


@benchmark
@text_argument
@click.option("--model", default=T5)
@click.option("--rows", type=COUNT, default=16, help="In a step.")
@click.option("--length", type=COUNT, default=128, help="Tokens in a row, before spans are removed.")
@rounds_option(5)
def t5(text, model, rows, length, rounds):
    """A step of span corruption against transformers, on the same full rows and the same spans."""
    workload = Workload(model, rows, length, full=True)
    with (
        documents(workload, text) as text,
        worker("our_step.SpanCorruptionStep", workload, text, rounds, text.with_name("batches.npz")) as ours,
        worker("peers.steps.SpanCorruptionStep", workload, text.with_name("batches.npz")) as peer,
    ):
        results, facts = take_turns([ours, peer], rounds), ours.describe()
        yield {
            "case": f"{model}, {rows} rows, with sources of {facts['source']} and targets of {facts['target']} tokens",
            **comparison(*results),
            "mean_losses": [statistics.mean(result["loss"] for result in side) for side in results],
            "peer": peer.describe(),
        }


@benchmark
@text_argument
@click.option("--rank", type=COUNT, default=8)
@click.option("--rows", type=COUNT, default=4, help="Of 512 tokens, in a step.")
@rounds_option(3)
def lora(text, rank, rows, rounds):
    """A LoRA step of ModernBERT-base against a step of full training."""
    workload = Workload(MODERNBERT, rows, 512, full=True)
    with (
        documents(workload, text) as text,
        worker(OUR_STEP, workload, text) as full,
        worker(OUR_STEP, workload, text, lora_rank=rank) as adapted,
    ):
        results = interleaved({"full": full.measure, "lora": adapted.measure}, rounds)
    yield {"case": f"rank {rank}, {rows} full rows of 512"} | comparison(results["lora"], results["full"])


@benchmark
@text_argument
@click.option("--only", type=click.Choice(OBJECTIVES), multiple=True, default=list(OBJECTIVES))
@click.option("--size", default="small", help="As for --from-scratch.")
@click.option("--rows", type=COUNT, default=16, help="In a step.")
@click.option("--length", type=COUNT, default=128, help="Tokens in a row.")
@rounds_option(5)
def objectives(text, only, size, rows, length, rounds):
    """Each objective's speed and memory against plain masked language modelling.

    Every run trains a new ModernBERT with BERT's vocabulary, and masks 15%. Span corruption has the T5 of that size,
    with T5's vocabulary. TEXT needs several sentences on a line.
    """

    def result(name, side, results, baseline):
        return {
            "case": name,
            "trained": side.describe()["trained"],
            "tokens_per_second": spread(speeds(results)).median,
            "times_as_fast": ratios(speeds(results), speeds(baseline)),
            "peak_mb": results[-1]["memory"] / MB,
            "memory_ratio": results[-1]["memory"] / baseline[-1]["memory"],
            "planned_mb": side.describe()["planned"] / MB,
        }

    workload, lines, baselines = Workload(TINY, rows, length), read_lines(text), []
    common = {"from_scratch": size, "architecture": "modernbert", "tokenizer": TINY, "mask_rate": 0.15}
    with tempfile.TemporaryDirectory() as folder:
        text = write_lines(Path(folder, "text.txt"), lines[:: max(1, len(lines) // 1000)])
        with worker("our_step.Step", workload, text, **common) as plain:
            for name in only:
                with worker("our_step.Step", workload, text, **common | OBJECTIVES[name]) as side:
                    results = interleaved({name: side.measure, "mlm": plain.measure}, rounds, warm_ups=2)
                    baselines += results["mlm"]
                    yield result(name, side, results[name], results["mlm"])
            yield result("mlm", plain, baselines, baselines)
