"""What transformers.js needs of an ONNX export, and the lines of JavaScript that call one."""

import json
import logging
from pathlib import Path

from tokenizers import normalizers, pre_tokenizers

from mlx_mlm.exporting.example import example_texts
from mlx_mlm.exporting.source import Kind, Source

log = logging.getLogger(__name__)

_BERTS = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "electra", "deberta-v2", "mpnet")
# The task of each pipeline in transformers.js 4, and the model types that it takes. AutoModel takes any.
_PIPELINES = {
    Kind.MASKED_LM: ("fill-mask", (*_BERTS, "albert", "mobilebert", "modernbert")),
    Kind.CLASSIFIER: ("text-classification", (*_BERTS, "albert", "mobilebert", "modernbert")),
    Kind.QA: ("question-answering", (*_BERTS, "albert", "mobilebert")),
}
# The pipeline for taggers reads the tags of a word's later tokens, which are not trained, and joins separate entities.
_TAGGING = r"""
const text = %(text)s;
const words = [...text.matchAll(/\p{sc=Han}|[\p{L}\p{M}\p{N}]+|\S/gu)];
const [logits] = (await model(tokenizer(words.map(([word]) => ` ${word}`).join("")))).logits.tolist();
const entities = [];
let token = %(first)d, entity = null; // A word's tag is that of its first token.
for (const { 0: word, index } of words) {
  const tag = model.config.id2label[logits[token].indexOf(Math.max(...logits[token]))];
  const label = tag.replace(/^[BIESLU]-/, "");
  if (tag === "O") entity = null;
  else if (entity?.label !== label || /^[BSU]-/.test(tag)) entities.push((entity = { label, start: index }));
  if (entity) entity.text = text.slice(entity.start, index + word.length);
  token += tokenizer.tokenize(` ${word}`).length;
}
console.log(entities);
""".strip()


def tokenizer_keys(source: Source) -> dict[str, str]:
    """Name BERT's tokenizer class, if it has the same steps. Under the generic one, a pair gets no token types."""
    backend = source.tokenizer.backend
    is_berts = (
        source.tokenizer.subword_prefix == "##"
        and isinstance(backend.normalizer, normalizers.BertNormalizer)
        and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
    )
    return {"tokenizer_class": "BertTokenizer"} if source.takes_types and is_berts else {}


def warn_of_other_tokens(source: Source) -> None:
    if source.has_single_words:
        log.warning(
            "This tokenizer has added words that match only as whole words. transformers.js also finds them inside "
            "longer words, which then get other tokens than the model was trained on. Python's tokenizers are right."
        )


def usage(source: Source, dest: Path, dtype: str) -> str:
    # Without the dot, a relative path would be taken for the id of a model on the Hub.
    folder = json.dumps(str(dest) if dest.is_absolute() else f"./{dest}")
    lines = _pipeline(source, folder, dtype) if _has_pipeline(source) else _outputs(source, folder, dtype)
    steps = "// Save this as run.mjs. Then: npm install --ignore-scripts @huggingface/transformers && node run.mjs"
    return "\n".join([steps, *lines])


def _has_pipeline(source: Source) -> bool:
    if source.kind is Kind.QA and source.takes_types and not tokenizer_keys(source):
        return False
    if source.kind is Kind.CLASSIFIER and source.reads_pairs:  # The pipeline takes only single texts.
        return False
    if source.pretrained.config_keys.get("problem_type") == "regression":  # The pipeline would take a softmax.
        return False
    return source.kind in _PIPELINES and source.config.model_type in _PIPELINES[source.kind][1]


def _texts(source: Source) -> list[str]:
    """The example, as string literals."""
    return [json.dumps(text) for text in example_texts(source)]


def _pipeline(source: Source, folder: str, dtype: str) -> list[str]:
    is_multi_label = source.pretrained.config_keys.get("problem_type") == "multi_label_classification"
    arguments = _texts(source) + (["{ top_k: null }"] if source.kind is Kind.CLASSIFIER and is_multi_label else [])
    return [
        'import { pipeline } from "@huggingface/transformers";',
        f'const model = await pipeline("{_PIPELINES[source.kind][0]}", {folder}, {{ dtype: "{dtype}" }});',
        f"console.log(await model({', '.join(arguments)}));",
    ]


def _outputs(source: Source, folder: str, dtype: str) -> list[str]:
    text, *pair = _texts(source)
    loading = [
        'import { AutoModel, AutoTokenizer } from "@huggingface/transformers";',
        f"const tokenizer = await AutoTokenizer.from_pretrained({folder});",
        f'const model = await AutoModel.from_pretrained({folder}, {{ dtype: "{dtype}" }});',
    ]
    if source.kind is Kind.TAGGER:
        return [*loading, _TAGGING % {"text": text, "first": len(source.tokenizer.prefix)}]
    options = ["truncation: true", *(f"text_pair: {second}" for second in pair)]
    if pair and source.takes_types:
        options.append("return_token_type_ids: true")
    names = ["start_logits", "end_logits"] if source.kind is Kind.QA else ["logits"]
    if source.kind is Kind.EMBEDDER:
        names = ["sentence_embedding" if source.pools else "last_hidden_state"]
    return [
        *loading,
        f"const outputs = await model(tokenizer({text}, {{ {', '.join(options)} }}));",
        f"console.log({', '.join(f'outputs.{name}.tolist()' for name in names)});",
    ]
