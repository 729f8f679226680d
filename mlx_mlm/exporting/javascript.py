"""What transformers.js needs of an ONNX export, and the lines of JavaScript that call one."""

import json
from pathlib import Path

from tokenizers import normalizers, pre_tokenizers

from mlx_mlm.exporting.source import Kind, Source

_BERTS = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "electra", "deberta-v2", "mpnet")
# The task of each pipeline in transformers.js 4, and the model types that it takes. AutoModel takes any.
_PIPELINES = {
    Kind.MASKED_LM: ("fill-mask", (*_BERTS, "albert", "modernbert")),
    Kind.CLASSIFIER: ("text-classification", (*_BERTS, "albert", "modernbert")),
    Kind.TAGGER: ("token-classification", (*_BERTS, "modernbert")),
    Kind.QA: ("question-answering", (*_BERTS, "albert")),
}
_TEXT, _QUESTION = "Mutations in BRCA1 raise the risk of breast cancer.", "What raises the risk of breast cancer?"


def tokenizer_keys(source: Source) -> dict[str, str]:
    """Name BERT's tokenizer class, if it has the same steps. Under the generic one, a pair gets no token types."""
    backend = source.tokenizer.backend
    is_berts = (
        source.tokenizer.subword_prefix == "##"
        and isinstance(backend.normalizer, normalizers.BertNormalizer)
        and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
    )
    return {"tokenizer_class": "BertTokenizer"} if source.takes_types and is_berts else {}


def usage(source: Source, dest: Path, dtype: str) -> str:
    # Without the dot, a relative path would be taken for the id of a model on the Hub.
    folder = json.dumps(str(dest) if dest.is_absolute() else f"./{dest}")
    lines = _pipeline(source, folder, dtype) if _has_pipeline(source) else _outputs(source, folder, dtype)
    steps = "// Save this as run.mjs. Then: npm install --ignore-scripts @huggingface/transformers && node run.mjs"
    return "\n".join([steps, *lines])


def _has_pipeline(source: Source) -> bool:
    if source.kind is Kind.QA and source.takes_types and not tokenizer_keys(source):
        return False
    if source.pretrained.config_keys.get("problem_type") == "regression":  # The pipeline would take a softmax.
        return False
    return source.kind in _PIPELINES and source.config.model_type in _PIPELINES[source.kind][1]


def _texts(source: Source) -> list[str]:
    """The example, as string literals."""
    if source.kind is Kind.MASKED_LM:
        return [json.dumps(f"The patient was given {source.tokenizer.special_tokens['mask_token']} for the pain.")]
    first, *rest = [_QUESTION, _TEXT] if source.kind in (Kind.QA, Kind.RERANKER) else [_TEXT]
    return [json.dumps(text) for text in (source.recipe.prompt() + first, *rest)]


def _pipeline(source: Source, folder: str, dtype: str) -> list[str]:
    arguments = _texts(source) + (['{ aggregation_strategy: "simple" }'] if source.kind is Kind.TAGGER else [])
    return [
        'import { pipeline } from "@huggingface/transformers";',
        f'const model = await pipeline("{_PIPELINES[source.kind][0]}", {folder}, {{ dtype: "{dtype}" }});',
        f"console.log(await model({', '.join(arguments)}));",
    ]


def _outputs(source: Source, folder: str, dtype: str) -> list[str]:
    text, *pair = _texts(source)
    options = ["truncation: true", *(f"text_pair: {second}" for second in pair)]
    if pair and source.takes_types:
        options.append("return_token_type_ids: true")
    names = ["start_logits", "end_logits"] if source.kind is Kind.QA else ["logits"]
    if source.kind is Kind.EMBEDDER:
        names = ["sentence_embedding" if source.pools else "last_hidden_state"]
    return [
        'import { AutoModel, AutoTokenizer } from "@huggingface/transformers";',
        f"const tokenizer = await AutoTokenizer.from_pretrained({folder});",
        f'const model = await AutoModel.from_pretrained({folder}, {{ dtype: "{dtype}" }});',
        f"const outputs = await model(tokenizer({text}, {{ {', '.join(options)} }}));",
        f"console.log({', '.join(f'outputs.{name}.tolist()' for name in names)});",
    ]
