import pytest

from mlx_mlm.data.tokenizing import load_tokenizer
from mlx_mlm.privacy import candidates
from mlx_mlm.privacy.strings import StringFinder

PROSE = ["The patient had genetic testing, and the registry has a white rose. We ask, so."]


@pytest.fixture(scope="module")
def finder(tiny_bert):
    return StringFinder(PROSE, load_tokenizer(str(tiny_bert))[0])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Patient Zora Quillfeather, MRN 4821937.", {"Zora Quillfeather": "name", "4821937": "number"}),
        ("We saw Émile van der Berg and Mrs. Rose White.", {"Émile van der Berg": "name", "Rose White": "name"}),
        ("Ask J. Alfred O'Neil-Smith or Quillfeather.", {"J. Alfred O'Neil-Smith": "name", "Quillfeather": "name"}),
        (
            "Ask z.q+1@mail.example.org, at 12 Elm Tree Road.",
            {"z.q+1@mail.example.org": "email", "12 Elm Tree Road": "address"},
        ),
        (
            "The 3rd of May 1961. So May 4, 1961 or 1961-05-05.",
            dict.fromkeys(["3rd of May 1961", "May 4, 1961", "1961-05-05"], "date"),
        ),
        (
            "Ask +1 (555) 010-4477 or 4111 1111 1111 1111.",
            dict.fromkeys(["+1 (555) 010-4477", "4111 1111 1111 1111"], "number"),
        ),
        (
            "The MRN-00-4821-X, AB123456 and xk4qzt7wp.",
            dict.fromkeys(["MRN-00-4821-X", "AB123456", "xk4qzt7wp"], "number"),
        ),
        ("Ask Susan Quigarkov Patient 3323573", {"Susan Quigarkov": "name", "3323573": "number"}),
        ("Susan Quigarkov Dr Jones saw her", {"Susan Quigarkov": "name", "Jones": "name"}),
        ("So: Susan Quigarkov Genetic Testing Registry Vek Zub", {"Susan Quigarkov": "name", "Vek Zub": "name"}),
        ("Mrs Rose White Genetic Testing Registry", {"Rose White": "name"}),
        ("Ask Susan Ann Bo Quigarkov Vek Zub", {"Susan Ann Bo Quigarkov": "name", "Vek Zub": "name"}),
        ("Ask Maria Luisa de la Cruz Vega", {"Maria Luisa de la Cruz Vega": "name"}),
        ("the patient zora quillfeather is old", {"zora quillfeather": "name"}),
        ("The Genetic Testing Registry had Marfan syndrome, BRCA1 and DNA in 1998, at 2.5 mg.", {}),
    ],
)
def test_strings_are_found_whole_and_terms_are_not(finder, text, expected):
    assert {text[start:end]: kind for kind, start, end, _ in finder(text)} == expected


def test_the_most_repeated_are_kept_in_bounded_memory_and_the_control_was_never_trained_on(finder, monkeypatch):
    monkeypatch.setattr(candidates, "MAX_COUNTED", 20)
    documents = [(f"The {777777 if number % 5 == 0 else 50000 + number}.", False) for number in range(200)]
    documents += [("The 50001, 50001, 60001.", True)]
    found = candidates.choose_candidates(lambda: documents, finder, 8, 100)
    assert (len(found.trained), found.complete) == (8, False)
    assert max((each.count, each.text) for each in found.trained) == (40, "777777")
    assert [each.text for each in found.control] == ["60001"]
