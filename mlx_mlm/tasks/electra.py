"""ELECTRA's replaced-token detection: a generator fills the masks, and a discriminator finds the replaced tokens."""

import dataclasses
import functools
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.corpus import Corpus
from mlx_mlm.data.options import rate_ends
from mlx_mlm.data.packing import PADDING, Rows
from mlx_mlm.models.config import BertConfig, EncoderConfig
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import Embedding, MaskedLM
from mlx_mlm.objectives.base import Batch, Draw, Objective, Pass
from mlx_mlm.objectives.mlm import EVALUATION_SEED, MaskedLanguageModelling
from mlx_mlm.ops.gather import gather
from mlx_mlm.ops.masked_loss import LossSums, Targets, sampled_loss
from mlx_mlm.pretrained.config_files import CONFIG
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.families.base import DISCRIMINATOR, TOKEN
from mlx_mlm.pretrained.loading import GENERATOR, Pretrained, load
from mlx_mlm.pretrained.matrices import make_plain
from mlx_mlm.pretrained.new_models import config_of_layers, fresh
from mlx_mlm.pretrained.saving import save
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.tasks.base import Wording
from mlx_mlm.tasks.mlm import MaskedLMTask, check_companion
from mlx_mlm.tasks.train_settings import TrainSettings

logger = logging.getLogger(__name__)


def common_tables(discriminator: MaskedLM, generator: MaskedLM) -> dict[str, tuple[Embedding, Embedding]]:
    """The embedding tables that both models can share, by name. Empty if the token table cannot be shared."""
    models = (discriminator, generator)
    names = ["tokens", "types"]
    if len({getattr(model.config, "first_position", 0) for model in models}) == 1:
        names.append("positions")
    pairs = {
        name: (discriminator.embeddings[name], generator.embeddings[name])
        for name in names
        if all(name in model.embeddings for model in models)
    }
    pairs = {name: pair for name, pair in pairs.items() if pair[0].matrix.shape == pair[1].matrix.shape}
    return pairs if "tokens" in pairs else {}


class Pairing(nn.Module):
    """Holds the ``generator``, which owns the shared tables, and the discriminator's differences if disentangled.

    The discriminator's own tables stay frozen and unused, until :meth:`write_back` updates them.
    ``sharing`` is "shared", "disentangled" or "none". Tables that are to be shared must be equal already.
    """

    def __init__(self, discriminator: MaskedLM, generator: MaskedLM, sharing: str) -> None:
        super().__init__()
        self.generator = generator
        self.differences: dict[str, mx.array] = {}
        shared = []
        for name, (ours, theirs) in ({} if sharing == "none" else common_tables(discriminator, generator)).items():
            if not ours.trainable_parameters():  # Neither model changes it, so there is nothing to share.
                theirs.freeze()
                continue
            ours.freeze()
            shared.append(name)
            if sharing == "disentangled":
                self.differences[name] = ours.weight - theirs.weight
        self.shared = frozenset(shared)
        mx.eval(self.differences)

    def _look_up(self, name: str, ids: mx.array) -> mx.array:
        table = self.generator.embeddings[name]
        if name not in self.differences:
            return table(ids)
        return gather(mx.stop_gradient(table.weight), ids) + gather(self.differences[name], ids)

    @contextmanager
    def sharing_with(self, discriminator: MaskedLM) -> Iterator[None]:
        """Inside this context, the discriminator reads the shared tables."""
        embeddings = discriminator.embeddings
        own = {name: embeddings[name] for name in self.shared}
        try:
            for name in own:
                embeddings[name] = functools.partial(self._look_up, name)
            yield
        finally:
            for name, table in own.items():
                embeddings[name] = table

    def write_back(self, discriminator: MaskedLM) -> None:
        for name in self.shared:
            weight = self.generator.embeddings[name].weight
            weight = weight + self.differences[name] if name in self.differences else weight
            discriminator.embeddings[name].weight = weight
            mx.eval(weight)


DISCRIMINATOR_WEIGHT = 50.0
# Numbers of random streams, above those of the generator's dropout.
_DISCRIMINATOR = 1 << 16
_SAMPLING = 2 << 16


class Arrays(NamedTuple):
    masked: Inputs  # for the generator
    targets: Targets
    seeds: mx.array  # for sampling each slot's token
    original: Inputs  # for the discriminator, after the sampled tokens are inserted
    slots: mx.array  # each token's slot, or -1 if it is not a target
    real: mx.array  # 1 for each token, and 0 for padding


