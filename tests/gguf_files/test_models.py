"""From a GGUF file to logits, and every refusal on the way. test_converted.py has the other families."""

import random
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch

from llama_wizard import checkpoint, hardware, weight_cache
from llama_wizard.architecture import read_spec
from llama_wizard.errors import BadInputError
from llama_wizard.gguf import view
from llama_wizard.gguf.header import Header, read_header
from llama_wizard.gguf.view import find_remote_view, remote_view, view_of
from llama_wizard.inventory.contents import take_inventory
from llama_wizard.schemes import DEFAULT_INT8
from support.engine import FP32, load, logits_alone, mean_kl, random_tokens, transformers_logits
from support.gguf_models import USUAL_TYPES, VOCABULARY, WIDTH, random_tensors, save_dequantized, save_gguf
from support.models import save_adapter

TOKENS = random_tokens(40)
F32 = gguf.GGMLQuantizationType.F32
CLOSE = 1e-3  # in KL, for kernels that round their inputs to 8 bits


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setattr(hardware, "usable_threads", lambda: 1)


@pytest.fixture(scope="module")
def tensors():
    return random_tensors()


@pytest.fixture
def file(tmp_path, tensors):
    return save_gguf(tmp_path / "m.gguf", tensors)


def assert_matches(folder, expected, **settings):
    """Returns the notes of a start that keeps the file's types."""
    widened = logits_alone(load(folder, FP32, **settings), TOKENS)
    torch.testing.assert_close(widened, expected, atol=2e-4, rtol=1e-4)
    notes = []
    assert mean_kl(expected, logits_alone(load(folder, None, warn=notes.append, **settings), TOKENS)) < CLOSE
    return notes


def inventory_of(folder):
    return take_inventory(folder, "m", checkpoint.read_headers(folder))


def test_every_type_in_one_file_keeps_its_values_and_those_that_are_widened_are_named(tmp_path):
    tensors = random_tensors(
        {"token_embd": "Q4_K", "attn_q": "Q2_K", "attn_k": "Q3_K", "attn_v": "Q5_K", "attn_output": "Q6_K"}
        | {"ffn_gate": "IQ4_XS", "ffn_up": "Q4_0", "ffn_down": "Q8_0"}
    )
    second = random_tensors(
        {"attn_q": "Q4_1", "attn_k": "Q5_0", "attn_v": "Q5_1", "attn_output": "IQ4_NL"}
        | {"ffn_gate": "MXFP4", "ffn_up": "BF16", "ffn_down": "F16"}
    )
    tensors |= {name: each for name, each in second.items() if name.startswith("blk.1.")}
    folder = view_of(save_gguf(tmp_path / "m.gguf", tensors))
    (note,) = assert_matches(folder, transformers_logits(save_dequantized(tmp_path / "plain", tensors), TOKENS))
    assert all(name in note for name in ("Q5_0", "Q5_1", "IQ4_NL", "widened")) and "Q4_K" not in note


@pytest.mark.parametrize("up", ["Q4_K", "Q6_K"])
def test_stacked_experts_in_a_split_file(tmp_path, up):
    tensors = random_tensors(USUAL_TYPES | {"ffn_up_exps": up}, experts=3)
    save_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=9)
    folder = view_of(tmp_path / "m-00002-of-00003.gguf")
    assert folder == view_of(tmp_path / "m-00001-of-00003.gguf") and len(checkpoint.weight_files(folder)) == 3
    notes = assert_matches(folder, transformers_logits(save_dequantized(tmp_path / "plain", tensors), TOKENS))
    assert ["gate and up projections differ" in note for note in notes] == ([] if up == "Q4_K" else [True])


def test_k_quants_stay_at_their_size_in_the_plan_in_memory_and_in_the_cache(file, tensors):
    folder, in_file = view_of(file), sum(data.nbytes for _, data in tensors.values() if data.ndim > 1)
    loaded, inventory = load(folder, None), inventory_of(folder)
    assert loaded.decision.label == "Q4_K + Q6_K"
    assert loaded.weights_bytes == inventory.weights_bytes(loaded.decision.scheme, loaded.decision.head) == in_file
    assert inventory.table_bytes == tensors["token_embd.weight"][1].nbytes
    (cached,) = weight_cache.cached_files()
    assert cached.size < 1.15 * (in_file + inventory.table_bytes)


