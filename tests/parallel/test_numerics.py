"""Real gloo ranks against one rank. A process takes seconds to start, so each group loads many models."""

import shutil
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

from llama_wizard import weight_cache
from llama_wizard.providers.reference.engine.loop import Engine
from llama_wizard.providers.reference.loading.load import Settings
from llama_wizard.providers.reference.parallel.leader import Ranks
from support import exports
from support.engine import (
    FP8,
    FP32,
    LIMITS,
    QUANTIZED,
    SIXTEEN_BIT,
    generated,
    greedy,
    load,
    logits_of,
    mean_kl,
    random_tokens,
    refuse_warning,
    rounds_inputs,
    run_to_end,
    transformers_logits,
)
from support.models import FAMILIES, edit_tensors, save_adapter

pytestmark = pytest.mark.slow

TOKENS = random_tokens(70)
# Halves of these end between blocks of scales. Those of the usual tiny model end inside blocks and groups.
ALIGNED = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
STORED = {
    "block fp8": (exports.fp8((128, 128), "weight_scale_inv"), {"quant_method": "fp8", "weight_block_size": [128] * 2}),
    "tensor fp8": (exports.fp8((0, 0)), {"quant_method": "fp8"}),
    "gptq": (exports.gptq(), GPTQ),
    "gptq in activation order": (exports.gptq(desc_act=True), GPTQ),
    "int8 rows with zero points": (exports.int8(symmetric=False), exports.compressed_tensors({"num_bits": 8})),
}


@pytest.fixture(scope="module")
def two():
    with closing(Ranks(2)) as ranks:
        yield ranks


def split(ranks, folder, scheme, **settings):
    return ranks.load(
        str(folder), folder, Settings(limits=LIMITS, scheme=scheme, device="cpu", **settings), refuse_warning
    )


def logprobs(loaded):
    return logits_of(loaded.forward, TOKENS, chunk=33).log_softmax(1)


def assert_like_one_rank(ranks, folder, scheme, kv_cache_format="fp32", **settings):
    """In a float32 cache, since a narrower one would round the order of the sums up to a whole step of its own."""
    settings = {"kv_cache_format": kv_cache_format, "caches_weights": False, **settings}
    whole, parts = load(folder, scheme, threads=1, **settings), split(ranks, folder, scheme, **settings)
    tolerance = 0.1 if rounds_inputs(whole) or kv_cache_format != "fp32" else 1e-4
    torch.testing.assert_close(logprobs(parts), logprobs(whole), atol=tolerance, rtol=0)


@pytest.mark.parametrize("sizes", [{}, ALIGNED], ids=["inside groups", "between groups"])
@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
class TestTwoRanksMatchOne:
    @pytest.mark.parametrize("scheme", [None, FP32, SIXTEEN_BIT[1], *QUANTIZED], ids=str)
    def test_in_each_quantization(self, two, model_of, family, sizes, scheme):
        assert_like_one_rank(two, model_of(family, **sizes), scheme)

    @pytest.mark.parametrize("format", STORED)
    def test_from_each_quantized_checkpoint(self, two, model_of, tmp_path, family, sizes, format):
        exports.export(model_of(family, **sizes), tmp_path / "model", *STORED[format])
        assert_like_one_rank(two, tmp_path / "model", FP8, auto=True)


@pytest.mark.parametrize("scheme", [None, FP8], ids=str)
def test_a_real_model_matches_one_rank(two, pythia_folder, scheme):
    tokens, settings = random_tokens(32), {"kv_cache_format": "fp32", "caches_weights": False}
    whole, parts = load(pythia_folder, scheme, **settings), split(two, pythia_folder, scheme, **settings)
    kl = mean_kl(*(logits_of(each.forward, tokens).double() for each in (whole, parts)))
    assert kl < (0.02 if rounds_inputs(whole) else 1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_architecture_matches_transformers(two, model_of, family):
    ours = logits_of(split(two, model_of(family), FP32).forward, TOKENS, chunk=33)
    torch.testing.assert_close(ours, transformers_logits(model_of(family), TOKENS), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("scheme", [FP32, FP8, QUANTIZED[-1]], ids=str)
def test_ranks_may_outnumber_kv_heads(two, model_of, scheme):
    assert_like_one_rank(two, model_of("llama", num_key_value_heads=1), scheme)


def test_four_ranks_share_two_kv_heads(model_of):
    with closing(Ranks(4)) as four:
        for scheme in (FP8, QUANTIZED[2], QUANTIZED[-1]):
            assert_like_one_rank(four, model_of("qwen2", num_attention_heads=8, hidden_size=192), scheme)


def test_an_adapter_is_merged_before_the_cut(two, tiny_llama, tmp_path):
    save_adapter(tiny_llama, tmp_path / "adapter", use_dora=True)
    assert_like_one_rank(two, tiny_llama, FP8, adapter=tmp_path / "adapter")


def test_each_kv_head_keeps_its_own_cache_scale(two, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    # The first head's scale would clip the second's values.
    names = [f"model.layers.{layer}.self_attn.{part}_scale" for layer in (0, 1) for part in "kv"]
    edit_tensors(folder, dict.fromkeys(names, torch.tensor([0.001, 0.05])))
    assert_like_one_rank(two, folder, FP8, kv_cache_format="e4m3")


def test_each_rank_caches_half_of_the_weights_in_a_file_of_its_own(model_of):
    """In a group of its own, whose follower has this test's home."""
    folder = model_of("llama", **ALIGNED, vocab_size=512)
    whole = load(folder, FP8)
    with closing(Ranks(2)) as ranks:
        first = split(ranks, folder, FP8)
        files = {file.scheme: file for file in weight_cache.cached_files()}
        written = [file.path.stat().st_mtime_ns for file in files.values()]
        assert torch.equal(logprobs(split(ranks, folder, FP8)), logprobs(first))
    assert written == [file.path.stat().st_mtime_ns for file in files.values()]
    table = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].nbytes  # every file has all of it
    for rank in (0, 1):
        share = (files[f"{FP8}, rank {rank} of 2"].size - table) / (files[str(FP8)].size - table)
        assert share == pytest.approx(0.5, abs=0.02)
    assert first.weights_bytes == pytest.approx(whole.weights_bytes, rel=0.01)
    assert first.kv_cache_bytes == whole.kv_cache_bytes


def test_a_batch_that_shares_prefixes_gets_the_tokens_of_one_rank(two, tiny_llama):
    def answers(loaded):
        engine = Engine(loaded, LIMITS)
        sequences = [engine.add(TOKENS[:50], greedy(8))]
        run_to_end(engine)
        # These leave the first prompt inside a block, which every rank must then copy.
        sequences += [engine.add(TOKENS[:45] + random_tokens(9, seed), greedy(12)) for seed in (1, 2)]
        sequences.append(engine.add(TOKENS[:40], greedy(6, beam_width=2)))
        outputs = [output for step in run_to_end(engine) for output in step]
        assert not any(output.error for output in outputs)
        return list(map(generated, sequences))

    assert answers(split(two, tiny_llama, FP32)) == answers(load(tiny_llama, FP32))
