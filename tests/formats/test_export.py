"""`llama quantize`, read back by our engine and by transformers."""

import errno
import json
import os
import shutil
from importlib import resources

import pytest
import torch
from safetensors.torch import load_file

from llama_wizard.generation import Message
from llama_wizard.providers.reference.formats.opened import Checkpoint
from llama_wizard.providers.reference.quantizer import calibration, tensor_files, writer
from llama_wizard.providers.reference.text.model_text import ModelText
from llama_wizard.providers.reference.text.tokenizer import load_tokenizer
from llama_wizard.text_files import TextFiles
from support.cli import llama
from support.engine import load, logits_of, mean_kl, random_tokens, transformers_logits, transformers_model
from support.exports import save_meta_layout
from support.models import FAMILIES, PYTHIA, edit_tensors, save_adapter, save_tiny_model
from support.prompts import prompt_ids

PROSE = resources.files("llama_wizard.templates").joinpath("prose.txt").read_text()
TOKENS = random_tokens(48)
INT4_TENSORS = {"weight_packed": (384, 32), "weight_scale": (384, 8), "weight_shape": (2,)}
EVEN = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def even_llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("even"), "llama", **EVEN, initializer_range=0.05)


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text.txt").write_text(PROSE[:1200])
    return tmp_path / "text.txt"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out" / "model"


def quantize(source, output, *flags, code=0):
    return llama("quantize", source, "--output", output, "--no-quality", *flags, code=code)


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_transformers_agrees(folder):
    """Closely on the weights alone, and roughly when it rounds activations too. Returns our logits."""
    from compressed_tensors.quantization import disable_quantization

    model, inputs = transformers_model(folder), torch.tensor([TOKENS])
    ours = logits_of(load(folder, None, kv_cache_format="fp16", warn=lambda message: None).forward, TOKENS)
    assert mean_kl(ours, model(inputs).logits[0]) < 0.05
    model.apply(disable_quantization)
    # For 4-bit weights, our kernels round the inputs to 8 bits.
    has_four_bits = settings_of(folder)["config_groups"]["group_0"]["weights"]["num_bits"] == 4
    assert mean_kl(ours, model(inputs).logits[0]) < (1e-3 if has_four_bits else 1e-4)
    return ours


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantization", "tensors", "limit"),
    [
        ("fp8", {"weight": (384, 256), "weight_scale": (384, 1)}, 0.01),
        ("e4m3_e4m3_f16", {"weight": (384, 256), "weight_scale": (1,)}, 0.01),
        ("fp8_block", {"weight": (384, 256), "weight_scale": (3, 2)}, 0.01),
        ("int8", {"weight_packed": (384, 64), "weight_scale": (384, 4), "weight_shape": (2,)}, 0.001),
        ("int4", {**INT4_TENSORS, "weight_zero_point": (48, 8)}, 0.1),
        ("{type: int4, group_size: 32}", INT4_TENSORS, 0.12),
    ],
)
def test_each_quantization_loads_in_transformers(even_llama, output, quantization, tensors, limit):
    quantize(even_llama, output, "--quantization", quantization)
    prefix, written = "model.layers.1.mlp.up_proj.", load_file(output / "model.safetensors")
    assert {name.removeprefix(prefix): each.shape for name, each in written.items() if prefix in name} == tensors
    assert 0 < mean_kl(transformers_logits(even_llama, TOKENS), assert_transformers_agrees(output)) < limit


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "olmo2"])
def test_each_architecture_loads_in_transformers(tiny, output, family):
    quantize(tiny(family), output, "--quantization", "fp8_tensor")
    assert mean_kl(transformers_logits(tiny(family), TOKENS), assert_transformers_agrees(output)) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["int4", "fp8_block"])
def test_sizes_that_no_group_divides(tmp_path, output, quantization):
    source = save_tiny_model(tmp_path / "source", "llama", **EVEN | {"intermediate_size": 301})
    assert "301 columns" in quantize(source, output, "--quantization", quantization).err
    assert_transformers_agrees(output)


