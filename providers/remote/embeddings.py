"""Embeddings in OpenAI's format, and rerank in the one that vLLM and llama.cpp share."""

from array import array
from base64 import b64decode
from typing import Any

from llama_wizard.generation import Json
from llama_wizard.providers.embeddings import Embeddings, EmbedRequest, Relevance, RerankRequest


def _given(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def embed_body(request: EmbedRequest, model: str, takes_base64: bool) -> Json:
    return _given(
        model=model,
        input=request.inputs,
        encoding_format="base64" if takes_base64 else "float",
        dimensions=request.dimensions,
        prompt_name=request.prompt_name,
        truncate_prompt_tokens=request.cut_at,
    )


def rerank_body(request: RerankRequest, model: str) -> Json:
    return _given(model=model, query=request.query, documents=request.documents, truncate_prompt_tokens=request.cut_at)


def _in_order(items: list[Json], count: int) -> list[Json]:
    by_index = {item.get("index", place): item for place, item in enumerate(items)}
    return [by_index[index] for index in range(count)]


def _tokens(reply: Json) -> int:
    usage = reply.get("usage") or {}
    return int(usage.get("prompt_tokens") or usage.get("total_tokens") or 0)


def read_embeddings(reply: Any, count: int) -> Embeddings:
    written = (item["embedding"] for item in _in_order(reply["data"], count))
    vectors = [array("f", b64decode(each) if isinstance(each, str) else each) for each in written]
    return Embeddings(vectors, _tokens(reply))


def read_relevance(reply: Any, count: int) -> Relevance:
    return Relevance([float(item["relevance_score"]) for item in _in_order(reply["results"], count)], _tokens(reply))
