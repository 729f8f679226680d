import shutil

import numpy as np
import pytest

import mlx_mlm
from tests.support.checkpoints import edit_json, read_json
from tests.support.corpus import lines
from tests.support.sentences import TEXTS, make_embedder, their_vectors

PROMPTS = {"prompts": {"query": "the cat: "}, "default_prompt_name": "query"}


@pytest.mark.parametrize(("after", "options"), [("Normalize", {}), ("Dense", {"lora_rank": 2})])
def test_an_embedder_keeps_its_modules_through_a_resumed_run(after, options, tiny_bert, corpus, tmp_path, caplog):
    base, output = make_embedder(tiny_bert, tmp_path / "base", "cls", after, length=9, **PROMPTS), tmp_path / "out"
    expected = their_vectors(base)
    options = {"batch_size": 2, "max_seq_length": 16, "valid_fraction": 0, "learning_rate": 1e-9, **options}
    mlx_mlm.train(corpus, model=base, output=output, steps=1, **options)
    assert "spoil its vectors" in caplog.text
    shutil.rmtree(base)
    mlx_mlm.train(output=output, resume=True, steps=2, keep_checkpoints=1)
    assert [path.name for path in (output / "checkpoints").iterdir()] == ["step-0000002"]
    np.testing.assert_allclose(their_vectors(output), expected, atol=1e-5)


def test_an_embedder_keeps_its_modules_when_its_tokenizer_is_extended(tiny_bert, tmp_path):
    base = make_embedder(tiny_bert, tmp_path / "base", "max", "Dense", length=9, **PROMPTS)
    (text := tmp_path / "text.txt").write_text("\n".join(f"zzyzx {line}" for line in lines(20)))
    result = mlx_mlm.extend_tokenizer(text, model=base, output=tmp_path / "out", add=1)
    assert result.words == ("zzyzx",)
    np.testing.assert_allclose(their_vectors(result.output, TEXTS), their_vectors(base, TEXTS), atol=1e-5)


def test_a_conversion_copies_code_and_notes_and_names_what_it_leaves(bert, tiny_bert, tmp_path, caplog):
    kept = {"LICENSE": "MIT", "modeling_mine.py": "raise SystemExit", "crf_head.pt": "weights"}
    for name, text in (kept | {"optimizer.pt": "state", "tf_model.h5": "old", "report.html": "quotes"}).items():
        (bert / name).write_text(text)
    (bert / "link.txt").symlink_to(tiny_bert / "config.json")
    edit_json(bert / "config.json", auto_map={"AutoModel": "modeling_mine.Mine"})
    back = mlx_mlm.convert(mlx_mlm.convert(bert, bert / "mlx"), tmp_path / "hf", to="hf")
    model_files = {path.name for path in tiny_bert.iterdir()}
    assert {path.name: path.read_text() for path in back.glob("[!.]*") if path.name not in model_files} == kept
    assert read_json(back / "config.json")["auto_map"] == {"AutoModel": "modeling_mine.Mine"}
    assert "not copied: 'link.txt'." in caplog.text
