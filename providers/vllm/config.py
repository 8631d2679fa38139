"""The vllm provider's settings. Whatever `vllm serve` can't express is refused here."""

import os
import re
import shlex
import shutil
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator

from llama_wizard import hub
from llama_wizard.architecture import ModelSpec, read_spec
from llama_wizard.checkpoint import read_config
from llama_wizard.checkpoint.adapter import initialization, read_adapter_config
from llama_wizard.checkpoint.containers import CONFIG_FILE
from llama_wizard.checkpoint.gguf_tensors import is_gguf_view
from llama_wizard.checkpoint.quantization import is_quantized
from llama_wizard.checkpoint.values import Values
from llama_wizard.errors import BadInputError, MachineError
from llama_wizard.providers.built_in import VLLM_VERSION
from llama_wizard.providers.coercion import OPTIONAL, WHOLE, Text
from llama_wizard.providers.local_model import LocalModelConfig
from llama_wizard.providers.quantization import shortest_name

# The flags that we set, and where the user says the same.
OWN_FLAGS = {
    "--model": "model",
    "--served-model-name": "model",
    "--revision": "revision",
    "--quantization": "quantization",
    "--dtype": "quantization",
    "--seed": "torch_seed",
    "--max-model-len": "max_seq_len",
    "--max-num-seqs": "max_batch_size",
    "--device-ids": "device",
    "--kv-cache-dtype": "kv_cache_dtype",
    "--lora-modules": "adapter",
    "--trust-remote-code": "trust_remote_code",
    "--tensor-parallel-size": "tensor_parallel_size",
    "--pipeline-parallel-size": "pipeline_parallel_size",
    "--nnodes": "nnodes",
    "--node-rank": "node_rank",
    "--headless": "node_rank",
    "--master-addr": "master_addr",
    "--master-port": "master_port",
    "--host": "server.host",
    "--uds": "server.host",
    "--port": "server.port",
    "--api-key": "server.api_key",
    "--hf-token": "the variable HF_TOKEN",
}
# With any of these, vLLM would no longer answer our plain HTTP.
PROTOCOL_FLAGS = ("--ssl-keyfile", "--ssl-certfile", "--grpc")
_SHORT_FLAGS = {
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-n": "--nnodes",
    "-r": "--node-rank",
}
_QUANTIZATIONS = ("auto", "fp8", "fp8_tensor", "fp8_block", "none", "bf16", "fp16", "fp32")

Count = Annotated[int, Field(ge=1, le=1024), WHOLE]


def find_program() -> str | None:
    """This Python's own comes first, since nobody activates a distribution's environment."""
    return shutil.which("vllm", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))


def read_lora_config(folder: Path) -> Values:
    """vLLM applies an adapter beside the unchanged weights, so only a plain LoRA gives the right answers there."""
    config = read_adapter_config(folder)
    is_plain = config.text("peft_type", "LORA").upper() == "LORA" and not config.get("trainable_token_indices")
    if not is_plain or initialization(config) in ("pissa", "olora"):
        raise BadInputError(
            f"vLLM serves only plain LoRA adapters, and {folder} changes the model in other ways.",
            "Merge it with `llama quantize MODEL --adapter ADAPTER --output DIR`, and serve that folder.",
        )
    return config


def _refuse_gguf(model: str, folder: Path) -> None:
    if is_gguf_view(folder):
        raise BadInputError(
            f"{model} is in the GGUF format, which the vllm provider does not serve.",
            "Use `--provider reference`, or give the original model.",
        )


def _extra_args(text: str) -> str:
    try:
        words = shlex.split(text)
    except ValueError:
        raise ValueError("A quote is not closed. Write the flags as in a shell.") from None
    if not words or not words[0].startswith("-"):
        raise ValueError("Start with a flag, such as --gpu-memory-utilization 0.8.")
    for word in words:
        written = word.partition("=")[0].replace("_", "-")
        flag = re.sub("^--no-", "--", _SHORT_FLAGS.get(written, written))
        if len(flag) <= 2:
            continue
        # vLLM also takes the start of a flag for the whole.
        if own := next((own for own in OWN_FLAGS if own.startswith(flag)), None):
            raise ValueError(f"{own} is not for extra_args. Use {OWN_FLAGS[own]}.")
        if any(other.startswith(flag) for other in PROTOCOL_FLAGS):
            raise ValueError(
                f"{written} is not for extra_args: only our server reaches vLLM. For TLS, put a proxy in front of ours."
            )
    return text


def _host(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:]*", text):
        raise ValueError(f"{text!r} is not a host. Give a name or an IP address, with the port in master_port.")
    return text


