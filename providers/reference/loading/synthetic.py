"""A Llama of any size with random weights, made on the device: for checking kernels and timing them."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from llama_wizard import memory
from llama_wizard.architecture import read_spec
from llama_wizard.providers.reference.kernels.choose import Choice
from llama_wizard.providers.reference.kernels.interface import Model
from llama_wizard.providers.reference.loading.load import LoadedModel
from llama_wizard.providers.reference.model.decoder import Attention, Layer, Linear, Norm, Weights
from llama_wizard.providers.reference.model.kv_cache import KVCache
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.matrix import quantize
from llama_wizard.providers.reference.model.rope import rotary_tables
from llama_wizard.schemes import CacheFormat, Scheme


def random_llama(config: dict[str, Any], choice: Choice, limits: Limits, cache_format: CacheFormat) -> LoadedModel:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({"model_type": "llama", **config}))
        spec = read_spec(Path(folder), "a random model")
    backend, device = choice.backend, choice.backend.device
    generator = torch.Generator(device).manual_seed(0)

    def linear(rows: int, columns: int, scheme: Scheme) -> Linear:
        # Repeating a few rows costs the kernels as much as distinct ones, and is far quicker to quantize.
        with torch.device(device):
            few = quantize(torch.randn(min(rows, 256), columns, generator=generator) / columns**0.5, scheme)
            matrix = few.take_rows(torch.randperm(rows, generator=generator) % len(few.codes))
        return Linear(scheme, rows, columns, backend.pack(matrix), None)

    norm = Norm(torch.ones(spec.hidden_size, device=device), None)
    cos, sin = (table.to(device) for table in rotary_tables(spec.rope, limits.max_seq_len))
    layers = []
    for index in range(spec.layers):
        qkv, output, up, down = (linear(*shape, choice.scheme) for shape in spec.layer_matrices())
        attention = Attention(index, cos, sin, spec.head_dim**-0.5)
        layers.append(
            Layer(
                attention_norm=norm,
                qkv=qkv,
                attention=attention,
                attention_output=output,
                mlp_norm=norm,
                up=up,
                down=down,
            )
        )
    embedding = torch.randn(spec.vocab_size, spec.hidden_size, generator=generator, device=device).half().cpu()
    weights = Weights(embedding, layers, norm, linear(spec.vocab_size, spec.hidden_size, choice.head))
    model = Model(spec, weights, KVCache(spec, limits.blocks, cache_format, device))
    forward = backend.compile(model, limits)
    return LoadedModel(
        model=model,
        spec=spec,
        cache=model.cache,
        forward=forward,
        sample=getattr(forward, "sample", None),
        choice=choice,
        threads=1,
        weights_bytes=memory.weights_bytes(spec, choice.scheme, choice.head),
        kv_cache_bytes=memory.kv_cache_bytes(spec, limits.blocks, cache_format),
    )
