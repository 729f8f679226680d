"""The Linux CPU path as a fresh process meets it."""

import json
import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlx_mlm
from mlx_mlm.ops import device
from mlx_mlm.ops.cpu import blas, native, toolchain
from mlx_mlm.ops.linear import linear

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this path")

DOCTOR = ["-m", "mlx_mlm", "doctor", "--json"]
FILL = "from mlx_mlm import fill_mask; print(fill_mask('The [MASK] sat.', model=sys.argv[1])[0].masks[0][0].score)"
NO_SYSTEM_BLAS = """
import ctypes, sys
load = ctypes.CDLL
ctypes.CDLL = lambda name, **options: load("absent.so" if name == "libopenblas.so.0" else name, **options)
"""


def start(*arguments, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, text=True, **pipes)


def finish(process):
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return out, err


def paths(out):
    return {op["path"] for op in json.loads(out)["ops"].values()}


@pytest.fixture
def copying_compiler(tmp_path):
    """It gives the kernels that this process has built. It takes a second, so that another process has to wait."""
    native._load()
    built = re.search(r"/.*/kernels-\w+\.so", Path("/proc/self/maps").read_text())[0]
    compiler = tmp_path / "compiler"
    copy = f'sleep 1; cp {shlex.quote(built)} "$output"'
    compiler.write_text(f'#!/bin/sh\nfor output; do :; done\nif [ "$1" = -shared ]; then {copy}; fi\n')
    compiler.chmod(0o755)
    return compiler


def test_processes_that_start_together_build_once_and_later_ones_never(tmp_path, copying_compiler):
    together = [start(*DOCTOR, MLX_MLM_CACHE=tmp_path, CXX=copying_compiler) for _ in range(2)]
    outputs = [finish(process) for process in together]
    outputs.append(finish(start(*DOCTOR, MLX_MLM_CACHE=tmp_path, CXX="absent", CC="absent")))
    assert all(paths(out) == {"native"} for out, _ in outputs)
    assert sorted(err.count("Building") for _, err in outputs) == [0, 0, 1]
    assert len(list(tmp_path.glob("native/*.so"))) == 2  # the kernels, and the forwarder to OpenBLAS


def test_without_a_compiler_everything_works_and_says_once_why_it_is_slower(tmp_path, tiny_bert):
    bare = {"MLX_MLM_CACHE": tmp_path, "PATH": tmp_path, "CXX": "", "CC": ""}
    out, err = finish(start("-c", NO_SYSTEM_BLAS + FILL, tiny_bert, **bare))
    expected = mlx_mlm.fill_mask("The [MASK] sat.", model=tiny_bert)[0].masks[0][0].score
    assert float(out) == pytest.approx(expected, rel=1e-4)
    assert err.count("there is no C++ compiler") == err.count("apt install libopenblas0") == 1
    out, _ = finish(start(*DOCTOR, **bare))
    assert paths(out) == {"reference"} and "apt install g++" in json.loads(out)["ops"]["linear"]["reason"]


def test_without_a_compiler_training_works(tmp_path, tiny_modernbert, corpus):
    arguments = ["--model", tiny_modernbert, "--data", corpus, "--output", tmp_path / "run", "--max-seq-length", 32]
    bare = {"MLX_MLM_CACHE": tmp_path, "PATH": tmp_path, "TMPDIR": tmp_path, "CXX": "", "CC": ""}
    out, _ = finish(
        start("-m", "mlx_mlm", "train", *arguments, "--steps", 8, "--learning-rate", 0.01, "--json", **bare)
    )
    assert json.loads(out)["after"]["loss"] < json.loads(out)["before"]["loss"]


