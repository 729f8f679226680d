import json
import os
import shutil
import signal
import threading
import time

import pytest

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.tasks.train_settings import TrainSettings
from mlx_mlm.training import loop, preparing
from tests.support.checkpoints import copy, edit_json
from tests.support.corpus import lines
from tests.support.runs import Job, assert_same_weights, checkpoints, column, contents, history


@pytest.fixture
def job(tiny_bert, corpus, tmp_path):
    return Job(tiny_bert, corpus, tmp_path)


@pytest.mark.parametrize(
    ("saved", "options"),
    [
        (3, {}),
        (2, {"packing": "concat", "schedule": "cosine", "warmup": 4}),
        (4, {"optimizer": "stable-adamw", "schedule": "wsd-sqrt", "decay": 0.6, "batch_ramp": 0.8}),
        (2, {"dtype": "float16"}),
    ],
    ids=["at the end of an epoch", "mid-epoch", "on a ramp", "with a loss scale"],
)
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(job, tmp_path, saved, options):
    data = tmp_path / "twelve.txt"
    data.write_text("".join(f"The cat {letter} sat on the mat all day.\n" for letter in "abcdefghijkl"))
    job.options |= {"data": data, "packing": "none", "steps": None, "epochs": 3}
    job.options |= {"dropout": 0.2} | options
    (tmp_path / "valid.txt").write_text("\n".join(lines(20)))
    job.options |= {"valid_data": tmp_path / "valid.txt", "eval_every": 3}
    whole = job("whole")
    folder = job.halted(saved + 1, save_every=saved)
    assert checkpoints(folder)[-1] == saved
    resumed = mlx_mlm.train(output=folder, resume=True)
    assert_same_weights(folder, whole.output)
    assert history(folder) == history(whole.output)
    assert (resumed.steps, resumed.tokens) == (whole.steps, whole.tokens)
    for key in ("learning_rate", "rows"):
        assert column(folder, key) == column(whole.output, key)


@pytest.mark.pretend_gpu
def test_the_same_command_can_be_repeated_before_the_first_checkpoint_and_after_the_end(job):
    whole = job("whole")
    assert checkpoints(job.halted(3, resume=True)) == []
    first, again = job(resume=True), job(resume=True)
    assert first == again
    assert_same_weights(again.output, whole.output)
    assert history(again.output) == history(whole.output)


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_the_step_and_says_how_to_go_on(job, tmp_path, caplog, number, raised):
    handler, whole = signal.getsignal(number), job("whole", eval_every=2)
    with pytest.raises(raised):
        job(eval_every=2, callback=lambda entry: entry["step"] == 4 and os.kill(os.getpid(), number))
    assert signal.getsignal(number) == handler
    assert f"saved at step 4. To go on: mlx-mlm train --output {tmp_path / 'run'} --resume" in caplog.text
    resumed = mlx_mlm.train(output=tmp_path / "run", resume=True)
    assert_same_weights(resumed.output, whole.output)
    assert history(resumed.output) == history(whole.output)


def test_a_signal_is_answered_while_the_main_thread_is_still_busy(monkeypatch):
    said = threading.Event()
    monkeypatch.setattr(loop, "_warn", lambda message: "Stopping after this step" in message and said.set())
    with loop.deferred_stop() as request:
        # Sent to another thread, it does not wake this one, which stands for one that is inside MLX.
        sender = threading.Timer(0.05, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM))
        sender.start()
        assert said.wait(20)
        sender.join()
    assert request.signal == signal.SIGTERM


