import math

import mlx.core as mx
import numpy as np
import pytest

from mlx_mlm import MlxMlmError, evaluate, load, train
from tests.support.corpus import lines
from tests.support.evaluation import reference_targets


def saved(path, texts):
    path.write_text("\n".join(texts) + "\n", encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("text") / "text.txt", lines(60, seed=1))


@pytest.mark.parametrize("family", ["bert", "modernbert", "xlm-roberta"])
def test_the_figures_are_those_of_transformers_on_the_same_masks(tiny_of, text, family):
    import transformers

    expected = reference_targets(tiny_of(family), text, 32)
    result = evaluate(text, model=tiny_of(family), max_seq_length=32)
    assert result.loss == pytest.approx(np.mean([target.loss for target in expected]), abs=1e-5)
    assert result.accuracy == pytest.approx(np.mean([target.correct for target in expected]))
    assert result.perplexity == pytest.approx(math.exp(result.loss))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_of(family))
    tokens = sum(len(tokenizer.tokenize(line)) for line in lines(60, seed=1))
    assert (result.documents, result.tokens, result.targets) == (60, tokens, len(expected))
    assert result.targets == pytest.approx(0.15 * tokens, rel=0.06)


def test_the_result_is_the_same_on_every_call_and_at_every_batch_size(tiny_bert, text):
    first = evaluate(text, model=tiny_bert, max_seq_length=32)
    mx.random.seed(5)
    np.random.seed(5)
    assert evaluate(text, model=tiny_bert, max_seq_length=32) == first
    for size in (1, 7, 1000):
        other = evaluate(text, model=tiny_bert, max_seq_length=32, batch_size=size)
        assert (other.targets, other.accuracy) == (first.targets, first.accuracy)
        assert other.loss == pytest.approx(first.loss, abs=1e-5)


def test_a_loaded_model_scores_as_its_folder_does(tiny_bert, text):
    expected = evaluate(text, model=tiny_bert)
    assert evaluate(text, model=load(tiny_bert)) == expected
    assert evaluate(text, model_name_or_path=load(tiny_bert, training=True, dropout=0.5)) == expected


@pytest.mark.usefixtures("in_float32")
def test_training_reports_the_same_figures_for_its_validation_file(tiny_bert, corpus, text, tmp_path):
    options = {"steps": 3, "learning_rate": 1e-2, "mask_rate": 0.4, "packing": "concat", "label_smoothing": 0.1}
    result = train(corpus, model=tiny_bert, valid_data=text, output=tmp_path, max_seq_length=32, seed=3, **options)
    assert result.before["loss"] != pytest.approx(result.after["loss"], abs=0.01)
    for model, reported in ((tiny_bert, result.before), (tmp_path, result.after)):
        measured = evaluate(text, model=model, max_seq_length=32)
        assert reported == pytest.approx({"loss": measured.loss, "accuracy": measured.accuracy}, abs=1e-5)


def test_no_logits_are_held_from_one_batch_to_the_next(tiny_bert, tmp_path):
    model = load(tiny_bert)

    def measured(count):
        path = saved(tmp_path / f"{count}.txt", lines(count))
        mx.reset_peak_memory()
        held = mx.get_active_memory()
        return evaluate(path, model=model, max_seq_length=32, batch_size=4), mx.get_peak_memory() - held

    (_, few), (result, many) = measured(20), measured(600)
    logits = 4 * result.targets * model.config.vocab_size
    assert many - few < logits / 4


@pytest.mark.parametrize("short", ["cat", "dog", "the park", "a bird sang"])
def test_a_text_of_a_few_tokens_is_evaluated(tiny_bert, tmp_path, short):
    result = evaluate(saved(tmp_path / "short.txt", [short]), model=tiny_bert)
    assert 1 <= result.targets <= result.tokens == len(short.split())
    assert result.loss > 0


def test_a_text_with_no_known_token_is_refused(tiny_bert, tmp_path):
    with pytest.raises(MlxMlmError, match="knows no token of this text"):
        evaluate(saved(tmp_path / "greek.txt", ["καλή μέρα"]), model=tiny_bert)


def test_damaged_weights_are_named(tiny_bert, text):
    model = load(tiny_bert)
    model.model.decoder.weight *= math.nan
    with pytest.raises(MlxMlmError, match="weights are damaged"):
        evaluate(text, model=model)
