"""GGUF, the one file that llama.cpp reads. llama.cpp has the architectures, so this only names weights and sizes."""

import json
import logging
import shlex
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, PoolingType

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.exporting import ExportSettings, llama_cpp
from mlx_mlm.exporting.base import Format, NotChecked, Outputs, Sample, Written
from mlx_mlm.exporting.example import example_texts
from mlx_mlm.exporting.gguf_tokenizer import Inexpressible, Keys, tokenizer_keys
from mlx_mlm.exporting.source import Kind, Source
from mlx_mlm.models.config import BertConfig, EncoderConfig, ModernBertConfig, RotaryBertConfig
from mlx_mlm.ops.activation import SYNONYMS

log = logging.getLogger(__name__)

# For vectors, these are cosines of 0.9999 and 0.999.
FLOAT_TOLERANCE, Q8_TOLERANCE = 0.014, 0.045
_WRITER_KEY = "mlx_mlm.exported"
_Q8_BLOCK = 32
_POOLINGS = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_CASED_TEXT = "The café"
# llama.cpp's names for modules, and ours. A model need not have them all.
_OUTSIDE_LAYERS = {
    "token_embd": "embeddings.tokens",
    "token_types": "embeddings.types",
    "position_embd": "embeddings.positions",
    "token_embd_norm": "embeddings.norm",
    "output_norm": "final_norm",
}
_POST_NORM = {
    "attn_output": "attention_out",
    "attn_output_norm": "attention_norm",
    "ffn_down": "mlp_out",
    "layer_output_norm": "mlp_norm",
}
_HEAD = {"cls": "classifier.dense", "cls.norm": "classifier.norm", "cls.output": "classifier.out"}


class Architecture(NamedTuple):
    """One of llama.cpp's. It has no options but those in ``keys``."""

    name: str
    keys: Keys  # under its name
    layers: Mapping[str, str]  # its name for each module of a layer, and ours; it joins those with a + between them
    head: tuple[str, str] | None  # the pooling and the activation of its classifier


def _require_gelu(activation: str) -> None:
    """llama.cpp has the tanh form, which is close enough to the exact one."""
    if SYNONYMS.get(activation, activation) not in ("gelu", "gelu_new"):
        raise Inexpressible(f"its activation is {activation}, and llama.cpp would use GELU")


def _bert(source: Source) -> Architecture:
    config: Any = source.config
    if "projection" in source.model.embeddings or len(source.model.layers) < config.num_hidden_layers:
        raise Inexpressible("llama.cpp's BERT has no projection after the embeddings, and no shared layers")
    _require_gelu(config.hidden_act)
    layers = {"attn_q": "query", "attn_k": "key", "attn_v": "value", "ffn_up": "mlp_in", **_POST_NORM}
    return Architecture("bert", {"attention.layer_norm_epsilon": config.layer_norm_eps}, layers, ("cls", "tanh"))


def _nomic_bert(source: Source) -> Architecture:
    config: Any = source.config
    if config.layer_bias:
        raise Inexpressible(f"llama.cpp has no {config.model_type} model")
    if SYNONYMS.get(config.hidden_act, config.hidden_act) != "silu":
        raise Inexpressible(f"its activation is {config.hidden_act}, and llama.cpp would use SiLU")
    keys = {"attention.layer_norm_epsilon": config.layer_norm_eps, "rope.freq_base": float(config.rope_theta)}
    if config.rope_factor != 1:
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(config.rope_factor)}
    layers = {"attn_qkv": "query+key+value", "ffn_gate": "mlp_gate", "ffn_up": "mlp_up", **_POST_NORM}
    return Architecture("nomic-bert", keys, layers, None)