@pytest.mark.slow
def test_calibration_measures_what_transformers_computes(even_llama, output, text_file):
    text_file.write_text(PROSE[:400])
    report = quantize(even_llama, output, "--calibration", text_file, "--attention-scales", "--json").json()
    tokens, model, peaks = load_tokenizer(even_llama).encode(PROSE[:400]).ids, transformers_model(even_llama), {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, x, name=name: peaks.update({f"{name}.input": x[0].abs().max()}))
    for index, layer in enumerate(model(torch.tensor([tokens])).past_key_values.layers):
        attention = f"model.layers.{index}.self_attn"
        peaks |= {f"{attention}.k": layer.keys.abs().max(), f"{attention}.v": layer.values.abs().max()}
    written = load_file(output / "model.safetensors")
    assert len(peaks) == 2 * 9 and report["calibration_tokens"] == len(tokens)
    for name, peak in peaks.items():
        assert 0.9999 < written[f"{name}_scale"].item() * 448 / peak < 1.01
    assert "model.layers.1.self_attn.q_scale" in written
    assert load(output).cache.format == "e4m3"
    assert_transformers_agrees(output)


def test_calibration_sums_the_moments_of_the_inputs_that_transformers_sees(tmp_path):
    folder = save_tiny_model(tmp_path, "llama", intermediate_size=1100, num_hidden_layers=1)  # wider than two strips
    samples, moments, inputs = [random_tokens(40, seed) for seed in range(2)], {}, []
    calibration.calibrate(
        Checkpoint(str(folder), folder),
        samples,
        "cpu",
        lambda *progress: None,
        lambda matrices, sums: moments.update({matrices[0].name: sums}),
    )
    model = transformers_model(folder)
    model.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda module, given: inputs.append(given[0]))
    model(torch.tensor(samples))
    rows = inputs[0].flatten(0, 1)
    expected = rows.t() @ rows
    torch.testing.assert_close(moments["model.layers.0.mlp.down_proj"], expected, rtol=0, atol=1e-4 * expected.max())


@pytest.mark.slow
def test_calibration_makes_int4_more_exact_on_other_text(even_llama, output, text_file):
    text_file.write_text(PROSE[:4000])
    tokens = load_tokenizer(even_llama).encode(PROSE[4000:4200]).ids
    exact, losses = transformers_logits(even_llama, tokens), []
    for flags in ((), ("--calibration", text_file)):
        quantize(even_llama, output, "--force", "--quantization", "int4", "--skip", "layers.1.mlp", *flags)
        losses.append(mean_kl(exact, logits_of(load(output, None).forward, tokens)))
    assert losses[1] < 0.6 * losses[0]
    assert not list(output.glob("*.rounded"))
    assert_transformers_agrees(output)


@pytest.mark.slow
def test_the_report_has_the_size_and_the_measured_kl(tiny, output, home):
    result = llama("quantize", tiny("llama"), "-o", output, "--quantization", "int4", "--json")
    report, tokens = result.json(), load_tokenizer(output).encode(PROSE).ids[:511]
    assert "Quantizing" in result.err and not (home / "weights").exists()
    assert report["output_bytes"] == (output / "model.safetensors").stat().st_size < report["source_bytes"] / 2
    expected = mean_kl(transformers_logits(tiny("llama"), tokens), transformers_logits(output, tokens))
    assert report["quality"]["kl"] == pytest.approx(expected, rel=0.02)


