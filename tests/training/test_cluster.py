"""Real processes in a ring on the loopback interface."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import mlx_mlm
from tests.support.corpus import lines
from tests.support.runs import Job, assert_same_weights, before_step, checkpoints, column, history, metrics

ROUNDING = 2e-5


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def ring(job, name, *ranks):
    """One process for each rank's options, with the environment that mlx.launch sets. Status, output and errors."""
    hosts = job.root / f"{name}.json"
    hosts.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports(len(ranks))]))
    shared = {"MLX_HOSTFILE": str(hosts), "OMP_NUM_THREADS": "1"}
    processes = [job.spawn(name, env=shared | {"MLX_RANK": str(rank)}, **own) for rank, own in enumerate(ranks)]
    try:
        printed = [process.communicate(timeout=100) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(process.returncode, *texts) for process, texts in zip(processes, printed, strict=True)]


@pytest.fixture(scope="module")
def job(tiny_bert, tmp_path_factory):
    """31 rows in steps of 5, so that the machines' shares are unequal and the last step has a row for only one."""
    root = tmp_path_factory.mktemp("ring")
    (root / "train.txt").write_text("\n".join([line for line in lines() if len(line) < 50][:31]))
    (root / "valid.txt").write_text("\n".join([line for line in lines() if len(line) > 80][:9]))
    options = {"steps": None, "epochs": 1, "batch_size": 5, "packing": "none", "max_seq_length": 40, "eval_every": 3}
    options |= {"dtype": "float32"}  # In 16 bits, the rounding depends on how a step is split.
    # A gradient that is zero but for rounding, as a key bias's is, must not be scaled up to a whole step.
    return Job(tiny_bert, root / "train.txt", root, valid_data=root / "valid.txt", adam_epsilon=1e-4, **options)


@pytest.fixture(scope="module")
def alone(job):
    return job("alone").output


def test_mlx_launch_gives_the_weights_of_one_machine_and_one_voice(job, alone):
    launch = [Path(sys.executable).with_name("mlx.launch"), "--backend", "ring", "--hosts", "127.0.0.1", "-n", "2"]
    launch += ["--starting-port", str(free_ports(1)[0]), "--env", "OMP_NUM_THREADS=1", "--"]
    command = [sys.executable, "-m", "mlx_mlm", *job.flags("launched", general_data=job.root / "valid.txt"), "--json"]
    done = subprocess.run([*launch, *command], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=100)
    assert json.loads(done.stdout)["steps"] == 7, done.stderr
    assert done.stderr.count("Training text") == 1
    folder = job.root / "launched"
    general = json.loads(done.stdout)["general"]  # This general text is the held-out text.
    losses = column(folder, "eval_loss")
    assert [general[when]["loss"] for when in ("before", "after")] == pytest.approx([losses[0], losses[-1]], rel=1e-4)
    assert column(folder, "rows") == [5] * 6 + [1]
    assert_same_weights(folder, alone, ROUNDING)
    for key in ("loss", "grad_norm", "eval_loss", "eval_accuracy", "tokens"):
        assert column(folder, key) == pytest.approx(column(alone, key), rel=1e-4)


def test_a_killed_rank_stops_the_others_and_one_machine_resumes(job, alone):
    dying = {"prelude": before_step(5, "os.kill(os.getpid(), 9)")}
    leader, dead, other = ring(job, "killed", {}, dying, {})
    assert (leader[0], dead[0], other[0]) == (1, -9, 1)
    for _, _, errors in (leader, other):
        assert "lost contact with another machine" in errors
        assert "Traceback" not in errors
    folder = job.root / "killed"
    assert checkpoints(folder)[-1] == 4
    mlx_mlm.train(output=folder, resume=True)
    assert_same_weights(folder, alone, ROUNDING)
    assert history(folder) == history(alone)


def test_two_machines_resume_one_though_only_the_leader_has_the_folder(job, alone):
    folder = job.halted(4, "joined", save_every=3)
    leader, follower = ring(job, "joined", {"resume": True}, {"resume": True, "output": job.root / "elsewhere"})
    assert (leader[0], follower) == (0, (0, "", "")), leader
    assert not (job.root / "elsewhere").exists()
    assert_same_weights(folder, alone, ROUNDING)


def test_a_signal_to_any_rank_saves_and_stops_them_all_even_on_the_clock(job):
    timed = {"epochs": None, "time": "1h", "batch_ramp": 0.5}
    signalled = timed | {"prelude": before_step(4, "os.kill(os.getpid(), signal.SIGTERM)")}
    assert [status for status, *_ in ring(job, "signalled", timed, signalled)] == [143, 143]
    assert checkpoints(job.root / "signalled")[-1] == metrics(job.root / "signalled")[-1]["step"] == 4


FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"


@pytest.mark.parametrize(
    ("name", "leader", "follower", "message"),
    [
        ("alone", {}, {}, "is not empty"),
        ("full", {"prelude": before_step(2, FULL_DISK), "save_every": 2}, {}, "Writing to"),
        ("absent", {}, {"data": "absent.txt"}, "There is no file or folder absent.txt"),
        ("unlike", {}, {"seed": 1, "max_seq_length": 32}, "Rank 1 differs from rank 0 in --max-seq-length, --seed"),
    ],
    ids=["on the leader", "while saving", "on another", "between them"],
)
def test_a_users_error_reaches_every_rank(job, alone, name, leader, follower, message):
    for status, output, errors in ring(job, name, leader, follower):
        assert (status, output) == (1, "")
        assert message in errors.splitlines()[-1]


def test_different_chips_agree_on_float16_and_leave_it_together(job):
    def chip(name):
        return f"""
import mlx.core as mx
from mlx_mlm.ops import device
device.on_gpu, mx.device_info = lambda: True, lambda: {{"device_name": "{name}"}}
"""

    overflow = """
from mlx_mlm.objectives.mlm import MaskedLanguageModelling as Objective
def sums(self, arrays, *, training, real=Objective.sums):
    factor = float("inf") if training and self.encoder.dtype == mx.float16 else 1.0
    return {name: value * factor for name, value in real(self, arrays, training=training).items()}
Objective.sums = sums
"""
    ranks = [{"prelude": prelude, "dtype": None} for prelude in (chip("Apple M4"), chip("Apple M1") + overflow)]
    leader, follower = ring(job, "chips", *ranks)
    assert (leader[0], follower[0]) == (0, 0), (leader, follower)
    assert "in float16 on Apple M4" in leader[2] and "The loss of step 1 is not finite in float16" in leader[2]
    assert not column(job.root / "chips", "skipped")


def test_the_leader_saves_when_the_gpu_of_another_rank_fails(job):
    failing = before_step(3, "raise RuntimeError('[METAL] Command buffer execution failed: Insufficient Memory')")
    leader, follower = ring(job, "metal", {}, {"prelude": failing})
    for status, _, errors in (leader, follower):
        assert status == 1 and "not enough memory" in errors and "Traceback" not in errors
    assert "Saved at step 2" in leader[2] and "On rank 1" in leader[2]
    assert checkpoints(job.root / "metal") == [2]