def _modernbert(source: Source) -> Architecture:
    config: Any = source.config
    _require_gelu(config.hidden_activation)
    has_head = source.kind is not Kind.EMBEDDER
    if config.norm_bias or config.attention_bias or config.mlp_bias or (has_head and config.classifier_bias):
        raise Inexpressible("it has biases, and llama.cpp's ModernBERT has none")
    is_global = [layer.radius is None for layer in source.model.layers]
    period = [*is_global, True].index(True, 1)
    if is_global != [index % period == 0 for index in range(len(is_global))]:
        raise Inexpressible("llama.cpp needs global attention in the first layer, and then at even steps")
    keys = {
        "attention.layer_norm_epsilon": config.norm_eps,
        "attention.sliding_window": config.local_attention,
        "attention.sliding_window_pattern": period,
        "rope.freq_base": float(config.global_rope_theta),
        "rope.freq_base_swa": float(config.local_rope_theta),
    }
    layers = {"attn_norm": "attention_norm", "attn_qkv": "qkv", "attn_output": "attention_out"}
    layers |= {"ffn_norm": "mlp_norm", "ffn_up": "mlp_in", "ffn_down": "mlp_out"}
    return Architecture("modern-bert", keys, layers, ("mean", "gelu"))


# By the exact class of the config.
_ARCHITECTURES: dict[type, Callable[[Source], Architecture]] = {
    BertConfig: _bert,
    ModernBertConfig: _modernbert,
    RotaryBertConfig: _nomic_bert,
}


def _embedder_keys(source: Source) -> Keys:
    pooling = source.recipe.pooling
    if len(pooling) > 1 or pooling[0] not in _POOLINGS:
        raise Inexpressible(f"it pools by {' and '.join(pooling)}, and llama.cpp only by one of {', '.join(_POOLINGS)}")
    if source.recipe.dense:
        raise Inexpressible("it has a Dense module after its pooling, and llama.cpp has none for an encoder")
    if not source.pools:
        raise Inexpressible("its pooling leaves out the prompt, and llama.cpp's cannot")
    return {"pooling_type": int(_POOLINGS[pooling[0]])}


def _classifier_keys(source: Source, architecture: Architecture) -> Keys:
    config, labels = source.model.classifier.config, source.pretrained.labels
    if architecture.head is None:
        raise Inexpressible(f"it is a {source.kind.value}, and llama.cpp's {architecture.name} has no head")
    if source.reads_pairs and _pairs_have_types(source):
        raise Inexpressible("it tells the texts of a pair apart by their token types, and llama.cpp sets them all to 0")
    activation = SYNONYMS.get(config.activation, config.activation).replace("gelu_new", "gelu")
    if (config.pooling, activation) != architecture.head:
        pooling, function = architecture.head
        raise Inexpressible(
            f"its classifier has {config.pooling} pooling and {activation}, and llama.cpp's has {pooling} pooling and "
            f"{function}"
        )
    if len(labels) > source.config.hidden_size:
        raise Inexpressible("llama.cpp gives at most one score for each number of the model's width")
    return {"pooling_type": int(PoolingType.RANK), "classifier.output_labels": list(labels)}


def _refusal(name: str, reason: object) -> MlxMlmError:
    return MlxMlmError(f"{name} cannot be exported to GGUF: {reason}. Use --to onnx.")


def _pairs_have_types(source: Source) -> bool:
    return source.takes_types and any(source.tokenizer.pair_types)


