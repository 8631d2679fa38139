"""Compiles the kernels for a card that is not here, through our own launchers, and prints what each needs.

A program of its own, since Triton can't compile in a process that has its interpreter on.
"""

import json
import re
import sys
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

from llama_wizard import gpu_kernels
from llama_wizard.architecture.mixers import AttentionSpec
from llama_wizard.architecture.rope import Rope
from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.kernels.gpu import attention, inputs, products, tiles
from llama_wizard.providers.reference.kernels.gpu.step import Shape, Step
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.model.matrix import DTYPES
from llama_wizard.providers.reference.model.weights import Linear, Norm
from llama_wizard.schemes import DEFAULT_INT8, Scheme
from support import gpu as cards
from support.layers import attention_for

gpu, everything = getattr(cards, sys.argv[1]), "--everything" in sys.argv
half = "bf16" if gpu_kernels.has_bf16(gpu) else "fp16"
major, minor = gpu.capability
target = GPUTarget("hip", "gfx942", 64) if gpu.platform == "rocm" else GPUTarget("cuda", 10 * major + minor, 32)
triton.runtime.driver.set_active(
    types.SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
)
run, seen = triton.JITFunction.run, set()


def compile_only(kernel, *arguments, **options):
    compiled = run(kernel, *arguments, **{**options, "warmup": True})
    if compiled.hash not in seen:
        seen.add(compiled.hash)
        code = compiled.asm.get("ptx", "")
        facts = {"shared": compiled.metadata.shared, "fp8_mma": bool(re.search(r"mma\S*\.e4m3", code))}
        print(json.dumps({"kernel": kernel.__name__, "options": options, **facts}, default=str), flush=True)


triton.JITFunction.run = compile_only


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def product(scheme, tokens, tile, rows=4096, columns=4096):
    dtype = torch.uint8 if scheme.is_fp8 else torch.int8 if scheme.is_quantized else DTYPES[scheme.format]
    arrays = {"codes": empty(rows, ceil_div(columns, 2) if scheme.format == "int4" else columns, dtype=dtype)}
    grid = rows, ceil_div(columns, scheme.columns_per_scale(columns))
    if scheme.is_quantized:
        arrays["scales"] = empty(*grid, dtype=torch.float32 if scheme.is_fp8 else torch.float16)
    if scheme.has_zeros:
        arrays["zeros"] = empty(*grid, dtype=torch.int8)
    layer = Linear(scheme, rows, columns, arrays, empty(rows))
    x = inputs.prepare(inputs.Deferred(empty(tokens, columns)), products.input_format(scheme, tile))
    products.multiply(x, layer, tile, empty(tokens, rows))


def attend(head_dim, format, for_prefill, extras):
    spec = AttentionSpec(
        heads=32, kv_heads=8, head_dim=head_dim, rope=Rope(head_dim, 1e4), window=512 if extras else None
    )
    shape = Shape(*[500 if for_prefill else 1] * 3, attention.tile_tokens([spec], gpu, for_prefill), extras)
    vectors = {"query_norm": torch.ones(head_dim), "key_norm": torch.ones(head_dim)} if extras else {}
    if extras and format == "e4m3":
        vectors |= {"key_scales": torch.ones(8), "value_scales": torch.ones(8)}
    settings = attention_for(TorchBackend("meta"), spec, format, vectors)
    step = Step(empty(9999, dtype=torch.int32), shape)
    splits = attention.splits_for(spec, step, processors=132)
    attention.attend(empty(shape.tokens, 48 * head_dim), settings, step, gpu, splits)


others = [Scheme("e4m3", "block"), Scheme("e5m2"), DEFAULT_INT8, Scheme("int4", "group", 32, True), Scheme(half)]
for scheme in [Scheme("e4m3"), *others]:
    every_tile = everything or scheme not in others
    for tokens in tiles.TOKEN_RANGES if every_tile else (1, 5, 257):
        kernels = tiles.candidates(gpu, scheme, tokens)
        for tile in [tile for choices in kernels for tile in choices] if every_tile else kernels[0][:1]:
            product(scheme, tokens, tile)
product(Scheme("e4m3"), 70, tiles.candidates(gpu, Scheme("e4m3"), 70)[0][0], 263, 301)

for operation, format in [
    ("rms", "e4m3"),
    ("layer", "fp32"),
    ("silu", "e4m3"),
    ("gelu", half),
    ("gelu_tanh", "fp16"),
    ("relu", "fp16"),
]:
    norm = {"rms": Norm(empty(4096), None), "layer": Norm(empty(4096), empty(4096))}.get(operation)
    inputs.prepare(inputs.Deferred(empty(2, 28672 if operation == "silu" else 4096), operation, norm, not norm), format)

for for_prefill in (False, True):
    attend(128, half, for_prefill, extras=False)
    attend(80, "e4m3", for_prefill, extras=True)
    attend(256, "fp16", for_prefill, extras=True)
