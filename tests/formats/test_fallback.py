"""Models that run through transformers."""

import shutil
from importlib import resources

import pytest
import torch

from llama_wizard import hub
from llama_wizard.errors import BadInputError
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.engine.loop import Engine
from llama_wizard.providers.reference.fallback.known import listed_model_types
from llama_wizard.providers.reference.fallback.linear import QuantizedLinear
from llama_wizard.providers.reference.kernels.machine import this_machine
from llama_wizard.providers.reference.model.batch import Batch, Span
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.planner.plan import Planner
from llama_wizard.providers.reference.text.tokenizer import load_tokenizer
from llama_wizard.schemes import DEFAULT_INT8
from support.cli import environment, llama, spawn
from support.engine import (
    FP8,
    FP32,
    LIMITS,
    complete,
    generated,
    greedy,
    load,
    logits_of,
    mean_kl,
    random_tokens,
    run_to_end,
    transformers_logits,
)
from support.exports import export, fp8, gptq, save_pickles
from support.models import edit_json, edit_tensors, save_tiny_model

GPT2 = "openai-community/gpt2"
TOKENS = random_tokens(60)
# Transposed layers, a sliding window, experts, and a recurrent state.
FOREIGN = {
    "gpt2": {},
    "gemma2": {"num_key_value_heads": 2, "head_dim": 24, "sliding_window": 9},
    "olmoe": {"num_key_value_heads": 2, "num_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 304},
    "mamba": {"state_size": 4},
}
OWN_CODE = """
from pathlib import Path
from transformers import GPT2Config, GPT2LMHeadModel
Path({mark!r}).touch()
class OwnConfig(GPT2Config):
    model_type = "own"
class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig
"""


def load_foreign(folder, scheme, **settings):
    return load(folder, scheme, warn=lambda message: None, **settings)


@pytest.fixture(scope="module", params=FOREIGN)
def folder(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp(request.param), request.param, **FOREIGN[request.param])


@pytest.mark.slow
def test_our_layers_are_swapped_in_and_start_up_says_that_it_is_slower(folder):
    expected, warnings = transformers_logits(folder, TOKENS), []
    loaded = load(folder, DEFAULT_INT8, warn=warnings.append)
    assert "runs through transformers, which is slower" in warnings[0]
    kinds = {type(module).__name__ for module in loaded.forward.__self__._model.modules()}
    assert QuantizedLinear.__name__ in kinds and kinds.isdisjoint({"Linear", "Conv1D"})
    assert 0 < mean_kl(expected, logits_of(loaded.forward, TOKENS)) < 0.005


def test_the_plan_counts_the_weights_as_they_are_held(folder):
    warnings = []
    loaded = load(folder, DEFAULT_INT8, warn=warnings.append)
    planned = Planner(this_machine()).plan(ReferenceConfig(model=str(folder), quantization="int8", device="cpu"))
    assert planned.needs[0].weights_bytes == pytest.approx(loaded.weights_bytes, rel=0.1)
    assert planned.decision.cache == loaded.decision.cache
    has_experts = folder.name.startswith("olmoe")
    assert planned.quantization.startswith("bf16 experts" if has_experts else "int8")
    assert any("is experts, which transformers holds in bf16" in warning for warning in warnings) == has_experts


def test_the_planner_reads_the_same_model_types_as_transformers_has():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    assert listed_model_types() == set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def test_logits_are_right_after_rejected_guesses_and_copied_blocks(folder):
    loaded, other = load_foreign(folder, FP32), TOKENS[:37] + random_tokens(5, seed=1)
    expected, expected_other = (transformers_logits(folder, tokens) for tokens in (TOKENS, other))

    def check(spans, rows):
        torch.testing.assert_close(torch.tensor(loaded.forward(Batch(spans))), rows, atol=2e-4, rtol=1e-4)

    check([Span(TOKENS[:20], 0, [3], 0)], expected[:0])
    check([Span(TOKENS[20:40], 20, [3, 1], 1)], expected[39:40])
    loaded.forward(Batch([Span([*TOKENS[40:42], 7, 7], 40, [3, 1], 4)]))
    loaded.cache.copy_block(1, 5)
    spans = [Span(other[37:], 37, [3, 5], 1), Span(TOKENS[42:45], 42, [3, 1], 3)]
    check(spans, torch.cat([expected_other[-1:], expected[42:45]]))
    check([Span(TOKENS[45:46], 45, [3, 1], 1)], expected[45:46])


def test_a_batch_with_shared_prefixes_generates_what_each_does_alone(tiny):
    loaded, prompts = load_foreign(tiny("gpt2"), FP32), [TOKENS[:45], TOKENS[:40] + TOKENS[:9], TOKENS[5:9]]
    alone = [complete(Engine(load_foreign(tiny("gpt2"), FP32), LIMITS), prompt, greedy(8)) for prompt in prompts]
    engine, fed = Engine(loaded, LIMITS), []
    loaded.forward.__self__._model.register_forward_pre_hook(
        lambda module, _, given: fed.append(given["input_ids"].numel()), with_kwargs=True
    )
    complete(engine, prompts[0], greedy(8))
    assert sum(fed) == 45 + 7
    sequences = [engine.add(prompt, greedy(8)) for prompt in prompts]
    run_to_end(engine)
    assert list(map(generated, sequences)) == alone
    assert fed[-15:] == [1] * 15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "pack", "config"),
    [
        ("gemma2", gptq(desc_act=True), {"quant_method": "gptq", "bits": 4, "group_size": 32}),
        ("olmoe", fp8((0, 0)), {"quant_method": "fp8"}),
    ],
)
def test_a_quantized_checkpoint_runs_as_stored_here_too(tmp_path, family, pack, config):
    def pack_all_but_routers(module, weight):
        return None if module.endswith(".gate") else pack(module, weight)

    source = save_tiny_model(tmp_path / "source", family, dtype="float32", **FOREIGN[family])
    reference = export(source, tmp_path / "model", pack_all_but_routers, config)
    loaded = load_foreign(tmp_path / "model", FP8, auto=True)
    assert loaded.decision.scheme.format == ("int4" if "bits" in config else "e4m3") and loaded.decision.scheme != FP8
    assert mean_kl(transformers_logits(reference, TOKENS), logits_of(loaded.forward, TOKENS)) < 1e-3


