"""The lines that ``export`` prints, run as they are in transformers.js under Node."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import mlx_mlm
from tests.support.exports import with_head
from tests.support.sentences import make_embedder

MODULES = Path(__file__).with_name("node") / "node_modules"
pytestmark = pytest.mark.skipif(not MODULES.exists(), reason=".ci/run installs transformers.js")

TEXT, QUESTION = "Mutations in BRCA1 raise the risk of breast cancer.", "What raises the risk of breast cancer?"
ODD_NAME = 'an "odd" ${name}'
RUNNER = """
import { env } from "@huggingface/transformers";
env.allowRemoteModels = false;
const print = console.log, printed = {};
for (const name of process.argv.slice(2)) {
  console.log = (...values) => { printed[name] = values; };
  await import(`./${name}.mjs`);
}
print(JSON.stringify(printed));
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("node")


@pytest.fixture(scope="module")
def printed(root, tiny_bert, tiny_modernbert):
    """What each export's lines print, from one process."""
    sources = {"masked": tiny_modernbert, "int8": tiny_modernbert}
    prompts = {"prompts": {"query": 'Is "it": '}, "default_prompt_name": "query"}
    sources["embedder"] = make_embedder(tiny_bert, root / "embedder", "cls", "Normalize", length=100, **prompts)
    for name, tiny, head in [
        *((head, tiny_bert, head) for head in ("classifier", "reranker", "tagger", "qa")),
        ("modern-qa", tiny_modernbert, "qa"),
    ]:
        with_head(tiny, head, root / name)
        sources[name] = root / name
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        for name, source in sources.items():
            dest = ODD_NAME if name == "masked" else f"{name}-onnx"
            result = mlx_mlm.export(source, dest, quantize=8 if name == "int8" else None)
            Path(f"{name}.mjs").write_text(result.usage, encoding="utf-8")
    (root / "node_modules").symlink_to(MODULES)
    (root / "runner.mjs").write_text(RUNNER, encoding="utf-8")
    done = subprocess.run(["node", "runner.mjs", *sources], cwd=root, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def their_outputs(kind, folder, *texts):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
    with torch.no_grad():
        return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder)(**inputs)


def test_fill_mask(printed, tiny_modernbert):
    (fills,) = mlx_mlm.fill_mask("The patient was given [MASK] for the pain.", model=tiny_modernbert)[0].masks
    expected = [fill.score for fill in fills]
    assert [each["score"] for each in printed["masked"][0]] == pytest.approx(expected, rel=1e-3)
    quantized = [each["score"] for each in printed["int8"][0]]
    assert quantized == pytest.approx(expected, rel=0.15) and quantized != pytest.approx(expected, rel=1e-4)


def test_embedding(printed, root):
    np.testing.assert_allclose(printed["embedder"][0][0], mlx_mlm.embed(TEXT, model=root / "embedder"), atol=1e-4)


def test_classifying(printed, root):
    (expected,), ((found,),) = mlx_mlm.predict(TEXT, model=root / "classifier"), printed["classifier"]
    assert (found["label"], found["score"]) == (expected.label, pytest.approx(expected.score, abs=1e-4))


def test_tagging(printed, root):
    expected = transformers.pipeline("token-classification", str(root / "tagger"), aggregation_strategy="simple")(TEXT)
    assert [each["entity_group"] for each in printed["tagger"][0]] == [each["entity_group"] for each in expected]
    assert [each["score"] for each in printed["tagger"][0]] == pytest.approx([e["score"] for e in expected], abs=1e-4)


def test_a_reranker_gets_the_token_types_of_its_pair(printed, root):
    expected = their_outputs("SequenceClassification", root / "reranker", QUESTION, TEXT).logits
    np.testing.assert_allclose(printed["reranker"][0], expected, atol=1e-4)


def test_the_pipeline_for_questions_gets_them_too(printed, root):
    outputs = their_outputs("QuestionAnswering", root / "qa", QUESTION, TEXT)
    first = len(transformers.AutoTokenizer.from_pretrained(root / "qa")(QUESTION).input_ids)
    kept = [0, *range(first, outputs.start_logits.shape[1] - 1)]
    starts, ends = (logits[0, kept].softmax(0)[1:] for logits in (outputs.start_logits, outputs.end_logits))
    assert printed["qa"][0]["score"] == pytest.approx(torch.outer(starts, ends).triu().max().item(), rel=1e-3)


def test_a_model_without_a_pipeline_gives_its_logits(printed, root):
    expected = their_outputs("QuestionAnswering", root / "modern-qa", QUESTION, TEXT)
    np.testing.assert_allclose(printed["modern-qa"], [expected.start_logits, expected.end_logits], atol=1e-4)
