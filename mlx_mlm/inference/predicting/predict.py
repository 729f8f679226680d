"""``predict``: whatever a model was fine-tuned for."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.inference.masked_text import check_text
from mlx_mlm.inference.predicting.classes import Passage, Prediction, classify, rank
from mlx_mlm.inference.predicting.entities import Tagged, tag
from mlx_mlm.inference.predicting.inputs import given_texts
from mlx_mlm.inference.predicting.settings import PredictSettings
from mlx_mlm.ops import device
from mlx_mlm.pretrained.families.base import SEQUENCE, TOKEN
from mlx_mlm.pretrained.loading import load_for, settings_and_model
from mlx_mlm.pretrained.tasks import ranks_passages

Result = Prediction | Passage | Tagged


def predict(texts: str | Iterable[str | Sequence[str]] | None = None, **options: Any) -> list[Result]:
    """Run a fine-tuned model over ``texts``, each a text or a pair; or over the records of ``data``.

    The options are the flags of ``mlx-mlm predict``, with underscores. ``model`` is a Hub id, a folder, or what
    ``load_finetuned`` returned.
    """
    return list(stream_predictions(texts, **options))


def stream_predictions(texts: Any = None, **options: Any) -> Iterator[Result]:
    """As :func:`predict`, but results come as they are ready."""
    settings, loaded = settings_and_model(PredictSettings, options)
    given = given_texts(texts, settings)
    for text in filter(None, (settings.pair, settings.query)):
        check_text(text)
    if not (loaded or settings.model):
        raise MlxMlmError("Name a fine-tuned model with --model, such as the --output of `mlx-mlm finetune`.")
    if settings.pair is not None and settings.query is not None:
        raise MlxMlmError("--pair follows each text, and --query comes before it. Keep one.")
    pretrained = loaded or load_for(str(settings.model), None, mapped=True)
    with device.working_memory():
        if pretrained.task == TOKEN and len(pretrained.labels) > 1:  # With one score, it is a discriminator.
            yield from tag(pretrained, given, settings)
            return
        if pretrained.task != SEQUENCE:
            raise MlxMlmError(
                f"{pretrained.name} is no classifier, tagger or reranker. Make it one with `mlx-mlm finetune`; "
                f"or use {'`mlx-mlm fill-mask` or ' * ('head' in pretrained.model)}`mlx-mlm embed`."
            )
        if settings.query is not None and len(pretrained.labels) > 1:
            raise MlxMlmError(
                f"--query needs a model that gives one score, and {pretrained.name} has {len(pretrained.labels)} "
                "labels. To classify pairs, give --pair; to make a reranker, use `mlx-mlm finetune rerank`."
            )
        if settings.query is not None or (ranks_passages(pretrained.config_keys) and settings.pair is None):
            yield from rank(pretrained, given, settings)
        else:
            yield from classify(pretrained, given, settings)
