"""``--objective electra``: which generator, and what it shares with the discriminator."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.corpus import Corpus
from mlx_mlm.data.masking_options import rate_ends
from mlx_mlm.models.config import BertConfig, EncoderConfig
from mlx_mlm.objectives.base import Objective
from mlx_mlm.objectives.electra import DISCRIMINATOR_WEIGHT, ReplacedTokenDetection
from mlx_mlm.objectives.sharing import common_tables
from mlx_mlm.pretrained.config_files import CONFIG
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.families.base import DISCRIMINATOR, TOKEN
from mlx_mlm.pretrained.loading import GENERATOR, Pretrained, load
from mlx_mlm.pretrained.matrices import make_plain
from mlx_mlm.pretrained.new_models import config_of_layers, fresh
from mlx_mlm.pretrained.saving import save
from mlx_mlm.training.methods.base import Wording
from mlx_mlm.training.methods.companions import check_companion
from mlx_mlm.training.methods.masked_lm import MaskedLMMethod
from mlx_mlm.training.settings import TrainSettings

logger = logging.getLogger(__name__)

_SHARING = {"shared": "shared embeddings", "disentangled": "disentangled embeddings", "none": "embeddings of its own"}


def generator_config(config: EncoderConfig, share: float | None) -> EncoderConfig:
    """A new generator for a discriminator of ``config``, with ``share`` of its width.

    For the BERT-like families it is an ELECTRA, whose projection lets a narrow model read a wide table. Any other
    has one of its own family, by default of the full width and half the depth, as in DeBERTaV3.
    """
    family = FAMILIES[config.model_type]
    bert_like = family.model == FAMILIES["electra"].model
    if share is None and not bert_like:
        return config_of_layers(config, range(-(-config.num_hidden_layers // 2)))
    share = share or (1 / 3 if config.hidden_size == 768 else 1 / 4)
    heads = max(1, round(share * config.num_attention_heads))
    width = 2 * heads * max(1, round(share * config.hidden_size / heads / 2))  # Rotary heads are of even width.
    inner = max(1, round(config.intermediate_size * width / config.hidden_size))
    sizes: dict[str, Any] = {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": inner}
    if isinstance(config, BertConfig):
        sizes["embedding_size"] = config.embedding_width
        if bert_like:
            sizes |= {**FAMILIES["electra"].fixed, "model_type": "electra", "tie_word_embeddings": True}
            sizes |= {"max_position_embeddings": config.max_length, "type_vocab_size": config.type_vocab_size or 1}
    return dataclasses.replace(config, **sizes)


def _wording(auto: str) -> Wording:
    return MaskedLMMethod.wording._replace(
        name="replaced-token detection (ELECTRA)",
        pipeline_tag="feature-extraction",  # A tagger's pipeline would take the softmax of the one output.
        python=(
            f"from transformers import {auto}, AutoTokenizer",
            "",
            'folder = "path/to/this/folder"  # The generator is a masked LM, in its subfolder "generator".',
            'inputs = AutoTokenizer.from_pretrained(folder)("The chef ate the meal.", return_tensors="pt")',
            f"replaced = {auto}.from_pretrained(folder)(**inputs).logits.sigmoid()",
        ),
        command="mlx-mlm finetune classify --model {} --data labelled.csv",
    )


class ElectraMethod(MaskedLMMethod):
    fills_masks = False
    generator: Pretrained

    def task_for(self, config: EncoderConfig) -> Mapping[str, Any]:
        if DISCRIMINATOR in FAMILIES[config.model_type].heads:
            return {"task": DISCRIMINATOR}
        return {"task": TOKEN, "labels": ("replaced",)}

    def starting_model(self) -> Pretrained:
        pretrained = super().starting_model()
        # A new head starts at the share that is replaced. At even odds, its first gradients would be spent on
        # bending the whole encoder to say "original".
        if not mx.any((out := pretrained.model.classifier.out).bias):
            rate = min(0.5, max(0.01, rate_ends(super().resolved(pretrained).mask_rate)[0]))
            out.bias = mx.array([math.log(rate / (1 - rate))])
        return pretrained

    def resolved(self, pretrained: Pretrained) -> TrainSettings:
        settings, length = super().resolved(pretrained), self.settings.max_seq_length
        self.wording = _wording(f"AutoModelFor{'TokenClassification' if pretrained.task == TOKEN else 'PreTraining'}")
        options: dict[str, Any] = {"seed": settings.seed + 2, "dropout": settings.dropout}
        if settings.generator:
            length = check_companion(settings, "generator", pretrained)
            self.generator = self.companions["generator"] = load(settings.generator, training=True, **options)
            make_plain(self.generator.model)
        else:
            if settings.model and (beside := pretrained.folder / GENERATOR).joinpath(CONFIG).is_file():
                logger.info("The generator is a new one. To go on with the model's own, give --generator %s.", beside)
            config = generator_config(pretrained.config, settings.generator_size)
            self.generator = fresh(config, pretrained.tokenizer, name=GENERATOR, **options)
        # A resumed run's discriminator has moved on from the generator that was given, and is not judged again.
        if "sharing" not in self.memo:
            self.memo["sharing"] = self._sharing(pretrained)
        if self.memo["sharing"] != "none":
            self._start_alike(pretrained)
        return dataclasses.replace(
            settings,
            max_seq_length=length,
            embedding_sharing=self.memo["sharing"],
            discriminator_weight=settings.discriminator_weight or DISCRIMINATOR_WEIGHT,
        )

    def _sharing(self, pretrained: Pretrained) -> str:
        """By default, as much as can be shared without overwriting a trained table."""
        settings, model = self.settings, pretrained.model
        asked, tables = settings.embedding_sharing, common_tables(model, self.generator.model).values()
        if asked == "none" or (not asked and not tables):
            return "none"
        if not tables:
            ours, theirs = (side.embeddings.tokens.matrix.shape for side in (model, self.generator.model))
            way = "choose another --generator" if settings.generator else "leave out --generator-size"
            raise MlxMlmError(
                f"--embedding-sharing {asked} needs tables of one shape, but the model's is {ours} and the "
                f"generator's {theirs}. Use --embedding-sharing none, or {way}."
            )
        frozen = not model.embeddings.tokens.trainable_parameters()
        if frozen and asked == "disentangled":
            raise MlxMlmError(
                "--embedding-sharing disentangled trains the embeddings, and --lora-rank and the --freeze flags "
                "freeze them. Use --embedding-sharing shared or none."
            )
        deberta = pretrained.config.model_type == "deberta-v2"
        both_trained = settings.generator and not settings.from_scratch
        if both_trained and not all(mx.array_equal(ours.merged(), theirs.weight) for ours, theirs in tables):
            if asked == "shared":
                raise MlxMlmError(
                    f"The embeddings of {settings.generator} and {settings.model} differ, so sharing one table would "
                    "ruin one of them. Use --embedding-sharing none, or disentangled, which keeps the difference."
                )
            return asked or ("disentangled" if deberta and not frozen else "none")
        # A new discriminator's first gradients would wear a trained generator's table down.
        apart = deberta or (settings.generator and settings.from_scratch)
        return asked or ("disentangled" if apart and not frozen else "shared")

    def _start_alike(self, pretrained: Pretrained) -> None:
        """A model of random weights takes the other's tables."""
        for ours, theirs in common_tables(pretrained.model, self.generator.model).values():
            if not self.settings.generator:
                theirs.set_matrix(ours.matrix)
            elif self.settings.from_scratch:
                ours.set_matrix(theirs.matrix)

    def objective(self, pretrained: Pretrained, data: Corpus) -> Objective:
        assert self.settings.discriminator_weight
        return ReplacedTokenDetection(
            pretrained.model,
            self.generator.model,
            pretrained.tokenizer,
            sharing=self.memo["sharing"],
            weight=self.settings.discriminator_weight,
            **self.masking(pretrained.tokenizer, data),
        )

    def describe(self) -> str:
        config = self.generator.config
        shape = f"{counted(config.num_hidden_layers, 'layer')} and width {config.hidden_size}"
        which = self.settings.generator or f"a new generator of {shape},"
        return f"{super().describe()} for {which} with {_SHARING[self.memo['sharing']]}"

    def save_beside(self, pretrained: Pretrained, objective: Any, folder: Path) -> None:
        save(self.generator, folder / GENERATOR)


METHOD = ElectraMethod
