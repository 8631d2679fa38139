"""A model as Ollama's tags, ps and show describe it."""

import hashlib
from datetime import datetime

from llama_wizard.generation import Json
from llama_wizard.providers.protocol import UNKNOWN_LENGTH, ProviderInfo

# The release of Ollama whose API we follow. Clients compare it with the first that had a feature they need.
API_VERSION = "0.32.0"
NEVER = datetime.fromisoformat("2999-01-01T00:00:00+00:00")
_ARCHITECTURE = "llama-wizard"  # clients use it only to find the context's length in model_info
# Continue fills in the middle only if the template mentions `.Suffix`.
_INFILL_TEMPLATE = "{{ .Prompt }}{{ .Suffix }}"


def _details() -> Json:
    unknown = dict.fromkeys(("parent_model", "format", "parameter_size", "quantization_level"), "")
    return {**unknown, "family": _ARCHITECTURE, "families": [_ARCHITECTURE]}


def _capabilities(info: ProviderInfo) -> list[str]:
    if info.task:
        return ["embedding" if info.task == "embed" else info.task]
    has = {"completion": True, "tools": info.has_chat_template, "thinking": info.thinks, "insert": info.fills_middle}
    return [name for name, is_there in has.items() if is_there]


def _context_length(info: ProviderInfo) -> Json:
    return {} if info.max_seq_len == UNKNOWN_LENGTH else {"context_length": info.max_seq_len}


def _entry(info: ProviderInfo, name: str) -> Json:
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()
    return {"name": name, "model": name, "size": info.memory_bytes or 0, "digest": digest, "details": _details()}


def tag(info: ProviderInfo, name: str, modified: datetime) -> Json:
    """An entry of /api/tags."""
    return _entry(info, name) | {"modified_at": modified.isoformat(), "capabilities": _capabilities(info)}


def process(info: ProviderInfo, name: str, expires: datetime = NEVER) -> Json:
    """An entry of /api/ps."""
    on_gpu = 0 if info.device in (None, "cpu") or not info.memory_bytes else info.memory_bytes - info.offloaded_bytes
    return _entry(info, name) | {"expires_at": expires.isoformat(), "size_vram": on_gpu, **_context_length(info)}


def description(info: ProviderInfo, modified: datetime) -> Json:
    """The reply of /api/show."""
    facts: Json = {"general.architecture": _ARCHITECTURE, "general.basename": info.model}
    parameters = ""
    if _context_length(info):
        facts[f"{_ARCHITECTURE}.context_length"] = info.max_seq_len
        parameters = f"num_ctx {info.max_seq_len}"
    return {
        "modified_at": modified.isoformat(),
        "template": _INFILL_TEMPLATE if info.fills_middle else "{{ .Prompt }}",
        "parameters": parameters,
        "details": _details(),
        "model_info": facts,
        "capabilities": _capabilities(info),
    }
