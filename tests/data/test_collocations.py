import collections
import itertools
import math
import random

import pytest

from mlx_mlm.data.masking import phrases
from mlx_mlm.data.masking.phrases import find_collocations
from mlx_mlm.data.masking.strategies import PmiMasker
from tests.data.helpers import WORDS, documents_of, make_tokenizer

PLANTED = ["zebra quilt", "big fox jumps up high"]


def corpus(count=300):
    rng = random.Random(0)
    return list(dict.fromkeys(" ".join(rng.choices([*WORDS, *PLANTED], k=rng.randint(1, 12))) for _ in range(count)))


def by_enumeration(lines):
    """The count and the PMI of every n-gram seen more than 10 times."""
    counts = {n: collections.Counter() for n in range(1, 6)}
    for n, words in itertools.product(counts, map(str.split, lines)):
        counts[n].update(tuple(words[i : i + n]) for i in range(len(words) - n + 1))

    def p(gram):
        return counts[len(gram)][gram] / counts[len(gram)].total()

    def pmi(gram):
        splits = (c for k in range(1, len(gram)) for c in itertools.combinations(range(1, len(gram)), k))
        parts = ([gram[a:b] for a, b in itertools.pairwise([0, *cuts, len(gram)])] for cuts in splits)
        return min(math.log(p(gram) / math.prod(map(p, split))) for split in parts)

    return {gram: (count, pmi(gram)) for n in range(2, 6) for gram, count in counts[n].items() if count > 10}


def words_in(item, tokenizer):
    spelled = "".join(f" {t}" if t[:2] != "##" and "##a" in tokenizer.backend.get_vocab() else t for t in item)
    return tuple(spelled.replace("##", "").replace("Ġ", " ").replace("▁", " ").split())


def found_in(tokenizer, lines, **options):
    found = find_collocations(tokenizer, lines, **options)
    return {words_in(map(tokenizer.backend.id_to_token, item.ids), tokenizer): item for item in found}


def test_counts_and_scores_are_those_of_enumerating_every_split(any_tokenizer):
    expected = {gram: value for gram, value in by_enumeration(corpus()).items() if value[1] > 0}
    found = found_in(any_tokenizer, corpus(), size=10_000)
    assert found.keys() == expected.keys()
    assert {len(gram) for gram in found} == {2, 3, 4, 5}
    for gram, item in found.items():
        assert (item.occurrences, item.pmi) == pytest.approx(expected[gram])


def test_a_bigram_has_its_ordinary_pmi(tokenizer):
    [item] = find_collocations(tokenizer, [f"cat sat {number}" for number in range(20)])
    assert item.text == "cat sat"
    assert item.pmi == pytest.approx(math.log((20 / 40) / (20 / 60) ** 2))


def test_the_best_of_each_length_are_kept_in_their_shares(tokenizer):
    expected, found = by_enumeration(corpus()), found_in(tokenizer, corpus(), size=8)
    for n, share in {2: 4, 3: 2, 4: 1, 5: 1}.items():
        best = sorted((pmi for gram, (_, pmi) in expected.items() if len(gram) == n), reverse=True)[:share]
        assert [item.pmi for gram, item in found.items() if len(gram) == n] == pytest.approx(best)


def test_a_large_corpus_is_sampled_whatever_the_order_and_copies_of_its_documents(monkeypatch):
    tokenizer = make_tokenizer("wordpiece")
    lists = [tokenizer.backend.encode(line, add_special_tokens=False).ids for line in corpus()]
    whole = find_collocations(tokenizer, documents_of(lists), size=100)
    monkeypatch.setattr(phrases, "SAMPLE_TOKENS", sum(map(len, lists)) // 2)
    sampled = find_collocations(tokenizer, documents_of(lists), size=100)
    assert sampled == find_collocations(tokenizer, documents_of(lists[::-1] + lists[:50]), size=100)
    assert sampled[0].occurrences == pytest.approx(whole[0].occurrences / 2, rel=0.3)


def test_endless_texts_are_read_only_up_to_the_limit(tokenizer, monkeypatch):
    monkeypatch.setattr(phrases, "SAMPLE_TOKENS", 1000)
    found = find_collocations(tokenizer, (f"cat sat {number}" for number in itertools.count()))
    assert 100 < found[0].occurrences < 500


def test_what_is_mined_is_masked_whole(any_tokenizer):
    masker = PmiMasker(any_tokenizer, find_collocations(any_tokenizer, corpus(), size=40), rate=0.5)
    labels = masker.collate([PLANTED[1]] * 100)["labels"][:, 1:-1]
    assert {tuple(set(row)) for row in (labels >= 0).tolist()} == {(False,), (True,)}


@pytest.mark.parametrize("lines", [[], [""], ["cat"], ["€"], ["the cat sat"]])
def test_too_little_text_has_no_collocations_and_words_are_masked(lines):
    tokenizer = make_tokenizer("wordpiece")
    assert find_collocations(tokenizer, lines) == []
    assert (PmiMasker(tokenizer, [], rate=1).collate(["the cat"])["labels"] >= 0).sum() == 2
