"""Texts that are passed as arrays, columns and tables."""

import datasets
import numpy as np
import pandas as pd
import pyarrow
import pytest

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.masking import find_collocations
from tests.support.inference import with_head

TEXTS = ["The [MASK] sat on it.", "The old [MASK] ran in the park."]
SECOND = ["It was a cat.", "It was a dog."]
TABLE = {"id": ["a", "b"], "body": TEXTS}
FORMS = {
    "Series": lambda: pd.Series(TEXTS, index=[5, 2]),
    "array": lambda: np.array(TEXTS),
    "generator": lambda: iter(TEXTS),
    "Arrow column": lambda: pyarrow.table(TABLE)["body"],
    "datasets column": lambda: datasets.Dataset.from_dict(TABLE)["body"],
    "DataFrame": lambda: pd.DataFrame(TABLE),
    "dict": lambda: TABLE,
    "nested dict": lambda: pd.DataFrame(TABLE).to_dict(),
    "records": lambda: pd.DataFrame(TABLE).to_dict("records"),
    "Dataset": lambda: datasets.Dataset.from_dict(TABLE),
    "Arrow table": lambda: pyarrow.table(TABLE),
}


@pytest.fixture(scope="module")
def model(tiny_bert):
    return mlx_mlm.load(tiny_bert)


@pytest.fixture(scope="module")
def classifier(tiny_bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("given") / "model"
    return mlx_mlm.load(with_head(tiny_bert, folder, "AutoModelForSequenceClassification"))


def test_every_function_takes_every_form(model, classifier):
    functions = [
        model.fill_mask,
        classifier.predict,
        lambda texts: list(model.score(texts)),
        lambda texts: model.embed(texts).tolist(),
        lambda texts: [states.tolist() for states in model.hidden_states(texts)],
    ]
    for function in functions:
        expected = function(TEXTS)
        for name, form in FORMS.items():
            assert function(form()) == expected, name


def test_a_table_gives_pairs_and_the_columns_that_are_named(model, classifier):
    pairs = list(zip(TEXTS, SECOND, strict=True))
    frame = pd.DataFrame({"second": SECOND, "first": TEXTS})
    expected = classifier.predict(pairs)
    assert classifier.predict(frame, text_field="first", pair_field="second") == expected
    assert classifier.predict({"sentence2": SECOND, "sentence1": TEXTS}) == expected
    assert classifier.predict(np.array(pairs)) == expected
    assert classifier.predict(frame, text_field="second") == classifier.predict(SECOND)
    assert mlx_mlm.score_pairs(frame, model=model) == mlx_mlm.score_pairs(pairs, model=model)


@pytest.mark.parametrize("dtype", [object, "string", "str"])
def test_a_missing_cell_keeps_its_place(model, caplog, dtype):
    vectors = model.embed(pd.Series([TEXTS[0], None, TEXTS[1]], dtype=dtype))
    np.testing.assert_array_equal(vectors, model.embed([TEXTS[0], "", TEXTS[1]]))
    assert "taken as empty texts: 1 (number 2)" in caplog.text


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (lambda: pd.DataFrame({"title": TEXTS, "body": SECOND}), r"columns are title, body.*table\['title'\]"),
        (lambda: {"first": TEXTS[0], "second": "dog"}, "pass its values"),
        (lambda: datasets.DatasetDict({"train": datasets.Dataset.from_dict(TABLE)}), "one split"),
        (lambda: pd.Series([1, 2]), "must be a string"),
        (lambda: 3, "must be a string"),
    ],
)
def test_what_holds_no_clear_texts_is_refused(classifier, texts, message):
    with pytest.raises(MlxMlmError, match=message):
        classifier.predict(texts())


def test_collocations_are_found_in_a_table(tiny_bert):
    texts = [f"the old dog ran for {number} hours" for number in range(40)]
    frame = pd.DataFrame({"id": range(41), "text": [None, *texts]})
    assert find_collocations(tiny_bert, frame) == find_collocations(tiny_bert, texts) != []
