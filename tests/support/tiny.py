"""Tiny random models of every family, made and saved by transformers.

No setting is left at its default where a mistake could hide behind it. The vocabularies are written out, not
trained, so that they are the same on every run.
"""

import collections
import itertools
import re
import string
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.support.corpus import lines

FAMILIES = (
    *("modernbert", "bert", "distilbert", "roberta", "xlm-roberta", "camembert"),
    *("albert", "electra", "deberta-v2", "mpnet", "nomic_bert", "gte", "mobilebert"),
)

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 56}
_ROBERTA = _SIZES | {"max_position_embeddings": 164, "type_vocab_size": 1, "layer_norm_eps": 1e-3}
_BERT = _SIZES | {"max_position_embeddings": 160, "type_vocab_size": 3, "layer_norm_eps": 1e-3}
CONFIGS = {
    "modernbert": _SIZES
    | {
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "max_position_embeddings": 512,
        "local_attention": 8,
        "layer_types": ["full_attention", "sliding_attention"] * 2,
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 500.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 7.0},
        },
        "norm_eps": 1e-3,
    },
    "bert": _BERT,
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 56, "max_position_embeddings": 160}
    | {"activation": "relu", "dropout": 0.15},
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA | {"hidden_act": "gelu_new"},
    "camembert": _ROBERTA | {"hidden_act": "relu"},
    "albert": _BERT | {"embedding_size": 16, "num_hidden_layers": 3, "num_hidden_groups": 2},
    "electra": _BERT | {"embedding_size": 24, "hidden_act": "silu"},
    "deberta-v2": _SIZES  # with the options of v3
    | {"max_position_embeddings": 160, "layer_norm_eps": 1e-3, "position_biased_input": False}
    | {"relative_attention": True, "pos_att_type": "p2c|c2p", "share_att_key": True, "norm_rel_ebd": "layer_norm"}
    | {"position_buckets": 16, "max_relative_positions": 70},
    "mpnet": _SIZES | {"max_position_embeddings": 162, "layer_norm_eps": 1e-3, "hidden_act": "silu"},
    "mobilebert": _BERT | {"embedding_size": 12, "intra_bottleneck_size": 16, "num_feedforward_networks": 2},
    "nomic_bert": _BERT | {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    "gte": _ROBERTA
    | {"hidden_act": "relu", "rope_parameters": {"rope_type": "linear", "rope_theta": 80.0, "factor": 1.5}},
}
_CHARACTERS = string.ascii_letters + string.digits + string.punctuation
_BRACKETS = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}


def _words():
    common = "a is of to I eat It it that with capital France pizza ok not this we you"
    return sorted(set(re.findall(r"[A-Za-z]+", " ".join([*lines(), common]))) - {"unhappily"})


def _wordpiece_vocabulary():
    letters = string.ascii_lowercase + string.digits
    pieces = [f"##{piece}" for piece in [*letters, "ing", "ed", "ly", "happily"]]
    tokens = [*_BRACKETS.values(), *letters, *string.punctuation, *pieces, "un", *(w.lower() for w in _words())]
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def _byte_pairs(specials):
    """Merge the commonest pair until each word, after a space, is one token. A few are tokens without it too."""
    words = [tuple(word) for word in [*(f"Ġ{word}" for word in _words()), "The", "It", "cat"]]
    merges = []
    while pairs := collections.Counter(pair for word in words for pair in itertools.pairwise(word)):
        left, right = max(sorted(pairs), key=pairs.get)
        merges.append((left, right))
        pattern = re.compile(rf"(?<!\S){left} {right}(?!\S)")
        words = [tuple(pattern.sub(left + right, " ".join(word)).split()) for word in words]
    tokens = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}, merges


