"""Documents are cut into passages that fit, and lose nothing. Words match in any language."""

import pytest

from mlx_mlm.pretrained.loading import load_for
from mlx_mlm.retrieval.documents import Document, Paragraph
from mlx_mlm.retrieval.lexical import LexicalIndex
from mlx_mlm.retrieval.passages import cut_documents
from tests.support.corpus import lines

PROSE = " ".join(lines(30))


def cut(folder, paragraphs, tokens=40, title=""):
    tokenizer = load_for(folder, None).tokenizer
    document = Document("a", title, [Paragraph(*each) for each in paragraphs], "a.txt", is_row=False)
    passages = list(cut_documents([document], tokenizer, tokens))
    return passages, [len(tokenizer.backend.encode(each.titled, add_special_tokens=False)) for each in passages]


@pytest.mark.parametrize("family", ["bert", "modernbert", "xlm-roberta"])
def test_passages_fit_and_hold_all_the_text_in_order(tiny_of, family):
    texts = [PROSE, "Short.", PROSE.replace(".", ""), "猫が座った。" * 60, "qz" * 45, "😀" * 90, "cat dog " * 14_000]
    for title in ("", "The judge", PROSE):
        passages, sizes = cut(tiny_of(family), [(text,) for text in texts], title=title)
        assert max(sizes) <= 40
        whole = "".join([title * (title == PROSE), *texts])
        assert "".join("".join(each.text.split()) for each in passages) == whole.replace(" ", "")
        assert {each.title for each in passages} == {title * (title != PROSE)}


def test_a_long_paragraph_is_cut_after_sentences_into_similar_sizes(tiny_bert):
    passages, sizes = cut(tiny_bert, [(PROSE, "line 7")], 64)
    assert all(each.text.startswith("The ") and each.text.endswith(".") for each in passages) and min(sizes) > 32
    assert [each.source for each in passages[:2]] == ["a.txt, line 7", "a.txt, line 7, part 2"]


def test_short_paragraphs_are_joined_but_not_across_pages_or_headings(tiny_bert):
    texts = ["# cat", "## mat", "It sat.", "It ran.", "## dog It ran.", "## bird", "It sang."]
    paragraphs = [(text, f"line {number}") for number, text in enumerate(texts, 1)]
    passages, _ = cut(tiny_bert, [*paragraphs, ("It slept.", "page 2", "page 2")])
    assert [each.source[7:] for each in passages] == ["line 1", "line 5", "line 6", "page 2"]


@pytest.mark.parametrize(
    ("query", "wanted", "other"),
    [
        ("what are running costs", "The cost of a run is small.", "What are the others doing here?"),
        ("Haus", "Die Häuser der Stadt sind sehr alt und schön.", "Der Vertrag wird in drei Monaten gekündigt."),
        ("les chevaux", "Le cheval est dans la prairie derrière l'école.", "Les enfants sont à la maison ce soir."),
        ("ecole", "Le cheval est dans la prairie derrière l'École.", "Les enfants sont à la maison ce soir."),
        ("договор", "Договоры аренды продлеваются каждый год.", "Кошка сидит на ковре в комнате."),
        ("ΟΔΟΣ", "Η οδός είναι κλειστή σήμερα.", "Η γάτα κάθεται στο χαλί."),
        ("合同", "租赁合同每年续签一次。", "猫坐在垫子上。"),
        ("猫", "猫が座った。", "契約は毎年更新されます。"),
        ("계약", "계약은 매년 갱신됩니다.", "고양이가 앉아 있다."),
        ("สัญญา", "สัญญาเช่าต่ออายุทุกปี", "แมวโดดลงพื้น"),
        ("विद्यालय", "विद्यालय कल बंद रहेगा।", "विद्या का महत्व है।"),
        ("كتاب", "هذا كِتَاب جديد عن التاريخ", "القطة تجلس على السجادة"),
        ("istanbul", "İstanbul'da bugün hava çok güzel.", "Kedi halının üzerinde oturuyor."),
        ('text:"ＡＢＣ" AND -(', "Order abc is late for the second time.", "The other orders have been sent."),
    ],
)
def test_a_word_is_found_in_its_other_forms_and_in_text_without_spaces(query, wanted, other):
    assert LexicalIndex.of([other, wanted]).search(query).numbers.tolist() == [1]
