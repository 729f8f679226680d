"""Plain masked language modelling passes the checks that every other objective is held to."""

from tests.support.objectives import assert_beats, assert_loads_in_transformers, prose_job, unigram_entropy


def test_a_new_model_learns_real_text_and_loads_in_transformers(tmp_path):
    job = prose_job(tmp_path)
    result = job()
    assert_beats(result, "loss", unigram_entropy(job, result))
    assert_loads_in_transformers(result.output)
