"""The listing of models at /v1/models."""

import time
from dataclasses import asdict

from llama_wizard import __version__
from llama_wizard.generation import Json
from llama_wizard.providers.protocol import UNKNOWN_LENGTH, ProviderInfo


def model_card(info: ProviderInfo, name: str) -> Json:
    """`name` is the distribution's."""
    return {
        "id": info.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "llama-wizard",
        "max_model_len": None if info.max_seq_len == UNKNOWN_LENGTH else info.max_seq_len,
        "llama_wizard": {**asdict(info), "name": name, "version": __version__},
        # Llama Stack's clients read these.
        "identifier": info.model,
        "type": "model",
        "model_type": "llm",
        "provider_id": "llama-wizard",
        "metadata": {},
        "custom_metadata": {"model_type": "llm"},
    }


def model_list(cards: list[Json]) -> Json:
    return {"object": "list", "data": cards}
