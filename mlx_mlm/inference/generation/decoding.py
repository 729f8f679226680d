"""How tokens are chosen: what a checkpoint's generation config asks for, and what the flags change."""

import json
import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import declarations
from mlx_mlm.inference.settings import NEW_TOKENS, DecodingOptions
from mlx_mlm.pretrained.config_files import GENERATION_CONFIG
from mlx_mlm.pretrained.hub import HubUnavailable, side_file
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.text_files import parse_object, read_object

log = logging.getLogger(__name__)


class Decoding(NamedTuple):
    """A ``temperature`` of 0 takes the likeliest token, or with ``beams`` searches for the likeliest text.

    The names that transformers has mean what they do there. ``max_tokens`` counts the token that ends a text.
    """

    max_tokens: int = NEW_TOKENS
    temperature: float = 0.0
    top_k: int | None = None
    samples: int = 1  # outputs for each input; 1 with beams
    seed: int = 0
    top_p: float = 1.0
    min_tokens: int = 0
    beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
    tokens_per_step: int = 1  # of diffusion
    # These two also count what is continued: a decoder's start token, or an encoder's prompt.
    max_length: int | None = None
    min_length: int = 0
    # Token ids. By default a text starts as the model's config says, and ends with the tokenizer's last token.
    start: int | None = None
    ends: tuple[int, ...] = ()
    forced_first: int | None = None
    forced_last: int | None = None

    @property
    def width(self) -> int:
        """The sequences that are written at once for each prompt."""
        return self.beams * self.samples


# Keys of a generation config that have a flag, with the flag's setting.
_FLAGGED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "num_beams": "beams"}
_FLAGGED |= {key: key for key in ("length_penalty", "no_repeat_ngram_size", "repetition_penalty")}
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # with transformers' defaults
_TOKENS = {"decoder_start_token_id": "start", "forced_bos_token_id": "forced_first"}
_TOKENS |= {"forced_eos_token_id": "forced_last", "eos_token_id": "ends"}
# Keys that change transformers' output and are not implemented, with the value that has no effect.
_IGNORED: dict[str, Any] = dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "num_beam_groups"), 1)
_IGNORED |= {"typical_p": 1, "num_return_sequences": 1}
_IGNORED |= dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "min_p"))
_IGNORED |= dict.fromkeys(("encoder_no_repeat_ngram_size", "exponential_decay_length_penalty", "renormalize_logits"))
_IGNORED |= dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "force_words_ids", "stop_strings"))


def _config_keys(pretrained: Pretrained) -> Mapping[str, Any]:
    """generation_config.json; or, as transformers has it for older checkpoints, the same keys in config.json."""
    if pretrained.generation_config is not None:
        return parse_object(pretrained.generation_config, pretrained.folder / GENERATION_CONFIG)
    try:
        path = side_file(pretrained.name, pretrained.folder, GENERATION_CONFIG)
    except HubUnavailable:
        log.warning("The cache has no %s of %s, so its config.json is used.", GENERATION_CONFIG, pretrained.name)
        path = None
    if path:
        return read_object(path)
    # Old versions of transformers wrote their default into every config.json, even an encoder's.
    return {key: value for key, value in pretrained.config_keys.items() if (key, value) != ("max_length", 20)}


def checkpoint_decoding(pretrained: Pretrained) -> Decoding:
    """What the checkpoint asks for."""
    keys = {key: value for key, value in _config_keys(pretrained).items() if value is not None}

    def refused(key: str) -> MlxMlmError:
        value = json.dumps(keys[key])[:80]
        return MlxMlmError(f"{key} cannot be {value} in the generation config of {pretrained.name}. Correct it.")

    def whole_number(key: str, value: Any, limit: float = math.inf) -> int:
        if type(value) is not int or not 0 <= value < limit:
            raise refused(key)
        return value

    values: dict[str, Any] = dict(_SAMPLING) if keys.get("do_sample") else {}
    for key, name in (_FLAGGED | {key: key for key in values}).items():
        try:
            values |= {name: declarations(DecodingOptions)[name].check(keys[key])} if key in keys else {}
        except MlxMlmError:
            raise refused(key) from None
    for key, name in _TOKENS.items():
        listed = keys.get(key, [])
        listed = listed if isinstance(listed, list) else [listed]
        if ids := tuple(whole_number(key, each, pretrained.config.vocab_size) for each in listed):
            values[name] = ids if name == "ends" else min(ids)
    if "max_length" in keys and "max_tokens" not in values:
        values["max_tokens"] = values["max_length"] = max(1, whole_number("max_length", keys["max_length"]))
    if "min_length" in keys and "min_tokens" not in values:
        values["min_length"] = whole_number("min_length", keys["min_length"], 2**31)
    if keys.get("early_stopping", False) not in (True, False, "never"):
        raise refused("early_stopping")

    ignored = [key for key, neutral in _IGNORED.items() if keys.get(key) and keys[key] != neutral]
    if values.get("temperature") and values.get("beams", 1) > 1:
        values["temperature"] = 0.0
        ignored.append("do_sample with beams")
    if ignored:
        log.warning("These are ignored in the generation config of %s: %s.", pretrained.name, ", ".join(ignored))
    return Decoding(early_stopping=keys.get("early_stopping", False), **values)


def with_options(decoding: Decoding, options: DecodingOptions) -> Decoding:
    """``decoding`` with the flags that were given. Asking for beams or for sampling turns the other off."""
    given = {name: value for name in declarations(DecodingOptions) if (value := getattr(options, name)) is not None}
    implied: dict[str, Any] = {}
    if options.temperature:
        implied["beams"] = 1
    if (options.beams or 1) > 1:
        implied["temperature"] = 0.0
    if options.max_tokens is not None:
        implied["max_length"] = None
    if options.min_tokens is not None:
        implied["min_length"] = 0
    decoding = decoding._replace(**implied | given)
    if (options.min_tokens or 0) > decoding.max_tokens:
        raise MlxMlmError(f"--min-tokens is above the limit, {decoding.max_tokens:,}. Lower it, or raise --max-tokens.")
    if not decoding.temperature and (options.top_k or options.top_p):
        raise MlxMlmError("--top-k and --top-p are for sampling. Add --temperature 1, or leave them out.")
    if decoding.beams == 1 and options.length_penalty is not None:
        raise MlxMlmError("--length-penalty is for a search with beams. Add --beams 4, or leave it out.")
    return decoding
