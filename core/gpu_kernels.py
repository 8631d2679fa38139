"""Which kernels a card gets and what they need, known without torch. The planner and the engine both ask here."""

from llama_wizard.architecture import ModelSpec
from llama_wizard.footprint import token_widths
from llama_wizard.hardware import Gpu
from llama_wizard.schemes import FloatFormat, Scheme

KERNEL_VARIABLE = "LLAMA_WIZARD_GPU_KERNEL"

WEIGHT_ONLY = "triton-weight-only"
FP8_CORES = "triton-fp8-cores"
SIXTEEN_BIT = "triton-16-bit"
TORCH_FP8_CORES = "torch-scaled-mm"
TORCH_SIXTEEN_BIT = "torch-16-bit"
TORCH_WEIGHT_ONLY = "torch-weight-only"
TORCH_WIDENED = "torch-widened"

# Fewer tokens are bound by reading the weights, so rounding activations would lose accuracy for nothing.
FP8_CORES_FROM_TOKENS = 64
PREFILL_TOKENS = 2048
PREFILL_TOKENS_BESIDE_DECODING = 512
MOST_WIDENED_WEIGHTS = 2**27  # of a matrix that is decoded to fp16 for cuBLAS: Llama 3.1 8B's largest has 7/8 of this

_GRAPH_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_SCORED_ROWS = 256  # the most prompt tokens that get logits in one step, and about as many as the self-check tries
_SELF_CHECK_BYTES = 3 * 2**27  # plain torch widens a slice of a matrix to float32, in three steps
CONTEXT_BYTES = 2**29  # the driver's, and the compiled kernels


def has_bf16(gpu: Gpu) -> bool:
    return gpu.platform == "rocm" or gpu.capability >= (8, 0)


def precisions(gpu: Gpu, scheme: Scheme, stored: FloatFormat) -> tuple[Scheme, Scheme, FloatFormat]:
    """How the layers and the head are held, and the 16-bit format for everything else."""
    if scheme.format == "bf16" and not has_bf16(gpu):
        scheme = Scheme("fp16")
    # A model trained in fp16 can depend on its extra precision.
    is_fp16 = scheme.format == "fp16" or (stored == "fp16" and scheme.format != "bf16")
    half: FloatFormat = "bf16" if has_bf16(gpu) and not is_fp16 else "fp16"
    return scheme, Scheme(half) if scheme.is_quantized else scheme, half


def suits_triton(gpu: Gpu, scheme: Scheme) -> bool:
    return gpu.platform != "mps" and gpu.capability >= (7, 5) and scheme.format != "fp32"


def suits_torch_fp8(scheme: Scheme) -> bool:
    """torch's own FP8 product takes no finer scales."""
    return scheme.is_fp8 and scheme.granularity in ("row", "tensor")


def kernel_names(gpu: Gpu, scheme: Scheme, has_triton: bool = True) -> tuple[str, str]:
    """For small batches, and for prefill and large ones."""
    if has_triton and suits_triton(gpu, scheme):
        small = WEIGHT_ONLY if scheme.is_quantized else SIXTEEN_BIT
        return small, FP8_CORES if scheme.is_fp8 and gpu.has_fp8_cores else small
    if gpu.has_fp8_cores and suits_torch_fp8(scheme):
        return TORCH_FP8_CORES, TORCH_FP8_CORES
    name = TORCH_WEIGHT_ONLY if scheme.is_quantized else "torch"
    return name, name


def decoding_bucket(max_batch_size: int) -> int:
    """The largest graph in which every token may want logits: a full batch, with room for some draft tokens."""
    wanted = max(2 * max_batch_size, 16)
    return next((bucket for bucket in _GRAPH_BUCKETS if bucket >= wanted), _GRAPH_BUCKETS[-1])


def graph_buckets(max_batch_size: int) -> list[int]:
    """The token counts that get a CUDA graph. Those for prompts are fewer, since a prompt is read only once."""
    largest = decoding_bucket(max_batch_size)
    return [bucket for bucket in _GRAPH_BUCKETS if bucket <= largest or bucket not in (48, 96)]


def workspace_bytes(spec: ModelSpec, max_batch_size: int) -> int:
    """An estimate of what a card holds besides weights and the KV cache."""
    bucket = decoding_bucket(max_batch_size)
    activations = (PREFILL_TOKENS + 2 * bucket) * 8 * sum(written for written, _ in token_widths(spec))
    # The graphs' own rows, and then a step's: a prompt's log-probabilities, beside the copies that sampling makes.
    scored_rows = _SCORED_ROWS * (2 if spec.logit_cap or spec.logit_scale != 1 else 1)
    logits = (2 * bucket + scored_rows + 8 * max_batch_size) * 4 * spec.vocab_size
    return CONTEXT_BYTES + max(activations + logits, _SELF_CHECK_BYTES + _SCORED_ROWS * 4 * spec.vocab_size)
