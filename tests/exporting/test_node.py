"""The lines that ``export`` prints, run as they are in transformers.js under Node."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import mlx_mlm
from mlx_mlm.tasks.relations.pairs import Pairing
from tests.support.checkpoints import edit_json
from tests.support.exports import with_head
from tests.support.sentences import make_embedder

MODULES = Path(__file__).with_name("node") / "node_modules"
pytestmark = pytest.mark.skipif(not MODULES.exists(), reason=".ci/run installs transformers.js")

TEXT, QUESTION = "Mutations in BRCA1 raise the risk of breast cancer.", "What raises the risk of breast cancer?"
TAGS = dict(enumerate(["B-gene", "I-gene", "O", "I-disease", "B-disease"]))
NLI = dict(enumerate(["entailment", "neutral", "contradiction"]))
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
    for name, tiny, head, config in [
        *((head, tiny_bert, head, {}) for head in ("classifier", "reranker", "qa")),
        ("tagger", tiny_bert, "tagger", {"id2label": TAGS}),
        ("modern-tagger", tiny_modernbert, "tagger", {"id2label": TAGS}),
        ("modern-qa", tiny_modernbert, "qa", {}),
        ("pairs", tiny_bert, "classifier", {"id2label": NLI}),
        ("multi-label", tiny_bert, "classifier", {"problem_type": "multi_label_classification"}),
        ("relations", tiny_bert, "classifier", {}),
    ]:
        model = with_head(tiny, head, root / name, **config)
        if head == "tagger":  # A random one gives nearly every token the same tag.
            model.classifier.bias.data -= their_outputs("TokenClassification", root / name, TEXT).logits[0].mean(0)
            model.save_pretrained(root / name)
        sources[name] = root / name
    edit_json(root / "relations" / "config.json", **Pairing(type_pairs=(("Gene", "Disease"),)).as_keys())
    (root / "texts.txt").write_text(f"{TEXT}\n{QUESTION}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        for name, source in sources.items():
            dest = ODD_NAME if name == "masked" else f"{name}-onnx"
            result = mlx_mlm.export(source, dest, data="texts.txt", quantize=8 if name == "int8" else None)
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


def test_a_multi_label_classifier_gives_every_score(printed, root):
    (expected,) = mlx_mlm.predict(TEXT, model=root / "multi-label", top_k=3)
    found = {each["label"]: each["score"] for each in printed["multi-label"][0]}
    assert found == pytest.approx(expected.scores, abs=1e-4)


def test_a_classifier_of_pairs_gets_a_pair(printed, root):
    expected = their_outputs("SequenceClassification", root / "pairs", TEXT, "Some cancers are inherited.").logits
    np.testing.assert_allclose(printed["pairs"][0], expected, atol=1e-4)


def test_a_relation_extractor_gets_its_markers(printed, root):
    marked = "Mutations in << * Gene * BRCA1 >> raise the risk of [[ * Disease * breast cancer ]]."
    (expected,), ((found,),) = mlx_mlm.predict(marked, model=root / "relations"), printed["relations"]
    assert (found["label"], found["score"]) == (expected.label, pytest.approx(expected.score, abs=1e-4))


@pytest.mark.parametrize("name", ["tagger", "modern-tagger"])
def test_a_tagger_finds_whole_words_by_their_first_tokens(printed, root, name):
    from seqeval.metrics.sequence_labeling import get_entities

    words = list(re.finditer(r"\w+|\S", TEXT))
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / name)
    inputs = tokenizer([f" {word[0]}" for word in words], is_split_into_words=True, return_tensors="pt")
    with torch.no_grad():
        (logits,) = transformers.AutoModelForTokenClassification.from_pretrained(root / name)(**inputs).logits
    tags = [TAGS[logits[inputs.word_ids().index(number)].argmax().item()] for number in range(len(words))]
    expected = [
        {"label": label, "start": words[first].start(), "text": TEXT[words[first].start() : words[last].end()]}
        for label, first, last in get_entities(tags)
    ]
    assert len(expected) > 1 and printed[name][0] == expected


def test_the_tutorial_shows_the_lines_that_are_printed(printed, root):
    tutorial = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text("utf-8")
    lines = (root / "tagger.mjs").read_text("utf-8").partition("\n")[2]
    assert lines.replace('"fp32"', '"q8"') in tutorial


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