class Gguf(Format):
    is_file = True

    def __init__(self, source: Source, settings: ExportSettings) -> None:
        super().__init__(source.as_embedder() if source.kind is Kind.MASKED_LM else source, settings)
        self.length = self.source.tokenizer.conventions.max_length or source.config.max_length
        try:
            self.architecture, self.keys = self._described()
            self._check_case()
        except Inexpressible as reason:
            raise _refusal(source.name, reason) from None
        if source.kind is Kind.MASKED_LM:
            log.warning("llama.cpp cannot fill masks, so the file will hold only the encoder, and give embeddings.")
        if source.kind is Kind.CLASSIFIER and _pairs_have_types(source):
            log.warning("llama.cpp has no token types, so this classifier will be right only for single texts there.")

    @staticmethod
    def require_family(config: EncoderConfig, name: str) -> None:
        if type(config) not in _ARCHITECTURES:
            raise _refusal(name, f"llama.cpp has no {config.model_type} model")

    def _described(self) -> tuple[Architecture, Keys]:
        source, config = self.source, self.source.config
        if source.kind in (Kind.TAGGER, Kind.QA):
            raise Inexpressible(f"it is a {source.kind.value}, and llama.cpp has no head that scores each token")
        architecture = _ARCHITECTURES[type(config)](source)
        own = {
            "block_count": config.num_hidden_layers,
            "context_length": self.length,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": config.num_attention_heads,
            "attention.causal": False,
            **architecture.keys,
            **(_embedder_keys(source) if source.kind is Kind.EMBEDDER else _classifier_keys(source, architecture)),
        }
        # llama.cpp needs a count even if there is no table.
        vocabulary = tokenizer_keys(source.tokenizer, config.vocab_size) | {"token_type_count": 1}
        # By the name modern-bert, llama.cpp knows that [MASK] stands for the space before it too.
        keys: Keys = {_WRITER_KEY: True, "general.name": architecture.name}
        keys |= {f"{architecture.name}.{key}": value for key, value in own.items()}
        return architecture, keys | {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}

    def _check_case(self) -> None:
        """Older builds lower-case WordPiece and strip its accents, whatever the file says. So ask this one."""
        if all(self.keys.get(f"tokenizer.ggml.normalizer.{key}", True) for key in ("lowercase", "strip_accents")):
            return
        reason = "its tokenizer keeps capitals or accents, which"
        if not llama_cpp.is_installed():
            raise Inexpressible(f"{reason} only newer builds of llama.cpp do, and none is installed to check")
        with tempfile.NamedTemporaryFile() as file:
            self._save(Path(file.name), with_weights=False)
            ids = llama_cpp.token_ids(Path(file.name), _CASED_TEXT)
        if ids != self.source.tokenizer.backend.encode(_CASED_TEXT).ids:
            raise Inexpressible(f"{reason} the installed llama.cpp removes. Newer builds of it keep them")

    @staticmethod
    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            start = file.read(256)
        return start.startswith(b"GGUF") and _WRITER_KEY.encode() in start

    def write(self, place: Path) -> list[Written]:
        self._save(place)
        # On a rare text, ModernBERT magnifies the difference between llama.cpp's GELU and the exact one.
        is_rough = self.settings.quantize or self.architecture.name == "modern-bert"
        return [Written(place, Q8_TOLERANCE if is_rough else FLOAT_TOLERANCE)]

    def _save(self, path: Path, *, with_weights: bool = True) -> None:
        with closing(gguf.GGUFWriter(path, self.architecture.name)) as writer:
            for key, value in self.keys.items():
                # llama.cpp reads every single integer as unsigned.
                kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY if isinstance(value, bytes) else kind)
            quantized = bool(self.settings.quantize)
            writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0 if quantized else gguf.LlamaFileType.ALL_F32)
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            for name, array in self._tensors() if with_weights else ():
                stored = _stored_type(name, array, self.architecture) if quantized else GGMLQuantizationType.F32
                writer.add_tensor(name, gguf.quantize(array, stored), raw_dtype=stored)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()

    def _tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        source = self.source
        outside = _OUTSIDE_LAYERS if source.kind is Kind.EMBEDDER else _OUTSIDE_LAYERS | _HEAD
        names = {name: [ours] for name, ours in outside.items()}
        for index in range(len(source.model.layers)):
            for name, ours in self.architecture.layers.items():
                names[f"blk.{index}.{name}"] = [f"layers.{index}.{part}" for part in ours.split("+")]
        modules = {name: module for name, module in source.model.named_modules() if "weight" in module}
        for name, parts in names.items():
            if parts[0] not in modules:
                continue
            layers = [source.weights(modules[part]) for part in parts]
            weight = np.concatenate([layer.weight for layer in layers])
            if name == "position_embd":
                weight = weight[getattr(source.config, "first_position", 0) :][: self.length]
            yield f"{name}.weight", weight[:1] if name == "token_types" else weight
            if biases := [layer.bias for layer in layers if layer.bias is not None]:
                yield f"{name}.bias", np.concatenate(biases)

    def run(self, path: Path, samples: Sequence[Sample]) -> list[Outputs]:
        if not llama_cpp.is_installed():
            programs = f"{llama_cpp.SERVER} and {llama_cpp.TOKENIZE}"
            raise NotChecked(f"It was not checked, since that needs {programs} on the PATH: {llama_cpp.INSTALL}")
        self._compare_ids(path, samples)
        source = self.source
        with llama_cpp.serving(self._command(path, max(len(sample.ids) for sample in samples))) as server:
            if source.kind is Kind.RERANKER:
                return [{"logits": np.array([server.score(*sample.texts)], float)} for sample in samples]
            rows = [server.vector(self._as_one_text(sample), normalize=source.recipe.normalize) for sample in samples]
        if source.kind is Kind.CLASSIFIER:
            return [{"logits": np.array(row[: len(source.pretrained.labels)], float)} for row in rows]
        return [{"sentence_embedding": np.array(row[: source.recipe.truncate_dim], float)} for row in rows]

    def _as_one_text(self, sample: Sample) -> str:
        """The special tokens between the texts of a pair are written out."""
        tokenizer = self.source.tokenizer
        end = str(tokenizer.backend.id_to_token(tokenizer.suffix[0]))
        separator: str = end * (1 + self.keys["tokenizer.ggml.add_sep_token"])
        return separator.join(sample.texts)

    def _compare_ids(self, path: Path, samples: Sequence[Sample]) -> None:
        """The samples go in as one text, with their special tokens written out between them."""
        tokenizer = self.source.tokenizer
        start, end = (str(tokenizer.backend.id_to_token(index)) for index in tokenizer.prefix + tokenizer.suffix)
        theirs = llama_cpp.token_ids(path, (end + start).join(map(self._as_one_text, samples)))
        ours = np.concatenate([sample.ids for sample in samples]).tolist()
        if ours == theirs:
            return
        first = next(place for place in range(len(ours) + 1) if ours[place : place + 1] != theirs[place : place + 1])
        near = tokenizer.backend.decode(ours[max(0, first - 2) : first + 4], skip_special_tokens=False)
        raise MlxMlmError(
            f"llama.cpp splits the text near {near!r} into other tokens than {self.source.name} does, so the export "
            "was not kept. If your texts are like that, use --to onnx. Otherwise check it with other --data."
        )

    def _command(self, path: Path, length: int) -> list[str]:
        """An encoder must get a whole text in one batch, and by default a batch has only 512 tokens."""
        mode = "--reranking" if self.source.kind is Kind.RERANKER else "--embeddings"
        return [llama_cpp.SERVER, "-m", str(path), mode, "-c", str(length), "-b", str(length), "-ub", str(length)]

    def usage(self, dest: Path) -> str:
        source, recipe = self.source, self.source.recipe
        texts = example_texts(source)
        if source.kind is Kind.CLASSIFIER:  # The server has no route for labels.
            return shlex.join(["llama-embedding", "-m", str(dest), "--embd-normalize", "-1", "-p", "\\t".join(texts)])
        body: Keys = {"input": texts[0]} | ({} if recipe.normalize else {"embd_normalize": -1})
        route = "embeddings"
        if source.kind is Kind.RERANKER:
            route, body = "rerank", {"query": texts[0], "documents": texts[1:]}
        lines = [
            shlex.join(self._command(dest, self.length)),
            "# Then, in another terminal:",
            shlex.join(["curl", f"http://127.0.0.1:8080/v1/{route}", "-d", json.dumps(body)]),
        ]
        if recipe.truncate_dim:
            lines.append(f"# Keep the first {recipe.truncate_dim} numbers of each vector.")
        return "\n".join(lines)


def _stored_type(name: str, array: np.ndarray, architecture: Architecture) -> GGMLQuantizationType:
    """With --quantize. Vectors, the small tables and the head stay in float32, which llama.cpp needs for most."""
    if array.ndim == 1 or not name.startswith(("blk.", "token_embd.")):
        return GGMLQuantizationType.F32
    # llama.cpp rounds a Q8_0 layer's input too. In ModernBERT this one's has outliers, which cause half of the error.
    has_outliers = architecture.name == "modern-bert" and ".ffn_down." in name
    return GGMLQuantizationType.F16 if has_outliers or array.shape[1] % _Q8_BLOCK else GGMLQuantizationType.Q8_0
