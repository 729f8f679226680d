import json

import pytest

from mlx_mlm import MlxMlmError
from mlx_mlm.data.files import File, Notes
from mlx_mlm.data.options import SimilarityOptions
from mlx_mlm.tasks.embed.reading import read_examples

A, B, C, D = "A plane takes off.", "A jet is leaving now.", "A man plays a flute.", "Someone makes some music."
SCORED = [((A, B), 5.0), ((C, D), 3.8)]
PAIRS = [((A, B), None), ((C, D), None)]
TRIPLETS = [((A, B, D), None), ((C, D, B), None)]


def jsonl(*records):
    return "\n".join(map(json.dumps, records))


def read(tmp_path, name, text, held_out=False, **options):
    (tmp_path / name).write_text(text + "\n")
    items = read_examples(File(tmp_path / name, name), Notes(), SimilarityOptions(**options), held_out=held_out)
    return [(item.texts, item.value) for item in items]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", f"{A},{B},5.0\n{C},{D},3.8", SCORED),
        ("a.txt", f"{A},{B},5.0\n{C},{D},3.8", SCORED),
        ("a.csv", "cat,dog,3\ncar,auto,4.5", [(("cat", "dog"), 3), (("car", "auto"), 4.5)]),
        ("a.csv", f"sentence1;sentence2;score\n{A};{B};5\n{C};{D};3,8", SCORED),
        ("a.csv", f"news\t2012\t0007\t5.000\t{A}\t{B}\nnews\t2012\t0031\t3.800\t{C}\t{D}", SCORED),
        ("a.txt", f"{A}\t{B}\n{C}\t{D}", PAIRS),
        ("a.txt", f"question,answer\n{A},{B}\n{C},{D}", PAIRS),
        ("a.csv", f"id,left,right\n7,{A},{B}\n3,{C},{D}", PAIRS),
        ("a.csv", f"question,answer,checked\n{A},{B},yes\n{C},{D},no", PAIRS),
        ("a.jsonl", jsonl([A, B], [C, D]), PAIRS),
        ("a.jsonl", jsonl([A, B, 5], [C, D, 3.8]), SCORED),
        ("a.tsv", f"{A}\t{B}\t{D}\n{C}\t{D}\t{B}", TRIPLETS),
        ("a.csv", f"hard_neg,sent1,sent0\n{D},{B},{A}\n{B},{D},{C}", TRIPLETS),
        (
            "a.csv",
            f"anchor,positive,negative_1,negative_2\n{A},{B},{C},{D}\n{C},{D},,{B}",
            [((A, B, C, D), None), ((C, D, B), None)],
        ),
        ("a.csv", f"query,pos,neg\n{A},{B},\"['{C}', '{D}']\"\n{C},{D},[]", [((A, B, C, D), None), ((C, D), None)]),
        ("a.jsonl", jsonl({"query": A, "pos": [B, C], "neg": [D]}), [((A, B, D), None), ((A, C, D), None)]),
        ("a.txt", f"{A}\n{B}", [((A,), None), ((B,), None)]),
        ("a.jsonl", jsonl({"title": B, "text": A, "label": 1}), [((A,), None)]),
    ],
)
def test_the_shape_of_a_file_is_found(tmp_path, name, text, expected):
    assert read(tmp_path, name, text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{A},{B},5.0\n{C},{D},high\n{A},{D},1", 'line 2: found "high"'),
        (f"query,answer,year\n{A},{B},1999\n{C},{D},1984", 'numbers in the column "year"'),
        (f"premise,hypothesis,label\n{A},{B},0\n{C},{D},2", "kinds of inference"),
        ("# Exported today\n" + f"{A},{B},5.0\n{C},{D},3.8\n" * 3, "Remove any title"),
        (f"sentence2,score\n{B},5.0\n{D},3.8", "only one column of text"),
        (f"one,two,three\n{A},{B},{C}\n{B},{C},{D}", "--pair-field"),
    ],
)
def test_an_unclear_file_is_refused(tmp_path, text, message):
    with pytest.raises(MlxMlmError, match=message):
        read(tmp_path, "a.csv", text)


def test_flags_name_columns_which_a_held_out_file_may_lack(tmp_path):
    flags = {"text_field": "three", "pair_field": "one", "negative_field": "two"}
    assert read(tmp_path, "a.csv", f"one,two,three\n{B},{D},{A}\n{D},{B},{C}", **flags) == TRIPLETS
    assert read(tmp_path, "b.csv", f"{A},{B},5.0\n{C},{D},3.8", held_out=True, **flags) == SCORED
    with pytest.raises(MlxMlmError, match='no column "three"'):
        read(tmp_path, "b.csv", f"{A},{B},5.0\n{C},{D},3.8", **flags)
