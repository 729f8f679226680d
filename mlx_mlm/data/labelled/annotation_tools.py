"""The layouts in which Label Studio, Prodigy, doccano and spaCy export annotations."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlx_mlm.data.files import Record
from mlx_mlm.data.tagged.tags import spans_of

_ANSWERS = ("accept", "reject", "ignore")
_DOCCANO_COLUMNS = ({"id", "text", "label", "Comments"}, {"id", "data", "label"})
_JOINED_LABELS = re.compile("(?<=[^#])#(?=[^#])")  # in doccano's CSV, but not in "C#"


@dataclass
class Opinion:
    """What one annotator said of a text: ``labels`` and ``entities``, each under the export's name for them."""

    annotator: str | None = None
    labels: dict[str, Any] = field(default_factory=dict)  # a list of classes, or a number
    entities: dict[str, Any] = field(default_factory=dict)
    is_final: bool = False  # whether a reviewer marked it as the truth
    time: str = ""


@dataclass
class Row:
    """A text's own ``fields``, and its opinions. If it has none, ``skipped`` says why. Rows of one ``key`` are one."""

    fields: dict[str, Any]
    opinions: list[Opinion]
    skipped: str = "that nobody has annotated"
    key: Any = None
    is_multiple: bool = False  # whether the export says that any number of classes may apply


class Tool(NamedTuple):
    """``matches`` gets a sample of the records. ``rows`` may raise any lookup or type error for a malformed one."""

    name: str
    matches: Callable[[Sequence[dict[str, Any]]], bool]
    rows: Callable[[dict[str, Any]], Iterable[Row]]


def _objects(value: Any) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _without(record: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key not in keys}


def _is_label_studio(sample: Sequence[dict[str, Any]]) -> bool:
    def is_task(record: dict[str, Any]) -> bool:
        if isinstance(record.get("task"), dict):  # Cloud storage gets a file for each annotation.
            return isinstance(record.get("result"), list)
        lists = (_objects(record.get(key)) for key in ("annotations", "completions", "predictions"))
        has_results = any("result" in each for found in lists for each in found)
        return isinstance(record.get("data"), dict) and (has_results or record.get("annotations") == [])

    return any(map(is_task, sample))


def _label_studio_rows(record: dict[str, Any]) -> Iterator[Row]:
    """Predictions and drafts are not annotations. Releases before 1.0 call annotations "completions"."""
    task = record["task"] if isinstance(record.get("task"), dict) else record
    given = [record] if task is not record else task.get("annotations") or task.get("completions") or []
    kept = [each for each in given if not (each.get("was_cancelled") or each.get("skipped"))]
    row = Row(dict(task["data"]), [_label_studio_opinion(each) for each in kept])
    if given:
        row.skipped = "whose annotation was cancelled"
    elif task.get("predictions"):
        row.skipped = "that have predictions but no annotation"
    yield row


def _label_studio_opinion(annotation: dict[str, Any]) -> Opinion:
    who = annotation.get("completed_by")
    who = who.get("email") or who.get("id") if isinstance(who, dict) else who
    opinion = Opinion(
        None if who is None else str(who),
        is_final=bool(annotation.get("ground_truth")),
        time=str(annotation.get("updated_at") or annotation.get("created_at") or ""),
    )
    for result in annotation.get("result") or ():
        name = str(result.get("from_name") or "label")
        value = result.get("value") or {}  # A relation has none.
        if "start" in value:  # Choices that have a start are about one region, not the text.
            span = {key: value.get(key) for key in ("start", "end", "text")}
            kinds = value.get("labels") or value.get("hypertextlabels") or value.get("paragraphlabels") or ()
            if kinds:
                opinion.entities.setdefault(name, []).extend(span | {"label": kind} for kind in kinds)
        elif "choices" in value:
            opinion.labels.setdefault(name, []).extend(value["choices"])
        elif "taxonomy" in value:
            opinion.labels.setdefault(name, []).extend(" > ".join(path) for path in value["taxonomy"])
        elif "rating" in value or "number" in value:
            opinion.labels[name] = value.get("rating", value.get("number"))
    return opinion


def with_listed_choices(record: Any) -> Any:
    """Label Studio's JSON-MIN and CSV write one choice as its name, and several as ``{"choices": [...]}``."""
    if not isinstance(record, dict):
        return record
    found = {name: choices for name, value in record.items() if (choices := _choices(value)) is not None}
    return record | found if found else record


def _choices(value: Any) -> list[Any] | None:
    if isinstance(value, str) and value.startswith('{"choices":'):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    is_list = isinstance(value, dict) and len(value) == 1 and isinstance(value.get("choices"), list)
    return value["choices"] if is_list else None


