import json

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from safetensors.numpy import load_file

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.cli import main
from tests.support.checkpoints import copy, edit_json, read_json, read_tensors, their_logits, write_tensors
from tests.support.corpus import lines
from tests.support.sentences import make_embedder, their_vectors


def moved(source, folder):
    """A copy whose weights have changed a little, as after training."""
    torch.manual_seed(0)
    for path in copy(source, folder).rglob("model.safetensors"):
        tensors = read_tensors(path.parent)
        write_tensors(path.parent, {name: t + 0.05 * torch.randn_like(t) for name, t in tensors.items()})
    return folder


def assert_mean(folder, first, second, weight):
    found, a, b = (load_file(each / "model.safetensors") for each in (folder, first, second))
    assert found.keys() == b.keys()
    for name, tensor in found.items():
        np.testing.assert_allclose(tensor, (1 - weight) * a[name] + weight * b[name], atol=1e-6, err_msg=name)


def classifier(source, folder, labels):
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source, id2label=dict(enumerate(labels)))
    model.save_pretrained(copy(source, folder))
    return folder


@pytest.mark.parametrize(("family", "weight"), [("bert", 0.3), ("modernbert", None), ("albert", 0), ("roberta", 1)])
def test_the_weight_is_the_second_models_share_in_either_layout(family, weight, tiny_of, tmp_path):
    first, second = tiny_of(family), moved(tiny_of(family), tmp_path / "b")
    result = mlx_mlm.merge(first, mlx_mlm.convert(second, tmp_path / "mlx"), weight=weight, output=tmp_path / "out")
    assert_mean(result.output, first, second, 0.5 if weight is None else weight)
    assert np.isfinite(their_logits(result.output)).all()


def test_a_pooler_that_only_the_base_has_is_kept(tiny_bert, tmp_path):
    base = copy(tiny_bert, tmp_path / "base")
    transformers.AutoModelForPreTraining.from_pretrained(base).save_pretrained(base)
    output = mlx_mlm.merge(base, moved(tiny_bert, tmp_path / "b"), output=tmp_path / "out").output
    ours, theirs = (transformers.AutoModel.from_pretrained(folder).pooler.dense.weight for folder in (output, base))
    assert torch.equal(ours, theirs)


def test_classifiers_are_merged_label_by_label(tiny_modernbert, tmp_path):
    first = classifier(tiny_modernbert, tmp_path / "a", "xyz")
    second = moved(first, tmp_path / "b")
    rotated = classifier(tiny_modernbert, tmp_path / "rotated", "zxy")
    tensors = read_tensors(first)
    write_tensors(rotated, tensors | {name: t.roll(1, 0) for name, t in tensors.items() if "classifier" in name})
    output = mlx_mlm.merge(rotated, second, weight=0.25, output=tmp_path / "out").output
    assert_mean(output, first, second, 0.25)
    assert read_json(output / "config.json")["id2label"] == {"0": "x", "1": "y", "2": "z"}


@pytest.mark.parametrize("after", ["Normalize", "Dense"])
def test_embedders_keep_their_modules(after, tiny_bert, tmp_path):
    first = make_embedder(tiny_bert, tmp_path / "a", "cls", after)
    second = moved(first, tmp_path / "b")
    output = mlx_mlm.merge(first, second, weight=0.75, output=tmp_path / "out").output
    expected = copy(second, tmp_path / "expected")
    for path in expected.rglob("model.safetensors"):
        a, b = (read_tensors(folder / path.parent.relative_to(expected)) for folder in (first, second))
        write_tensors(path.parent, {name: torch.lerp(a[name], b[name], 0.75) for name in b})
    np.testing.assert_allclose(their_vectors(output), their_vectors(expected), atol=1e-5)


def test_the_weight_of_the_lowest_mean_loss_is_chosen(tiny_bert, tmp_path):
    """Each model favours the word of one text, so the best weight lies between them."""
    vocabulary, texts, models = transformers.AutoTokenizer.from_pretrained(tiny_bert).get_vocab(), [], []
    for word, count in (("cat", 20), ("pizza", 60)):
        texts.append(tmp_path / f"{word}.txt")
        texts[-1].write_text("".join(f"{word} " * (10 + number) + "\n" for number in range(count // 4)))
        models.append(copy(tiny_bert, tmp_path / word))
        tensors = read_tensors(tiny_bert)
        tensors["cls.predictions.bias"][vocabulary[word]] += 20
        write_tensors(models[-1], tensors)
    words = ["merge", *models, "--data", texts[0], "--data", texts[1], "--output", tmp_path / "out", "--overwrite"]
    result = json.loads(CliRunner().invoke(main, [*map(str, words), "--json"]).stdout)
    by_weight = {candidate["weight"]: candidate for candidate in result["candidates"]}
    assert 0 < result["weight"] == min(by_weight, key=lambda weight: by_weight[weight]["loss"]) < 1
    assert_mean(tmp_path / "out", *models, result["weight"])
    for weight, model in ((0, models[0]), (result["weight"], tmp_path / "out")):
        losses = [mlx_mlm.evaluate(text, model=model).loss for text in texts]
        assert by_weight[weight]["losses"] == pytest.approx(losses)
        assert by_weight[weight]["loss"] == pytest.approx(np.mean(losses))
    printed = CliRunner().invoke(main, [*map(str, words), "--weight", "0.2"]).stdout
    assert f"{by_weight[0.2]['loss']:.4f}" in printed


def test_models_that_do_not_match_are_refused_and_nothing_is_written(tiny_bert, tiny_modernbert, tmp_path):
    xyz, xyw = (classifier(tiny_bert, tmp_path / labels, labels) for labels in ("xyz", "xyw"))
    pooled = [make_embedder(tiny_bert, tmp_path / pooling, pooling) for pooling in ("cls", "mean")]
    edit_json(copy(tiny_bert, tmp_path / "relu") / "config.json", hidden_act="relu")
    bert = copy(tiny_bert, tmp_path / "bert")
    model = read_json(bert / "tokenizer.json")["model"]
    model["vocab"] |= {"cat": model["vocab"]["pizza"], "pizza": model["vocab"]["cat"]}
    edit_json(bert / "tokenizer.json", model=model)
    (text := tmp_path / "text.txt").write_text("\n".join(lines(5)))
    for first, second, options, message in [
        (tiny_bert, tiny_modernbert, {}, "differ in model_type"),
        (tiny_bert, tmp_path / "relu", {}, 'differ in hidden_act: "gelu" and "relu"'),
        (tiny_bert, bert, {}, "different vocabularies"),
        (tiny_bert, xyz, {}, "different heads"),
        (xyz, xyw, {}, "different labels: 'w', 'z'"),
        (*pooled, {}, "pool differently"),
        (xyz, xyz, {"data": text}, "no masked-LM head"),
        (xyz, xyz, {"weight": 1.5}, "at most 1"),
        (xyw, xyz, {"output": xyz / ".." / "xyz", "overwrite": True}, "one of the models"),
    ]:
        with pytest.raises(MlxMlmError, match=message):
            mlx_mlm.merge(first, second, **{"output": tmp_path / "out", **options})
        assert not (tmp_path / "out").exists()
