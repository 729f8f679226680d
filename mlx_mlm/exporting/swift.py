"""What swift-transformers needs of a Core ML export, and the lines of Swift that call one."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from mlx_mlm.exporting.example import example_texts
from mlx_mlm.exporting.source import Source

log = logging.getLogger(__name__)

INPUT = "input_ids"
# It chooses its algorithm by the name of the class, and takes the generic class for BPE.
_CLASSES = {"WordPiece": "BertTokenizer", "Unigram": "XLMRobertaTokenizer"}


def tokenizer_keys(source: Source) -> dict[str, str]:
    name = _CLASSES.get(type(source.tokenizer.backend.model).__name__)
    return {"tokenizer_class": name} if name else {}


def warn_of_other_tokens(source: Source) -> None:
    if source.has_single_words or getattr(source.tokenizer.backend.model, "ignore_merges", False):
        log.warning(
            "This tokenizer has added words that match only as whole words, and swift-transformers has no such rule. "
            "It may give texts with those words other tokens than the model was trained on."
        )


def usage(source: Source, dest: Path, package: str, lengths: Sequence[int], outputs: Iterable[str]) -> str:
    """``package`` is a path within ``dest``."""
    tokenizer = source.tokenizer
    text, *pair = map(_literal, example_texts(source))
    encoding = [f"var ids = tokenizer.encode(text: {text})"]
    if pair:
        between = tokenizer.pair_ids[len(tokenizer.prefix) + 1 + len(tokenizer.suffix) : -1 - len(tokenizer.suffix)]
        encoding += [f"ids += {between}"] if between else []
        encoding += [f"ids += tokenizer.encode(text: {pair[0]}).dropFirst({len(tokenizer.prefix)})"]
    place = "folder" if package == "." else f"folder.appending(path: {_literal(package)})"
    return "\n".join(
        [
            "import CoreML",
            "import Tokenizers  // from the package swift-transformers",
            "",
            f"let folder = URL(filePath: {_literal(str(dest))})",
            "let tokenizer = try await AutoTokenizer.from(modelFolder: folder)",
            f"let compiled = try await MLModel.compileModel(at: {place})",
            "let model = try MLModel(contentsOf: compiled)",
            *encoding,
            f"let lengths = {list(lengths)}",
            'guard let length = lengths.first(where: { $0 >= ids.count }) else { fatalError("Too many tokens") }',
            f"ids += Array(repeating: {tokenizer.pad_id}, count: length - ids.count)",
            "let input = MLMultiArray(MLShapedArray(scalars: ids.map { Int32($0) }, shape: [1, length]))",
            f'let features = try MLDictionaryFeatureProvider(dictionary: ["{INPUT}": input])',
            "let output = try await model.prediction(from: features)",
            *(f'print(output.featureValue(for: "{name}")!.multiArrayValue!)' for name in outputs),
        ]
    )


def _literal(text: str) -> str:
    escaped = (c if c.isprintable() and c not in '"\\' else f"\\u{{{ord(c):x}}}" for c in text)
    return f'"{"".join(escaped)}"'