def _answer(record: dict[str, Any]) -> str:
    return str(record.get("answer") or "").strip().lower()


def _is_prodigy(sample: Sequence[dict[str, Any]]) -> bool:
    """A column of accept and reject may be the label itself, so something else must be annotated."""
    answers = [answer for record in sample if (answer := _answer(record))]
    is_judged = 2 * sum(answer in _ANSWERS for answer in answers) > len(answers)
    marks = ("label", "spans", "accept", "_task_hash", "_input_hash")
    return is_judged and any(key in record for record in sample for key in marks)


def _prodigy_rows(record: dict[str, Any]) -> Iterator[Row]:
    fields = _without(record, "answer", "spans", "accept", "label", "options", "versions", "config")
    if _objects(record.get("tokens")):
        del fields["tokens"]
    if (answer := _answer(record)) != "accept":
        reasons = {"reject": "that were rejected", "ignore": "that were ignored", "": "that have no answer"}
        yield Row(fields, [], reasons.get(answer, "whose answer is not accept, reject or ignore"))
        return
    who = record.get("_annotator_id") or record.get("_session_id")
    opinion = Opinion(who and str(who), time=str(record.get("_timestamp") or ""))
    if (spans := record.get("spans")) is not None:
        # Merged binary annotations give each span an answer of its own.
        is_parsed = isinstance(spans, list)
        kept = [s for s in spans if not isinstance(s, dict) or _answer(s) in ("", "accept")] if is_parsed else spans
        opinion.entities["spans"] = kept
    if isinstance(chosen := record.get("accept"), list):
        numbered = {
            each["id"]: each.get("text") for each in _objects(record.get("options")) if isinstance(each["id"], int)
        }
        opinion.labels["accept"] = [numbered.get(each) or each for each in chosen]
    elif chosen is not None or "label" in record:
        fields["label"] = record.get("label") if chosen is None else chosen
    config = record.get("config")
    row = Row(fields, [opinion], is_multiple=isinstance(config, dict) and config.get("choice_style") == "multiple")
    if who and "_task_hash" in record:
        row.key = repr([record["_task_hash"], record.get("text"), fields.get("label")])
    yield row


def _is_doccano(sample: Sequence[dict[str, Any]]) -> bool:
    """Exports with only a text and lists of spans or labels are plain records already."""

    def is_export(record: dict[str, Any]) -> bool:
        by_user = any("label" in each and "user" in each for each in _objects(record.get("annotations")))
        has_data = "id" in record and isinstance(record.get("data"), str) and isinstance(record.get("label"), list)
        has_intents = isinstance(record.get("cats"), list) and "entities" in record
        has_comments = "id" in record and str(record.get("Comments")).startswith("[")
        is_marked = "annotation_approver" in record or has_comments
        is_csv = record.keys() in _DOCCANO_COLUMNS and bool(_JOINED_LABELS.search(str(record["label"])))
        return by_user or has_intents or is_marked or is_csv or (has_data and "text" not in record)

    return any(map(is_export, sample))


def _doccano_rows(record: dict[str, Any]) -> Iterator[Row]:
    fields = _without(record, "annotations", "annotation_approver", "Comments", "comments", "relations")
    if "text" not in fields and "data" in fields:
        fields["text"] = fields.pop("data")
    if isinstance(record.get("annotations"), list):  # Early releases list every user's labels, by number.
        users: dict[str, Opinion] = {}
        for each in record["annotations"]:
            who = str(each.get("user_name") or each.get("user"))
            opinion = users.setdefault(who, Opinion(who))
            label = each.get("label_name") or each["label"]
            if "start_offset" in each:
                opinion.entities.setdefault("annotations", []).append(each | {"label": label})
            else:
                opinion.labels.setdefault("annotations", []).append(label)
        yield Row(fields, list(users.values()) or [Opinion()])
        return
    opinion = Opinion()
    for name in ("label", "labels", "cats", "entities"):
        value = fields.get(name)
        if isinstance(value, str) and name == "label" and not value.startswith("["):
            value = [part for part in _JOINED_LABELS.split(value) if part]
        if isinstance(value, list):
            del fields[name]
            if value and isinstance(value[0], dict | list):
                opinion.entities[name] = value
            elif value:
                opinion.labels[name] = value
    yield Row(fields, [opinion])


