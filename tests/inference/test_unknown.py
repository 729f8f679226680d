"""Text that the vocabulary does not know, and special tokens as fills."""

import numpy as np
import pytest

import mlx_mlm
from tests.inference.test_fill_mask import reference
from tests.support.checkpoints import copy, edit_json, read_tensors, write_tensors
from tests.support.inference import with_head

FOREIGN, WARNING = "東京は日本の首都", "outside the model's vocabulary"


@pytest.mark.parametrize("options", [{}, {"joint": True}, {"max_pieces": 2}, {"top_k": 1000}], ids=str)
def test_no_special_token_is_offered_however_likely_it_is(options, tiny_bert, tmp_path):
    folder = copy(tiny_bert, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", additional_special_tokens=["dog"])
    tokenizer, _ = reference(folder)
    tensors = read_tensors(folder)
    tensors["cls.predictions.bias"][tokenizer.all_special_ids] += 8
    write_tensors(folder, tensors)
    text = "The [MASK] sat on the [MASK]."
    masks = mlx_mlm.fill_mask(text, model=folder, **options)[0].masks
    for fills, scores in zip(masks, reference(folder)[1](tokenizer(text)["input_ids"]), strict=True):
        assert scores.sum() < 0.5  # The special tokens have the rest.
        ordinary = [index for index in np.argsort(-scores) if index not in tokenizer.all_special_ids]
        assert len(fills) == min(options.get("top_k", 5), len(ordinary))
        assert {index for fill in fills for index in getattr(fill, "token_ids", [fill.token_id])} <= set(ordinary)
        if not options:
            assert [fill.token_id for fill in fills] == ordinary[:5]
            np.testing.assert_allclose([fill.score for fill in fills], scores[ordinary[:5]], rtol=1e-3)


@pytest.mark.parametrize(
    "job", ["fill_mask", "embed", "hidden_states", "SequenceClassification", "TokenClassification", "QuestionAnswering"]
)
def test_a_warning_says_when_much_of_the_input_is_unknown(job, tiny_bert, tmp_path, caplog):
    function, model, options = getattr(mlx_mlm, job, mlx_mlm.predict), tiny_bert, {}
    if job == "QuestionAnswering":
        import transformers

        model, options = copy(tiny_bert, tmp_path / "model"), {"question": "The cat?"}
        transformers.AutoModelForQuestionAnswering.from_pretrained(tiny_bert).save_pretrained(model)
    elif job.endswith("Classification"):
        model = with_head(tiny_bert, tmp_path / "model", f"AutoModelFor{job}")
    function(["The cat sat on the [MASK]. " * 8 + "東"], model=model, **options)
    assert WARNING not in caplog.text
    function([f"{FOREIGN} [MASK]", "The [MASK] sat."], model=model, **options)
    assert caplog.text.count(WARNING) == 1
