import json

import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_mlm.data.masking import MASKERS, Masked, TokenMasker
from mlx_mlm.data.options import STRATEGIES
from mlx_mlm.data.packing import Rows, pack
from mlx_mlm.data.tokenizing import load_tokenizer
from mlx_mlm.objectives.base import Draw
from mlx_mlm.objectives.mlm import static_inputs
from tests.data.helpers import documents_of
from tests.support.corpus import lines
from tests.support.runs import Job
from tests.support.steps import ready


@pytest.fixture(scope="module")
def tokenizer(tiny_bert):
    return load_tokenizer(str(tiny_bert))[0]


@pytest.fixture(scope="module")
def documents(tokenizer):
    return documents_of([e.ids for e in tokenizer.backend.encode_batch(lines(2000), add_special_tokens=False)])


def graph(inputs):
    """All that makes the compiler trace again."""
    return inputs.layout[3:], *(array.shape for array in inputs.selection)


def assert_holds_the_targets(rows, masked, inputs, targets):
    count, weights = int(masked.targets.sum()), np.array(targets.weights)
    assert weights.tolist() == [1] * count + [0] * (len(weights) - count)
    assert np.array(inputs.selection.index)[:count].tolist() == np.flatnonzero(masked.targets).tolist()
    assert np.array(targets.ids)[:count].tolist() == np.resize(rows.ids, masked.ids.shape)[masked.targets].tolist()
    assert np.array(inputs.selection.index).max() < masked.ids.size


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize(
    ("options", "most_graphs", "most_spare"),
    [({}, 2, 0.17), ({"rate": (0.3, 0.15)}, 3, 0.22), ({"rate": 0.2, "predict_rate": 0.3}, 2, 0.17)],
)
def test_a_run_has_few_shapes_and_few_spare_slots(tokenizer, documents, name, options, most_graphs, most_spare):
    masker = MASKERS[name](tokenizer, *[["the old cat", "unhappily"]] * (name in ("pmi", "terms")), **options)
    packed, graphs, used, slots = pack(documents, tokenizer, 128, "documents"), set(), 0, 0
    for step, indices in enumerate(packed.order(0, 0)[:320].reshape(20, 16)):
        rows = packed.take(indices)
        masked = masker(rows, 0, 0, step / 19)
        inputs, targets = static_inputs(rows, masked, masker.target_rates, masker.spread)
        assert_holds_the_targets(rows, masked, inputs, targets)
        graphs.add(graph(inputs))
        used, slots = used + masked.targets.sum(), slots + len(targets.ids)
    assert len(graphs) <= most_graphs
    assert 1 - used / slots <= most_spare


@pytest.mark.parametrize("rate", [0.15, (0.3, 0.15), (0.05, 0.4)])
@pytest.mark.parametrize("length", [128, 1024, 4096])
def test_no_layouts_and_no_targets_make_more_than_eight_graphs_or_lose_one(rate, length):
    graphs, rng = set(), np.random.default_rng(0)
    for size in (4, length // 8, length // 4, length // 2, length - 1, length):
        numbers = np.tile(np.arange(length, dtype=np.int32) // size, (2, 1))
        rows = Rows(rng.integers(5, 99, numbers.shape, np.int32), numbers, np.zeros(numbers.shape, np.uint64))
        for shares in [(share, share) for share in (0, 0.1, 0.15, 0.2, 0.24, 0.28, 0.38, 0.5, 1)] + [(0, 0.3), (0, 1)]:
            masked = Masked(rows.ids, np.arange(length) < length * np.array(shares)[:, None])
            inputs, targets = static_inputs(rows, masked, rate)
            assert_holds_the_targets(rows, masked, inputs, targets)
            graphs.add(graph(inputs))
    assert 4 <= len(graphs) <= 8


def test_overflow_doubles_the_slots_and_then_takes_every_token():
    rows = Rows(np.full((4, 100), 7, np.int32), np.zeros((4, 100), np.int32), np.zeros((4, 100), np.uint64))

    def slots(*counts):
        inputs, targets = static_inputs(rows, Masked(rows.ids, np.arange(100) < np.array(counts)[:, None]), 0.15)
        return len(targets.ids), inputs.selection.grid.shape[1], inputs.layout.whole

    assert slots(16, 16, 16, 16) == slots(24, 0, 0, 0) == (64, 24, True)
    assert slots(16, 16, 16, 17) == slots(25, 0, 0, 0) == (128, 48, False)
    assert slots(32, 32, 32, 33) == slots(49, 0, 0, 0) == (400, 100, False)


@pytest.mark.parametrize("rate", [0.15, (0.3, 0.15)])
def test_concatenated_rows_need_no_attention_mask(tokenizer, documents, rate):
    masker = TokenMasker(tokenizer, rate=rate)
    for packing, whole in (("concat", True), ("documents", False)):
        rows = pack(documents, tokenizer, 128, packing).take(np.arange(40, 56))
        assert static_inputs(rows, masker(rows, 0), rate)[0].layout.whole == whole


@pytest.mark.parametrize("objective", ["mae-lm", "exlm", "spanbert", "unilm"])
def test_a_schedule_over_long_rows_of_mixed_documents_has_few_graphs(tiny_modernbert, tmp_path, objective):
    rng, sentences = np.random.default_rng(0), iter(lines(6000))
    sizes = rng.choice([1, 4, 12, 25, 50, 100, 300], 120, p=[0.2, 0.2, 0.2, 0.2, 0.1, 0.06, 0.04])
    texts = [" ".join(next(sentences) for _ in range(size)) for size in sizes]
    (tmp_path / "text.txt").write_text("\n".join(texts))
    config = json.loads((tiny_modernbert / "config.json").read_text()) | {"max_position_embeddings": 2048}
    (tmp_path / "shape.json").write_text(json.dumps(config))
    job = Job(None, tmp_path / "text.txt", tmp_path, from_scratch=tmp_path / "shape.json", tokenizer=tiny_modernbert)
    run = ready(job, objective=objective, masking="word", mask_rate="0.4:0.05", max_seq_length=2048)[0]
    graphs = set()
    for step, row in enumerate(rng.integers(len(run.train_rows), size=150)):
        batch = run.objective.batch(run.train_rows.take(np.array([row])), Draw(step, np.zeros((1, 1), int), step / 149))
        graphs.add(tuple(getattr(leaf, "shape", leaf) for _, leaf in tree_flatten(batch.arrays)))
    assert 2 <= len(graphs) <= 5