def _is_spacy(sample: Sequence[dict[str, Any]]) -> bool:
    def is_export(record: dict[str, Any]) -> bool:
        paragraphs = _objects(record.get("paragraphs")) or [record]
        has_sentences = any("tokens" in sentence for each in paragraphs for sentence in _objects(each.get("sentences")))
        has_cats = any("raw" in each and "cats" in each for each in paragraphs)
        is_doc = isinstance(record.get("cats"), dict) or any("start" in t for t in _objects(record.get("tokens"))[:1])
        return has_sentences or has_cats or (is_doc and "text" in record) or isinstance(record, Pair)

    return any(map(is_export, sample))


class Pair(dict[str, Any]):
    """A record that was written as ``[text, {"entities": ...}]``."""


def paired(records: Iterable[Record]) -> Iterator[Record]:
    """Make a record of each of spaCy's pairs. In JSON Lines, the reader gives the two items one after the other."""
    text: Record | None = None
    for line, value in records:
        if text and line == text[0] and _is_pair([text[1], value]):
            value = [text[1], value]
        elif text:
            yield text
        text = None
        listed = value.get("annotations") if isinstance(value, dict) and "classes" in value else [value]
        if isinstance(value, str):
            text = (line, value)
        elif isinstance(listed, list) and any(map(_is_pair, listed)):
            yield from ((line, Pair(each[1], text=each[0]) if _is_pair(each) else each) for each in listed if each)
        else:
            yield line, value
    if text:
        yield text


def _is_pair(value: Any) -> bool:
    match value:
        case [str(), {"entities": _} | {"cats": _} | {"spans": _}]:
            return True
    return False


def _spacy_rows(record: dict[str, Any]) -> Iterator[Row]:
    if "text" not in record:
        yield from map(_spacy_paragraph, record.get("paragraphs", [record]))
        return
    opinion = Opinion(labels=_categories(record.get("cats") or {}))
    spans = record.get("spans")
    groups = {f"spans.{name}": own for name, own in spans.items()} if isinstance(spans, dict) else {"spans": spans}
    named = {name: record[name] for name in ("entities", "ents") if record.get(name)}
    opinion.entities = named or {name: own for name, own in groups.items() if own}
    fields = _without(record, "cats", "entities", "ents", "tokens", "sents")
    yield Row(fields, [opinion], is_multiple=_has_none(opinion))


def _categories(scores: dict[str, Any]) -> dict[str, Any]:
    """A single category makes two classes: itself, and its absence."""
    chosen = [name for name, score in scores.items() if score >= 0.5]
    if len(scores) == 1 and not chosen:
        chosen = [f"not {name}" for name in scores]
    return {"cats": chosen} if scores else {}


def _has_none(opinion: Opinion) -> bool:
    return opinion.labels.get("cats") == []


def _spacy_paragraph(paragraph: dict[str, Any]) -> Row:
    """A paragraph of the training JSON of spaCy 2. Its tokens have BILUO tags, or "-" if the tag is not known."""
    tokens = [token for sentence in paragraph.get("sentences") or () for token in sentence["tokens"]]
    text = paragraph.get("raw") or ""
    starts = _starts(text, tokens)
    if starts is None:
        text = "".join(token["orth"] + (" " if token.get("space", True) else "") for token in tokens).rstrip(" ")
        starts = _starts(text, tokens) or []
    opinion = Opinion(labels=_categories({each["label"]: each["value"] for each in paragraph.get("cats") or ()}))
    tags = [token.get("ner") or "-" for token in tokens]
    if tokens and "-" not in tags:
        opinion.entities["entities"] = [
            {"start": starts[first], "end": starts[last - 1] + len(tokens[last - 1]["orth"]), "label": kind}
            for first, last, kind, *_ in spans_of(tags)
        ]
        for entity in opinion.entities["entities"]:
            entity["text"] = text[entity["start"] : entity["end"]]
    else:
        opinion.entities["entities"] = paragraph.get("entities") or None
    return Row({"text": text}, [opinion], is_multiple=_has_none(opinion))


def _starts(text: str, tokens: Sequence[dict[str, Any]]) -> list[int] | None:
    """Where each token begins, or None if the text does not have them all."""
    starts = []
    position = 0
    for token in tokens:
        if (position := text.find(token["orth"], position)) < 0:
            return None
        starts.append(position)
        position += len(token["orth"])
    return starts


TOOLS = {
    "label-studio": Tool("Label Studio", _is_label_studio, _label_studio_rows),
    "prodigy": Tool("Prodigy", _is_prodigy, _prodigy_rows),
    "doccano": Tool("doccano", _is_doccano, _doccano_rows),
    "spacy": Tool("spaCy", _is_spacy, _spacy_rows),
}
