"""A model run as several ranges of layers."""

import pytest
import torch

from llama_wizard.providers.reference.formats.opened import Checkpoint
from llama_wizard.providers.reference.kernels.cpu import library
from llama_wizard.providers.reference.kernels.cpu.backend import NativeBackend
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.loading.load import bind_to_new_state
from llama_wizard.providers.reference.loading.weights import Loader
from llama_wizard.providers.reference.model.batch import Batch, Span
from llama_wizard.providers.reference.model.weights import Stage, assemble
from llama_wizard.schemes import Scheme
from support.engine import FP32, LIMITS, load, logits_of, random_tokens, transformers_model

TOKENS = random_tokens(40)


def compiled(folder, backend, stage):
    checkpoint, exact = Checkpoint("tiny", folder), Scheme("fp16")
    entries = Loader(checkpoint, checkpoint.inventory.policy(exact, exact), backend, None).entries(stage)
    model = bind_to_new_state(checkpoint.spec, assemble(checkpoint.spec, stage, dict(entries)), backend, LIMITS, "fp32")
    assert list(model.storage.layers) == list(model.weights.layers) == list(stage.layers)
    return backend.compile(model, LIMITS).run


@pytest.mark.parametrize("cut", [1, 2])
@pytest.mark.parametrize("native_first", [True, False])
def test_two_stages_on_different_back_ends_give_the_whole_models_logits(tiny_llama, cut, native_first):
    backends = [NativeBackend(library.choose_isa(), 2), TorchBackend("cpu")][:: 1 if native_first else -1]
    first = compiled(tiny_llama, backends[0], Stage(range(cut), has_head=False))
    second = compiled(tiny_llama, backends[1], Stage(range(cut, 2), has_head=True))
    logits = logits_of(lambda batch: second(batch, first(batch)), TOKENS, chunk=17)
    torch.testing.assert_close(logits, logits_of(load(tiny_llama, FP32).forward, TOKENS), atol=1e-3, rtol=0)


def test_a_stage_without_the_head_gives_every_tokens_hidden_state(tiny_llama):
    run = compiled(tiny_llama, NativeBackend(library.choose_isa(), 2), Stage(range(1), has_head=False))
    expected = transformers_model(tiny_llama)(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states[1][0]
    torch.testing.assert_close(torch.tensor(run(Batch([Span(TOKENS, 0, [0, 1], 1)]))), expected, atol=1e-3, rtol=0)