def test_a_build_that_fails_leaves_nothing_and_names_the_error_until_doctor_tries_again(tmp_path, tiny_bert):
    compiler = tmp_path / "compiler"
    compiler.write_text("#!/bin/sh\necho 'array.h:1: error: this MLX is different' >&2\nexit 1\n")
    compiler.chmod(0o755)
    out, err = finish(start(*DOCTOR, MLX_MLM_CACHE=tmp_path, CXX=compiler))
    assert paths(out) == {"reference"} and err.count("this MLX is different") == 1
    assert not list(tmp_path.glob("native/*kernels*.so"))
    _, err = finish(start("-c", "import sys;" + FILL, tiny_bert, MLX_MLM_CACHE=tmp_path))
    assert "this MLX is different" in err
    _, err = finish(start(*DOCTOR, MLX_MLM_CACHE=tmp_path, CXX="absent"))
    assert "no C++ compiler" in err


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A function that gives the path of a small cached library. Its ``builds`` has an entry for each build."""
    monkeypatch.setenv("MLX_MLM_CACHE", str(tmp_path))
    (tmp_path / "one.c").write_text("int one(void) { return 1; }")

    def get(*compiler):
        def build(output):
            get.builds.append(output)
            toolchain.compile_with([*(compiler or ["cc"]), "-shared", "-fPIC", tmp_path / "one.c", "-o", output])

        return toolchain.cached_library("one", [], build)

    get.builds = []
    return get


def test_a_damaged_library_is_built_again(library):
    path = library()
    sound = path.read_bytes()
    for content in (b"", sound[:5000], sound[:5000] + b"\1" * 99 + sound[5099:]):
        path.write_bytes(content)
        assert library().read_bytes() == sound
    path.with_suffix(".crc32").unlink()  # as the first release left it
    assert library() == path and len(library.builds) == 4
    path.write_bytes(sound[:5000])
    assert library().read_bytes() == sound


@pytest.mark.parametrize("script", ["kill -KILL $$", "echo 'fatal error: No space left on device' >&2; exit 1"])
def test_a_compiler_that_was_stopped_is_tried_again(library, script):
    with pytest.raises(toolchain.BuildError):
        library("sh", "-c", script)
    assert library().exists()


@pytest.mark.parametrize("variable", ["CC", "CXX"])
def test_ctrl_c_during_a_build_is_a_quiet_exit(tmp_path, variable):
    compiler = tmp_path / "compiler"
    # A build starts several compilers, and the user presses Ctrl-C once.
    compiler.write_text('#!/bin/sh\nmkdir "$0.pressed" && kill -INT $PPID\nkill -INT $$\n')
    compiler.chmod(0o755)
    process = start(*DOCTOR, MLX_MLM_CACHE=tmp_path, **{variable: compiler})
    _, err = process.communicate(timeout=100)
    assert process.returncode == 130 and "Traceback" not in err
    assert not [*tmp_path.glob("native/*.failed"), *tmp_path.glob("native/.*")]


def test_mlx_calls_openblas_for_its_own_products():
    _, err = finish(
        start("-c", "import mlx_mlm, mlx.core as mx; mx.eval(mx.ones((9, 9)) @ mx.ones((9, 9)))", LD_DEBUG="bindings")
    )
    bindings = [line for line in err.splitlines() if "`cblas_sgemm'" in line and "libmlx.so" in line]
    assert bindings and all("/sgemm-" in line for line in bindings)


def test_openblas_stays_hidden_from_libraries_that_bring_their_own():
    program = "import ctypes, mlx_mlm; print(*(hasattr(ctypes.CDLL(None), name) for name in sys.argv[1:]))"
    out, _ = finish(start("-c", "import sys;" + program, "cblas_sgemm", "scipy_cblas_sgemm", "gotoblas"))
    assert out.split() == ["True", "False", "False"]


@pytest.mark.parametrize(("switched_off", "warnings"), [("all", 1), ("", 0)])
def test_importing_mlx_first_is_mentioned_once_and_only_if_it_costs_time(tiny_bert, switched_off, warnings):
    _, err = finish(start("-c", "import sys, mlx.core;" + FILL, tiny_bert, MLX_MLM_REFERENCE=switched_off))
    assert err.count("MLX was imported first") == warnings


def test_a_mac_builds_nothing(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(native, "_load", lambda: pytest.fail("the kernels were loaded"))
    monkeypatch.setattr(blas, "_forwarder", lambda: pytest.fail("the forwarder was built"))
    blas.install()
    assert linear(mx.ones((2, 3)), mx.ones((4, 3))).tolist() == [[3] * 4] * 2


def test_arrays_keep_their_values_while_memory_around_them_is_reused_and_released():
    rng, alive = np.random.default_rng(0), {}
    for value in range(300):
        alive[value] = linear(mx.full((int(rng.integers(1, 900)), 1), float(value)), mx.ones((100, 1)))
        mx.eval(alive[value])
        if rng.random() < 0.7:
            del alive[rng.choice(list(alive))]
        if value % 50 == 0:
            device.release_memory()
    assert all((np.array(array) == value).all() for value, array in alive.items())


PRODUCTS = """
import mlx_mlm, mlx.core as mx, numpy as np
from mlx_mlm.ops.dispatch import rounded_products
from mlx_mlm.ops.linear import linear
rng = np.random.default_rng(0)
"""


@pytest.mark.parametrize(("threads", "core"), [(1, ""), (6, ""), (6, "Haswell")])
def test_any_number_of_threads_gives_the_right_product(threads, core):
    """Small whole numbers and their sums are exact, even in bfloat16. With no ``core``, AVX-512 is used if present."""
    program = """
for rows, inputs, outputs in [(301, 130, 205), (1601, 19, 801), (3, 801, 70)]:
    shapes = [(rows, inputs), (outputs, inputs), (rows, outputs)]
    x, w, dy = (rng.integers(-9, 9, shape).astype(np.float32) for shape in shapes)
    for rounded in (False, True):
        with rounded_products(rounded):
            (y,), (dx, dw, db) = mx.vjp(linear, [mx.array(x), mx.array(w), mx.array(w[:, 0])], [mx.array(dy)])
        pairs = [(y, x @ w.T + w[:, 0]), (dx, dy @ w), (dw, dy.T @ x), (db, dy.sum(0))]
        print(all((np.array(a) == b).all() for a, b in pairs))
"""
    out, _ = finish(start("-c", PRODUCTS + program, OMP_NUM_THREADS=threads, OPENBLAS_CORETYPE=core))
    assert out.split() == ["True"] * 6


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX2 is of x86-64")
def test_holding_openblas_to_avx2_holds_the_products_of_training_too():
    """They are then OpenBLAS's own, bit for bit. The AVX-512 kernel adds in another order."""
    program = """
x, w = (mx.array(rng.standard_normal((96, 1000), np.float32)) for _ in range(2))
print(mx.array_equal(linear(x, w), x @ w.T).item())
"""
    held = {"OMP_NUM_THREADS": 1, "OPENBLAS_NUM_THREADS": 1, "OPENBLAS_CORETYPE": "Haswell"}
    assert finish(start("-c", PRODUCTS + program, **held))[0].split() == ["True"]