class VllmConfig(LocalModelConfig):
    """The settings of the vllm provider, which starts and supervises `vllm serve`."""

    type: Literal["vllm"] = "vllm"
    tensor_parallel_size: Count = Field(1, description="How many GPUs share each layer.")
    pipeline_parallel_size: Count = Field(
        1, description="How many groups of GPUs the layers are divided among. Usually one for each machine."
    )
    nnodes: Count = Field(1, description="How many machines share the model. Each runs this distribution.")
    node_rank: Annotated[int, Field(ge=0), WHOLE] = Field(0, description="This machine's number. Node 0 answers.")
    master_addr: Annotated[Annotated[Text, AfterValidator(_host)] | None, OPTIONAL] = Field(
        None, description="Node 0's address, as the other machines reach it."
    )
    master_port: Annotated[int, Field(ge=1, le=65535), WHOLE] = Field(
        29501, description="The port on which the machines meet."
    )
    extra_args: Annotated[Annotated[Text, AfterValidator(_extra_args)] | None, OPTIONAL] = Field(
        None, description="Other flags for `vllm serve`, written as in a shell."
    )

    @field_validator("quantization")
    @classmethod
    def _known_quantization(cls, value: Any) -> Any:
        if (name := shortest_name(value)) not in _QUANTIZATIONS:
            raise ValueError(
                f"vLLM can't make {name} weights while it loads. Use a checkpoint that is stored so, with auto, "
                f"or choose from: {', '.join(_QUANTIZATIONS)}."
            )
        return value

    @field_validator("device")
    @classmethod
    def _gpu_device(cls, device: str) -> str:
        if device in ("cpu", "mps"):
            raise ValueError(f"vLLM has no flag for {device}: its build decides. Use auto, or the reference provider.")
        return device

    @field_validator("threads")
    @classmethod
    def _no_threads(cls, threads: int | None) -> None:
        if threads is not None:
            raise ValueError("vLLM has no such setting. Remove it, or use the reference provider.")

    @field_validator("torch_seed")
    @classmethod
    def _short_seed(cls, seed: int | None) -> int | None:
        if seed is not None and seed >= 2**32:
            raise ValueError(f"{seed} is too large for vLLM. Give at most {2**32 - 1}.")
        return seed

    def _check_parallel_settings(self) -> None:
        if self.ranks % self.nnodes:
            raise ValueError(
                f"nnodes is {self.nnodes}, which does not divide tensor_parallel_size times pipeline_parallel_size "
                f"({self.ranks}). Set pipeline_parallel_size to {self.nnodes}."
            )
        if self.node_rank >= self.nnodes:
            raise ValueError(f"node_rank is {self.node_rank}, but nnodes is {self.nnodes}. Nodes count from 0.")
        if self.nnodes > 1 and not self.master_addr:
            raise ValueError(f"nnodes is {self.nnodes}, so master_addr must give the address of node 0.")

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def starts_alone(self) -> bool:
        return self.nnodes == 1

    def check_installed(self) -> None:
        if not find_program():
            fix = f"Use `--environment venv`, which installs vLLM {VLLM_VERSION}, or `--provider reference`."
            raise MachineError("The vllm provider needs the `vllm` program, which is not installed here.", fix)

    def loads_as_stored(self, folder: Path) -> bool:
        as_stored = is_quantized(read_config(folder, self.model), folder, self.model)
        if as_stored and self.quantization.type not in ("auto", "none"):
            problem = f"{self.model} is quantized already, and vLLM can't convert it to {self.quantization.type}."
            raise BadInputError(problem, "Set quantization to auto, which loads it as it is stored.")
        return as_stored

    def check(self) -> None:
        """vLLM reads more architectures and quantizations than our engine, so those are left for it to check."""
        folder = hub.fetch_config(self.model, self.revision)
        _refuse_gguf(self.model, folder)
        if self.draft_model:
            with suppress(hub.ModelUnreachableError):
                _refuse_gguf(self.draft_model, hub.fetch_config(self.draft_model))
        if not (folder / CONFIG_FILE).exists():
            fix = "Use the model's Hugging Face form, or the reference provider."
            raise BadInputError(f"vLLM needs a {CONFIG_FILE}, and {self.model} is in Meta's layout.", fix)
        self.context_length(folder)
        self.loads_as_stored(folder)
        if self.adapter and (adapter := hub.find_adapter(self.adapter)):
            read_lora_config(adapter)
        self.check_split(read_spec(folder, self.model))

    def check_split(self, spec: ModelSpec) -> None:
        if spec.fallback:  # its sizes are guesses
            return
        counts = [(attention.heads, attention.kv_heads) for attention in spec.attentions]
        sizes = [
            size
            for size in range(1, min(counts, default=(1, 1))[0] + 1)
            if all(heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0) for heads, kv_heads in counts)
        ]
        if self.tensor_parallel_size not in sizes:
            raise BadInputError(
                f"tensor_parallel_size is {self.tensor_parallel_size}, which can't divide the heads of {self.model}.",
                f"Choose from: {', '.join(map(str, sizes))}. pipeline_parallel_size can use the other GPUs.",
            )
        if self.pipeline_parallel_size > len(spec.layers):
            problem = f"pipeline_parallel_size is {self.pipeline_parallel_size}, more than the model's layers."
            raise BadInputError(problem, f"Give at most {len(spec.layers)}.")
