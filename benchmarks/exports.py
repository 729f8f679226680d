"""What 8 bits cost and save in an ONNX export."""

import random
import tempfile
import time
from pathlib import Path

import mlx_mlm

# isort: split
import click
import numpy as np
import onnxruntime
import tokenizers
from measuring import COUNT, MB, MODERNBERT, benchmark, ratios, read_lines, text_argument

MASK_RATE = 0.15
FILES = ("model.onnx", "model_quantized.onnx")


def _masked_lines(folder, text, length):
    """The inputs for random lines of ``text``, each with the positions that are masked."""
    tokenizer, lines = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), sorted(set(read_lines(text)))
    tokenizer.enable_truncation(length)
    mask_id = next(filter(None, map(tokenizer.token_to_id, ("[MASK]", "<mask>"))))
    rng = np.random.default_rng(0)
    for line in random.Random(0).sample(lines, len(lines)):
        ids = np.array([tokenizer.encode(line).ids])
        masked = 1 + np.flatnonzero(rng.random(ids.size - 2) < MASK_RATE)
        ids[0, masked] = mask_id
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}, masked


@benchmark
@text_argument
@click.option("--model", default=MODERNBERT, help="A masked LM.")
@click.option("--masks", type=COUNT, default=1500, help="Stop after this many.")
@click.option("--length", type=COUNT, default=128, help="Longer lines are cut.")
def export(text, model, masks, length):
    """An 8-bit ONNX export against the float32 one, in ONNX Runtime on one thread, on random lines of TEXT."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        exported = mlx_mlm.export(model, folder, to="onnx", quantize=8)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        sessions = [onnxruntime.InferenceSession(folder / "onnx" / file, options) for file in FILES]
        fills, seconds = ([], []), ([], [])
        for inputs, masked in _masked_lines(folder, text, length):
            for session, its_fills, its_seconds in zip(sessions, fills, seconds, strict=True):
                began = time.process_time()
                (logits,) = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})
                its_seconds.append(time.process_time() - began)
                its_fills += logits[0, masked].argmax(axis=1).tolist()
            if len(fills[0]) >= masks:
                break
    yield {
        "case": f"{model}, on {len(fills[0]):,} masks",
        "same_top_fill": float(np.mean(np.equal(*fills))),
        "times_as_fast": ratios(*seconds),
        "sizes_mb": [file.bytes / MB for file in exported.files],
        "errors_in_the_check": [file.error for file in exported.files],
    }