@pytest.mark.slow
def test_skipped_layers_and_metas_recipe(tmp_path, output):
    def quantized(*flags):
        result = quantize(source, output, "--force", *flags)
        assert_transformers_agrees(output)
        names = [name for name in load_file(output / "model.safetensors") if name.endswith("_scale")]
        return {name.removeprefix("model.layers.").removesuffix("_proj.weight_scale") for name in names}, result.err

    source = save_tiny_model(tmp_path / "source", "llama", num_hidden_layers=3)
    assert quantized("--feed-forward-only")[0] == {"1.mlp.gate", "1.mlp.up", "1.mlp.down"}
    patterns = ["layers.0", r"re:.*\.2\.", "mlp", "[qk]_proj", "lm_head"]
    names, messages = quantized(*(part for pattern in patterns for part in ("--skip", pattern)))
    assert names == {"1.self_attn.v", "1.self_attn.o"} and "vLLM won't load" in messages


def test_the_settings_for_images_go_along(tiny_llama, tmp_path, output):
    source = shutil.copytree(tiny_llama, tmp_path / "source")
    (source / "preprocessor_config.json").write_text('{"image_seq_length": 256}')
    quantize(source, output)
    assert json.loads((output / "preprocessor_config.json").read_text()) == {"image_seq_length": 256}


def test_metas_layout_gains_a_config_a_tokenizer_and_a_template(tmp_path, output):
    from transformers import AutoTokenizer

    source = save_meta_layout(save_tiny_model(tmp_path / "source", "llama", vocab_size=512), tmp_path / "meta", 2)
    quantize(source, output)
    assert mean_kl(transformers_logits(tmp_path / "source", TOKENS), assert_transformers_agrees(output)) < 0.01
    chat = [{"role": "user", "content": "Hi"}]
    theirs = AutoTokenizer.from_pretrained(output).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert theirs == prompt_ids(source, [Message("user", "Hi")])
    assert ModelText(output).end_tokens == ModelText(source).end_tokens


@pytest.mark.slow
def test_an_adapter_is_merged_and_unties_the_head_that_it_changes(tiny, tmp_path, output):
    model = save_adapter(tiny("gemma3_text"), tmp_path / "adapter", target_modules=["lm_head", "up_proj"])
    quantize(tiny("gemma3_text"), output, "--adapter", tmp_path / "adapter")
    assert mean_kl(model(torch.tensor([TOKENS])).logits[0].detach(), assert_transformers_agrees(output)) < 0.01


