import random

import numpy as np
import pytest
import torch

from llama_wizard.providers.reference.engine.sampler import pick, score
from llama_wizard.providers.reference.kernels.gpu import sampling
from llama_wizard.providers.reference.kernels.gpu.editing import edit
from llama_wizard.providers.reference.kernels.gpu.sampling import sample, sample_in_torch
from llama_wizard.providers.reference.model.batch import Draw
from llama_wizard.providers.reference.model.edits import Edits


def test_a_batch_draws_the_tokens_that_the_host_would(card, monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_COLUMNS", 8)  # so that a row takes two tiles
    chance = random.Random(0)
    for _ in range(20):
        options = ([0, 0.3, 1, 2], [0, 0, 1, 5, 40], [1, 1, 0, 0.5, 0.9], [0, 0, 0.1, 1])
        draws = [Draw(*map(chance.choice, options), chance.random()) for _ in range(chance.randint(1, 4))]
        logits = 2 * torch.randn(len(draws), 97)
        if chance.random() < 0.4:  # ties, and tokens that are ruled out
            logits = logits.round().where(logits > -1, -torch.inf)
        expected = [pick(row, draw) for row, draw in zip(logits.numpy(), draws, strict=True)]
        assert sample(logits.to(card.device), draws, card.upload).tolist() == expected, draws
        assert sample_in_torch(logits, draws).tolist() == expected, draws


@pytest.mark.parametrize("uniform", [0, 1 - 1e-12])
def test_the_ends_of_the_range_draw_a_token_that_is_allowed(card, uniform):
    logits = torch.tensor([[0.0, 5, 5.5, 0]], device=card.device)
    assert sample(logits, [Draw(1, 2, 1, 0, uniform)], card.upload).tolist() == [2 if uniform else 1]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_is_not_finite_gets_no_token_and_spoils_no_other(card, temperature):
    logits = torch.tensor([[0, torch.nan], [0, 99], [torch.inf, 0]], device=card.device)
    assert sample(logits, [Draw(temperature, 0, 0.9, 0, 0.5)] * 3, card.upload).tolist() == [-1, 1, -1]


@pytest.mark.parametrize("alternatives", [0, 3, 20])
def test_scores_are_the_hosts(card, alternatives):
    logits, tokens = torch.randn(3, 9), torch.tensor([4, 0, 7], dtype=torch.int32)
    scores = sampling.score(card.upload(logits), card.upload(tokens), alternatives + 1)
    for row, numbers in enumerate(scores.tolist()):
        ours, theirs = sampling.read_score(numbers, alternatives), score(logits[row].numpy(), tokens[row], alternatives)
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)
        assert ours.alternatives == [(token, pytest.approx(value, abs=1e-5)) for token, value in theirs.alternatives]


def test_a_batch_is_edited_as_the_host_edits_each_row(card):
    chance = np.random.default_rng(0)

    def sometimes(value):
        return value if chance.random() < 0.6 else None

    def tokens():
        return chance.choice(31, chance.integers(0, 12), replace=False)

    def amounts():
        return (some := tokens()), chance.normal(0, 2, len(some)).astype(np.float32)

    for _ in range(40):
        logits = 2 * torch.randn(5, 31)
        edits = {
            int(row): Edits(
                sometimes(chance.random(31) < 0.7),
                sometimes(amounts()),
                sometimes(tokens()),
                chance.uniform(0.5, 2),
                sometimes(amounts()),
                sometimes(chance.integers(0, 31, 6)),
            )
            for row in chance.choice(5, 3, replace=False)
        }
        expected = [edits.get(row, Edits()).applied_to(values) for row, values in enumerate(logits.numpy())]
        edit(on_card := card.upload(logits), edits, card.upload)
        np.testing.assert_allclose(on_card.cpu(), expected, rtol=1e-6, atol=1e-6)


def test_a_mask_hides_no_nan_from_the_sampler(card):
    logits = card.upload(torch.tensor([[0, torch.nan], [0, torch.inf], [0, 9]]))
    edit(logits, dict.fromkeys(range(3), Edits(np.array([True, False]))), card.upload)
    assert sample(logits, [Draw(0, 0, 1, 0, 0)] * 3, card.upload).tolist() == [-1, -1, 0]
