import random

import pytest
import torch

from llama_wizard.providers.reference.engine.sampler import pick
from llama_wizard.providers.reference.kernels.gpu.sampling import sample
from llama_wizard.providers.reference.model.batch import Draw


def test_a_batch_draws_the_tokens_that_the_host_would(card):
    chance = random.Random(0)
    for _ in range(150):
        options = ([0, 0.3, 1, 2], [0, 0, 1, 5, 40], [1, 1, 0, 0.5, 0.9], [0, 0, 0.1, 1])
        draws = [Draw(*map(chance.choice, options), chance.random()) for _ in range(chance.randint(1, 4))]
        logits = 2 * torch.randn(len(draws), 97)
        expected = [pick(row, draw) for row, draw in zip(logits.numpy(), draws, strict=True)]
        assert sample(logits.to(card.device), draws, card.upload).tolist() == expected, draws


@pytest.mark.parametrize("uniform", [0, 1 - 1e-12])
def test_the_ends_of_the_range_draw_a_token_that_is_allowed(card, uniform):
    logits = torch.tensor([[0.0, 5, 5.5, 0]], device=card.device)
    assert sample(logits, [Draw(1, 2, 1, 0, uniform)], card.upload).tolist() == [2 if uniform else 1]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_is_not_finite_gets_no_token_and_spoils_no_other(card, temperature):
    logits = torch.tensor([[0, torch.nan], [0, 99], [torch.inf, 0]], device=card.device)
    assert sample(logits, [Draw(temperature, 0, 0.9, 0, 0.5)] * 3, card.upload).tolist() == [-1, 1, -1]
