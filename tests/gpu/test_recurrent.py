import dataclasses

import pytest
import torch

from llama_wizard.architecture.mixers import DeltaNetSpec
from llama_wizard.providers.reference.kernels.gpu import recurrent
from llama_wizard.providers.reference.kernels.gpu.step import Shape, Step, encode
from llama_wizard.providers.reference.kernels.torch_ops import TorchOps
from llama_wizard.providers.reference.model.batch import Batch, Span, StateWrite
from llama_wizard.providers.reference.model.operations import Convolution, DeltaRule

SLOTS = 7


def span(tokens, slot, *writes):
    return Span([0] * tokens, 0, [0], 1, state_slot=slot, state_writes=tuple(StateWrite(*each) for each in writes))


# A prompt with a snapshot, drafts that overwrite the slot that they start from, and a token that resumes a snapshot.
BATCH = Batch([span(11, None, (9, 0), (11, 4)), span(3, 2, (1, 2), (2, 5), (3, 1)), span(1, 3, (1, 6))])
SHAPE = dataclasses.replace(Shape.of(BATCH, 4, is_recurrent=True), tokens=17, spans=4)  # padded, as in a graph
TOKENS = len(BATCH.tokens)


@pytest.fixture
def step(card):
    return Step(card.upload(encode(BATCH, SHAPE)), SHAPE)


@pytest.mark.parametrize(("taps", "has_bias", "activation"), [(4, False, "silu"), (3, True, "identity")])
def test_the_convolution_and_its_saved_history_match_torch(card, step, taps, has_bias, activation):
    with card.device:
        x, history, bias = torch.randn(SHAPE.tokens, 70), torch.randn(SLOTS, taps - 1, 70), torch.randn(70)
        ours = Convolution(
            taps=torch.randn(70, taps).t(), bias=bias if has_bias else None, activation=activation, history=history
        )
    theirs = dataclasses.replace(ours, history=history.clone())
    expected = TorchOps(card.device, None, None, BATCH).convolve(x[:TOKENS], theirs)
    torch.testing.assert_close(recurrent.convolve(x, ours, step)[:TOKENS], expected)
    assert torch.equal(ours.history, theirs.history)


@pytest.mark.parametrize(("key_heads", "value_heads", "value_dim"), [(2, 4, 10), (1, 1, 40)])
def test_the_delta_rule_and_its_saved_states_match_torch(card, step, key_heads, value_heads, value_dim):
    spec = DeltaNetSpec(key_heads=key_heads, value_heads=value_heads, key_dim=12, value_dim=value_dim, taps=4)
    with card.device:
        qkv, rates = torch.randn(SHAPE.tokens, spec.channels), 2 * torch.randn(SHAPE.tokens, 2 * value_heads)
        decay_log, decay_bias = torch.randn(value_heads) - 1, torch.randn(value_heads)
        matrices = torch.randn(SLOTS, value_heads, 12, 64)
    rates[5], rates[6] = 200, -200  # where a plain softplus overflows
    ours = DeltaRule(spec=spec, decay_log=decay_log, decay_bias=decay_bias, matrices=matrices)
    theirs = dataclasses.replace(ours, matrices=matrices.clone())
    expected = TorchOps(card.device, None, None, BATCH).delta_rule(qkv[:TOKENS], rates[:TOKENS], theirs)
    torch.testing.assert_close(recurrent.delta_rule(qkv, rates, ours, step)[:TOKENS], expected)
    torch.testing.assert_close(ours.matrices, theirs.matrices)
