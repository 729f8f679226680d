"""Follows a model that was trained in stages back to the model that the first stage began with."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.outputs import expanded
from mlx_mlm.privacy.texts import RecordedRun, run_of
from mlx_mlm.training.run_folder import RECORD

logger = logging.getLogger(__name__)


class Stage(NamedTuple):
    name: str
    run: RecordedRun


def stages_of(name: str, run: RecordedRun | None) -> list[Stage]:
    """The run of the model ``name``, and then the runs before it, as far as they can be followed."""
    stages = []
    seen = set()
    while run and expanded(name).resolve() not in seen:
        stages.append(Stage(name, run))
        seen.add(expanded(name).resolve())
        if run.settings.from_scratch:
            break
        name = run.settings.origin
        run = run_of(name)
    return stages


def base_of(name: str, stages: Sequence[Stage]) -> str | None:
    """The model before all the ``stages`` of the model ``name``. None if the first was from scratch."""
    if not stages:
        raise MlxMlmError(f"{name} has no run.json to say which model it was adapted from. Name that with --base.")
    first = stages[-1]
    if first.run.settings.from_scratch:
        return None
    base = first.run.settings.origin
    folder = expanded(base)
    if folder.is_absolute() and not folder.is_dir():
        problem = f"{first.name} was adapted from {base}, which is no longer there."
    elif any(folder.resolve() == expanded(stage.name).resolve() for stage in stages):
        problem = f"{first.name} was adapted from a model in {base}, which has since been replaced."
    else:
        if (folder / RECORD).is_file():
            _warn_of_trained_base(f"The run in {base} cannot be followed further back.", base)
        return base
    if len(stages) == 1:
        raise MlxMlmError(f"{problem} Name its new place with --base.")
    _warn_of_trained_base(problem, first.name)
    return first.name


def _warn_of_trained_base(problem: str, base: str) -> None:
    logger.warning(
        "%s So the base is %s, and what that has memorised is not listed. Name the original model with --base.",
        problem,
        base,
    )


def untested_data(stages: Sequence[Stage], tested: Sequence[str]) -> list[str]:
    """The sources of the earlier stages that are not among the sources ``tested``, nor inside one."""
    places = [expanded(source).resolve() for source in tested]
    earlier = dict.fromkeys(source for stage in stages[1:] for source in stage.run.settings.data)
    return [source for source in earlier if not any(map(expanded(source).resolve().is_relative_to, places))]
