import shutil

from huggingface_hub import ModelCard

from tests.support.runs import Job


def test_the_card_has_the_result_and_names_files_as_text_without_their_folders(tiny_bert, corpus, tmp_path):
    data = shutil.copy(corpus, tmp_path / "a|b`<i>.txt")
    result = Job(tiny_bert, data, tmp_path, steps=1)()
    card = ModelCard.load(result.output / "README.md")
    assert (card.data.pipeline_tag, card.data.base_model) == ("fill-mask", None)
    assert f"`{tiny_bert.name}`, adapted to `` a\\|b`<i>.txt ``" in card.text
    assert f"| loss | {result.before['loss']:.4f} | {result.after['loss']:.4f} |" in card.text
    assert str(tmp_path) not in card.text and str(tiny_bert.parent) not in card.text


def test_a_model_from_the_hub_is_named_as_the_base(tiny_bert, corpus, tmp_path, monkeypatch):
    cached = tmp_path / "hub" / "models--owner--name"
    shutil.copytree(tiny_bert, cached / "snapshots" / "abc")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    card = ModelCard.load(Job("owner/name", corpus, tmp_path, steps=1, valid_fraction=0)().output / "README.md")
    assert card.data.base_model == "owner/name" and "licence applies" in card.text