def test_an_adapters_tokens_and_templates_are_written_with_its_weights(tiny, tmp_path, output):
    base, adapter = tiny("gemma3_text"), tmp_path / "adapter"
    save_adapter(base, adapter, target_modules=["up_proj"])
    table = torch.randn(264, 144).bfloat16()
    edit_tensors(adapter, {"base_model.model.model.embed_tokens.weight": table}, "adapter_model.safetensors")
    tokenizer = load_tokenizer(base)
    tokenizer.add_tokens([f"<spare{number}>" for number in range(263 - tokenizer.get_vocab_size())] + ["<end>"])
    tokenizer.save(str(adapter / "tokenizer.json"))
    (adapter / "generation_config.json").write_text('{"eos_token_id": 263}')
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}<end>")
    (adapter / "additional_chat_templates").mkdir()
    (adapter / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    quantize(base, output, "--adapter", adapter)
    quantize(base, output, "--adapter", adapter, "--force")

    assert load_tokenizer(output).token_to_id("<end>") == 263
    assert json.loads((output / "generation_config.json").read_text())["eos_token_id"] == [263, 1]
    assert TextFiles(output).templates() == {"default": "{{ messages[0].content }}<end>", "tool_use": "tools"}
    model = transformers_model(output)
    assert torch.equal(model.lm_head.weight.bfloat16(), table) and model.config.tie_word_embeddings


def test_a_large_model_is_sharded_and_force_replaces_only_the_model(tiny, output, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tensor_files, "SHARD_BYTES", 200_000)
        quantize(tiny("llama"), output)
    assert len(list(output.glob("model-*-of-*.safetensors"))) > 2
    assert_transformers_agrees(output)
    mine = {"notes.txt", "adapter_model.safetensors", "search.index.json"}
    for name in mine:
        (output / name).write_text("mine")
    assert "--force" in quantize(tiny("llama"), output, "--quantization", "int8", code=2).err
    assert settings_of(output)["format"] == "float-quantized"
    quantize(tiny("llama"), output, "--quantization", "int8", "--force")
    assert settings_of(output)["format"] == "pack-quantized"
    written = {"chat_template.jinja", *(file.name for file in tiny("llama").iterdir())}
    assert {file.name for file in output.iterdir()} == mine | written


@pytest.mark.parametrize(("failure", "code"), [(OSError(errno.ENOSPC, "No space left"), 1), (KeyboardInterrupt(), 130)])
def test_a_failure_leaves_nothing_new_and_harms_nothing_old(tiny, output, monkeypatch, failure, code):
    def fail(*arguments):
        raise failure

    old = shutil.copytree(tiny("qwen2"), output.with_name("old"))
    before = {file: file.read_bytes() for file in old.iterdir()}
    monkeypatch.setattr(writer, "describe", fail)
    for target in (output, old):
        quantize(tiny("llama"), target, "--force", code=code)
    assert list(output.parent.iterdir()) == [old]
    assert {file: file.read_bytes() for file in old.iterdir()} == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--quantization", "bf16"], "no quantization to bf16"),
        (["--quantization", "e5m2"], "no quantization to e5m2"),
        (["--kv-cache-dtype", "fp8"], "--calibration FILE"),
        (["--calibration", "absent.txt"], "Can't read absent.txt"),
        (["--calibration", __file__, "--quantization", "fp8_block"], "does nothing"),
        (["--skip", "layers.7"], "matches no layer"),
        (["--skip", "re:("], "no regular expression"),
        (["--feed-forward-only"], "No layer is left"),
    ],
)
def test_a_bad_request_writes_nothing(tiny, output, flags, cause):
    assert cause in quantize(tiny("llama"), output, *flags, code=2).err
    assert not output.parent.exists()


def test_sources_that_cannot_be_quantized_there(tiny, output, tmp_path):
    quantize(tiny("llama"), output)
    assert "already quantized" in quantize(output, tmp_path / "again", code=2).err
    assert "holds the source" in quantize(output, output, "--force", code=2).err
    assert "quantized as it loads" in quantize(tiny("gpt2"), tmp_path / "again", code=2).err


def test_force_spares_every_part_of_the_source_and_another_programs_config(tiny, tmp_path):
    meta = save_meta_layout(tiny("llama"), tmp_path / "download" / "7b", 1)
    (meta / "tokenizer.model").rename(meta.with_name("tokenizer.model"))
    real, links, project = shutil.copytree(tiny("llama"), tmp_path / "real"), tmp_path / "links", tmp_path / "project"
    shutil.copytree(real, links, copy_function=os.symlink)
    project.mkdir()
    (project / "config.json").write_text('{"port": 80}')
    assert "holds the source" in quantize(meta, meta.parent, "--force", code=2).err
    assert "holds the source" in quantize(links, real, "--force", code=2).err
    assert "is not a model's" in quantize(real, project, "--force", code=2).err


@pytest.mark.slow
def test_pythia_in_mlcs_per_tensor_scheme_generates_in_both_engines(output):
    report = llama("quantize", PYTHIA, "--quantization", "e4m3_e4m3_f16", "--output", output, "--json").json()
    assert report["quality"]["kl"] < 0.05
    prompt = "Monday, Tuesday, Wednesday,"
    assert "Thursday" in llama("run", output, prompt, "--temperature", 0, "--max-tokens", 3).out
    tokenizer = load_tokenizer(output)
    inputs = torch.tensor([tokenizer.encode(prompt).ids])
    answer = transformers_model(output).generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=3)
    assert "Thursday" in tokenizer.decode(answer[0].tolist())
