"""Which task a checkpoint was trained for: from the class that config.json names, or else from its tensors."""

import re
from collections.abc import Collection, Mapping

from mlx_mlm.common.settings import TAGGER_KEY
from mlx_mlm.pretrained.families.base import (
    ENCODER,
    MASKED_LM,
    SENTENCES,
    SEQUENCE,
    TOKEN,
    BadValue,
    Family,
    Head,
    Keys,
    class_named,
)
from mlx_mlm.pretrained.tasks import labels_in
from mlx_mlm.pretrained.tensor_names import BIAS
from mlx_mlm.pretrained.weight_files import Stored

# How the names of transformers' classifiers begin.
CLASSIFIERS = ("classifier.", "pre_classifier.", "qa_outputs.", "classification_head.")
_TAG = re.compile(r"[BIESLU]-.")
_TAGGER_CLASS = re.compile(r"Token|Tagg|Labell?ing|NER|Ner(?![a-z])")


def has_masked_lm_head(family: Family, names: Collection[str]) -> bool:
    """A partial head counts, so that its missing tensors are reported."""
    if any(name.startswith(CLASSIFIERS) for name in names):  # ModernBERT's classifiers keep part of that head.
        return family.hf_name(BIAS) in names or family.bias_alias in names
    head = tuple(family.heads[MASKED_LM].names.values())
    return family.implied_head or any(name.startswith(head) for name in names)


def stored_task(family: Family, keys: Keys, tensors: Mapping[str, Stored]) -> str:
    """A checkpoint whose head is none of ours counts as an encoder."""
    named = family.task_named(keys)
    has_head = has_masked_lm_head(family, tensors)
    if named and family.head(named).classifier and (has_head or named != SENTENCES):
        return named
    if named == MASKED_LM and has_head:
        return MASKED_LM
    # gte-multilingual-base is an embedder with a second head, and names a class for each.
    has_spare_head = family.published_type and named == ENCODER and len(keys["architectures"]) > 1
    if has_spare_head or all(map(family.is_in_encoder, tensors)):
        return MASKED_LM if has_head else ENCODER
    heads = {
        task: head
        for task, head in {**family.heads, **family.task_heads}.items()
        if head.classifier and not head.predicts_tokens
    }
    fitting = [task for task, head in heads.items() if _fits(head, keys, tensors)]
    # A config that was saved beside a state dict often names the class of the base model, which says nothing.
    kind = "" if named else class_named(keys)
    hinted = [task for task, head in heads.items() if head.architecture.partition("For")[2] in kind]
    if hinted or has_head or "MultipleChoice" in kind:
        return next((task for task in hinted if task in fitting), MASKED_LM if has_head else ENCODER)
    if TOKEN in fitting and (_has_tags(keys) or _TAGGER_CLASS.search(kind)):
        return TOKEN
    if SEQUENCE in fitting:
        return SEQUENCE
    # In a class of the user's own, one linear layer may as well read a pooled vector as each token.
    return next((task for task in fitting if task != TOKEN or not kind), ENCODER)


def _fits(head: Head, keys: Keys, tensors: Mapping[str, Stored]) -> bool:
    """Whether every layer of the head is there, and the last has an output for each label."""
    if not all(f"{module}.weight" in tensors for module in head.names.values()):
        return False
    try:
        outputs = head.outputs or len(labels_in(keys))
    except BadValue:
        return False
    return tensors[f"{head.names['classifier.out']}.weight"].shape[:1] == (outputs,)


def _has_tags(keys: Keys) -> bool:
    return TAGGER_KEY in keys or any(_TAG.match(label) for label in labels_in(keys))
