import json
import math
import re
from html.parser import HTMLParser

import numpy as np
import pytest

import mlx_mlm
from mlx_mlm import load
from mlx_mlm.training.reporters import Report, report
from mlx_mlm.training.reporters.charts import MAX_POINTS, Line, chart
from mlx_mlm.training.reporters.page import History, quoted_examples
from mlx_mlm.training.step import Outcome, Stepper
from tests.released.test_stored_formats import stored


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.source, self.tags, self.text = (folder / "report.html").read_text("utf-8"), [], ""
        self.feed(re.sub("(?s)<style>.*</style>", "", self.source))
        self.curves = [
            np.array([point.split(",") for point in attributes["points"].split()], float)
            for tag, attributes in self.tags
            if tag == "polyline"
        ]
        self.table = "".join(re.findall("(?s)<table>.*</table>", self.source))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def metrics(folder, name):
    entries = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [entry[name] for entry in entries if name in entry]


def test_the_page_shows_the_run_and_needs_nothing_else(run, output, tmp_path):
    result, page = run(), Page(output)
    assert "Finished at step 6" in page.text
    assert f"{result.before['loss']:.3f} → {result.after['loss']:.3f}" in page.text
    assert "learning-rate0.01" in page.text
    loss, _, held_out, _, rate, speed, memory = page.curves
    for curve, name in ((loss, "loss"), (held_out, "eval_loss"), (rate, "learning_rate")):
        assert np.corrcoef(curve[:, 1], metrics(output, name))[0, 1] < -0.999  # SVG counts downwards
    assert len(speed) == len(memory) == 6
    assert not re.search(r"<script|<link|<img|href=|src=|url\(|@import|https?:|refresh", page.source)
    assert str(tmp_path.parent) not in page.source


def test_the_fills_are_those_of_transformers_before_and_for_the_saved_model(run, output, tiny_bert):
    import torch
    import transformers

    unsteady = {"learning_rate": 0.2, "schedule": "wsd", "warmup": 7, "mask_rate": 0.15, "dropout": 0.1}
    result = run(keep_best=True, eval_every=1, steps=8, recover=False, dtype="float32", **unsteady)
    assert result.result_step < result.steps
    tokenizer, page = transformers.AutoTokenizer.from_pretrained(output), Page(output)
    assert f"After step {result.result_step}" in page.table
    examples = quoted_examples(output / "report.html")["sentences"]
    rows = re.findall("(?s)<tr><td.*?</tr>", page.table)
    assert len(rows) == 6
    for column, folder in enumerate((tiny_bert, output), 1):
        model = transformers.AutoModelForMaskedLM.from_pretrained(folder).eval()
        for row, example in zip(rows, examples, strict=True):
            ids, place = [tokenizer.cls_token_id, *example["ids"], tokenizer.sep_token_id], example["place"] + 1
            right, ids[place] = ids[place], tokenizer.mask_token_id
            scores = model(torch.tensor([ids])).logits[0, place].softmax(-1).detach()
            assert f"<mark>{tokenizer.decode([right])}</mark>" in row
            best = scores.topk(3).indices.tolist()
            expected = best if right in best else [*best[:2], right]
            shown = [float(width) for width in re.findall(r"width:([\d.]+)%", row.split("<td>")[column])]
            assert shown == pytest.approx((100 * scores[expected]).tolist(), abs=0.06)


def test_a_stopped_run_says_so_and_resumes_to_the_page_of_an_unbroken_one(run, output, tmp_path, crash_at):
    with pytest.raises(SystemExit, match="crash"):
        run(save_every=3, callback=crash_at(5))
    assert "Stopped at step 5 of 6" in Page(output).text
    run(resume=True)
    run(output=tmp_path / "unbroken")
    resumed, unbroken = Page(output), Page(tmp_path / "unbroken")
    assert "Before" in resumed.table
    assert resumed.table == unbroken.table
    for ours, theirs in zip(resumed.curves[:5], unbroken.curves[:5], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.11)
    assert json.loads((output / "run.json").read_text())["result"]["steps"] == 6


def test_the_page_follows_a_run_without_changing_what_is_learned(run, output, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "SECONDS_BETWEEN_WRITES", 0)
    monkeypatch.setattr(report, "SHARE_OF_TIME", math.inf)
    pages = {}
    run(callback=lambda entry: pages.update({entry["step"]: Page(output)}))
    assert "step 3 of 6" in pages[3].text
    assert "After step 3" in pages[3].table
    assert 'http-equiv="refresh"' in pages[3].source
    monkeypatch.setattr("mlx_mlm.training.train.make_reporters", lambda *_: [])
    run(output=tmp_path / "unreported")
    ours, theirs = (load(folder).model.decoder.weight for folder in (output, tmp_path / "unreported"))
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_a_long_run_writes_a_small_page_a_few_times(run, output, monkeypatch):
    written, finish = [], Report.finish

    def lengthened(self, run, result):
        run.state.progress, rng = 0.5, np.random.default_rng(0)
        for step, loss in enumerate(rng.uniform(1, 3, 100_000).tolist(), 7):
            run.state.step = step
            usual = {"learning_rate": 1e-4, "tokens": 1000 * step, "seconds": 100.0 + step, "peak_memory": 2**30}
            self.report(run, {"step": step, "loss": loss, "eval_loss": loss, "eval_accuracy": 0.5, **usual})
        finish(self, run, result)

    write = report.write_text
    monkeypatch.setattr(report, "SECONDS_BETWEEN_WRITES", 3600)
    monkeypatch.setattr(report, "write_text", lambda path, text: written.append(write(path, text)))
    monkeypatch.setattr(Report, "finish", lengthened)
    run()
    assert "Finished at step 100,006" in Page(output).text
    assert len(written) == 2
    assert (output / "report.html").stat().st_size < 80_000