def test_a_second_ctrl_c_stops_at_once_but_an_echo_of_the_first_does_not(monkeypatch):
    monkeypatch.setattr(loop, "DUPLICATE_SIGNAL_SECONDS", 1000)
    with loop.deferred_stop() as request:
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        assert request.signal == signal.SIGINT
        monkeypatch.setattr(loop, "DUPLICATE_SIGNAL_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
            time.sleep(5)


def test_a_run_works_outside_the_main_thread(job):
    results = []
    thread = threading.Thread(target=lambda: results.append(job(steps=2)))
    thread.start()
    thread.join()
    assert results[0].steps == 2


def test_a_failing_callback_costs_no_step(job, tmp_path):
    with pytest.raises(ZeroDivisionError):
        job(callback=lambda entry: 1 / (entry["step"] - 4))
    assert checkpoints(tmp_path / "run") == [4]


def test_a_finished_run_can_be_extended_but_not_cut_short_of_where_it_is(job):
    job.options |= {"schedule": "constant", "warmup": 2}
    whole = job("whole", steps=9)
    job(steps=5)
    extended = job(steps=9, resume=True)
    assert_same_weights(extended.output, whole.output)
    assert (extended.before, extended.tokens) == (whole.before, whole.tokens)
    with pytest.raises(MlxMlmError, match="past --steps 8 already: it has done 9 steps"):
        job(steps=8, resume=True)
    with pytest.raises(MlxMlmError, match=r"past --epochs 0\.01 already"):
        job(steps=None, epochs=0.01, resume=True)
    assert job(steps=None, epochs=0.1, resume=True).steps > 9


def test_changed_settings_are_named_and_nothing_is_touched(job):
    folder = job.halted(3, save_every=2)
    before = contents(folder)
    with pytest.raises(MlxMlmError, match=r"--batch-size was 4 and is now 8; .*--dropout was 0\.0 and is now 0\.3"):
        job(resume=True, batch_size=8, dropout=0.3)
    assert contents(folder) == before
    assert job(resume=True, micro_batch_size=1, eval_every=1, save_every="1h", log_every=1).steps == 6


def test_a_run_remembers_that_it_had_its_own_masker():
    settings = TrainSettings(data=("text",))
    record = {"settings": preparing.recorded_settings(settings), "masker": preparing.name_of(lines)}
    preparing.check_settings(record, settings, lines)
    with pytest.raises(MlxMlmError, match="was lines and is now none"):
        preparing.check_settings(record, settings)


def test_changed_data_is_named_but_moved_data_is_fine(job, corpus, tmp_path):
    data = shutil.copy(corpus, tmp_path / "notes.txt")
    job.halted(3, data=data, save_every=2)
    with pytest.raises(MlxMlmError, match=r"data has changed.*--split-by was auto and is now file"):
        job(data=data, resume=True, split_by="file")
    data.write_text(data.read_text().replace("cat", "dog", 1))
    with pytest.raises(MlxMlmError, match=r"notes\.txt no longer gives the same documents"):
        job(data=data, resume=True)
    assert job(data=corpus, resume=True).steps == 6


def test_a_changed_model_is_named_but_a_removed_one_is_not_needed(job, tiny_bert, tiny_modernbert, tmp_path):
    job.options["model"] = model = copy(tiny_bert, tmp_path / "model")
    job.halted(3, save_every=2)
    with pytest.raises(MlxMlmError, match=r"began from other weights: --model was .* and is now"):
        job(resume=True, model=tiny_modernbert)
    edit_json(model / "config.json", layer_norm_eps=0.5)
    with pytest.raises(MlxMlmError, match=r"the model in .* has changed"):
        job(resume=True)
    shutil.rmtree(model)
    assert job(resume=True).steps == 6


def test_a_run_resumes_from_another_working_folder_and_after_being_moved(job, corpus, tmp_path, monkeypatch):
    home = tmp_path / "notes [2024]"
    home.mkdir()
    shutil.copy(corpus, home / "a.txt")
    monkeypatch.chdir(home)
    moved = job.halted(3, data="*.txt", save_every=2).rename(tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    assert mlx_mlm.train(output="moved", resume=True).steps == 6
    assert json.loads((moved / "run.json").read_text())["settings"]["output"] == str(moved)