def _tokenizer(family):
    import transformers

    if family == "mpnet":
        tokens = ["<s>", "<pad>", "</s>", *(t for t in _wordpiece_vocabulary() if t != "[PAD]"), "<mask>"]
        return transformers.MPNetTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    if family in ("bert", "distilbert", "electra", "nomic_bert", "mobilebert"):
        kind = transformers.DistilBertTokenizer if family == "distilbert" else transformers.BertTokenizer
        return kind(vocab=_wordpiece_vocabulary())
    if family == "modernbert":
        backend = Tokenizer(models.BPE(*_byte_pairs([])))
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens([AddedToken(t, lstrip=t == "[MASK]", normalized=False) for t in _BRACKETS.values()])
        backend.add_tokens(["|||EMAIL|||"])  # added but not special, like most of the real model's
        ends = [(token, backend.token_to_id(token)) for token in ("[CLS]", "[SEP]")]
        backend.post_processor = processors.TemplateProcessing(
            single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B [SEP]", special_tokens=ends
        )
        names = ["input_ids", "attention_mask"]
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **_BRACKETS)
    mask = AddedToken("<mask>", lstrip=True, normalized=False, special=True)
    if family == "roberta":
        vocabulary, merges = _byte_pairs(["<s>", "</s>", "<unk>", "<pad>", "<mask>"])
        return transformers.RobertaTokenizer(vocab=vocabulary, merges=merges, mask_token=mask)
    pieces = [(token, 0.0) for token in ("<s>", "</s>", "<pad>", "<unk>")]
    pieces += [(f"▁{word}", -3.0) for word in [*_words(), "un"]]
    pieces += [(piece, -6.0) for piece in ["▁", *_CHARACTERS, "ing", "ed", "ly", "happily"]]
    pieces.append(("<mask>", 0.0))
    if family == "albert":
        specials = [(token, 0.0) for token in ("<pad>", "<unk>", "[CLS]", "[SEP]", "[MASK]")]
        # Without capitals it needs more pieces, to be as large as the others.
        lower = {f"▁{letter}": -9.0 for letter in string.ascii_lowercase} | {p.lower(): s for p, s in pieces[4:-1]}
        return transformers.AlbertTokenizer(vocab=[*specials, *lower.items()])
    if family == "deberta-v2":
        specials = [(token, 0.0) for token in ("[PAD]", "[CLS]", "[SEP]", "[UNK]")]
        return transformers.DebertaV2Tokenizer(vocab=[*specials, *pieces[4:-1]])
    if family in ("xlm-roberta", "gte"):
        return transformers.XLMRobertaTokenizer(vocab=pieces, mask_token=mask)
    return transformers.CamembertTokenizer(vocab=pieces, additional_special_tokens=[])


def make_tiny(family, folder, **config_overrides) -> Path:
    """Save a model and its tokenizer in ``folder``. Overrides use the names of that family's config.json."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = _tokenizer(family)
    settings = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    if family == "modernbert":
        first, last = tokenizer.cls_token_id, tokenizer.sep_token_id
        settings |= {"cls_token_id": first, "bos_token_id": first, "sep_token_id": last, "eos_token_id": last}
    elif family not in ("bert", "distilbert", "electra"):
        settings |= {"bos_token_id": tokenizer.cls_token_id, "eos_token_id": tokenizer.sep_token_id}
    settings |= CONFIGS[family] | config_overrides
    if family == "modernbert" and "layer_types" not in config_overrides:
        every = settings.get("global_attn_every_n_layers", 2)
        kinds = ["sliding_attention" if i % every else "full_attention" for i in range(settings["num_hidden_layers"])]
        settings["layer_types"] = kinds
    model = transformers.AutoModelForMaskedLM.from_config(transformers.AutoConfig.for_model(family, **settings))

    generator = torch.Generator().manual_seed(FAMILIES.index(family))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 2:
                parameter.copy_(noise * parameter.shape[1] ** -0.5)
            elif parameter.ndim == 3:
                parameter.copy_(noise * parameter[0].numel() ** -0.5)
            else:
                parameter.copy_(0.2 * noise + name.endswith("weight"))
        if family == "mobilebert":  # In transformers, a padded text's last token reads this row as its neighbour.
            model.get_input_embeddings().weight[tokenizer.pad_token_id] = 0
        for module in model.modules():
            # Untied, these heads hold two output biases and apply only the decoder's.
            if hasattr(module, "decoder") and isinstance(getattr(module, "bias", None), torch.Tensor):
                module.bias.copy_(module.decoder.bias)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)
