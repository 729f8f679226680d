"""Tiny BART models, made and saved by transformers. No setting is left where a mistake could hide behind it."""

from pathlib import Path

from tests.support.tiny import _tokenizer

_SHAPE = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 3, "max_position_embeddings": 160}
_SHAPE |= {f"{half}_attention_heads": 4 for half in ("encoder", "decoder")}
_SHAPE |= {f"{half}_ffn_dim": 64 for half in ("encoder", "decoder")}
_DETAILS = {"scale_embedding": True, "activation_function": "gelu_new", "attention_dropout": 0.1}


def make_bart(folder, kind="BartForConditionalGeneration", **overrides) -> Path:
    """``kind`` is a class of transformers. The end token's id is 1, and the padding's is 3."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = _tokenizer("roberta")
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    ids |= dict.fromkeys(("decoder_start_token_id", "forced_eos_token_id"), tokenizer.eos_token_id)
    settings = _SHAPE | _DETAILS | ids | {"vocab_size": len(tokenizer)} | overrides
    model = getattr(transformers, kind)(transformers.BartConfig(**settings))
    generator = torch.Generator().manual_seed(6)
    with torch.no_grad():
        for name, parameter in [*model.named_parameters(), *model.named_buffers()]:
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 1 or name == "final_logits_bias":
                parameter.copy_(0.2 * noise + name.endswith("weight"))
            else:
                parameter.copy_(noise * parameter.shape[1] ** -0.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def their_bart(folder, kind="BartForConditionalGeneration"):
    from tests.support.objectives import in_transformers

    return in_transformers(folder, kind)
