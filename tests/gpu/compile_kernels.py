"""Compiles the kernels for a card that is not here, through our own launchers, and prints what each needs.

A program of its own, since Triton can't compile in a process that has its interpreter on.
Arguments: a card of support/gpu.py, then any of the names in GROUPS, and `--everything` for every tile of every scheme.
`busiest` is a group that runs only when named. `--machine-code` adds facts from the assembler's output.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from llama_wizard import gpu_kernels
from llama_wizard.architecture.feed_forward import ExpertsSpec
from llama_wizard.architecture.mixers import AttentionSpec, DeltaNetSpec
from llama_wizard.architecture.rope import Rope
from llama_wizard.ggml_types import BY_NAME
from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.kernels import torch_linear
from llama_wizard.providers.reference.kernels.gpu import (
    attention,
    experts,
    inputs,
    products,
    recurrent,
    sampling,
    tiles,
)
from llama_wizard.providers.reference.kernels.gpu.step import Shape, Step
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.model.batch import Draw
from llama_wizard.providers.reference.model.matrix import DTYPES
from llama_wizard.providers.reference.model.operations import Convolution, DeltaRule, Experts
from llama_wizard.providers.reference.model.weights import Linear, Norm
from llama_wizard.schemes import BITS, DEFAULT_INT4, DEFAULT_INT8, Scheme
from support import gpu as cards
from support.ggml import OWN_KERNEL_TYPES
from support.layers import attention_for, state_for

gpu, everything = getattr(cards, sys.argv[1]), "--everything" in sys.argv
half = "bf16" if gpu_kernels.has_bf16(gpu) else "fp16"
major, minor = gpu.capability
target = GPUTarget("hip", "gfx942", 64) if gpu.platform == "rocm" else GPUTarget("cuda", 10 * major + minor, 32)
triton.runtime.driver.set_active(
    types.SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
)
NVIDIA_TOOLS = str(Path(triton.knobs.nvidia.cuobjdump.path).parent)
run, seen = triton.JITFunction.run, set()


def machine_code_facts(compiled):
    """The bytes that a thread spills, and the instructions and barriers in the longest loop."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.check_output(command, env={"NVDISASM_PATH": NVIDIA_TOOLS, "PATH": NVIDIA_TOOLS}, text=True)
    code = {int(address, 16): line for address, line in re.findall(r"/\*([\da-f]{4,})\*/ +(.*?);", text)}
    jumps = [(int(to[1], 16), at) for at, line in code.items() if (to := re.search(r"BRA.* 0x([\da-f]+)", line))]
    first, last = max(jumps, key=lambda jump: jump[1] - jump[0])
    loop = [line for at, line in code.items() if first <= at <= last]
    return {
        "spilled": int(re.search(r"STACK:(\d+)", text)[1]),
        "loop_instructions": len(loop),
        "loop_barriers": sum("BAR." in line for line in loop),
    }


def compile_only(kernel, *arguments, **options):
    compiled = run(kernel, *arguments, **{**options, "warmup": True})
    if compiled.hash not in seen:
        seen.add(compiled.hash)
        constants = {name: value for name, value in options.items() if not torch.is_tensor(value)}
        code = compiled.asm.get("ptx", "")
        facts = {"shared": compiled.metadata.shared, "fp8_mma": bool(re.search(r"mma\S*\.e4m3", code))}
        facts["buffers"] = max(
            map(int, re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d)x", compiled.asm["ttgir"])), default=0
        )
        if "--machine-code" in sys.argv:
            facts |= machine_code_facts(compiled)
        print(json.dumps({"kernel": kernel.__name__, "options": constants, **facts}, default=str), flush=True)


triton.JITFunction.run = compile_only


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def linear(scheme, rows, columns):
    if scheme.superblock or scheme.has_offsets:
        one_row = torch_linear.pack(cards.random_matrix(torch.empty(1, columns), scheme), False)
        arrays = {name: empty(rows, array.shape[1], dtype=array.dtype) for name, array in one_row.items()}
        return Linear(scheme, rows, columns, arrays, empty(rows))
    dtype = torch.uint8 if scheme.is_fp8 else torch.int8 if scheme.is_quantized else DTYPES[scheme.format]
    arrays = {"codes": empty(rows, ceil_div(columns, 2) if BITS[scheme.format] == 4 else columns, dtype=dtype)}
    grid = rows, ceil_div(columns, scheme.columns_per_scale(columns))
    if scheme.is_quantized:
        half_type = torch.bfloat16 if scheme.format == "e2m1" else torch.float16
        arrays["scales"] = empty(*grid, dtype=torch.float32 if scheme.is_fp8 else half_type)
    if scheme.has_zeros:
        arrays["zeros"] = empty(*grid, dtype=torch.int8)
    return Linear(scheme, rows, columns, arrays, empty(rows))


def product(scheme, tokens, tile, rows=4096, columns=4096):
    layer = linear(scheme, rows, columns)
    x = inputs.prepare(inputs.Deferred(empty(tokens, columns)), products.input_format(scheme, tile))
    products.multiply(x, layer, tile, empty(tokens, rows))


