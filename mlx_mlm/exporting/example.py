"""The input that the printed lines give an export, in any language."""

from mlx_mlm.data.tagged.tags import Span
from mlx_mlm.exporting.source import Kind, Source
from mlx_mlm.tasks.relations.pairs import UNTYPED, Pair, Pairing

_TEXT, _QUESTION = "Mutations in BRCA1 raise the risk of breast cancer.", "What raises the risk of breast cancer?"
_SECOND_TEXT = "Some cancers are inherited."
_ENTITIES = ("BRCA1", "breast cancer")  # in the text


def example_texts(source: Source) -> tuple[str, ...]:
    """One text or a pair, in the form that the model was trained on."""
    first, *rest = _without_prompt(source)
    return source.recipe.prompt() + first, *rest


def _without_prompt(source: Source) -> list[str]:
    if source.kind is Kind.MASKED_LM:
        return [f"The patient was given {source.tokenizer.special_tokens['mask_token']} for the pain."]
    if source.relates_entities:
        return [_marked(Pairing.from_keys(source.pretrained.config_keys, source.name))]
    if source.kind in (Kind.QA, Kind.RERANKER):
        return [_QUESTION, _TEXT]
    return [_TEXT, _SECOND_TEXT] if source.reads_pairs else [_TEXT]


def _marked(pairing: Pairing) -> str:
    types = pairing.type_pairs[0] if pairing.type_pairs else (UNTYPED, UNTYPED)
    head, tail = (
        Span(_TEXT.index(words), _TEXT.index(words) + len(words), kind)
        for words, kind in zip(_ENTITIES, types, strict=True)
    )
    return Pair(_TEXT, head, tail).marked(typed=bool(pairing.type_pairs))[0]
