"""Both directions against a real transformers 4, installed apart and run in its own process on this torch."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from mlx_mlm.common.files import cache_folder
from mlx_mlm.pretrained.loading import load
from mlx_mlm.pretrained.saving import save
from tests.support.checkpoints import IDS, edit_json, our_logits, read_json, their_logits
from tests.support.t5 import VERSIONS, make_t5, their_output, their_t5
from tests.support.tiny import FAMILIES, make_tiny

pytestmark = pytest.mark.hub

RELEASE = "4.57.6"
# What it needs at other versions than transformers 5 does, or that 5 does without.
PACKAGES = [f"transformers=={RELEASE}", "tokenizers==0.22.*", "huggingface-hub==0.36.*"]
PACKAGES += ["requests", "urllib3", "certifi", "charset-normalizer", "idna"]
TEXT = "The cat unhappily sat in Paris, ok. Café {}."
KNOWN = [family for family in FAMILIES if family not in ("nomic_bert", "gte")]  # These came with release 5.
CASES = [*KNOWN, "untied-bert", "untied-roberta", "untied-modernbert"]
PROGRAM = """
import json, sys, torch, transformers
from pathlib import Path

release, root, text, ids = sys.argv[1], Path(sys.argv[2]), sys.argv[3], json.loads(sys.argv[4])
assert transformers.__version__ == release
for folder in root.glob("*/ours"):
    model, report = transformers.AutoModelForMaskedLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), (folder, report)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    encoded = tokenizer(text.format(tokenizer.mask_token), return_tensors="pt")
    with torch.no_grad():
        model(**encoded)
        answer = {"logits": model(torch.tensor(ids)).logits.tolist(), "ids": encoded["input_ids"][0].tolist()}
    folder.with_name("answer.json").write_text(json.dumps(answer))
    model.save_pretrained(folder.with_name("theirs"), safe_serialization=False, max_shard_size="60KB")
    tokenizer.save_pretrained(folder.with_name("theirs"))
"""
T5_PROGRAM = """
import json, sys, transformers, torch

for folder in sys.argv[1:]:
    model, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), (folder, report)
    encoded = transformers.AutoTokenizer.from_pretrained(folder)("It is <extra_id_0> cat.", return_tensors="pt")
    logits = model(**encoded, labels=torch.tensor([[9, 20, 1]])).logits
    print(json.dumps([transformers.__version__, encoded["input_ids"][0].tolist(), logits.tolist()]))
"""


def installed():
    folder = cache_folder(f"transformers-{RELEASE}-{sys.implementation.cache_tag}")
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", partial]
        subprocess.run([*pip, *PACKAGES], check=True)
        partial.rename(folder)
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("transformers-4")
    for case in CASES:
        family = case.removeprefix("untied-")
        pretrained = load(make_tiny(family, root / case / "source", tie_word_embeddings=case == family), training=True)
        pretrained.model.head.bias *= -2  # as after training, so that a stale second bias would show
        save(pretrained, root / case / "ours")
    environment = os.environ | {"PYTHONPATH": str(installed()), "HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}
    arguments = [RELEASE, root, TEXT, json.dumps(IDS.tolist())]
    subprocess.run([sys.executable, "-c", PROGRAM, *arguments], env=environment, check=True)
    return root


def assert_agrees(folder):
    pretrained, answer = load(folder), read_json(folder.with_name("answer.json"))
    np.testing.assert_allclose(our_logits(pretrained), answer["logits"], atol=1e-4)
    tokenizer = pretrained.tokenizer
    assert tokenizer.backend.encode(TEXT.format(tokenizer.special_tokens["mask_token"])).ids == answer["ids"]
    return answer


@pytest.mark.parametrize("case", CASES)
def test_a_saved_folder_gives_the_same_ids_and_logits_in_both_releases(case, root):
    answer = assert_agrees(root / case / "ours")
    np.testing.assert_allclose(their_logits(root / case / "ours"), answer["logits"], atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_pickled_shards_written_by_transformers_4_load(case, root):
    folder = root / case / "theirs"
    assert (folder / "pytorch_model.bin.index.json").exists()
    edit_json(folder / "config.json", drop=["rope_parameters", "layer_types"])  # which it only passed through
    assert_agrees(folder)


def test_a_saved_t5_gives_the_same_ids_and_logits_in_both_releases(tmp_path):
    for version in VERSIONS:
        save(load(make_t5(tmp_path / "source" / version, version)), tmp_path / version)
    environment = os.environ | {"PYTHONPATH": str(installed()), "HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}
    command = [sys.executable, "-c", T5_PROGRAM, *(tmp_path / version for version in VERSIONS)]
    answers = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    for version, (release, ids, logits) in zip(VERSIONS, map(json.loads, answers), strict=True):
        source = tmp_path / "source" / version
        assert (release, ids) == (RELEASE, load(source).tokenizer.backend.encode("It is <extra_id_0> cat.").ids)
        np.testing.assert_allclose(logits, their_output(their_t5(source), ids, [9, 20, 1]).logits.detach(), atol=1e-4)