@pytest.mark.slow
def test_a_model_that_rescales_its_own_weights(tmp_path):
    folder = save_tiny_model(tmp_path, "rwkv", rescale_every=1, attention_hidden_size=144)
    ours = logits_of(load_foreign(folder, FP32).forward, TOKENS[:9])
    torch.testing.assert_close(ours, transformers_logits(folder, TOKENS[:9]), atol=2e-4, rtol=1e-4)


def test_pickles_load_here_too(tiny, tmp_path):
    folders = tiny("gpt2"), save_pickles(tiny("gpt2"), tmp_path / "model", shards=2)
    assert torch.equal(*(logits_of(load_foreign(folder, FP8).forward, TOKENS) for folder in folders))


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("transformer.h.1.mlp.c_fc.weight", None, "has no tensor"),
        ("transformer.h.1.mlp.c_fc.weight", torch.ones(3, 3), r"shape \[3, 3\]"),
        ("transformer.h.1.ln_1.bias", torch.full((144,), torch.nan), "NaN"),
        ("transformer.h.1.mlp.c_fc.input_scale", torch.ones(1), "no place for"),
    ],
)
def test_loading_is_as_strict(tiny, tmp_path, name, tensor, cause):
    folder = shutil.copytree(tiny("gpt2"), tmp_path / "model")
    edit_tensors(folder, {name: tensor})
    with pytest.raises(BadInputError, match=cause) as refusal:
        load_foreign(folder, FP8)
    assert name in str(refusal.value) and "model.safetensors" in str(refusal.value)


@pytest.fixture
def with_own_code(tiny, tmp_path):
    folder = shutil.copytree(tiny("gpt2"), tmp_path / "own")
    (folder / "modeling_own.py").write_text(OWN_CODE.format(mark=str(tmp_path / "mark")))
    classes = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnModel"}
    edit_json(folder / "config.json", auto_map=classes)
    return folder


def test_a_repositorys_code_does_not_run_unasked(with_own_code, tmp_path):
    assert "under transformers" in llama("run", with_own_code, "Hi", "--max-tokens", 2).err
    edit_json(with_own_code / "config.json", model_type="own")
    assert "--trust-remote-code" in llama("run", with_own_code, "Hi", code=2).err
    assert not (tmp_path / "mark").exists()


def test_a_config_does_not_choose_the_attention_kernel(tiny, tmp_path):
    folder = shutil.copytree(tiny("gpt2"), tmp_path / "model")
    edit_json(folder / "config.json", attn_implementation="flash_attention_2")
    logits = logits_of(load_foreign(folder, FP32).forward, TOKENS)
    assert mean_kl(transformers_logits(tiny("gpt2"), TOKENS), logits) < 1e-6


@pytest.mark.slow
def test_a_repositorys_code_runs_when_trusted(with_own_code, tmp_path):
    edit_json(with_own_code / "config.json", model_type="own")
    env = environment(HF_MODULES_CACHE=tmp_path / "modules")
    spawn("run", with_own_code, "Hi", "--max-tokens", 2, "--trust-remote-code", env=env)
    assert (tmp_path / "mark").exists()


@pytest.mark.slow
def test_gpt2():
    folder, prose = hub.fetch(GPT2), resources.files("llama_wizard.templates").joinpath("prose.txt").read_text()
    tokens = load_tokenizer(folder).encode(prose).ids[:256]
    expected = transformers_logits(folder, tokens)
    for scheme, limit in [(FP32, 1e-6), (FP8, 0.03)]:
        assert mean_kl(expected, logits_of(load_foreign(folder, scheme, limits=Limits(256, 1)).forward, tokens)) < limit
    result = llama("run", GPT2, "Monday, Tuesday, Wednesday,", "--temperature", 0, "--max-tokens", 3)
    assert "Thursday" in result.out and "slower" in result.err and "Running in fp8" in result.err
