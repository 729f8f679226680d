import json

import pytest

from mlx_mlm.common.settings import TAGGER_KEY
from mlx_mlm.pretrained.sharing import shareable_keys
from mlx_mlm.tasks.ner.preprocessing import TaggerPreprocessing


@pytest.mark.parametrize(
    "path",
    ["/Users/ann/My Models/base", "~/x/base", "~ann/base/", "./x/base", "../base", r"C:\ann\base", r"\\nas\ann\base"],
)
def test_a_local_path_is_cut_to_its_last_name_at_any_depth(path):
    keys = {"teacher": path, "runs": [{"from": path}], "base": "owner/name"}
    left_out = {"tokenizer_file": path, "_name_or_path": "clients/acme"}
    assert shareable_keys(keys | left_out) == {"teacher": "base", "runs": [{"from": "base"}], "base": "owner/name"}


def test_labels_prompts_and_tokens_that_look_like_paths_stay():
    keys = {
        "id2label": {"0": "/person/artist"},
        "label2id": {"/person/artist": 0},
        "prompts": {"query": "/search/ "},
        "additional_special_tokens": ["/dev/null"],
        "sep_token": "/s",
    }
    assert shareable_keys(keys) == keys


def test_an_early_tagger_loses_its_words_and_still_divides_common_ones():
    rules = {"joins": ["a-a"], "exceptions": ["Mr.", "n't", "'s", "Zorb."], "abbreviations": ["Zorb"], "window": 64}
    shared = shareable_keys({TAGGER_KEY: rules})
    assert "Zorb" not in json.dumps(shared)
    text = "Mr. Lee's X-ray isn't here."
    before, after = (TaggerPreprocessing.from_keys(keys, "tagger") for keys in ({TAGGER_KEY: rules}, shared))
    assert list(after.splitter(text)) == list(before.splitter(text)) and after.window == 64
