"""The listing of models at /v1/models, which OpenAI's, Anthropic's and Llama Stack's clients all read."""

from dataclasses import asdict
from datetime import UTC, datetime

from llama_wizard import __version__
from llama_wizard.generation import Json
from llama_wizard.providers.protocol import UNKNOWN_LENGTH, ProviderInfo


def model_card(info: ProviderInfo, name: str) -> Json:
    """`name` is the distribution's."""
    now = datetime.now(UTC).replace(microsecond=0)
    length = None if info.max_seq_len == UNKNOWN_LENGTH else info.max_seq_len
    kind = "embedding" if info.task == "embed" else "llm"
    return {
        "id": info.model,
        "object": "model",
        "created": int(now.timestamp()),
        "owned_by": "llama-wizard",
        "max_model_len": length,
        "llama_wizard": {**asdict(info), "name": name, "version": __version__},
        # Anthropic's clients read these.
        "display_name": info.model,
        "created_at": now.isoformat(),
        "lifecycle": "active",
        "max_input_tokens": length,
        # Llama Stack's clients read these.
        "identifier": info.model,
        "type": "model",
        "model_type": kind,
        "provider_id": "llama-wizard",
        "metadata": {},
        "custom_metadata": {"model_type": kind},
    }


def model_list(cards: list[Json]) -> Json:
    return {"object": "list", "data": cards, "has_more": False}
