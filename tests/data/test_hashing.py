import numpy as np

from mlx_mlm.data.hashing import mix


def test_one_value_hashes_as_splitmix64_does():
    # The generator's first outputs from seed 0. Saved runs resume only while these stay the same.
    states = [step * 0x9E3779B97F4A7C15 for step in range(3)]
    assert [int(mix(state)) for state in states] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


def test_arrays_broadcast_to_what_numbers_give_and_are_left_unchanged():
    column, row = np.array([[-1], [2]], np.int32), np.arange(3, dtype=np.uint64)
    assert mix(7, column, row).tolist() == [[int(mix(7, a, b)) for b in range(3)] for a in (-1, 2)]
    assert row.tolist() == [0, 1, 2]


def test_small_arguments_never_collide_in_any_order():
    small = np.arange(40)
    assert len(np.unique(mix(small[:, None, None], small[:, None], small))) == 40**3
