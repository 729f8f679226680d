"""T5's sentinels, the tokens that stand for spans."""

import itertools
from collections.abc import Mapping

import tokenizers
from tokenizers import AddedToken, processors

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.tokenizer import Tokenizer

SENTINELS = 100  # in T5's own vocabulary
PATTERN = r"<extra_id_\d+>"


def sentinel(number: int) -> str:
    return f"<extra_id_{number}>"


def sentinel_ids(tokenizer: Tokenizer) -> list[int]:
    """In the order of use. They are found by name, since a table is often padded and a vocabulary can be extended."""
    found = (tokenizer.backend.token_to_id(sentinel(number)) for number in itertools.count())
    return list(iter(found.__next__, None))


def check_sentinels(tokenizer: Tokenizer, name: str) -> None:
    if not sentinel_ids(tokenizer) or tokenizer.prefix or len(tokenizer.suffix) != 1:
        raise MlxMlmError(
            f"The tokenizer of {name} is not made for filling gaps. That takes sentinels from {sentinel(0)} on, and "
            "one special token at the end of a text, with none before it. Choose a T5 that has its own tokenizer."
        )


def close_texts_with(backend: tokenizers.Tokenizer, end: str) -> None:
    backend.post_processor = processors.TemplateProcessing(
        single=["$A", end], pair=["$A", end, "$B", end], special_tokens=[(end, backend.token_to_id(end))]
    )


def with_sentinels(original: tokenizers.Tokenizer, roles: Mapping[str, str]) -> Tokenizer:
    """Any tokenizer as one for T5. New sentinels take the last ids, counting down."""
    backend = tokenizers.Tokenizer.from_str(original.to_str())
    end = roles.get("eos_token") or roles.get("sep_token")
    if end is None:
        raise MlxMlmError("T5 needs a token to end a text with. Give a --tokenizer with an eos_token or a sep_token.")
    if backend.token_to_id(sentinel(0)) is None:
        numbers = reversed(range(SENTINELS))
        backend.add_special_tokens([AddedToken(sentinel(n), normalized=False, lstrip=True) for n in numbers])
    close_texts_with(backend, end)
    kept = {role: roles[role] for role in ("pad_token", "unk_token") if role in roles}
    return Tokenizer(backend, kept | {"eos_token": end, "mask_token": sentinel(0)})
