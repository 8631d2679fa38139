"""The typed fields as the arguments of `vllm serve`."""

import json
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from llama_wizard import hub
from llama_wizard.hardware import Gpu
from llama_wizard.providers.quantization import Fp8Quantization
from llama_wizard.providers.vllm.config import VllmConfig, read_lora_config
from llama_wizard.text_files import DEFAULT_TEMPLATE, TextFiles

LOOPBACK = "127.0.0.1"

_FLOATS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_FP8 = {"row": "fp8_per_channel", "tensor": "fp8_per_tensor", "block": "fp8_per_block"}
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_DRAFT_TOKENS = 4

Flags = dict[str, object]  # True for a switch, and None to leave one out
Warn = Callable[[str], None]


def _weights(config: VllmConfig, folder: Path, gpus: Sequence[Gpu], warn: Warn) -> Flags:
    wanted = config.quantization
    if config.loads_as_stored(folder):
        return {}
    if wanted.type not in ("auto", "fp8"):
        return {"--dtype": _FLOATS.get(wanted.type)}
    granularity = wanted.granularity if isinstance(wanted, Fp8Quantization) else "row"
    if granularity == "row" and (old := [gpu for gpu in gpus if gpu.platform == "cuda" and not gpu.has_fp8_cores]):
        granularity = "tensor"
        warn(f"vLLM has no FP8 with a scale for each row on {old[0].name}, so this runs as fp8_tensor.")
    return {"--quantization": _FP8[granularity]}


def _adapter_text(folder: Path, adapter: Path) -> Flags:
    """vLLM would use the base model's tokenizer and chat template, even if the adapter brings its own."""
    files = TextFiles(folder, adapter)
    has_tokenizer = files.vocabulary_folder == adapter
    template = files.templates().get(DEFAULT_TEMPLATE)
    found_by_vllm = TextFiles(files.vocabulary_folder).templates().get(DEFAULT_TEMPLATE)
    return {
        "--tokenizer": adapter if has_tokenizer else None,
        "--chat-template": template if template != found_by_vllm else None,  # the flag takes a path or the text
    }


def _names(config: VllmConfig, model_folder: Path) -> Flags:
    """An adapter is served under the model's name, so that every request goes through it."""
    if not config.adapter:
        return {"--served-model-name": config.model}
    folder = hub.fetch_adapter(config.adapter)
    rank = read_lora_config(folder).get("r", 8)
    return {
        "--served-model-name": "without-adapter",
        "--enable-lora": True,
        "--lora-modules": json.dumps({"name": config.model, "path": str(folder)}),
        "--max-lora-rank": next((most for most in LORA_RANKS if isinstance(rank, int) and rank <= most), rank),
        **_adapter_text(model_folder, folder),
    }


def _draft(config: VllmConfig) -> str | None:
    if not config.draft_model:
        return None
    folder = hub.fetch(config.draft_model)
    return json.dumps({"method": "draft_model", "model": str(folder), "num_speculative_tokens": _DRAFT_TOKENS})


def _placement(config: VllmConfig) -> Flags:
    flags: Flags = {
        "--tensor-parallel-size": config.tensor_parallel_size,
        "--pipeline-parallel-size": config.pipeline_parallel_size,
    }
    if first := config.device.partition(":")[2]:
        flags["--device-ids"] = ",".join(str(int(first) + step) for step in range(config.ranks // config.nnodes))
    if config.nnodes > 1:
        flags |= {
            "--distributed-executor-backend": "mp",
            "--nnodes": config.nnodes,
            "--node-rank": config.node_rank,
            "--master-addr": config.master_addr,
            "--master-port": config.master_port,
            "--headless": config.node_rank > 0 or None,
        }
    return flags


def serve_arguments(config: VllmConfig, folder: Path, port: int, gpus: Sequence[Gpu], warn: Warn) -> list[str]:
    """vLLM gets the folder that we downloaded, so it needs no network."""
    flags: Flags = {
        "--host": LOOPBACK,
        "--port": port,
        **_names(config, folder),
        **_weights(config, folder, gpus, warn),
        "--seed": config.torch_seed,
        "--max-model-len": config.context_length(folder),
        "--max-num-seqs": config.max_batch_size,
        "--kv-cache-dtype": _FLOATS.get(config.kv_cache_dtype, config.kv_cache_dtype),
        "--trust-remote-code": config.trust_remote_code or None,
        "--speculative-config": _draft(config),
        **_placement(config),
        "--language-model-only": True,
        "--enable-prompt-tokens-details": True,
        "--disable-uvicorn-access-log": True,
    }
    words = [flag if value is True else f"{flag}={value}" for flag, value in flags.items() if value is not None]
    return ["serve", str(folder), *words, *shlex.split(config.extra_args or "")]
