"""Fine-tuning on pairs of a source and a target."""

import dataclasses
import logging
import math
from collections.abc import Sequence

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.labelled.examples import Example, Labelled, PieceEncoder
from mlx_mlm.data.labelled.reading import Item
from mlx_mlm.data.unknown import UNKNOWN_SHARE_TO_WARN
from mlx_mlm.inference.generation import Decoding, checkpoint_decoding
from mlx_mlm.inference.generation.prompts import PromptEncoder
from mlx_mlm.models.config import Ability
from mlx_mlm.objectives.base import Objective
from mlx_mlm.pretrained.families import require
from mlx_mlm.pretrained.generation_kind import DECODER, DIFFUSION, UNILM, GenerationKind, generation_kind, knows_pairs
from mlx_mlm.pretrained.loading import Pretrained, config_of, load
from mlx_mlm.pretrained.text_files import to_json
from mlx_mlm.tasks.base import Finetuning, Wording
from mlx_mlm.tasks.generate import TARGET_TOKENS, WriterSettings
from mlx_mlm.tasks.generate.objectives import WRITINGS, Pair
from mlx_mlm.tasks.generate.scoring import Scorer, reference_for

logger = logging.getLogger(__name__)

WRITTEN_IN_A_RUN = 200  # the most held-out texts that one evaluation writes. Writing takes far longer than the loss.
_IN_TRANSFORMERS = (
    "from transformers import AutoModelForSeq2SeqLM, AutoTokenizer",
    "",
    'tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")',
    'model = AutoModelForSeq2SeqLM.from_pretrained("path/to/this/folder")',
    'written = model.generate(**tokenizer("A source text.", return_tensors="pt"))',
    "print(tokenizer.decode(written[0], skip_special_tokens=True))",
)


