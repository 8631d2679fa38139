import numpy as np
import pytest
import torch
import transformers

from llama_wizard.errors import BadInputError
from llama_wizard.generation import Sampling
from llama_wizard.providers.reference.engine.logit_rules import Rules, edited
from llama_wizard.providers.reference.engine.sampler import Sampler, pick, score
from llama_wizard.providers.reference.model.batch import Draw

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
    expected, sampling = scores[0].softmax(0).numpy(), Sampling(**settings)
    logits, draws = (
        edited(LOGITS, Rules(sampling, 2, 40, frozenset()).edits(HISTORY, None)),
        Sampler(sampling, 1, 40).draws(4, [0] * 3999),
    )
    seen = np.bincount([pick(logits, draw) for draw in draws], minlength=40) / 4000
    assert not seen[expected == 0].any()
    assert np.abs(seen - expected).max() < 0.025


def test_presence_and_frequency_count_only_generated_tokens():
    logits = np.array([1.0, 0.9, 0.0], dtype=np.float32)

    def choose(generated, **settings):
        return edited(logits, Rules(Sampling(**settings), 1, 3, frozenset()).edits([0, *generated], None)).argmax()

    assert [choose([], presence_penalty=2), choose([0], presence_penalty=2)] == [0, 1]
    assert [choose([0], frequency_penalty=0.06), choose([0, 0], frequency_penalty=0.06)] == [0, 1]


def test_a_uniform_picks_from_the_cumulative_weights_in_token_order():
    chance = np.random.default_rng(0)
    logits = chance.normal(0, 2, 1000).astype(np.float32)
    logits[:300] = logits[900:] = logits[400:600] = -np.inf
    bounds = torch.tensor(logits).double().softmax(0).cumsum(0).numpy()
    for uniform in chance.random(300):
        assert pick(logits, Draw(1, 0, 1, 0, uniform)) == bounds.searchsorted(uniform)
    assert [pick(logits, Draw(1e6, 0, 1, 0, uniform)) for uniform in (0, 1 - 2**-53)] == [300, 899]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_no_token(value):
    assert pick(np.array([0, value, 1], dtype=np.float32), Draw(0, 0, 1, 0, 0)) == -1


def test_neighbouring_seeds_have_unrelated_streams():
    streams = [[draw.uniform for draw in Sampler(Sampling(), seed, 40).draws(0, [0] * 999)] for seed in (-1, 0, 1, 2)]
    assert len({uniform for stream in streams for uniform in stream}) == 4000
    assert np.abs(np.corrcoef(streams) - np.eye(4)).max() < 0.1


def test_top_p_decays_to_its_minimum_until_a_token_resets_it():
    sampler = Sampler(Sampling(top_p=0.8, top_p_decay=0.5, top_p_min=0.15, top_p_reset_ids=[9]), 0, 40)
    tokens = [1, 1, 1, 9, 1]
    ahead = sampler.draws(0, tokens)
    assert [draw.top_p for draw in ahead] == [0.8, 0.4, 0.2, 0.15, 0.8, 0.4]
    for position, token in enumerate(tokens, start=1):
        sampler.accept(token)
        assert sampler.draws(position, []) == [ahead[position]]


def test_scores_are_ranked_log_probabilities():
    expected = torch.tensor(LOGITS).log_softmax(0)
    result = score(LOGITS, 5, 3)
    assert result.logprob == pytest.approx(float(expected[5]), abs=1e-5)
    assert [token for token, _ in result.alternatives] == expected.topk(3).indices.tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 2},
        {"top_p_decay": 0},
        {"max_tokens": -1},
        {"min_tokens": 3, "max_tokens": 2},
        {"stop": ("",)},
        {"bad_words": ("",)},
        {"logit_bias": {5: 101}},
        {"beam_width": 0},
    ],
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
