import logging

import pytest

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.files import Notes
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import read_texts
from mlx_mlm.data.sources import held_out_files, open_source, training_files
from tests.data.helpers import write

CARD = """---
configs:
- config_name: default
  data_files:
  - {split: %s, path: "first/*.jsonl"}
  - {split: %s, path: [second.jsonl]}
---
"""


def uses(name):
    """The texts that are trained on, validated on and evaluated on."""
    with open_source(str(name)) as source:
        parts = *training_files(source, validate=True), held_out_files(source, ("test", "valid"))[0]
        return [list(read_texts(files, ReadOptions(), Notes())) for files in parts]


def folder_of(folder, names):
    for name in names:
        write(folder / name, [name])
    return folder


@pytest.mark.parametrize("pattern", ["", "*", "**/*"])
@pytest.mark.parametrize(
    "names",
    [
        "eng.train eng.testa eng.testb",
        "wiki.train.raw wiki.valid.raw wiki.test.raw",
        "TrainSet.txt DevSet.txt TestSet.txt",
        "training_data.txt development_data.txt testing_data.txt",
        "trainset.txt devset.txt testset.txt",
        "train.txt eval.txt test.txt",
        "train.txt dev.txt eval.txt",
        "x_train.txt x_val.txt x_held-out.txt",
        "training_data/train.txt training_data/dev.txt training_data/test.txt",
        "v2/train/blood-test.txt v2/dev/a.txt v2/testing/night-train.txt",
    ],
)
def test_usual_names_give_the_splits(tmp_path, caplog, names, pattern):
    folder = folder_of(tmp_path / "d", names.split())
    assert uses(folder / pattern) == [[name] for name in names.split()]
    assert not caplog.text


def test_files_beside_the_splits_are_named_and_not_read(tmp_path, caplog):
    folder = folder_of(tmp_path / "d", ["news_train.txt", "news_test.txt", "tags"])
    with caplog.at_level(logging.INFO):
        assert uses(folder) == [["news_train.txt"], [], ["news_test.txt"]]
    assert "left unread: 2 (news_test.txt, tags)" in caplog.text


def test_documents_about_training_and_testing_are_not_splits(tmp_path, caplog):
    names = ["development.md", "install.md", "testing.md", "training.md"]
    assert uses(folder_of(tmp_path / "d", names))[0] == names
    assert not caplog.text


@pytest.mark.parametrize(
    ("names", "source", "warned"),
    [
        ("all.txt final_test.txt", "", "final_test.txt"),
        ("dev.txt test.txt", "", "dev.txt"),
        ("train.txt test.txt", "test.txt", "test.txt"),
        ("train/a.txt test/b.txt", "test", "b.txt"),
        ("eng.train eng.testa", "*.test?", "eng.testa"),
    ],
)
def test_training_on_held_out_names_gets_a_warning(tmp_path, caplog, names, source, warned):
    uses(folder_of(tmp_path / "d", names.split()) / source)
    assert "named like test or validation data" in caplog.text
    assert warned in caplog.text


@pytest.mark.parametrize("form", ["hub", "download", "saved"])
def test_a_data_set_keeps_the_splits_of_its_card(tmp_path, monkeypatch, form):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    def data_set(*splits):
        folder = tmp_path / "-".join(splits)
        write(folder / "first" / "0.jsonl", ['{"text": "one"}'])
        write(folder / "second.jsonl", ['{"text": "two"}'])
        (folder / "README.md").write_text(CARD % splits)
        if form == "saved":
            datasets.load_dataset(str(folder)).save_to_disk(folder / "saved")
        return {"hub": f"hf:{folder}", "download": folder, "saved": folder / "saved"}[form]

    assert uses(data_set("train_sft", "validation_matched")) == [["one"], ["two"], ["two"]]
    assert uses(data_set("test_hard", "corpus")) == [["two"], [], ["one"]]
    with pytest.raises(MlxMlmError, match="has the splits legal, medical") as refusal:
        uses(data_set("legal", "medical"))
    assert uses(str(refusal.value).rpartition("--data ")[2].removesuffix(".").strip("'"))[0] == ["one"]
