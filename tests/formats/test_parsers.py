"""Whatever a config or header holds, the result is a model or a clean refusal."""

import copy
import json
import random
from dataclasses import replace

import pytest

from llama_wizard.architecture import spec_from
from llama_wizard.checkpoint import read_headers
from llama_wizard.checkpoint.meta import config_from_params
from llama_wizard.checkpoint.quantization import read_quantization
from llama_wizard.checkpoint.stored import TYPES
from llama_wizard.errors import BadInputError
from llama_wizard.inventory.contents import Inventory
from llama_wizard.providers.reference.model.rope import rotary_tables
from support.engine import FP8
from support.exports import awq, compressed_tensors, export, fp8, gptq, packed
from support.models import FAMILIES, RECENT_FAMILIES

JUNK = [None, True, 0, -1, 1, 3, 0.5, 1e30, float("nan"), "", "yarn", "longrope", [], [1], [[]], {}, {"type": []}]
EXPORTS = [
    (fp8((128, 128), "weight_scale_inv"), {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    (packed(symmetric=False), compressed_tensors({"type": "int", "num_bits": 4, "group_size": 32}, format="dense")),
    (gptq(), {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "dynamic": {"a": {"sym": True}}}),
    (awq(), {"quant_method": "awq", "bits": 4, "version": "gemm", "group_size": 32}),
]


def damaged(config, generator):
    config = place = copy.deepcopy(config)
    key = generator.choice(list(place))
    while isinstance(place[key], dict) and place[key] and generator.random() < 0.8:
        place, key = place[key], generator.choice(list(place[key]))
    place[key] = generator.choice(JUNK)
    return config


def assert_reads_or_refuses(read, rounds=300):
    generator, refused = random.Random(0), 0
    for _ in range(rounds):
        try:
            read(generator)
        except BadInputError:
            refused += 1
    assert 0 < refused < rounds


@pytest.mark.parametrize("family", [*FAMILIES, *RECENT_FAMILIES, "gpt2"])
def test_configs(tiny, family):
    config = json.loads((tiny(family) / "config.json").read_text())

    def read(generator):
        for attention in spec_from(damaged(config, generator), "tiny").attentions:
            rotary_tables(attention.rope, 2)

    assert_reads_or_refuses(read)


@pytest.mark.parametrize(
    ("settings", "context"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 4.0}, "max_sequence_length": 16384}, 16384),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, 4096),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}}, 16384),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}}, 4096),
        ({"dual_chunk_attention_config": {"chunk_size": 1024, "original_max_position_embeddings": 1024}}, 1024),
        ({"model_type": "gpt2", "self": 1}, 4096),
    ],
)
def test_the_context_is_what_the_model_is_made_for(tiny, settings, context):
    config = json.loads((tiny("qwen2") / "config.json").read_text())
    assert spec_from(config | {"max_position_embeddings": 4096} | settings, "tiny").context == context


def test_metas_params():
    params = {"dim": 64, "n_layers": 2, "n_heads": 4, "vocab_size": -1, "ffn_dim_multiplier": 1.3, "rope_theta": 1e4}
    assert_reads_or_refuses(lambda generator: spec_from(config_from_params(damaged(params, generator), "meta"), "meta"))


@pytest.mark.parametrize(("pack", "settings"), EXPORTS)
def test_quantized_configs_and_headers(tiny, tmp_path, pack, settings):
    export(tiny("llama"), tmp_path / "model", pack, settings)
    spec = spec_from(json.loads((tiny("llama") / "config.json").read_text()), "tiny")
    headers = read_headers(tmp_path / "model")

    def read(generator):
        config, tensors = settings, dict(headers)
        if generator.random() < 0.4:
            config = damaged(settings, generator)
        else:
            tensor = tensors[generator.choice(list(tensors))]
            shape = tuple(generator.choices([0, 1, 2, 5, 144, 300], k=generator.randint(0, 4)))
            change = generator.choice([{"shape": shape}, {"dtype": generator.choice(list(TYPES))}])
            tensors[tensor.name] = replace(tensor, **change)
        inventory = Inventory(spec, read_quantization({"quantization_config": config}, tmp_path, "tiny"), tensors)
        assert inventory.weights_bytes(inventory.stored_as.main_scheme(None), FP8) > 0

    assert_reads_or_refuses(read)
