"""The model card of an upload: the folder's own without its local paths and file names, or else a new one."""

import re
from pathlib import Path
from typing import Any

import yaml

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.ownership import CARD
from mlx_mlm.common.settings import declarations
from mlx_mlm.ops.dispatch import warn_once
from mlx_mlm.pretrained.config_files import CONFIG
from mlx_mlm.pretrained.families.base import class_named, gives_one_score
from mlx_mlm.pretrained.generation_kind import from_causal_bert, is_causal
from mlx_mlm.pretrained.model_names import HubName, is_folder
from mlx_mlm.pretrained.sharing import is_local_path, last_name
from mlx_mlm.pretrained.text_files import read_text
from mlx_mlm.pretrained.tokenizer_files import MODULES
from mlx_mlm.pretrained.weight_files import LAYOUT_KEY, PEFT_CONFIG, WEIGHTS, first_weight_file, list_file
from mlx_mlm.tasks import TASKS
from mlx_mlm.uploading.files import Chosen

_HEADER = re.compile(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|\Z)", re.DOTALL)
_THIS_FOLDER = "path/to/this/folder"  # in the code of a run's card
_OUR_CODE = re.compile(rf"```python\n[^`]*{_THIS_FOLDER}[^`]*```")
# The parts of a run's card that name files. ``training/card.py`` writes them.
_RUN_TITLE = re.compile(r"\A\s*# `.*`$", re.MULTILINE)
_RUN_SUMMARY = re.compile(r"^.* with mlx-mlm \S+ The training text has ", re.MULTILINE)
_RUN_SETTING = re.compile(r"^\| ([a-z-]+) \| (`.*`) \|$\n?", re.MULTILINE)
_CODE_SPAN = re.compile(r"(?<!`)(`+)(?!`).+?(?<!`)\1(?!`)")
# The trainers of sentence-transformers, SetFit and SpanMarker quote their data in the card, and give these tags.
_QUOTING_TAGS = re.compile(r"dataset_size:|generated_from_(setfit|span_marker)_trainer")
# Other paths that start with a slash may be links or routes, unless their first folder exists on this machine.
_ROOTS = {"Users", "Volumes", "private", "home", "root", "tmp", "var", "mnt", "media", "content", "workspace"}
_START = r"(?:file://)?(?:/([^/\s`'\"]+)/|~[\w.-]*/|\.\./|[A-Za-z]:[/\\]|\\\\(?=\w+\\))"
_QUOTED_PATH = re.compile(rf"(?<=[`'\"]){_START}[^`'\"\n]{{0,1024}}(?=[`'\"])")
_BARE_PATH = re.compile(rf"(?<![\w/.~-]){_START}[^\s`'\"<>|()\[\],;]*")
# By the end of the name of transformers' class.
_PIPELINES = {
    "ForMaskedLM": "fill-mask",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForConditionalGeneration": "text-generation",
}
_WITHOUT_PIPELINE = ("question-answering", "text-generation")  # transformers 5 has none for QA, or for T5


def hub_card(chosen: Chosen, repository: str, licence: str | None) -> str:
    """The card's own metadata stays, except where the files show it to be wrong."""
    own = chosen.files.get(CARD)
    metadata, text = _parts(own) if isinstance(own, Path) else ({}, "")
    if _QUOTING_TAGS.search(str(metadata.get("tags"))):
        warn_once(f"{CARD} was written by a trainer that quotes its data there. A short card goes instead.")
        metadata.pop("widget", None)
        text = ""
    library, pipeline = _library_and_pipeline(chosen)
    code = _code(library, pipeline)
    if not text.strip():
        text = _new_text(chosen, repository, code)
    elif library not in ("transformers", "sentence-transformers"):  # The run's card was copied with the model.
        text = _OUR_CODE.sub(lambda _: code, text)
        metadata["library_name"] = library

    named = metadata.pop("base_model", None) or chosen.keys(PEFT_CONFIG).get("base_model_name_or_path")
    bases = [str(base) for base in (named if isinstance(named, list) else [named]) if _is_on_hub(base)]
    if bases:
        metadata["base_model"] = bases if len(bases) > 1 else bases[0]
    text = _without_file_names(text, repository, bases).replace(_THIS_FOLDER, repository)
    found = {"library_name": library, "pipeline_tag": pipeline, "tags": ["mlx-mlm"]}
    metadata = found | _cleaned(metadata, chosen.folder) | ({"license": licence} if licence else {})
    header = yaml.safe_dump({key: value for key, value in metadata.items() if value is not None}, sort_keys=False)
    return f"---\n{header}---\n\n{_cleaned(text, chosen.folder).strip()}\n"


def _parts(path: Path) -> tuple[dict[str, Any], str]:
    text = read_text(path).replace("\r\n", "\n")
    header = _HEADER.match(text)
    if header is None:
        return {}, text
    try:
        # An alias can stand for a value of any size.
        has_aliases = any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(header[1] or ""))
        metadata = None if has_aliases else yaml.safe_load(header[1] or "") or {}
    except (yaml.YAMLError, ValueError, RecursionError):
        metadata = None
    if not isinstance(metadata, dict):
        raise MlxMlmError(f"The header of {path}, between its --- lines, must have lines such as `license: mit`.")
    return metadata, text[header.end() :]


