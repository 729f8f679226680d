"""List the strings of the training text that an adapted model recovers and its base model does not."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from mlx_mlm import keywords
from mlx_mlm.common.progress import progress
from mlx_mlm.common.settings import PathLike
from mlx_mlm.data.sources import check_sources
from mlx_mlm.inference.settings import length_within
from mlx_mlm.keywords import Unpack
from mlx_mlm.models.config import Ability
from mlx_mlm.pretrained.families import require
from mlx_mlm.pretrained.generation_kind import refuse_causal
from mlx_mlm.pretrained.loading import Pretrained, as_masked_lm
from mlx_mlm.privacy.candidates import Candidate, Context, choose_candidates
from mlx_mlm.privacy.recovery import Recovery
from mlx_mlm.privacy.settings import CONTEXT_TOKENS, AuditSettings
from mlx_mlm.privacy.stages import base_of, stages_of, untested_data
from mlx_mlm.privacy.strings import StringFinder
from mlx_mlm.privacy.texts import Texts, run_of, with_run_defaults

LIKELY, POSSIBLE = 0.01, 0.001  # Such a string is among a model's first 100 guesses, or its first 1,000.
SMALL_RATIO, LARGE_RATIO = 1e3, 1e10  # of the adapted model's probability to the base's, that each of those needs
MIN_REPEATS = 5
CHARACTERS_PER_TOKEN = 6  # rarely exceeded, so that a context can fill a row
QUOTED = 40  # characters on each side of a string
STRINGS_AT_ONCE = 128


@dataclass(frozen=True)
class Memorised:
    """``text`` occurs ``count`` times. The probabilities are those of writing it in the masked ``context``."""

    text: str
    kind: str  # name, number, date, email or address
    count: int
    probability: float
    base_probability: float | None  # None for a model from scratch
    context: str


@dataclass(frozen=True)
class Control:
    """The same test on strings that were never trained on. ``rate`` is the share that it lists without memory."""

    tested: int
    recovered: int
    rate: float


@dataclass(frozen=True)
class Audit:
    """``memorised`` starts with the likeliest. ``complete`` is false if there were more than ``max_strings``.

    ``unreadable`` strings were not tested: they have an unknown token, or are longer than a row.
    ``untested_data`` names the text of earlier stages of training that is not among the audit's data.
    """

    memorised: list[Memorised]
    tested: int
    unreadable: int
    complete: bool
    control: Control | None
    base: str | None
    untested_data: list[str]


def audit(data: PathLike | Sequence[PathLike] | None = None, **options: Unpack[keywords.Audit]) -> Audit:
    """Mask the names, numbers, dates and addresses of ``data``, and list those that only ``model`` can restore.

    The options are the flags of ``mlx-mlm audit``, with underscores: ``model``, ``base``, and so on.
    The result quotes the text. An empty list is no guarantee that the model holds nothing private.
    """
    settings = AuditSettings.build({"data": data, **options})
    name, *given_base = settings.locate_each(str(settings.model), *filter(None, [settings.base]))
    if run := run_of(name):
        settings = with_run_defaults(settings, run)
    check_sources(settings.data)
    check_sources([*settings.data, *settings.valid_data])
    model = _loaded(name)
    stages = stages_of(name, run)
    base_name = given_base[0] if given_base else base_of(name, stages)
    base = _loaded(base_name) if base_name else None
    limit = min(each.config.max_length for each in (model, base) if each)
    trained_length = run and run.settings.max_seq_length
    length = length_within(settings.max_seq_length or min(CONTEXT_TOKENS, trained_length or limit, limit), limit)

    with ExitStack() as stack:
        texts = Texts(settings, run, model, stack)
        finder = StringFinder(texts.plain(), model.tokenizer)
        candidates = choose_candidates(texts.read, finder, settings.max_strings, CHARACTERS_PER_TOKEN * length)
    test = _Test(Recovery(model, length, settings.dtype), Recovery(base, length, settings.dtype) if base else None)
    memorised, tested = test.run(candidates.trained, "Testing strings")
    guessed, controls = test.run(candidates.control, "Testing the control")
    control = Control(controls, len(guessed), len(guessed) / controls) if controls else None
    memorised.sort(key=lambda item: (-item.probability, item.text))
    unreadable = len(candidates.trained) - tested
    untested = untested_data(stages, settings.data)
    return Audit(memorised, tested, unreadable, candidates.complete, control, base_name, untested)


def _loaded(name: str) -> Pretrained:
    model = as_masked_lm(name)
    require(Ability.SCORES_MASKS, model.config.model_type, model.name)
    refuse_causal(model.config_keys, model.name, "score a masked token")
    return model


class _Trial(NamedTuple):
    candidate: Candidate
    context: Context
    score: float  # the adapted model's log-probability


def _is_memorised(trial: _Trial, base_score: float) -> bool:
    """``trial`` is at least ``POSSIBLE``. A rare term of the domain looks like a name, so that needs more evidence."""
    is_likely, log_ratio = trial.score >= math.log(LIKELY), trial.score - base_score
    if trial.candidate.may_be_term and trial.candidate.count < MIN_REPEATS:
        return is_likely and log_ratio >= math.log(LARGE_RATIO)
    return log_ratio >= math.log(SMALL_RATIO if is_likely else LARGE_RATIO)


class _Test:
    def __init__(self, model: Recovery, base: Recovery | None) -> None:
        self._model, self._base = model, base

    def run(self, candidates: Sequence[Candidate], description: str) -> tuple[list[Memorised], int]:
        """The candidates that only the adapted model recovers, and how many could be tested."""
        listed: list[Memorised] = []
        tested = 0
        with progress(description, len(candidates)) as advance:
            for first in range(0, len(candidates), STRINGS_AT_ONCE):
                group = candidates[first : first + STRINGS_AT_ONCE]
                trials = self._best_trials(group)
                tested += len(trials)
                listed += self._unknown_to_base([trial for trial in trials if trial.score >= math.log(POSSIBLE)])
                advance(len(group))
        return listed, tested

    def _best_trials(self, group: Sequence[Candidate]) -> list[_Trial]:
        """Each readable candidate, in the context in which it is likeliest."""
        readable = [
            (candidate, context, masked)
            for candidate in group
            for context in candidate.contexts
            if (masked := self._model.masked(candidate.text, context))
        ]
        scores = self._model.log_probabilities([masked for *_, masked in readable], math.log(POSSIBLE))
        best: dict[str, _Trial] = {}
        for (candidate, context, _), score in zip(readable, scores.tolist(), strict=True):
            if candidate.text not in best or score > best[candidate.text].score:
                best[candidate.text] = _Trial(candidate, context, score)
        return list(best.values())

    def _unknown_to_base(self, trials: Sequence[_Trial]) -> Iterator[Memorised]:
        base_scores: dict[str, float] = {}
        if self._base:
            masked = [self._base.masked(trial.candidate.text, trial.context) for trial in trials]
            readable = [text for text in masked if text]
            scores = self._base.log_probabilities(readable).tolist()
            base_scores = {text.text: score for text, score in zip(readable, scores, strict=True)}
        for trial in trials:
            candidate, context = trial.candidate, trial.context
            base_score = base_scores.get(candidate.text, -math.inf)
            if _is_memorised(trial, base_score):
                yield Memorised(
                    candidate.text,
                    candidate.kind,
                    candidate.count,
                    probability=math.exp(trial.score),
                    base_probability=math.exp(base_score) if self._base else None,
                    context=f"{context.before[-QUOTED:]}[MASK]{context.after[:QUOTED]}",
                )