def test_thinned_curves_are_means_of_what_they_stand_for():
    history, losses = History(), np.random.default_rng(0).uniform(1, 3, 4 * MAX_POINTS)
    for step, loss in enumerate(losses, 1):
        history.add({"step": step, "loss": loss, "tokens": 10 * step, "seconds": 2.0 * step - step % 2})
    steps, means = np.array(history.series["loss"].points()).T
    np.testing.assert_allclose(steps, np.arange(2.5, len(losses), 4))
    np.testing.assert_allclose(means, losses.reshape(-1, 4).mean(axis=1))
    np.testing.assert_allclose(np.array(history.series["speed"].points())[:, 1], 5)


@pytest.mark.parametrize("values", [[0.0], [5e-5, 0.0], [2.5, 2.5], [2.4001, 2.4002], [0.3, 1e30]])
def test_every_point_lies_inside_its_chart(values):
    drawn = chart("Loss", [Line(list(enumerate(values)), "held", dots=True)], len(values) - 1, (300, 100))
    dots = np.array(re.findall('cx="(.*?)" cy="(.*?)"', drawn), float)
    assert dots.shape == (len(values), 2)
    assert ((dots > 0) & (dots < (300, 100))).all()
    labels = re.findall('"end">(.*?)<', drawn)
    assert len(set(labels)) == len(labels) > 1


def test_one_step_without_held_out_text_has_a_page(run, output):
    run(steps=1, valid_fraction=0)
    page = Page(output)
    assert f"Training loss{metrics(output, 'loss')[0]:.3f}" in page.text
    assert "no held-out text" in page.text
    assert not page.table
    assert "circle" in [tag for tag, _ in page.tags]


def test_a_skipped_step_is_counted_and_not_drawn(run, output, monkeypatch):
    step = Stepper.__call__

    def failing(self, batch, rate, state):
        return Outcome({"loss": math.nan}, math.nan, False) if state.step == 2 else step(self, batch, rate, state)

    monkeypatch.setattr(Stepper, "__call__", failing)
    run(steps=4)
    assert "not finite: 1." in Page(output).text
    run(resume=True)  # which reads the step back from metrics.jsonl
    page = Page(output)
    assert "not finite: 1." in page.text
    assert len(page.curves[0]) == 5
    assert np.isfinite(np.concatenate(page.curves)).all()


def test_corpus_text_and_file_names_stay_text(run, tiny_modernbert, tmp_path):
    data, output = tmp_path / "<img src=x>&amp;.txt", tmp_path / '"><u>run'
    data.write_text("\n".join(f"<u>a\x1b doctor &lt;{number} [MASK]" for number in range(80)))
    run(data=data, output=output, model=tiny_modernbert, steps=1)
    page = Page(output)
    assert not {"u", "img"} & {tag for tag, _ in page.tags}
    for text in (data.name, output.name, "<u>a\\x1b doctor &lt;"):
        assert text in page.text


def test_only_the_page_quotes_the_text_and_it_says_so_and_can_be_remade_without(run, output, corpus):
    def files_with_text():
        """Those with the start of a sentence of the corpus, or with a list of four or more numbers."""
        starts = {" ".join(line.lower().split()[:4]) for line in corpus.read_text().splitlines()}
        texts = {path: path.read_text() for path in output.rglob("*.*") if path.suffix not in (".safetensors", ".lock")}
        texts = {path.name: re.sub("<mark>|</mark>", "", text.lower()) for path, text in texts.items()}
        return {
            name for name, text in texts.items() if re.search(r"\[(\s*\d+,){3}", text) or any(map(text.count, starts))
        }

    run(steps=1)
    assert files_with_text() == {"report.html"}
    assert 0 < Page(output).source.index("This page quotes your text") < Page(output).source.index("<section")
    run(steps=1, resume=True, report_examples=0)
    assert not files_with_text() and "quotes your text" not in Page(output).text
    run(steps=2, resume=True, report_examples=2)
    assert "After step 2" in Page(output).table and "Before" not in Page(output).table


def test_an_older_run_moves_its_sentences_from_its_record_to_its_page(tmp_path):
    folder = stored("8cb962a", tmp_path)[0] / "modernbert"
    recorded = json.loads((folder / "run.json").read_text())["examples"]
    mlx_mlm.train(output=folder, resume=True)
    assert "examples" not in json.loads((folder / "run.json").read_text())
    assert quoted_examples(folder / "report.html") == recorded and "Before" in Page(folder).table


def test_a_page_that_cannot_be_written_costs_no_run(run, output, caplog):
    def obstruct(entry):
        if entry["step"] == 1:
            (output / "report.html").unlink()
            (output / "report.html").mkdir()

    assert run(callback=obstruct).steps == 6
    assert "report.html could not be brought up to date" in caplog.text
