"""``finetune ner``."""

import logging
import re
from collections.abc import Iterable, Sequence

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.labelled.examples import Example, Labelled
from mlx_mlm.data.labelled.habits import Habits
from mlx_mlm.data.labelled.reading import Item
from mlx_mlm.data.labelled.tagged import tagged_sentences
from mlx_mlm.data.labelled.tags import OUTSIDE, tags_of
from mlx_mlm.data.labelled.windows import encode_words, windows, with_leading_space
from mlx_mlm.data.readers.files import File, Notes, listing, printable
from mlx_mlm.objectives.base import Objective
from mlx_mlm.objectives.tagging import Tagging, Target
from mlx_mlm.pretrained.families.base import TOKEN
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.training.methods.base import Wording
from mlx_mlm.training.methods.finetuning import Finetuning
from mlx_mlm.training.settings.tasks.ner import NerSettings

logger = logging.getLogger(__name__)

_SHORTEST_WINDOW = 64


class Ner(Finetuning[NerSettings]):
    """Each window of a long sentence is an example of its own, so that no batch outgrows the memory plan."""

    head = TOKEN
    wording = Wording(
        name="fine-tuning as a tagger of named entities",
        pipeline_tag="token-classification",
        python=(
            "from transformers import pipeline",
            "",
            'tag = pipeline("token-classification", model="path/to/this/folder", aggregation_strategy="first")',
        ),
        command="mlx-mlm predict --model {} 'A text to find entities in.'",
        text="example",
        row="example",
        best="the best held-out F1",
    )

    def read_file(self, file: File, notes: Notes) -> Iterable[Item]:
        settings = self.settings
        names = re.findall(r"[^\s,\[\]'\"][^,\[\]'\"]*", settings.tag_names or "")  # A pasted list is read too.
        return tagged_sentences(file, notes, settings, settings.label_field, [name.strip() for name in names])

    def starting_model(self) -> Pretrained:
        types = sorted({span.type for item in self.items.given for span in item.value})
        if not types:
            raise MlxMlmError("The training data has no entities. Check --label-field.")
        pretrained = self.load((OUTSIDE, *(f"{place}-{kind}" for kind in types for place in "BI")))
        return _for_words(pretrained)

    def trained_model(self) -> Pretrained:
        return _for_words(super().trained_model())

    def resolved(self, pretrained: Pretrained) -> NerSettings:
        self.labels = {label: index for index, label in enumerate(pretrained.labels)}
        self.types = [label[2:] for label in self.labels if label[:2] == "B-" and f"I{label[1:]}" in self.labels]
        return self.settings

    def read(self, pretrained: Pretrained) -> Labelled:
        assert self.settings.max_seq_length
        data = super().read(pretrained)
        # A tagger does worse on longer text than it has seen.
        longest = max(data.train.length, data.valid.length if data.valid else 0, _SHORTEST_WINDOW)
        habits = Habits.learned([item.texts for item in self.items.given], min(longest, self.settings.max_seq_length))
        pretrained.config_keys |= habits.as_keys()
        return data

    def examples(self, pretrained: Pretrained, items: Sequence[Item], *, training: bool) -> list[Example]:
        length, examples, long = self.settings.max_seq_length, [], 0
        assert length
        for number, text in enumerate(encode_words(pretrained.tokenizer, [item.texts for item in items])):
            tags, parts = self._tags(items[number]), list(windows(pretrained.tokenizer, text, length))
            long += len(parts) > 1
            for piece, words, places in parts:
                examples.append(Example((piece,), Target(number, words.start, places.tolist(), tags[words])))
        if long:
            texts = counted(long, "training text" if training else "held-out text")
            made = counted(len(examples) - len(items) + long, "example")
            logger.info("Read in overlapping windows of %s tokens: %s, as %s.", f"{length:,}", texts, made)
        if not training and not any(item.value for item in items):
            logger.warning("The held-out examples have no entities, so their F1 is 0. Give other --valid-data.")
        return examples

    def _tags(self, item: Item) -> list[int]:
        if unseen := next((span for span in item.value if span.type not in self.types), None):
            known = listing([printable(kind, 40) for kind in self.types], limit=20)
            raise item.file.error(
                unseen.line,
                f'the type "{printable(unseen.type, 60)}" is not in the training data, whose types are {known}. '
                "Mend the tag, or add training examples of it.",
            )
        return [self.labels[tag] for tag in tags_of(item.value, len(item.texts))]

    def objective(self, pretrained: Pretrained, data: Labelled) -> Objective:
        words = sum(len(example.target.tags) for example in data.train.examples)
        share = words / sum(len(example.pieces[0].ids) for example in data.train.examples)
        return Tagging(pretrained.model, data.labels, share, self.settings.label_smoothing)

    def describe(self) -> str:
        return f"finding {counted(len(self.types), 'type')} of entity"


def _for_words(pretrained: Pretrained) -> Pretrained:
    pretrained.tokenizer = with_leading_space(pretrained.tokenizer)
    return pretrained


METHOD = Ner
