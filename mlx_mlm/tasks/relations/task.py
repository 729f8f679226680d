"""Training a classifier of texts in which two entities are marked (Zhou and Chen 2022), and its micro F1."""

import dataclasses
import itertools
import logging
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from mlx_mlm.common.errors import MlxMlmError, ReadError
from mlx_mlm.common.units import counted
from mlx_mlm.data.files import File, Notes, printable
from mlx_mlm.data.labelled.examples import Example, Labelled
from mlx_mlm.data.labelled.reading import Item
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.inputs import Input
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Objective
from mlx_mlm.objectives.breakdown import Breakdown, Mistake
from mlx_mlm.pretrained.loading import Pretrained, config_of
from mlx_mlm.tasks.base import Result, Wording
from mlx_mlm.tasks.classify.reading import Numbering
from mlx_mlm.tasks.classify.task import OneLabel, outcomes_in, unknown_to_teacher
from mlx_mlm.tasks.relations import RelationPredictSettings, RelationSettings, reading
from mlx_mlm.tasks.relations.pairs import UNTYPED, Pair, Pairing
from mlx_mlm.tasks.relations.prediction import Candidates, PairEncoder, find_relations, pair_logits, pairing_of, parsed
from mlx_mlm.tasks.relations.reading import Judged
from mlx_mlm.tasks.teaching import Student, softmax

logger = logging.getLogger(__name__)


class Relating(OneLabel):
    """The metrics leave out the class ``none``. ``missed`` are the classes of relations that no example shows."""

    selection_metrics = ("f1",)

    def __init__(self, model: MaskedLM, none: int | None, missed: Sequence[int], label_smoothing: float) -> None:
        super().__init__(model, label_smoothing)
        self.none, self.missed = none, missed

    def measure(self, predicted: list[int], expected: list[int]) -> dict[str, float]:
        agreed = [ours for ours, theirs in zip(predicted, expected, strict=True) if ours == theirs]
        right, found, wanted = (
            np.bincount(np.array([each for each in classes if each != self.none], int), minlength=self.outputs)
            for classes in (agreed, predicted, [*expected, *self.missed])
        )
        both = found + wanted
        return {
            "f1": float(2 * right.sum() / max(1, both.sum())),
            "precision": float(right.sum() / max(1, found.sum())),
            "recall": float(right.sum() / max(1, wanted.sum())),
            "macro_f1": float(np.mean(2 * right[both > 0] / both[both > 0])) if both.any() else 0.0,
        }