def _is_on_hub(name: object) -> bool:
    if not isinstance(name, str) or is_local_path(name) or is_folder(name):
        return False
    return HubName.parse(name) == HubName(name)


def _without_file_names(text: str, repository: str, bases: list[str]) -> str:
    """A run's card names the files and folders that it read and wrote, and a file may be named after a patient."""
    path_flags = {item.flag for spec in TASKS.values() for item in declarations(spec.settings).values() if item.path}
    private_flags = {"--annotator", "--sheet", *([] if bases else ["--subfolder"])}

    def is_on_hub(code: str) -> bool:
        """The card has only the last name of a path, so a name with a slash is a Hub id."""
        return all(
            name.startswith("hf:") or ("/" in name and _is_on_hub(repo)) or repo in bases
            for name in code.strip("` ").split(", ")
            for repo in re.split("[@:]", name)[:1]
        )

    def source(code: re.Match[str]) -> str:
        if is_on_hub(code[0]):
            return code[0]
        return "A local model" if code.start() == 0 else "local files"

    def summary(sentence: re.Match[str]) -> str:
        return _CODE_SPAN.sub(source, sentence[0]).replace("local files and local files", "local files")

    def setting(row: re.Match[str]) -> str:
        flag = f"--{row[1]}"
        return "" if flag in private_flags or (flag in path_flags and not is_on_hub(row[2])) else row[0]

    text = _RUN_TITLE.sub(lambda _: f"# {repository}", text)
    return _RUN_SETTING.sub(setting, _RUN_SUMMARY.sub(summary, text))


def _cleaned(value: Any, folder: Path) -> Any:
    """Each local path in the texts of ``value`` is cut to its last name."""
    if isinstance(value, dict):
        return {key: _cleaned(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [_cleaned(item, folder) for item in value]
    if not isinstance(value, str):
        return value

    def shortened(path: re.Match[str]) -> str:
        is_local = path[1] is None or path[1] in _ROOTS or is_folder(f"/{path[1]}")
        return last_name(path[0]) if is_local else path[0]

    text = _QUOTED_PATH.sub(shortened, value)
    for parent in folder.parents[:-1]:  # Outside quotes, only a path that is known can have spaces.
        if " " in str(parent):
            text = text.replace(f"{parent}/", "~/")
    return _BARE_PATH.sub(shortened, text)


def _library_and_pipeline(chosen: Chosen) -> tuple[str | None, str | None]:
    keys = chosen.keys(CONFIG)
    kind = class_named(keys)
    pipeline = next((tag for ending, tag in _PIPELINES.items() if kind.endswith(ending)), None)
    if is_causal(from_causal_bert(keys)):
        pipeline = "text-generation"
    elif pipeline == "text-classification" and gives_one_score(keys):
        pipeline = "text-ranking"
    elif pipeline is None and keys:
        pipeline = "sentence-similarity" if MODULES in chosen.files else "feature-extraction"
    if WEIGHTS in chosen.files and LAYOUT_KEY in list_file(chosen.folder / WEIGHTS, pickled=False)[1]:
        return "mlx", pipeline
    if PEFT_CONFIG in chosen.files:
        return "peft", pipeline
    if (first := first_weight_file(chosen.folder)) and first.name in chosen.files:
        is_theirs = pipeline in ("text-ranking", "sentence-similarity")
        return "sentence-transformers" if is_theirs else "transformers", pipeline
    if any(name.startswith("onnx/") for name in chosen.files):
        return "transformers.js", pipeline
    return "gguf" if any(name.endswith(".gguf") for name in chosen.files) else "coreml", pipeline


def _code(library: str | None, pipeline: str | None) -> str:
    """A block of code that loads the model. It is empty for an export, which Python does not load."""
    if library == "sentence-transformers":
        kind = "CrossEncoder" if pipeline == "text-ranking" else "SentenceTransformer"
        lines = f'from sentence_transformers import {kind}\n\nmodel = {kind}("{_THIS_FOLDER}")'
    elif library == "transformers" and pipeline not in _WITHOUT_PIPELINE:
        lines = f'from transformers import pipeline\n\nmodel = pipeline("{pipeline}", model="{_THIS_FOLDER}")'
    elif library in ("transformers", "mlx", "peft"):
        lines = f'import mlx_mlm\n\nmodel = mlx_mlm.load("{_THIS_FOLDER}")'
    else:
        return ""
    return f"```python\n{lines}\n```"


def _new_text(chosen: Chosen, repository: str, code: str) -> str:
    family = str(chosen.keys(CONFIG).get("model_type"))
    kind = (
        f"A model of the type `{family}`"
        if chosen.keys(CONFIG).get("model_type") and family.isidentifier()
        else "A model"
    )
    return f"# {repository}\n\n{kind}, uploaded with mlx-mlm.\n\n{code}\n"
