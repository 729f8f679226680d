"""The model card. It is shared with the model, so it names files without their folders."""

import json
import re
from pathlib import Path
from typing import Any

from mlx_mlm.common.settings import declarations
from mlx_mlm.data.options import MaskingOptions
from mlx_mlm.tasks.train_settings import OBJECTIVES, TrainSettings
from mlx_mlm.training.preparing import CHANGEABLE
from mlx_mlm.training.run import Run, TrainResult


def _code(value: Any) -> str:
    """Any text as a Markdown code span that is safe in a table."""
    text = "".join(c if c.isprintable() else " " for c in str(value)).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def shareable_settings(run: Run) -> dict[str, Any]:
    """The settings that affect the result, with local paths reduced to file names."""

    def short(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return ", ".join(str(short(item)) for item in value)
        return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value

    values = run.record["settings"]
    if "masker" in run.record:  # A user's masker may ignore the masking settings.
        values = values | dict.fromkeys(declarations(MaskingOptions)) | {"masking": run.record["masker"]}
    if isinstance(run.settings, TrainSettings) and not OBJECTIVES[run.settings.objective].masks:
        values = values | dict.fromkeys(declarations(MaskingOptions))
    if run.state.bfloat16_from is not None:
        values = values | {"dtype": f"{values['dtype']}, then bfloat16 from step {run.state.bfloat16_from:,}"}
    if run.state.rate_factor < 1:
        rate = values["learning_rate"]
        values = values | {"learning_rate": f"{rate:g}, then {rate * run.state.rate_factor:.2g} after diverging"}
    return {
        name: short(value) for name, value in values.items() if name not in CHANGEABLE and value not in (None, [], ())
    }


def _origin(run: Run, settings: dict[str, Any]) -> str:
    """The start of the card's first sentence, which says where the weights come from."""
    data = " and ".join(_code(settings[name]) for name in ("data", "unlabelled") if name in settings)
    if not settings.get("from_scratch"):
        return f"{_code(settings['model'])}, adapted to {data}"
    config = run.pretrained.config
    given = settings.get("tokenizer")
    source = f"comes from {_code(given)}" if given else "was trained on the same text"
    return (
        f"A new {config.model_type} of {config.num_hidden_layers} layers and width {config.hidden_size}, with no base "
        f"model. Its tokenizer of {run.pretrained.tokenizer.size:,} tokens {source}. It was trained from random "
        f"weights on {data}, in rows of {run.settings.max_seq_length:,} tokens,"
    )


def model_card(run: Run, result: TrainResult) -> str:
    settings = shareable_settings(run)
    corpus = run.corpus
    adapted = not settings.get("from_scratch")
    wording = run.task.wording
    on_hub = adapted and settings["model"] == run.record["settings"]["model"]
    mixed = "" if result.weight in (None, 1) else f", with a share of {result.weight:g} in a mix with the starting ones"
    lines = [
        "---",
        f"library_name: {wording.library}",
        f"pipeline_tag: {wording.pipeline_tag}",
        *([f"base_model: {json.dumps(re.split('[@:]', settings['model'])[0])}"] if on_hub else []),
        "tags: [mlx-mlm]",
        "---",
        "",
        f"# {_code(result.output.resolve().name)}",
        "",
        f"{_origin(run, settings)} by {wording.name} with mlx-mlm "
        f"{run.record['mlx_mlm']}. The training text has {len(corpus.train):,} {wording.text}s and "
        f"{corpus.train.tokens:,} tokens. These are the weights after step {result.result_step:,} of "
        f"{result.steps:,}{mixed}.",
        "",
        ("The base model's licence applies. " if adapted else "")
        + "A model can repeat its training text: share it as you would share that text.",
        "",
        "```python",
        *wording.python,
        "```",
        "",
    ]
    if result.before and result.after and corpus.valid is not None:
        lines += [
            "## Result",
            "",
            f"On {len(corpus.valid):,} held-out {wording.text}s of {corpus.valid.tokens:,} tokens{wording.held_out}.",
            "",
            "| | Before | After |",
            "|---|---|---|",
            *(f"| {name} | {value:.4f} | {result.after[name]:.4f} |" for name, value in result.before.items()),
            "",
        ]
    lines += ["## Settings", "", "| Setting | Value |", "|---|---|"]
    lines += [f"| {name.replace('_', '-')} | {_code(value)} |" for name, value in settings.items()]
    return "\n".join(lines) + "\n"
