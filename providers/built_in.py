"""Our own providers. pyproject.toml registers them through the same entry point as any plug-in."""

from dataclasses import replace

from llama_wizard.providers.plugins import ProviderEntry

RAY_REQUIREMENT = "ray[serve]~=2.61.0"  # we use a few of its internals
VLLM_VERSION = "0.35.0"

REFERENCE = ProviderEntry(
    config="llama_wizard.providers.reference.config:ReferenceConfig",
    factory="llama_wizard.providers.reference.provider:start_reference",
    summary="the bundled engine, on this machine",
    questions=("model", "quantization", "torch_seed", "max_seq_len", "max_batch_size"),
    requirements=("torch", "transformers", "tokenizers", "numpy", "llguidance", "gguf"),
    model_fields=("model", "draft_model", "adapter"),
)
REMOTE = ProviderEntry(
    config="llama_wizard.providers.remote.config:RemoteConfig",
    factory="llama_wizard.providers.remote.provider:RemoteProvider",
    summary="another server with OpenAI's API",
    questions=("base_url", "model", "api_key"),
)
RAY = replace(
    REFERENCE,
    config="llama_wizard.providers.ray.config:RayConfig",
    factory="llama_wizard.providers.ray.provider:RayProvider",
    summary="copies of the bundled engine, for more traffic",
    questions=(*REFERENCE.questions, "replicas", "address"),
    requirements=(*REFERENCE.requirements, RAY_REQUIREMENT),
)
VLLM = replace(
    REFERENCE,
    config="llama_wizard.providers.vllm.config:VllmConfig",
    factory="llama_wizard.providers.vllm.provider:VllmProvider",
    summary="vLLM, also for a model that spans machines",
    questions=(*REFERENCE.questions, "tensor_parallel_size", "pipeline_parallel_size"),
    requirements=(f"vllm=={VLLM_VERSION}",),
    brings_cuda=True,
)
