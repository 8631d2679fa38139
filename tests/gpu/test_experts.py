import dataclasses

import pytest
import torch

from llama_wizard.architecture.feed_forward import ExpertsSpec
from llama_wizard.ggml_types import BY_NAME
from llama_wizard.memory import round_up
from llama_wizard.providers.reference.kernels import torch_ops
from llama_wizard.providers.reference.kernels.gpu import experts as mixture
from llama_wizard.providers.reference.kernels.gpu.inputs import Deferred
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.model.batch import Batch
from llama_wizard.providers.reference.model.operations import Experts
from llama_wizard.providers.reference.model.weights import Linear
from llama_wizard.schemes import DEFAULT_INT4, DEFAULT_INT8, Scheme
from support.engine import FP8
from support.gpu import random_matrix

HIDDEN = 72  # padded to 96 rows, as the experts' width of 20 is to 32
SPEC = ExpertsSpec(count=3, active=2, width=20)


def experts_for(card, spec, scheme, hidden=HIDDEN):
    def stack(rows, columns):
        matrix = random_matrix(torch.randn(spec.count * rows, columns) / columns**0.5, scheme)
        arrays = {name: array.contiguous() for name, array in TorchBackend(card.device).pack(matrix).items()}
        bias = torch.randn(spec.count * rows, device=card.device) if spec.has_bias else None
        return Linear(scheme, spec.count * rows, columns, arrays, bias)

    return Experts(
        spec=spec, up=stack(2 * round_up(spec.width, 32), hidden), down=stack(round_up(hidden, 32), spec.width)
    )


def assert_matches_torch(card, experts, scores, tile, padding=0):
    tokens, backend = len(scores) - padding, TorchBackend(card.device)
    x, residual = torch.randn(2, len(scores), experts.up.columns, device=card.device)
    slots = torch.tensor([0] * tokens + [-1] * padding, dtype=torch.int32, device=card.device)
    plain = torch_ops.TorchOps(card.device, lambda x, layer, _: backend.multiply(x, layer), None, Batch([]))
    expected = plain.experts(x[:tokens], scores[:tokens], experts)
    result = mixture.mix(Deferred(x), scores, experts, slots, tile, residual) - residual
    assert ((result[:tokens] - expected).norm(dim=1) / expected.norm(dim=1)).max() < 3e-3


@pytest.mark.parametrize(
    ("scheme", "settings"),
    [
        (FP8, {}),
        (Scheme("e5m2", "block"), {"activation": "gelu_tanh"}),
        (DEFAULT_INT8, {}),
        (DEFAULT_INT4, {}),
        (Scheme("e2m1", "group", 32), {"activation": "clamped_swiglu", "limit": 1.5, "has_bias": True}),
        (Scheme("fp16"), {}),
    ],
    ids=str,
)
def test_experts_match_torch_alone_and_grouped(card, scheme, settings):
    experts = experts_for(card, dataclasses.replace(SPEC, **settings), scheme)
    for tokens in (1, 3):
        tile = mixture.candidates(card.gpu, experts, tokens)[0]
        assert (tile.tokens == 1) == (tokens == 1)
        assert_matches_torch(card, experts, torch.randn(tokens, 3, device=card.device), tile._replace(rows=64))


def test_experts_in_superblocks_match_torch(card):
    experts = experts_for(card, dataclasses.replace(SPEC, width=256), BY_NAME["Q4_K"].scheme, hidden=256)
    tile = mixture.candidates(card.gpu, experts, 3)[0]._replace(rows=256 if card.device.type == "cpu" else 32)
    assert_matches_torch(card, experts, torch.randn(3, 3, device=card.device), tile)


def test_an_expert_may_have_several_tiles_or_none_and_padding_may_be_nan(card, monkeypatch):
    monkeypatch.setattr(mixture, "_VECTOR", 32)  # so that pairs and columns take several rounds
    experts = experts_for(card, dataclasses.replace(SPEC, count=4), FP8)
    scores = torch.randn(20, 4, device=card.device)
    scores[:, 1], scores[:, 2], scores[18:] = -50, 3, torch.nan
    experts.up.arrays["scales"][64:128] = torch.nan  # the expert that no token reads
    assert_matches_torch(card, experts, scores, mixture.candidates(card.gpu, experts, 2)[-1], padding=2)


@pytest.mark.parametrize(
    ("settings", "has_vectors"),
    [({}, False), ({"normalizes": False}, True), ({"scoring": "sigmoid", "sum_epsilon": 0.1, "routed_scale": 2}, True)],
)
def test_routing_matches_torch_and_names_only_real_experts(card, settings, has_vectors):
    spec = ExpertsSpec(count=11, active=3, width=1, **settings)
    bias, scales = torch.rand(2, 11, device=card.device) if has_vectors else (None, None)
    experts = Experts(spec=spec, up=None, down=None, choice_bias=bias, scales=scales)
    scores = torch.randn(5, 11, device=card.device)
    scores[3] = torch.nan
    chosen, weights = mixture.route(scores, experts, torch.tensor([0, 1, 2, 3, -1], device=card.device).int())
    expected_chosen, expected_weights = torch_ops.route(scores[:3], experts)
    assert chosen.tolist() == [*expected_chosen.tolist(), [0, 1, 2], [-1] * 3]
    torch.testing.assert_close(weights[:3], expected_weights)
