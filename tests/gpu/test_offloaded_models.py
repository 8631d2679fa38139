"""A model that is partly on the card and partly on the C kernels."""

import pytest
import torch

from llama_wizard import gpu_kernels
from llama_wizard.generation import Sampling
from llama_wizard.providers.reference.engine.loop import Engine
from llama_wizard.providers.reference.kernels.gpu.backend import TritonBackend
from llama_wizard.providers.reference.model.limits import Limits
from support.engine import FP8, generated, load, random_tokens, refuse_warning, run_on, run_to_end
from support.gpu import T4
from support.models import save_tiny_model

LIMITS = Limits(32, 2, 6, 4)
SIZES = {"hidden_size": 48, "intermediate_size": 40, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "offload"),
    [("llama", {}, 1), ("mixtral", {"num_hidden_layers": 1, "num_local_experts": 3}, "experts")],
)
def test_an_offloaded_model_gives_the_tokens_that_it_gives_whole(
    card, monkeypatch, tmp_path, family, settings, offload
):
    folder = save_tiny_model(tmp_path, family, **SIZES, **settings)
    monkeypatch.setattr(gpu_kernels, "graph_buckets", lambda *arguments: [2])

    def answers(offload):
        run_on(monkeypatch, TritonBackend(card, torch.float16, refuse_warning), T4)  # the interpreter has no bf16
        loaded = load(folder, FP8, LIMITS, offload=offload)
        assert (loaded.decision.offload is None) == (offload == "none")
        engine = Engine(loaded, LIMITS)
        # The first prompt takes two steps, so one step wants no logits.
        sequences = [
            engine.add(random_tokens(8), Sampling(temperature=0, max_tokens=5)),
            engine.add(random_tokens(3, 1), Sampling(temperature=1, top_k=3, seed=1, max_tokens=5)),
        ]
        run_to_end(engine)
        return [generated(sequence) for sequence in sequences]

    whole = answers("none")
    assert answers(offload) == whole and [len(tokens) for tokens in whole] == [5, 5]
