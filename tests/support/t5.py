"""Tiny T5 models, made and saved by transformers, and its answers for one document at a time."""

import json
from pathlib import Path

from tests.support.tiny import _CHARACTERS, _words

SENTINELS = 20
_SHAPE = {"d_model": 32, "d_kv": 6, "num_heads": 4, "d_ff": 64, "num_layers": 2, "num_decoder_layers": 3}
_DETAILS = {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 20, "layer_norm_epsilon": 1e-3}
VERSIONS = {"1.0": {}, "1.1": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}}


def make_t5(folder, version="1.0", pieces=None, **overrides) -> Path:
    """The table has three spare rows. config.json is as transformers 4 wrote those of the published models."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    if pieces is None:
        pieces = [*((f"▁{word}", -3.0) for word in _words()), *((p, -6.0) for p in ["▁", *_CHARACTERS, "ing"])]
    marks = [(f"<extra_id_{number}>", 0.0) for number in reversed(range(SENTINELS))]
    specials = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>")]
    tokenizer = transformers.T5Tokenizer(vocab=[*specials, *pieces, *marks], extra_ids=SENTINELS)
    settings = _SHAPE | _DETAILS | VERSIONS[version] | {"vocab_size": len(tokenizer) + 3, "decoder_start_token_id": 0}
    settings |= overrides
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**settings))
    if version == "1.1":
        model.lm_head.weight = torch.nn.Parameter(model.shared.weight.detach().clone())
    generator = torch.Generator().manual_seed(5)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 1:
                parameter.copy_(1 + 0.2 * noise)
            else:
                parameter.copy_(noise if name == "shared.weight" else noise * parameter.shape[1] ** -0.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    named = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "eos_token_id": 1}
    Path(folder, "config.json").write_text(json.dumps(named | settings))
    return Path(folder)


def their_t5(folder):
    from tests.support.objectives import in_transformers

    return in_transformers(folder, "T5ForConditionalGeneration")


def their_output(model, source, target):
    """The mean loss and the logits of one pair."""
    import torch

    return model(input_ids=torch.tensor([list(source)]), labels=torch.tensor([list(target)]))


def documents_of(tokens):
    """The ids of each document of a ``Tokens``."""
    keys = list(zip(tokens.rows.tolist(), tokens.documents.tolist(), strict=True))
    return [[int(i) for i, key in zip(tokens.ids, keys, strict=True) if key == own] for own in dict.fromkeys(keys)]
