"""How a Metal kernel is chosen. A made-up op and a made-up clock stand in for the GPU."""

import json
import logging
from types import SimpleNamespace
from typing import NamedTuple

import mlx.core as mx
import pytest
from click.testing import CliRunner

from mlx_mlm.cli import main
from mlx_mlm.ops import device, diagnosis, dispatch, races
from mlx_mlm.training import machine_speed


class Shape(NamedTuple):
    width: int
    backward: bool


@pytest.fixture
def machine(first_use, monkeypatch, caplog):
    """``machine.start(kernel)`` is a new process's op. The kernel costs ``machine.cost(width)``; the reference, 1."""
    caplog.set_level(logging.INFO, "mlx_mlm")
    machine, due, evaluate = SimpleNamespace(now=0.0, races=0, cost=lambda _: 0.5), [], mx.eval

    def charged(function, cost):
        return lambda x: due.append(cost(x.size)) or function(x)

    def timed_eval(*arrays):
        evaluate(*arrays)
        machine.now += sum(due) / 1000
        due.clear()

    def trial(shape, full_size):
        machine.races += full_size
        return dispatch.trial_of(lambda function, x: function(x), [dispatch.sample(shape.width)], None)

    def start(kernel=lambda x: x + x):
        dispatch._logged.clear()
        metal = dispatch.Kernel(
            charged(kernel, lambda width: machine.cost(width)),
            trial,
            lambda _dtype: [Shape(4, True)],
            lambda x: Shape(x.size, dispatch.has_backward()) if x.size > 1 else None,
        )
        return dispatch.Op("doubling", charged(lambda x: 2 * x, lambda _: 1), metal=metal)

    monkeypatch.setattr(dispatch, "OPS", {})
    monkeypatch.setattr(dispatch, "backend", lambda: "metal")
    monkeypatch.setattr(races, "time", SimpleNamespace(perf_counter=lambda: machine.now))
    monkeypatch.setattr(mx, "compile", lambda function: function)
    monkeypatch.setattr(mx, "eval", timed_eval)
    machine.start = start
    return machine


def path_of(op, width):
    assert op(mx.ones(width)).tolist() == [2] * width
    return op.choice(op.metal.classify(mx.ones(width))).path


def test_each_shape_class_has_its_own_winner_and_is_raced_once(machine, caplog):
    machine.cost = lambda width: width / 5
    for _process in range(2):
        op = machine.start()
        assert [path_of(op, width) for width in (4, 10, 4, 10, 1)] == ["metal", "reference"] * 2 + ["reference"]
    assert machine.races == 2
    assert {label: result.ratio for label, result in races.recorded().items()} == pytest.approx(
        {"doubling: width 4": 1.25, "doubling: width 10": 0.5}
    )
    assert caplog.messages[1:] == [
        "Not using the Metal kernel for doubling: width 10. On this GPU it is 0.50 times as fast."
    ]
    with dispatch.with_backward():
        path_of(op, 4)
    assert machine.races == 3


def test_one_slow_round_does_not_decide_a_race(machine):
    costs = iter([0.5] * 5 + [50] + [0.5] * 99)
    machine.cost = lambda _: next(costs)
    assert machine.start().choice(Shape(4, False)).race == pytest.approx((2, 0.5e-3, 1e-3))


@pytest.mark.parametrize("change", ["chip", "system", "MLX", "sources"])
def test_a_new_chip_or_version_races_again(change, machine, monkeypatch):
    assert path_of(machine.start(), 4) == "metal"
    target, name, value = {
        "chip": (mx, "device_info", lambda: {"device_name": "Apple M9"}),
        "system": (races.platform, "platform", lambda: "macOS-99"),
        "MLX": (mx, "__version__", "9.9"),
        "sources": (races, "_sources", lambda: "another kernel"),
    }[change]
    monkeypatch.setattr(target, name, value)
    machine.cost = lambda _: 2
    assert path_of(machine.start(), 4) == "reference"


def refuses_to_build(_x):
    raise RuntimeError("Unable to build metal library from source")


@pytest.mark.parametrize("kernel", [lambda x: 2.1 * x, refuses_to_build])
def test_a_kernel_that_once_won_is_still_checked_and_named_once(kernel, machine, caplog):
    assert path_of(machine.start(), 4) == "metal"
    op = machine.start(kernel)
    assert [path_of(op, width) for width in (4, 5, 4)] == ["reference"] * 3
    assert len(caplog.messages) == 2 and "Timing the Metal kernels" in caplog.messages[0]
    assert "doubling uses its slower reference" in caplog.text
    assert path_of(machine.start(), 5) == "metal"  # A failure is not remembered: its cause may pass.