class Generate(Finetuning[WriterSettings]):
    wording = Wording(
        name="fine-tuning on pairs of a source and a target",
        pipeline_tag="text-generation",
        python=("import mlx_mlm", "", 'print(mlx_mlm.generate("A source text.", model="path/to/this/folder")[0].text)'),
        command="mlx-mlm generate --model {} 'A source text.'",
        library="mlx",
        text="pair",
        row="pair",
        held_out=f". Texts were written for up to {WRITTEN_IN_A_RUN} of them",
    )
    kind: str  # a key of WRITINGS
    is_training = True  # False for ``eval``

    def starting_model(self) -> Pretrained:
        settings = self.settings
        _ = self.items  # Data that is refused should cost no download.
        config = config_of(settings.origin)[0]
        if Ability.SCORES_MASKS not in config.abilities:
            require(Ability.DECODES, config.model_type, settings.model, "Or choose an encoder such as BERT.")
        return load(settings.origin, training=True, seed=settings.seed, dropout=settings.dropout)

    def trained_model(self) -> Pretrained:
        pretrained, self.is_training = super().trained_model(), False
        if Ability.DECODES not in pretrained.config.abilities and not knows_pairs(pretrained.config_keys):
            raise MlxMlmError(f"{pretrained.name} was not trained on pairs. Use `mlx-mlm finetune generate` first.")
        return pretrained

    def resolved(self, pretrained: Pretrained) -> WriterSettings:
        settings, most = self.settings, pretrained.config.max_length
        if len(pretrained.tokenizer.suffix) != 1:
            raise MlxMlmError(
                "To learn when to stop, a model needs a tokenizer that ends a text with one special token, such as "
                f"[SEP]. That of {settings.origin} does not. Choose another --model."
            )
        if Ability.DECODES in pretrained.config.abilities:
            self.kind = DECODER
            self.wording = self.wording._replace(python=_IN_TRANSFORMERS, library="transformers")
        else:
            recorded = generation_kind(pretrained.config_keys, pretrained.name)
            self.kind = recorded.kind if recorded else UNILM
            most = most // 2 - 1  # `generate` keeps no more room than this after a source.
        if (settings.max_target_length or 0) > most:
            raise MlxMlmError(
                f"--max-target-length is {settings.max_target_length}, but {settings.origin} writes at most {most} "
                "tokens. Lower it."
            )
        length = settings.max_target_length or min(most, self._default_target_length(pretrained))
        return dataclasses.replace(settings, max_target_length=length)

    def _default_target_length(self, pretrained: Pretrained) -> int:
        if not self.is_training:
            return checkpoint_decoding(pretrained).max_tokens
        pieces = PieceEncoder(pretrained.tokenizer, TARGET_TOKENS)([(item.value,) for item in self.items.given])
        return 8 * math.ceil(max(len(piece.ids) for piece in pieces) / 8)

    def generation_kind(self, pretrained: Pretrained) -> GenerationKind:
        return GenerationKind(self.kind, pairs=True)

    def read(self, pretrained: Pretrained) -> Labelled:
        """The starting model's generation config is replaced. Its lengths and its rules were for another task."""
        tokenizer = pretrained.tokenizer
        keys = {"max_new_tokens": self.settings.max_target_length}
        keys |= {"eos_token_id": tokenizer.suffix[0], "pad_token_id": tokenizer.pad_id}
        if self.kind == DECODER:
            keys["decoder_start_token_id"] = pretrained.config.start_id  # type: ignore[attr-defined]
            keys |= {"forced_bos_token_id": tokenizer.prefix[0]} if tokenizer.prefix else {}
        if (written := to_json(keys).encode()) != pretrained.generation_config:
            pretrained.generation_config = written
            pretrained.portable = False  # An adapter has no such file, so it needs a base with the new one.
        return super().read(pretrained)

    def examples(self, pretrained: Pretrained, items: Sequence[Item], *, training: bool) -> list[Example]:
        tokenizer, limit = pretrained.tokenizer, self.settings.max_target_length
        assert limit
        encode_sources = PromptEncoder(pretrained, Decoding(limit), self.settings.max_seq_length)
        encode_targets = PieceEncoder(tokenizer, limit if self.kind == DECODER else limit + len(tokenizer.prefix))
        sources = encode_sources([item.texts[0] for item in items])
        targets = encode_targets([(item.value,) for item in items])
        encode_sources.warn()
        if encode_targets.cut:
            cut = counted(encode_targets.cut, "target")
            logger.warning("Cut to %s tokens: %s. --max-target-length sets the limit.", f"{limit:,}", cut)
        unknown = encode_targets.unknown
        if training and unknown.unknown > UNKNOWN_SHARE_TO_WARN * unknown.tokens:
            logger.warning(
                "The model cannot write much of the targets: %s of their %s tokens are outside its vocabulary. "
                "Choose a --model for their language.",
                *(f"{unknown.unknown:,}", f"{unknown.tokens:,}"),
            )
        written = 0 if training else min(len(items), WRITTEN_IN_A_RUN) if self.is_training else len(items)
        evenly_spaced = (number * len(items) // written for number in range(written))
        references = {index: reference_for(items[index].value, tokenizer) for index in evenly_spaced}
        pieces = WRITINGS[self.kind].pieces
        return [
            Example(pieces(source, target, tokenizer, limit), Pair(len(source.ids), references.get(index)))
            for index, (source, target) in enumerate(zip(sources, targets, strict=True))
        ]

    def objective(self, pretrained: Pretrained, data: Labelled) -> Objective:
        """Held-out texts are written as `generate` writes them by default."""
        assert self.settings.max_target_length
        limit, decoding = self.settings.max_target_length, checkpoint_decoding(pretrained)
        if self.kind == DIFFUSION:
            decoding = Decoding(limit)
        elif limit != decoding.max_tokens:
            decoding = decoding._replace(max_tokens=limit, max_length=None)
        return WRITINGS[self.kind](pretrained, data, Scorer(pretrained, decoding), self.settings.label_smoothing)

    def describe(self) -> str:
        return f"writing up to {self.settings.max_target_length} tokens {WRITINGS[self.kind].way}"
