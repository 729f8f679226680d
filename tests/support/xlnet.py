"""A tiny random XLNet, made and saved by transformers."""

import io
import json
from pathlib import Path

import sentencepiece
import torch
import transformers

from tests.support.corpus import lines

SIZES = {"d_model": 32, "n_layer": 2, "n_head": 4, "d_inner": 56, "layer_norm_eps": 1e-3, "ff_activation": "relu"}


def write_pieces(folder):
    """A spiece.model with the special tokens of the published one."""
    model = io.BytesIO()
    options = {
        "control_symbols": ["<cls>", "<sep>", "<pad>", "<mask>", "<eod>"],
        "user_defined_symbols": ["<eop>", *'.()"-'],
    }
    options |= {"vocab_size": 150, "hard_vocab_limit": False, "num_threads": 1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines()), model_writer=model, **options)
    (folder / "spiece.model").write_bytes(model.getvalue())


def make_xlnet(folder, **config) -> Path:
    """As the published ones are stored: with a spiece.model, and no tokenizer_config.json."""
    transformers.logging.disable_progress_bar()
    folder.mkdir(exist_ok=True)
    write_pieces(folder)
    size = sentencepiece.SentencePieceProcessor(str(folder / "spiece.model")).vocab_size()
    model = transformers.XLNetLMHeadModel(transformers.XLNetConfig(vocab_size=size, **SIZES | config))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            is_large = name.endswith(("_bias", "seg_embed"))
            parameter.copy_(noise * (0.7 if is_large else 0.2) + name.endswith("layer_norm.weight"))
    model.save_pretrained(folder)
    return Path(folder)


def their_inputs(folder, *texts):
    """A padded batch, with token types as transformers 4 gives them, unless the tokenizer names its inputs."""
    options = folder / "tokenizer_config.json"
    types = None if options.is_file() and json.loads(options.read_text()) else True
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer(*texts, padding=True, return_tensors="pt", return_token_type_ids=types)