class Relations(Student[RelationSettings]):
    wording = Wording(
        name="fine-tuning to relate entities",
        pipeline_tag="text-classification",
        python=(
            "from transformers import pipeline",
            "",
            'relate = pipeline("text-classification", model="path/to/this/folder")',
        ),
        command="",
        text="pair",
        row="pair",
        best="the best held-out F1",
    )

    has_classes = True
    held_out: Sequence[Item] = ()  # one for each held-out example
    missed: Sequence[int] = ()

    def accepts_teacher(self, task: str | None) -> bool:
        return task in ("relations", "classify")

    def starting_model(self) -> Pretrained:
        settings, given = self.settings, self.items.given
        if settings.teacher:
            labels, taught = self.teacher.pretrained.labels, self.teacher.task.pairing
            none_label = reading.none_label_among(labels, settings.none_label or taught.none_label)
            numbering = Numbering(labels)
            for item in given:
                if numbering.find(name := item.value.label or none_label or reading.NO_RELATION) is None:
                    raise unknown_to_teacher(item, name, labels)
        else:
            labels, none_label = reading.labels_of(given, settings.none_label)
        pretrained = self.load(labels)
        none_label = none_label and reading.none_label_among(pretrained.labels, none_label)
        pairing = self._learned_pairing(pretrained.labels, none_label) if given else self.teacher.task.pairing
        pretrained.config_keys |= pairing.as_keys() | {"problem_type": "single_label_classification"}
        if none_label is None:
            logger.info("No label means that two entities are unrelated, so F1 is the accuracy. See --none-label.")
        else:
            logger.info("F1 leaves out the label %s.", none_label)
        return pretrained

    def _learned_pairing(self, labels: Sequence[str], none_label: str | None) -> Pairing:
        judged: list[Judged] = [item.value for item in self.items.given]
        types = {span.type for each in judged for span in (each.pair.head, each.pair.tail)}
        numbering = Numbering(labels)
        none = numbering.find(none_label) if none_label else None
        related = [each.pair for each in judged if each.label and numbering.find(each.label) != none]
        type_pairs = tuple(sorted({(pair.head.type, pair.tail.type) for pair in related}))
        return Pairing(
            none_label,
            self.settings.sentences or 1,
            text_order=all(each.source != "document" and each.pair.head[:2] <= each.pair.tail[:2] for each in judged),
            type_pairs=type_pairs if type_pairs and len(types) > 1 and UNTYPED not in types else None,
        )

    def read_test_data(self) -> None:
        """Entities are paired as in training."""
        stored = Pairing.from_keys(config_of(self.settings.origin)[1], self.settings.origin)
        self.settings = dataclasses.replace(self.settings, sentences=self.settings.sentences or stored.sentences)
        super().read_test_data()

    def resolved(self, pretrained: Pretrained) -> RelationSettings:
        self.pairing = pairing_of(pretrained, self.settings)
        self.numbering = Numbering(pretrained.labels)
        none_label = self.pairing.none_label
        self.none = None if none_label is None else pretrained.labels.index(none_label)
        types = [f"* {kind} * " for kind in self.pairing.type_pairs[0]] if self.pairing.type_pairs else ["", ""]
        sample = f"<< {types[0]}This >> acts on [[ {types[1]}that ]]."
        self.wording = self.wording._replace(
            python=(*type(self).wording.python, f"relate({sample.replace('`', '')!r})"),
            command=f"mlx-mlm predict --model {{}} {shlex.quote(printable(sample).replace('{}', ''))}",
        )
        return self.settings

    def _is_shown(self, item: Item) -> bool:
        """Whether ``predict`` would ask the model about this pair."""
        judged = item.value
        return judged.can_be_found and (judged.source != "document" or self.pairing.may_be_related(*judged.pair[1:]))

    def _number(self, item: Item) -> int:
        if item.value.label is not None:
            return self.numbering(item, item.value.label)
        if self.none is None:
            raise item.error(
                "two entities here have no relation, and the model has no label for that. "
                "Give a row for each related pair, or name the label with --none-label."
            )
        return self.none

    def examples(self, pretrained: Pretrained, items: Sequence[Item], *, training: bool) -> list[Example]:
        assert self.settings.max_seq_length
        shown = list(filter(self._is_shown, items))
        if not training:
            self.held_out = shown
            self.missed = [self._number(item) for item in items if item.value.label and not self._is_shown(item)]
        elif unrelated := sum(item.value.can_be_found for item in items) - len(shown):
            logger.info("Left out %s whose types never have a relation.", counted(unrelated, "pair"))
        if training and not any(item.value.label for item in shown):
            raise MlxMlmError("No training relation joins two entities within --sentences. Raise it.")
        encode = PairEncoder(pretrained.tokenizer, self.pairing, self.settings.max_seq_length)
        pieces = encode(item.value.pair for item in shown)
        encode.warn()
        return [Example((piece,), self._number(item)) for piece, item in zip(pieces, shown, strict=True)]

    def unlabelled_items(self, file: File, line: int, texts: Any) -> Iterator[Item]:
        try:
            found = parsed(texts, "Mark them, or give --unlabelled what `mlx-mlm predict --json` prints for a tagger.")
            pairs = [found] if isinstance(found, Pair) else Candidates(found, self.pairing).pairs()
        except MlxMlmError as error:
            raise ReadError(f"{file.name}, line {line}: {error}") from None
        return (Item(file, line, (pair.text,), Judged(pair, self.numbering.labels[0], "row")) for pair in pairs)

    def soft_targets(
        self, teacher: "Relations", forward: Forward, items: Sequence[Item], examples: Sequence[Example]
    ) -> Iterator[np.ndarray]:
        assert teacher.settings.max_seq_length
        encode = PairEncoder(forward.pretrained.tokenizer, teacher.pairing, teacher.settings.max_seq_length)
        for logits in pair_logits(forward, encode, (item.value.pair for item in items if self._is_shown(item))):
            yield softmax(logits[None] / self.temperature)

    def run_over(self, pretrained: Pretrained, items: Sequence[Item]) -> None:
        list(
            find_relations(
                pretrained,
                [item.value.pair for item in items],
                RelationPredictSettings(none_label=self.pairing.none_label),
            )
        )

    def objective(self, pretrained: Pretrained, data: Labelled) -> Objective:
        return Relating(pretrained.model, self.none, self.missed, self.settings.label_smoothing)

    def describe(self) -> str:
        return f"choosing one of {len(self.numbering.labels):,} relations"

    def breakdown(self, objective: Relating, tallies: Sequence[Any], mistakes: int) -> Breakdown:
        labels = self.numbering.labels
        names = [None if number == self.none else label for number, label in enumerate(labels)]
        outcomes = outcomes_in(tallies)
        pairs = [(names[each.expected], names[each.predicted]) for each in outcomes]
        pairs += [(names[number], None) for number in self.missed]
        wrong = (
            Mistake(
                text=item.value.pair.marked(typed=False)[0],
                expected=names[outcome.expected],
                predicted=names[outcome.predicted],
                score=outcome.confidence,
                file=item.file.name,
                line=item.line,
            )
            for item, outcome in zip(self.held_out, outcomes, strict=True)
            if outcome.predicted != outcome.expected
        )
        return Breakdown.of(labels, (pair for pair in pairs if pair != (None, None)), wrong, mistakes)

    @classmethod
    def read_inputs(cls, file: File, notes: Notes, settings: RelationPredictSettings) -> Iterator[Input]:
        return itertools.starmap(Input, reading.inputs_of(file, notes, settings))

    @classmethod
    def predict(
        cls, pretrained: Pretrained, inputs: Iterable[Any], settings: RelationPredictSettings
    ) -> Iterator[Result]:
        return find_relations(pretrained, inputs, settings)