def test_a_failure_that_is_not_the_kernels_fault_is_not_held_against_it(machine):
    def interrupted(_x):
        raise RuntimeError("[METAL] Command buffer execution failed: Impacting Interactivity")

    paths = {}
    with dispatch.keeping_paths(paths), pytest.raises(RuntimeError, match="Impacting"):
        path_of(machine.start(interrupted), 4)
    assert not paths and not races.recorded()


def test_a_race_with_another_op_switched_off_is_not_kept(machine):
    dispatch.Op("halving", lambda x: x / 2)
    with dispatch.reference_path("halving"):
        assert path_of(machine.start(), 4) == "metal"
    assert not races.recorded()


def test_a_run_whose_kernel_now_fails_goes_on_without_it(machine):
    paths = {"doubling: width 4": "metal"}
    with dispatch.keeping_paths(paths):
        assert path_of(machine.start(refuses_to_build), 4) == "reference"
    assert paths == {"doubling: width 4": "reference"}


@pytest.mark.parametrize(
    "content", [b"", b"[1]", b'{"doubling: width 4": [1]}', b"\xff{", b'{"doubling: width 4": [0, 1, 1], "crc32": 1}']
)
def test_a_damaged_record_is_replaced(content, machine):
    path_of(machine.start(), 4)
    races._file().write_bytes(content)
    assert path_of(machine.start(), 4) == "metal" and machine.races == 2 and races.recorded()


def test_a_cache_that_cannot_be_written_costs_only_another_race(machine, tmp_path):
    (tmp_path / "races").write_text("a file")
    assert [path_of(machine.start(), 4) for _ in range(2)] == ["metal"] * 2 and machine.races == 2


def test_doctor_shows_each_choice_with_its_ratio_and_benchmark_races_again(machine, monkeypatch):
    op = machine.start()
    monkeypatch.setattr(diagnosis, "every_op", lambda: [op])
    monkeypatch.setattr(diagnosis.blas, "problem", None)
    monkeypatch.setattr(machine_speed, "measure", dict)
    machine.cost = lambda width: width / 5
    path_of(op, 10)
    found = json.loads(CliRunner().invoke(main, ["doctor", "--json"]).stdout)["ops"]["doubling"]
    assert (found["path"], found["ratio"]) == ("metal", pytest.approx(1.25))
    assert found["classes"]["doubling: width 10"]["ratio"] == pytest.approx(0.5)
    machine.cost = lambda _: 4
    assert "1.25 times as fast, 0.80 ms against 1.00" in CliRunner().invoke(main, ["doctor"]).stdout
    assert "lost its race: 0.25 times as fast" in CliRunner().invoke(main, ["doctor", "--benchmark"]).stdout


def test_the_benchmark_prints_a_table(monkeypatch):
    monkeypatch.setattr(machine_speed, "WIDTH", 64)
    monkeypatch.setattr(machine_speed, "DOCUMENTS", (9, 7))
    monkeypatch.setattr(diagnosis, "every_op", lambda: [dispatch.OPS["linear"]])
    done = CliRunner().invoke(main, ["doctor", "--benchmark"])
    assert done.exit_code == 0, done.exception
    rows = [line for line in done.stdout.splitlines() if "BERT-base" in line]
    assert len(rows) == 2 and all(float(row.split()[-1]) > 0 for row in rows)
    assert "GFLOP/s" in done.stdout and "GB/s" in done.stdout


@pytest.mark.parametrize(
    ("chip", "system", "wheel", "exact", "expected"),
    [
        ("Apple M4 Max", "26.2", "26", "1", "Metal$"),
        ("Apple M5", "26.1", "26", "1", "need macOS 26.2"),
        ("Apple M5 Pro", "26.2.1", "15", "1", "built for macOS 15"),
        ("Apple M5", "27.0", "26", "1", "about 11 bits"),
        ("Apple M5", "27.0", "26", "0", "float32 is exact"),
    ],
)
def test_doctor_says_whether_tensor_units_are_used(chip, system, wheel, exact, expected, monkeypatch):
    installed = SimpleNamespace(read_text=lambda _: f"Tag: py3-none-macosx_{wheel}_0_arm64")
    monkeypatch.setattr(diagnosis, "every_op", list)
    monkeypatch.setattr(diagnosis, "distributions", lambda name: [installed])
    monkeypatch.setattr(diagnosis.blas, "problem", None)
    monkeypatch.setattr(diagnosis.platform, "mac_ver", lambda: (system, (), "arm64"))
    monkeypatch.setattr(device, "on_gpu", lambda: True)
    monkeypatch.setattr(mx, "device_info", lambda: {"device_name": chip})
    monkeypatch.setenv("MLX_ENABLE_TF32", exact)
    assert expected in diagnosis.diagnose()["products"] + "$"
