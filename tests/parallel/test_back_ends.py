"""Each back end's collectives, over real gloo. The ranks are threads here, which start at once."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from llama_wizard import gpu_kernels
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.loading import load as loading
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.link import Link
from llama_wizard.schemes import DEFAULT_INT4
from support.engine import FP8, FP32, load, logits_of, mean_kl, random_tokens, refuse_warning, run_on
from support.gpu import T4, SimulatedCard

LIMITS = Limits(64, 1, 12)
TOKENS = random_tokens(20)
SETTINGS = {"device": "cpu", "threads": 1, "caches_weights": False}


def load_rank(folder, scheme, link, **settings):
    settings = loading.Settings(limits=LIMITS, scheme=scheme, **SETTINGS, **settings)
    return loading.load_model("tiny", folder, settings, refuse_warning, link=link)


def logits_of_ranks(links, models, meeting):
    def run(link, loaded):
        link.connect(meeting, torch.device("cpu"))
        try:
            return logits_of(loaded.forward, TOKENS, chunk=12)
        finally:
            link.close()  # or a failure would leave the other rank waiting

    with ThreadPoolExecutor(len(links)) as threads:
        return list(threads.map(run, links, models))


@pytest.mark.parametrize("scheme", [FP32, FP8, DEFAULT_INT4], ids=str)
def test_two_ranks_on_a_cpu_match_one(tiny_llama, tmp_path, scheme):
    links = [Link(rank, 2) for rank in (0, 1)]
    models = [load_rank(tiny_llama, scheme, link, kv_cache_format="fp32") for link in links]
    whole = load(tiny_llama, scheme, LIMITS, kv_cache_format="fp32", **SETTINGS)
    for logits in logits_of_ranks(links, models, tmp_path / "meeting"):
        assert mean_kl(logits_of(whole.forward, TOKENS, chunk=12), logits) < 1e-4
    assert all(0.45 < each.weights_bytes / whole.weights_bytes < 0.55 for each in models)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is on only where there is no card")
@pytest.mark.parametrize("scheme", [FP8, DEFAULT_INT4], ids=str)
def test_a_rank_on_triton_kernels_joins_in(model_of, tmp_path, monkeypatch, scheme):
    """Only one, since the interpreter is not thread-safe."""
    pytest.importorskip("triton")
    from llama_wizard.providers.reference.kernels.gpu.backend import TritonBackend

    folder = model_of("llama", hidden_size=48, intermediate_size=128, num_attention_heads=2, num_hidden_layers=1)
    links, triton = [Link(rank, 2) for rank in (0, 1)], TritonBackend(SimulatedCard(T4), torch.float16, refuse_warning)
    card = replace(T4, free_bytes=2**40)
    monkeypatch.setattr(gpu_kernels, "graph_buckets", lambda max_batch_size: [10])
    run_on(monkeypatch, triton, card)
    first = load_rank(folder, scheme, links[0])
    run_on(monkeypatch, TorchBackend("cpu"), card)
    ours, _ = logits_of_ranks(links, [first, load_rank(folder, scheme, links[1])], tmp_path / "meeting")
    assert triton.kernel_name(scheme) == "triton-weight-only, CUDA graphs"
    assert mean_kl(logits_of(load(folder, scheme, LIMITS, **SETTINGS).forward, TOKENS), ours) < 1e-5
