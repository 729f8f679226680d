import pytest

from mlx_mlm.common.units import format_duration, parse_duration, parse_size


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("45m", 2700), ("1h 30min", 5400), ("1.5H", 5400)])
def test_durations_are_read_and_written(text, seconds):
    assert parse_duration(text) == parse_duration(format_duration(seconds)) == seconds


@pytest.mark.parametrize(("text", "size"), [("6GB", 6 << 30), ("1.5 gib", 3 << 29), ("800M", 800 << 20)])
def test_sizes_are_read(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("parse", [parse_duration, parse_size])
@pytest.mark.parametrize("text", ["", "6", "0m", "-1m", "1,5m", "ten"])
def test_a_quantity_without_a_clear_meaning_is_refused(parse, text):
    with pytest.raises(ValueError, match="with its unit"):
        parse(text)
