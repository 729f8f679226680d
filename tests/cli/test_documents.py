"""Commands that are given documents."""

import pytest

import mlx_mlm
from tests.support.documents import docx, lines, mail, paragraph, pdf


def test_a_document_is_embedded_as_its_text_is(tmp_path, tiny_bert):
    (tmp_path / "a.docx").write_bytes(docx(paragraph("the cat sat") + paragraph("on a mat")))
    (tmp_path / "b.pdf").write_text("%PDF-1.4 and no more")
    expected = mlx_mlm.embed(["the cat sat", "on a mat"], model=tiny_bert)
    assert (mlx_mlm.embed(data=[str(tmp_path)], model=tiny_bert) == expected).all()
    with pytest.raises(mlx_mlm.MlxMlmError, match=r"b\.pdf is damaged"):
        mlx_mlm.embed(data=[str(tmp_path / "b.pdf")], model=tiny_bert)


def test_each_document_in_the_folder_of_a_class_is_one_example(tmp_path):
    for label in ("bills", "letters"):
        (tmp_path / label).mkdir()
        (tmp_path / label / "a.pdf").write_bytes(pdf([lines([f"One of the {label}."]), lines(["It has two pages."])]))
        (tmp_path / label / "b.eml").write_bytes(mail(label, "Hello.\n\nGoodbye.", attachment=bytes(99)))
    (tmp_path / "bills/locked.pdf").write_bytes(pdf([[]], encrypted=True))
    found = mlx_mlm.inspect(data=[str(tmp_path)], task="classify")
    assert (found.examples, sorted(found.labels)) == (4, ["bills", "letters"])
    assert [count for reason, count in found.skipped.items() if "encrypted" in reason] == [1]


def test_labelled_texts_that_are_not_language_get_a_warning(tmp_path, caplog):
    rows = [f'<div class="row"><b id="n{number}">Tea is good</b></div>\t{"ab"[number % 2]}' for number in range(60)]
    (tmp_path / "a.tsv").write_text("\n".join(["text\tlabel", *rows]))
    mlx_mlm.inspect(data=[str(tmp_path / "a.tsv")], task="classify")
    assert "100% of the text is not language (markup)" in caplog.text