class ReplacedTokenDetection(MaskedLanguageModelling):
    """``discriminator`` has a classifier of one output. The options in ``masking`` are for the ``generator``."""

    def __init__(
        self,
        discriminator: MaskedLM,
        generator: MaskedLM,
        tokenizer: Tokenizer,
        *,
        sharing: str,
        weight: float = DISCRIMINATOR_WEIGHT,
        **masking: Any,
    ) -> None:
        self.generator = generator
        self.pairing = Pairing(discriminator, generator, sharing)
        super().__init__(discriminator, tokenizer, extras=self.pairing, **masking)
        self.weights = {"generator": 1.0, "discriminator": weight}

    def batch(self, rows: Rows, draw: Draw | None) -> Batch:
        masked = self.mask(rows, draw)
        inputs, targets = self.in_slots(rows, masked, draw)
        copies = len(masked.ids) // len(rows)
        streams = np.arange(copies).reshape(-1, 1, 1)
        chosen = masked.targets.reshape(-1)
        noise = (draw or Draw(EVALUATION_SEED, np.zeros((len(rows), 1), int))).noise
        seeds = noise(rows.keys, _SAMPLING + streams).reshape(-1)[chosen]
        real = np.tile(rows.documents.reshape(-1) != PADDING, copies)
        original = Inputs(
            mx.array(np.tile(rows.ids.reshape(-1), copies).astype(np.int32)),
            inputs.layout,
            noise=None if draw is None else mx.array(noise(rows.keys, _DISCRIMINATOR + streams).reshape(-1)),
        )
        arrays = Arrays(
            masked=inputs,
            targets=targets,
            seeds=mx.array(np.pad(seeds, (0, targets.ids.size - len(seeds)))),
            original=original,
            slots=mx.array(np.where(chosen, np.cumsum(chosen) - 1, -1).astype(np.int32)),
            real=mx.array(real.astype(np.float32)),
        )
        tokens = int(real.sum())
        return Batch(arrays, {"generator": len(seeds), "discriminator": tokens}, tokens // copies)

    def generate(self, arrays: Arrays, *, training: bool) -> tuple[LossSums, mx.array]:
        """The generator's loss, and the ids that the discriminator reads."""
        sums, samples = sampled_loss(
            self.generator.features(arrays.masked),
            *self.generator.vocabulary(),
            arrays.targets,
            arrays.seeds,
            smoothing=self.label_smoothing if training else 0.0,
            gradients="all" if training else "none",
        )
        drawn = samples[mx.maximum(arrays.slots, 0)]
        # The generator's table may be padded further than the discriminator's.
        usable = (arrays.slots >= 0) & (drawn < self.encoder.config.vocab_size)
        return sums, mx.where(usable, drawn, arrays.original.ids)

    def discriminate(self, inputs: Inputs) -> mx.array:
        """For each token, the log-odds that it was replaced."""
        with self.pairing.sharing_with(self.encoder):
            return self.encoder.classifier(self.encoder(inputs), inputs.noise).reshape(-1)

    def sums(self, arrays: Any, *, training: bool) -> dict[str, mx.array]:
        generated, ids = self.generate(arrays, training=training)
        logits = self.discriminate(arrays.original._replace(ids=ids))
        replaced = ids != arrays.original.ids
        flagged = (logits > 0) * arrays.real
        return {
            "generator": generated.loss,
            "discriminator": (mx.logaddexp(mx.where(replaced, -logits, logits), 0) * arrays.real).sum(),
            "correct": generated.correct,
            "replaced": replaced.astype(mx.float32).sum(),
            "flagged": flagged.sum(),
            "caught": (flagged * replaced).sum(),
        }

    def metrics(self, sums: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        targets, tokens = (max(1, counts.get(name, 0)) for name in ("generator", "discriminator"))
        generator = sums["generator"] / targets
        discriminator = sums["discriminator"] / tokens
        return {
            "loss": generator + self.weights["discriminator"] * discriminator,
            "discriminator_loss": discriminator,
            "precision": sums["caught"] / max(1, sums["flagged"]),
            "recall": sums["caught"] / max(1, sums["replaced"]),
            "replaced": sums["replaced"] / tokens,
            "generator_loss": generator,
            "generator_accuracy": sums["correct"] / targets,
        }

    def passes(self, arrays: Any) -> list[Pass]:
        return [Pass.of(self.encoder, arrays.original), Pass.of(self.generator, arrays.masked)]

    def write_back_weights(self) -> None:
        self.pairing.write_back(self.encoder)


_SHARING = {"shared": "shared embeddings", "disentangled": "disentangled embeddings", "none": "embeddings of its own"}


def generator_config(config: EncoderConfig, share: float | None) -> EncoderConfig:
    """A new generator for a discriminator of ``config``, with ``share`` of its width.

    For the BERT-like families it is an ELECTRA, whose projection lets a narrow model read a wide table. Other families
    get one of the same family, by default with the full width and half the depth, as in DeBERTaV3.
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
    if isinstance(config, BertConfig) and (bert_like or "embedding_size" not in family.fixed):
        sizes["embedding_size"] = config.embedding_width
        if bert_like:
            sizes |= {**FAMILIES["electra"].fixed, "model_type": "electra", "tie_word_embeddings": True}
            sizes |= {"max_position_embeddings": config.max_length, "type_vocab_size": config.type_vocab_size or 1}
    return config.with_sizes(**sizes)


def _wording(auto: str) -> Wording:
    return MaskedLMTask.wording._replace(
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


class ElectraTask(MaskedLMTask):
    fills_masks = False
    generator: Pretrained

    def head_options(self, config: EncoderConfig) -> Mapping[str, Any]:
        if DISCRIMINATOR in FAMILIES[config.model_type].heads:
            return {"task": DISCRIMINATOR}
        return {"task": TOKEN, "labels": ("replaced",)}

    def starting_model(self) -> Pretrained:
        pretrained = super().starting_model()
        # A new head's bias predicts the mask rate. If it started at 50%, its first gradients would
        # only push the whole encoder to predict "original".
        if not mx.any((out := pretrained.model.classifier.out).bias):
            rate = min(0.5, max(0.01, rate_ends(super().resolved(pretrained).mask_rate)[0]))
            out.bias = mx.array([math.log(rate / (1 - rate))])
        return pretrained

    def resolved(self, pretrained: Pretrained) -> TrainSettings:
        settings = super().resolved(pretrained)
        length = self.settings.max_seq_length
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
        # A resumed run's discriminator has been trained since, so the first choice is kept.
        if "sharing" not in self.resume_state:
            self.resume_state["sharing"] = self._sharing(pretrained)
        if self.resume_state["sharing"] != "none":
            self._copy_shared_tables(pretrained)
        return dataclasses.replace(
            settings,
            max_seq_length=length,
            embedding_sharing=self.resume_state["sharing"],
            discriminator_weight=settings.discriminator_weight or DISCRIMINATOR_WEIGHT,
        )

    def _sharing(self, pretrained: Pretrained) -> str:
        """By default, as much as can be shared without overwriting a trained table."""
        settings, model = self.settings, pretrained.model
        asked = settings.embedding_sharing
        tables = common_tables(model, self.generator.model).values()
        if asked == "none" or (not asked and not tables):
            return "none"
        if not tables:
            ours, theirs = (side.embeddings.tokens.matrix.shape for side in (model, self.generator.model))
            advice = "choose another --generator" if settings.generator else "leave out --generator-size"
            raise MlxMlmError(
                f"--embedding-sharing {asked} needs tables of one shape, but the model's is {ours} and the "
                f"generator's {theirs}. Use --embedding-sharing none, or {advice}."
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
        # A new discriminator's first gradients would damage a trained generator's table.
        disentangle = deberta or (settings.generator and settings.from_scratch)
        return asked or ("disentangled" if disentangle and not frozen else "shared")

    def _copy_shared_tables(self, pretrained: Pretrained) -> None:
        """Copy the shared tables to the model that has random weights."""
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
            sharing=self.resume_state["sharing"],
            weight=self.settings.discriminator_weight,
            **self.masking(pretrained.tokenizer, data),
        )

    def describe(self) -> str:
        config = self.generator.config
        shape = f"{counted(config.num_hidden_layers, 'layer')} and width {config.hidden_size}"
        which = self.settings.generator or f"a new generator of {shape},"
        return f"{super().describe()} for {which} with {_SHARING[self.resume_state['sharing']]}"

    def save_beside(self, pretrained: Pretrained, objective: Any, folder: Path) -> None:
        save(self.generator, folder / GENERATOR)
