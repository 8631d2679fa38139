import numpy as np
import pytest
import torch
import transformers

from llama_wizard.errors import BadInputError
from llama_wizard.generation import Sampling
from llama_wizard.providers.reference.sampler import Sampler, score

LOGITS = np.random.default_rng(0).normal(0, 1.5, 40).astype(np.float32)
HISTORY = [int(LOGITS.argmax()), 3, 3, 7]


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({}, []),
        ({"temperature": 0.5}, [transformers.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 4}, [transformers.TopKLogitsWarper(4)]),
        ({"top_p": 0.6}, [transformers.TopPLogitsWarper(0.6)]),
        ({"top_p": 0}, [transformers.TopKLogitsWarper(1)]),
        ({"min_p": 0.3}, [transformers.MinPLogitsWarper(0.3)]),
        ({"top_k": 9, "top_p": 0.7}, [transformers.TopKLogitsWarper(9), transformers.TopPLogitsWarper(0.7)]),
        ({"repetition_penalty": 2}, [transformers.RepetitionPenaltyLogitsProcessor(2.0)]),
    ],
)
def test_draws_follow_the_distribution_that_transformers_defines(settings, processors):
    scores = transformers.LogitsProcessorList(processors)(torch.tensor([HISTORY]), torch.tensor(LOGITS)[None])
    expected, sampler = scores[0].softmax(0).numpy(), Sampler(Sampling(**settings), 1)
    seen = np.bincount([sampler.choose(LOGITS, HISTORY, 2) for _ in range(4000)], minlength=40) / 4000
    assert not seen[expected == 0].any()
    assert np.abs(seen - expected).max() < 0.025


def test_presence_and_frequency_count_only_generated_tokens():
    logits = np.array([1.0, 0.9, 0.0], dtype=np.float32)

    def choose(generated, **settings):
        return Sampler(Sampling(temperature=0, **settings), 0).choose(logits, [0, *generated], 1)

    assert [choose([], presence_penalty=2), choose([0], presence_penalty=2)] == [0, 1]
    assert [choose([0], frequency_penalty=0.06), choose([0, 0], frequency_penalty=0.06)] == [0, 1]


def test_scores_are_ranked_log_probabilities():
    expected = torch.tensor(LOGITS).log_softmax(0)
    result = score(LOGITS, 5, 3)
    assert result.logprob == pytest.approx(float(expected[5]), abs=1e-5)
    assert [token for token, _ in result.alternatives] == expected.topk(3).indices.tolist()


@pytest.mark.parametrize(
    "settings", [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 2}, {"max_tokens": -1}, {"stop": ("",)}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(BadInputError, match=next(iter(settings))):
        Sampling(**settings)


def test_a_lone_stop_string_is_one_stop():
    assert Sampling(stop="END").stop == ("END",)


@pytest.mark.parametrize("name", ["top_k", "seed", "max_tokens", "logprobs"])
def test_counts_must_be_whole(name):
    with pytest.raises(BadInputError, match=f"{name} is 2.5"):
        Sampling(**{name: 2.5})
