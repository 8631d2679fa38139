"""Pickles and Meta's layout."""

import shutil
from pathlib import Path

import pytest
import torch

from llama_wizard.architecture import read_spec, spec_from
from llama_wizard.checkpoint.meta import config_from_params
from llama_wizard.errors import BadInputError
from llama_wizard.providers.reference.formats.sources import PickleSource
from llama_wizard.providers.reference.model.limits import Limits
from support.cli import llama
from support.engine import FP8, load, logits_of, random_tokens
from support.exports import save_meta_layout, save_pickles
from support.models import edit_json, save_tiny_model

TOKENS = random_tokens(40)
LLAMA_3_1 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def logits(folder, scheme=FP8):
    return logits_of(load(folder, scheme, Limits(64, 1)).forward, TOKENS)


@pytest.mark.parametrize("options", [{}, {"shards": 3}, {"_use_new_zipfile_serialization": False}], ids=str)
def test_pickles_give_what_safetensors_give(tiny, tmp_path, monkeypatch, options):
    monkeypatch.setattr(PickleSource, "_REMAP_BYTES", 300_000)
    assert torch.equal(logits(save_pickles(tiny("gptj"), tmp_path / "model", **options)), logits(tiny("gptj")))


@pytest.mark.parametrize(
    ("shards", "place", "options"),
    [(1, "", {}), (2, "original", {"embedding_axis": 1, "vocab_size": -1}), (6, "", {})],
)
def test_metas_layout_gives_what_safetensors_give(tiny, tmp_path, shards, place, options):
    save_meta_layout(tiny("llama"), tmp_path / "model" / place, shards, **options)
    assert torch.equal(logits(tmp_path / "model"), logits(tiny("llama")))


def test_metas_scaled_rope_is_that_of_llama_3_1(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA_3_1}
    source = save_tiny_model(tmp_path / "source", "llama", rope_parameters=rope, max_position_embeddings=131072)
    folder = save_meta_layout(source, tmp_path / "model", 2, use_scaled_rope=True)
    assert read_spec(folder, "meta").attentions[0].rope == read_spec(source, "source").attentions[0].rope
    assert torch.equal(logits(folder), logits(source))


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"dim": 4096, "multiple_of": 256, "norm_eps": 1e-6, "vocab_size": -1}, (11008, 2048, 1)),
        ({"dim": 8192, "multiple_of": 4096, "ffn_dim_multiplier": 1.3, "norm_eps": 1e-5}, (28672, 4096, 1)),
        ({"dim": 4096, "multiple_of": 1024, "ffn_dim_multiplier": 1.3, "rope_theta": 5e5}, (14336, 8192, 1)),
        ({"dim": 2048, "multiple_of": 256, "ffn_dim_multiplier": 1.5, "use_scaled_rope": True}, (8192, 131072, 32)),
    ],
)
def test_what_params_json_leaves_unsaid(params, expected):
    spec = spec_from(config_from_params({"n_layers": 16, "n_heads": 32, **params}, "meta"), "meta")
    assert (spec.layers[0].mlp.width, spec.context, spec.attentions[0].rope.factor) == expected


def test_metas_layout_chats(tmp_path):
    source = save_tiny_model(tmp_path / "source", "llama", vocab_size=512)
    result = llama("run", save_meta_layout(source, tmp_path / "model", 2), "Hi", "--max-tokens", 8, "--seed", 0)
    assert result.out.strip()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "consolidated.02.pth").unlink(), "consolidated.02.pth and any later"),
        (lambda folder: (folder / "consolidated.01.pth").unlink(), "Can't read .*consolidated.01.pth"),
        (lambda folder: torch.save({}, folder / "consolidated.01.pth"), "consolidated.01.pth has no tensor"),
        (lambda folder: edit_json(folder / "params.json", moe_args={"num_experts": 16}), "sets moe_args"),
        (lambda folder: edit_json(folder / "params.json", n_layers=1), "layers.1.*no place"),
    ],
)
def test_an_incomplete_meta_checkpoint_is_refused(tmp_path, damage, cause):
    source = save_tiny_model(tmp_path / "source", "llama", num_key_value_heads=3)
    damage(save_meta_layout(source, tmp_path / "model", 3))
    with pytest.raises(BadInputError, match=cause):
        load(tmp_path / "model")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-300], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_pickle_is_refused_by_name(tiny, tmp_path, damage, cause):
    file = save_pickles(tiny("llama"), tmp_path / "model") / "pytorch_model.bin"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(BadInputError, match=f"pytorch_model.bin.*{cause}"):
        load(file.parent)


def test_a_pickle_runs_no_code(tiny, tmp_path):
    class LeavesAMark:
        def __reduce__(self):
            return Path.touch, (tmp_path / "mark",)

    folder = save_pickles(tiny("llama"), tmp_path / "model")
    torch.save({"weight": LeavesAMark()}, folder / "pytorch_model.bin")
    with pytest.raises(BadInputError, match="could run code"):
        load(folder)
    assert not (tmp_path / "mark").exists()


@pytest.mark.slow
def test_a_real_model_is_the_same_in_every_container(smol_folder, tmp_path):
    expected = logits(smol_folder, None)
    for save, shards in [(save_meta_layout, 1), (save_meta_layout, 3), (save_pickles, 1)]:
        folder = save(smol_folder, tmp_path / "model", shards)
        assert torch.equal(logits(folder, None), expected)
        shutil.rmtree(folder)