def test_another_quantization_rounds_again_and_says_so(file):
    notes = []
    again = logits_alone(load(view_of(file), DEFAULT_INT8, warn=notes.append), TOKENS)
    assert "rounds it a second time" in notes[0]
    assert mean_kl(logits_alone(load(view_of(file), FP32), TOKENS), again) < CLOSE


def test_a_warm_start_reads_no_header_and_imports_no_torch(file):
    expected = logits_alone(load(view_of(file), None), TOKENS[:5])[-1].argmax()
    script = f"""
import sys
from pathlib import Path
from llama_wizard.gguf import view
from llama_wizard.providers.reference.loading.load import Settings, load_model
from llama_wizard.providers.reference.model.batch import Batch, Span
from llama_wizard.providers.reference.model.limits import Limits
del view.read_header
folder = view.view_of(Path(sys.argv[1]))
loaded = load_model(str(folder), folder, Settings(limits=Limits(64, 1), scheme=None, device="cpu", threads=1), print)
print(loaded.forward(Batch([Span({TOKENS[:5]}, 0, [0], 1)])).argmax(), "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script, file], capture_output=True, text=True)
    assert done.stdout == f"{expected} False\n", done.stderr


def test_a_view_is_made_again_when_the_file_changes_or_the_view_is_damaged(file, tensors):
    folder, before = view_of(file), file.read_bytes()
    logits = logits_alone(load(folder, None), TOKENS)
    for name in ("config.json", "tokenizer.json"):
        (folder / name).unlink()
        assert (view_of(file) / name).exists()
    (folder / "gguf.json").write_text("{")
    assert torch.equal(logits_alone(load(view_of(file), None), TOKENS), logits) and file.read_bytes() == before
    save_gguf(file, random_tensors(others="Q8_0"), metadata={".context_length": 300})
    loaded = load(view_of(file), None)
    assert (view_of(file), loaded.spec.context, loaded.decision.label) == (folder, 300, "Q8_0 + Q6_K")


def test_a_header_alone_gives_the_same_sizes_and_can_not_be_loaded(file, tensors):
    factors = {"rope_freqs.weight": (F32, np.linspace(1, 8, 32, dtype=np.float32))}
    local = view_of(save_gguf(file, tensors | factors))
    assert read_spec(local, "m").attentions[0].rope.scaling.short[-1] == 8
    header, expected = read_header(file), inventory_of(local)
    file.unlink()
    assert find_remote_view("abc") is None and remote_view(header, "abc") == find_remote_view("abc")
    remote = inventory_of(find_remote_view("abc"))
    assert remote.weight_sizes(remote.scheme, DEFAULT_INT8) == expected.weight_sizes(expected.scheme, DEFAULT_INT8)
    with pytest.raises(AssertionError, match="fetched first"):
        load(find_remote_view("abc"), None)


def test_an_adapter_is_merged_as_into_the_dequantized_model(tmp_path, file, tensors):
    targets = ["q_proj", "k_proj", "down_proj", "embed_tokens"]
    peft = save_adapter(save_dequantized(tmp_path / "plain", tensors), tmp_path / "lora", target_modules=targets)
    with torch.no_grad():
        expected = peft(torch.tensor([TOKENS])).logits[0]
    (note,) = assert_matches(view_of(file), expected, adapter=tmp_path / "lora")
    assert "rounded again" in note


def test_towers_and_blocks_that_predict_further_ahead_are_left_on_disk(file, tensors):
    expected = logits_alone(load(view_of(file), None), TOKENS)
    extra = dict.fromkeys(
        ("v.blk.0.attn_q.weight", "mm.0.weight", "blk.2.nextn.enorm.weight"), tensors["output_norm.weight"]
    )
    save_gguf(file, tensors | extra, metadata={".block_count": 3, ".nextn_predict_layers": 1})
    assert torch.equal(logits_alone(load(view_of(file), None), TOKENS), expected)


def _nan_scale(rows):
    return gguf.GGMLQuantizationType.Q8_0, np.full((rows, WIDTH // 32 * 34), 255, np.uint8)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"architecture": "mamba2"}, "has the architecture 'mamba2'"),
        ({"architecture": "clip"}, "is an image projector"),
        ({"metadata": {"general.type": "adapter"}}, "is a GGUF adapter"),
        ({"metadata": {".pooling_type": 3}}, "is an embedding or rerank model"),
        ({"metadata": {"prism.hadamard.version": 1}}, "Hadamard"),
        ({"metadata": {".rope.scaling.type": "spiral"}}, "rotary scaling 'spiral'"),
        ({"metadata": {".context_length": None}}, "has no context_length"),
        ({"metadata": {".block_count": 10**9}}, "sets block_count to 1000000000"),
        ({"metadata": {".attention.head_count_kv": [2, 1]}}, "sets attention.head_count_kv to [2, 1]"),
        ({"metadata": {".attention.head_count_kv": 4}}, "blk.0.attn_k.weight has shape [128, 256]"),
        ({"architecture": "granitehybrid", "metadata": {".attention.head_count_kv": [0, 2]}}, "has Mamba layers"),
        ({"architecture": "gemma3", "metadata": {".final_logit_softcapping": 3.0}}, "final_logit_softcapping"),
        ({"blk.1.ffn_up.weight": None}, "has no tensor blk.1.ffn_up.weight"),
        ({"blk.1.attn_q.scale": (F32, np.ones(1, np.float32))}, "holds blk.1.attn_q.scale"),
        (
            {"blk.1.attn_q.weight": (gguf.GGMLQuantizationType.IQ2_XXS, np.zeros((WIDTH, 66), np.uint8))},
            "blk.1.attn_q.weight is IQ2_XXS",
        ),
        ({"blk.1.attn_q.weight": _nan_scale(WIDTH)}, "blk.1.attn_q.weight holds NaN"),
        ({"token_embd.weight": _nan_scale(VOCABULARY)}, "token_embd.weight holds NaN"),
    ],
)
def test_what_we_can_not_run_is_refused_by_name(file, tensors, changes, problem):
    options = {key: value for key, value in changes.items() if "." not in key}
    save_gguf(file, {name: each for name, each in (tensors | changes).items() if each and "." in name}, **options)
    with pytest.raises(BadInputError) as refusal:
        load(view_of(file), None)
    assert str(file) in refusal.value.problem and problem in refusal.value.problem


def test_no_value_of_any_key_escapes_as_another_error(tmp_path):
    from llama_wizard.gguf.config import ARCHITECTURES

    header = read_header(save_gguf(tmp_path / "m.gguf", random_tensors(experts=3)))
    keys = [
        key.removeprefix("{arch}")
        for kind in vars(gguf.Keys).values()
        if isinstance(kind, type)
        for key in vars(kind).values()
        if str(key).startswith("{arch}")
    ]
    usual = {key.removeprefix("llama"): value for key, value in header.metadata.items()}
    odd = [0, 1, 2, 3, -1, 2**63, 0.5, float("nan"), float("inf"), True, False, "", "yarn", [], [1], [0, 0], ["a", "b"]]
    generator, made = random.Random(0), 0
    for _ in range(1500):
        architecture = generator.choice(["llama", *ARCHITECTURES])
        own = usual | {key: 2 for key in keys if key.startswith((".ssm", ".shortconv", ".attention.sliding_window"))}
        own |= {key: generator.choice(odd) for key in generator.sample(keys, 8) + generator.sample(list(usual), 1)}
        metadata = {architecture + key if key[0] == "." else key: value for key, value in own.items()}
        try:
            view._describe(
                Header(header.files, metadata | {"general.architecture": architecture}, header.tensors), True
            )
            made += 1
        except BadInputError as error:
            assert "m.gguf" in error.problem
    assert made > 20
