"""How the engine will hold a model on a device. kernels/choose.py decides the same with torch at hand."""

from dataclasses import dataclass

from llama_wizard import gpu_kernels, memory
from llama_wizard.errors import MachineError
from llama_wizard.hardware import Gpu
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.planner.facts import Facts
from llama_wizard.schemes import QUANTIZED_HEAD, CacheFormat, FloatFormat, Scheme


@dataclass(frozen=True)
class Storage:
    scheme: Scheme
    head: Scheme
    cache: CacheFormat
    decode_kernel: str
    prefill_kernel: str


def choose_storage(config: ReferenceConfig, facts: Facts, gpu: Gpu | None, cpu_kernel: str | None) -> Storage:
    inventory = facts.inventory
    scheme = inventory.main_scheme(config.quantization.scheme(), auto=config.quantization.type == "auto")
    half: FloatFormat = "fp16"
    if gpu:
        scheme, head, half = gpu_kernels.precisions(gpu, scheme, inventory.stored)
        kernels = gpu_kernels.kernel_names(gpu, scheme)
    elif cpu_kernel and scheme.format != "fp32":
        name = "avx512" if (scheme.format, cpu_kernel) == ("fp16", "avx512-bf16") else cpu_kernel
        head, kernels = QUANTIZED_HEAD if scheme.is_quantized else scheme, (name, name)
    else:
        head = scheme = Scheme("fp16" if inventory.stored == "fp16" else "bf16") if scheme.is_quantized else scheme
        kernels = ("torch", "torch")
    default = memory.default_cache_format(facts.spec, scheme, half, inventory.quantization.fp8_cache)
    cache = config.kv_cache_format() or default
    if cache == "e4m3" and gpu and gpu.platform == "mps":
        raise MachineError("torch can't round to FP8 on an Apple GPU.", "Set kv_cache_dtype to fp16.")
    return Storage(scheme, head, cache, *kernels)
