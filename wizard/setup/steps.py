"""The order of a person's steps, and their plain names."""

from collections.abc import Sequence

from llama_wizard.wizard.setup.purposes import Purpose

PURPOSE, EMBEDDINGS = "purpose", "embeddings"  # the steps that are no setting of the distribution
USUAL_QUESTIONS = ("model", "quantization", "max_seq_len", "max_batch_size")

_LABELS = {
    "max_seq_len": "Context",
    "max_batch_size": "Batch size",
    "environment": "Where to run",
    "torch_seed": "Seed",
    "host": "Open to",
    "base_url": "Address",
    "address": "Cluster",
    "api_key": "Clients' key",
    "provider_api_key": "Its key",
    "tensor_parallel_size": "GPUs a copy",
    "pipeline_parallel_size": "Stages",
    "kv_cache_dtype": "Cache type",
    "kv_cache_tokens": "Shared cache",
    "trust_remote_code": "Run its code",
    "allowed_hosts": "Host names",
    "allowed_origins": "Web pages",
    "max_queue": "Queue",
}


def label_of(key: str) -> str:
    return _LABELS.get(key) or key.replace("_", " ").capitalize()


def setting_of(key: str) -> str:
    """Its key in the distribution's file, if it has one."""
    return "" if key in (PURPOSE, EMBEDDINGS) else key


def steps_for(purpose: Purpose | None, questions: Sequence[str] = USUAL_QUESTIONS) -> list[str]:
    """For a model that runs on this machine."""
    if purpose is None:
        return [*questions, "environment"]
    return [PURPOSE, *questions, *purpose.extra_steps, "environment"]