def attend(head_dim, format, for_prefill, extras):
    spec = AttentionSpec(
        heads=32, kv_heads=8, head_dim=head_dim, rope=Rope(head_dim, 1e4), window=512 if extras else None
    )
    shape = Shape(
        *[500 if for_prefill else 1] * 3, attention.tile_tokens([spec], gpu, for_prefill), spec.window or 0, spare=66
    )
    vectors = {"query_norm": torch.ones(head_dim), "key_norm": torch.ones(head_dim)} if extras else {}
    if head_dim == 512:
        vectors |= {"value_norm": torch.ones(head_dim), "query_scales": torch.ones(128), "sinks": torch.ones(32)}
    if extras and format == "e4m3":
        vectors |= {"key_scales": torch.ones(8), "value_scales": torch.ones(8)}
    settings = attention_for(TorchBackend("meta"), spec, format, vectors)
    step = Step(empty(shape.tables_start + 999, dtype=torch.int32), shape)
    attention.attend(empty(shape.tokens, (40 if head_dim == 512 else 48) * head_dim), settings, step, gpu)


def compile_products():
    others = [Scheme("e4m3", "block"), Scheme("e5m2"), DEFAULT_INT8, Scheme("int4", "group", 32, True), Scheme(half)]
    for scheme in [Scheme("e4m3"), *others]:
        every_tile = everything or scheme not in others
        for tokens in tiles.TOKEN_RANGES if every_tile else (1, 5, 257):
            kernels = tiles.candidates(gpu, scheme, tokens)
            for tile in [tile for choices in kernels for tile in choices] if every_tile else kernels[0][:1]:
                product(scheme, tokens, tile)
    product(Scheme("e4m3"), 70, tiles.candidates(gpu, Scheme("e4m3"), 70)[0][0], 263, 301)
    product(DEFAULT_INT4, 5, tiles.candidates(gpu, DEFAULT_INT4, 5)[0][0]._replace(splits=4))
    product(DEFAULT_INT4, 70, tiles.Tile(0, 0, 0, 0, 0, library=True))


def compile_gguf():
    """Between them, these few take every branch of the decoding."""
    few = [("Q4_K", 1), ("Q6_K", 5), ("IQ4_XS", 1), ("Q4_1", 1)]
    for name, tokens in itertools.product(OWN_KERNEL_TYPES, tiles.TOKEN_RANGES) if everything else few:
        scheme = BY_NAME[name].scheme
        for tile in tiles.candidates(gpu, scheme, tokens)[0][: None if everything else 1]:
            product(scheme, tokens, tile)


def compile_rowwise():
    formats = {"rms": "e4m3", "layer": "fp32", "silu": "e4m3", "gelu": half, "gelu_tanh": "fp16", "relu": "fp16"}
    for operation, format in formats.items():
        norm = {"rms": Norm(empty(4096), None), "layer": Norm(empty(4096), empty(4096))}.get(operation)
        rows = inputs.Deferred(empty(2, 28672 if operation == "silu" else 4096), operation, norm, not norm)
        inputs.prepare(rows, format)


def compile_attention():
    for for_prefill in (False, True):
        attend(128, half, for_prefill, extras=False)
        attend(80, "e4m3", for_prefill, extras=True)
        attend(256, "fp16", for_prefill, extras=True)
    attend(512, half, for_prefill=False, extras=True)


def compile_experts():
    """In gpt-oss's shape and format. Their product shares the dense one's code for every other."""
    spec = ExpertsSpec(count=32, active=4, width=2880, activation="clamped_swiglu", limit=7.0)
    scheme = Scheme("e2m1", "group", 32)
    up, down = linear(scheme, 32 * 2 * 2880, 2880), linear(scheme, 32 * 2880, 2880)
    layer = Experts(spec=spec, up=up, down=down, choice_bias=empty(32), scales=empty(32))
    for tokens in (1, 8, 160, 600, 2400) if everything else (1, 8, 160):
        choices, x = experts.candidates(gpu, layer, tokens), empty(tokens, 2880)
        for tile in choices if everything else choices[:1]:
            experts.mix(inputs.Deferred(x), empty(tokens, 32), layer, empty(tokens, dtype=torch.int32), tile, x)


def compile_recurrent():
    spec = DeltaNetSpec(key_heads=16, value_heads=32, key_dim=128, value_dim=128, taps=4)
    state, x = state_for(TorchBackend("meta"), spec), empty(2, spec.channels)
    step = Step(empty(9999, dtype=torch.int32), Shape(2, 2, 2, 1, spans=2))
    taps, bias = empty(4, spec.channels), empty(spec.channels)
    recurrent.convolve(x, Convolution(taps=taps, bias=bias, activation="silu", history=state["history"]), step)
    rule = DeltaRule(spec=spec, decay_log=empty(32), decay_bias=empty(32), matrices=state["matrices"])
    recurrent.delta_rule(x, empty(2, 64), rule, step)


def compile_sampling():
    sampling.sample(empty(1, 128256), [Draw(1, 0, 1, 0, 0)], lambda settings: settings.to("meta"))


def compile_busiest():
    """The kernels that take most of a Llama's time."""
    for scheme, tokens in ((Scheme("e4m3"), 257), (Scheme("e4m3"), 1), (DEFAULT_INT4, 1)):
        for tile in tiles.candidates(gpu, scheme, tokens)[0][: 2 if tokens > 1 else 1]:
            product(scheme, tokens, tile)
    attend(128, half, for_prefill=False, extras=False)
    compile_sampling()


GROUPS = {
    "products": compile_products,
    "gguf": compile_gguf,
    "rowwise": compile_rowwise,
    "attention": compile_attention,
    "experts": compile_experts,
    "recurrent": compile_recurrent,
    "sampling": compile_sampling,
}
for name in [argument for argument in sys.argv[2:] if not argument.startswith("--")] or GROUPS:
    {**GROUPS, "busiest": compile_busiest}[name]()
