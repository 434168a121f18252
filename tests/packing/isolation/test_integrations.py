"""In other people's programs, `autopack` gives the same result from fewer tokens."""

import pytest
import transformers

import packing
from packing.models.random_models import tiny_model
from tests.harness import programs
from tests.support import error, make_features, tiny_encoder

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::packing.PackingWarning")]

PROBLEMS = [{"question": f"What follows {n}{'?' * n}", "answer": f"Count on{'.' * n}\n#### {n + 1}"} for n in range(16)]
FEATURES = make_features([*range(5, 21)])


def assert_same_from_fewer_tokens(job):
    (_, wanted), (model, found) = job(lambda model: model), job(packing.autopack)
    totals = packing.explain(model).totals
    assert wanted.any() and error(found, wanted) < 1e-3
    assert totals.computed_tokens < 0.9 * totals.slots and not totals.left_as_they_came


def test_sentence_transformers(tmp_path, fresh_accelerate):
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    encoder = tiny_encoder(transformers.AutoModel, initializer_range=0.2, **no_dropout)
    encoder.resize_token_embeddings(384)
    encoder.save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    assert_same_from_fewer_tokens(lambda each: programs.sentence_transformers_job(each, str(tmp_path), PROBLEMS))


def test_lm_evaluation_harness(tokenizer):
    assert_same_from_fewer_tokens(
        lambda each: programs.harness_job(each, tiny_model("llama", vocab_size=49152), tokenizer, PROBLEMS)
    )


@pytest.mark.parametrize("job", [programs.lightning_job, programs.accelerate_job])
def test_training_loops(job, fresh_accelerate):
    assert_same_from_fewer_tokens(lambda each: job(each, tiny_model("llama"), FEATURES))
