"""MLX's own attention kernel on the emulator. Its authors ran it on GPUs, so it tests what we believe about Metal."""

import mlx.core as mx
import numpy as np
import pytest
import torch

from tests.ops.metal import steel
from tests.ops.metal.emulator import Emulator


def assert_matches_pytorch(emulator):
    rng = np.random.default_rng(0)
    # Neither length fills its last tile.
    queries = rng.normal(size=(2, 2, 37, steel.HEAD_SIZE)).astype(np.float32)
    keys, values = rng.normal(size=(2, 2, 2, 45, steel.HEAD_SIZE)).astype(np.float32)
    visible = rng.random((37, 45)) < 0.7
    output, log_sums = map(np.array, steel.attention(emulator, *map(mx.array, (queries, keys, values, visible))))

    queries, keys, values = (torch.tensor(array, dtype=torch.float64) for array in (queries, keys, values))
    visible = torch.tensor(visible)
    wanted = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, visible)
    scores = (queries @ keys.mT / steel.HEAD_SIZE**0.5).masked_fill(~visible, -torch.inf)
    np.testing.assert_allclose(output, wanted, atol=1e-5)
    np.testing.assert_allclose(log_sums, scores.logsumexp(-1), atol=1e-5)


def test_the_attention_of_mlx_matches_pytorch(emulator):
    assert_matches_pytorch(emulator)


# Each still gives every element to exactly one lane.
WRONG_LAYOUTS = {
    "row by row": {
        "2 * bit(lane, 2) + bit(lane, 1)": "2 * bit(lane, 3) + bit(lane, 2)",
        "4 * bit(lane, 3)": "4 * bit(lane, 1)",
    },
    "two rows exchanged": {"2 * bit(lane, 2) + bit(lane, 1)": "2 * bit(lane, 1) + bit(lane, 2)"},
    "two columns exchanged": {"4 * bit(lane, 3) + 2 * bit(lane, 0)": "4 * bit(lane, 0) + 2 * bit(lane, 3)"},
}


@pytest.mark.usefixtures("emulator")
@pytest.mark.parametrize("layout", WRONG_LAYOUTS)
def test_a_wrong_layout_of_lanes_would_be_noticed(layout):
    wrong = Emulator()
    for old, new in WRONG_LAYOUTS[layout].items():
        assert wrong.runtime["matrices.cpp"].count(old) == 1
        wrong.runtime["matrices.cpp"] = wrong.runtime["matrices.cpp"].replace(old, new)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_matches_pytorch(wrong)
