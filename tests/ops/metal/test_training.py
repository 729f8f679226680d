"""Small models of every family, trained through the Metal kernels."""

import json
import logging

import pytest

from mlx_mlm.ops import dispatch, races
from mlx_mlm.ops.metal import launch
from tests.support.bart import make_bart
from tests.support.runs import Job, column
from tests.support.t5 import make_t5
from tests.support.tiny import FAMILIES, make_tiny
from tests.support.xlnet import make_xlnet

pytestmark = pytest.mark.usefixtures("mac", "quick_gpu")

ROWS = {"softmax_rows"}
FLASH = {"flash_forward", "flash_queries", "flash_keys"}
NORM = {"layer_norm", "layer_norm_backward"}


@pytest.fixture
def launched(monkeypatch):
    """The kernels that are launched, leaving out those of self-checks."""
    names, checking, kernel, check = set(), [], launch.kernel, dispatch.Op._check

    def noted(name, *definition):
        if not checking:
            names.add(name)
        return kernel(name, *definition)

    def unnoted(*arguments):
        checking.append(True)
        check(*arguments)
        checking.pop()

    noted.cache_clear = kernel.cache_clear
    monkeypatch.setattr(launch, "kernel", noted)
    monkeypatch.setattr(dispatch.Op, "_check", unnoted)
    return names


def job_of(family, corpus, folder, **options):
    """The model has one head of 64, which is the size that flash attention serves."""
    if family == "t5":
        model, options = make_t5(folder / "model", "1.1", num_decoder_layers=1), {"objective": "span-corruption"}
    elif family == "bart":
        heads = {f"{half}_attention_heads": 1 for half in ("encoder", "decoder")}
        model = make_bart(folder / "model", d_model=64, encoder_layers=1, decoder_layers=1, **heads)
        options = {"objective": "infilling"}
    elif family == "xlnet":
        model, options = make_xlnet(folder / "model", d_model=64, n_head=1), {"objective": "permutation"}
    else:
        sizes = {"dim": 64, "n_heads": 1} if family == "distilbert" else {"hidden_size": 64, "num_attention_heads": 1}
        sizes |= {"intra_bottleneck_size": 64} if family == "mobilebert" else {}
        model = make_tiny(
            family, folder / "model", **sizes, **({"num_hidden_layers": 3} if family == "modernbert" else {})
        )
    return Job(
        model, corpus, folder, **{"steps": 2, "batch_size": 2, "max_seq_length": 45, "valid_fraction": 0} | options
    )


def assert_trains_as_the_reference(job, dtype, tolerance, caplog):
    job("kernels", dtype=dtype)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING and "kernel" in record.message]
    with dispatch.reference_path():
        job("reference", dtype="float32")
    for key in ("loss", "grad_norm"):
        assert column(job.root / "kernels", key) == pytest.approx(column(job.root / "reference", key), rel=tolerance)


@pytest.mark.parametrize("family", [*FAMILIES, "t5", "bart", "xlnet"])
def test_each_family_trains_to_the_losses_of_the_reference(family, corpus, tmp_path, launched, caplog):
    assert_trains_as_the_reference(job_of(family, corpus, tmp_path), "float32", 1e-3, caplog)
    own = {"t5": ROWS, "bart": FLASH | ROWS | NORM} | dict.fromkeys(("deberta-v2", "mpnet", "xlnet"), ROWS | NORM)
    assert launched == {"activation", "loss_rows", *own.get(family, FLASH | NORM)}


@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"), [("modernbert", "bfloat16", 5e-2), ("bert", "float16", 1e-2)]
)
def test_16_bits_give_nearly_the_same_losses(family, dtype, tolerance, corpus, tmp_path, launched, caplog):
    assert_trains_as_the_reference(job_of(family, corpus, tmp_path, grad_checkpoint=True), dtype, tolerance, caplog)
    assert launched >= FLASH | NORM


@pytest.mark.parametrize("family", ["modernbert", "bert"])
def test_without_flash_attention_the_row_kernel_serves(family, corpus, tmp_path, launched, caplog):
    with dispatch.reference_path("attention"):
        assert_trains_as_the_reference(job_of(family, corpus, tmp_path), "float32", 1e-3, caplog)
    assert launched == {"activation", "loss_rows", *NORM, *ROWS}


@pytest.mark.parametrize(("began", "ratio_later"), [("metal", 0.5), ("reference", 2.0)])
def test_a_resumed_run_keeps_the_paths_that_it_began_with(began, ratio_later, corpus, tmp_path, launched, monkeypatch):
    def new_process(ratio):
        monkeypatch.setattr(races, "race", lambda *_: races.Result(ratio, 1.0, ratio))
        races.forget()
        launched.clear()
        for op in dispatch.OPS.values():
            op.choices.clear()

    job = job_of("bert", corpus, tmp_path, save_every=1, dtype="float32")
    new_process(1 / ratio_later)
    folder = job.halted(2)
    (state,) = folder.glob("checkpoints/*/state.json")
    assert set(json.loads(state.read_text())["state"]["paths"].values()) == {began}
    new_process(ratio_later)
    assert job(resume=True).steps == 2
    assert bool(launched & FLASH) == (began == "metal")
    new_process(ratio_later)
    job("another", steps=1)
    assert bool(launched & FLASH) == (began != "metal")


@pytest.mark.parametrize(("family", "objective"), [("modernbert", "causal"), ("bert", "unilm")])
def test_flash_attention_serves_an_objective_with_a_pattern(family, objective, corpus, tmp_path, launched, caplog):
    assert_trains_as_the_reference(job_of(family, corpus, tmp_path, objective=objective), "float32", 1e-3, caplog)
    assert launched == {"activation", "loss_rows", *FLASH, *NORM}
