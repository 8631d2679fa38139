"""The bodies of requests to embed and to rerank."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PlainValidator, StrictInt

from llama_wizard.generation import Json
from llama_wizard.providers.embeddings import MODEL_LIMIT, EmbedRequest, RerankRequest
from llama_wizard.server.bodies import Body, one_or_many
from llama_wizard.server.failures import ApiError

MOST_INPUTS = 2048  # as OpenAI allows

_Count = Annotated[StrictInt, Field(ge=1)]


def _is_one_input(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and bool(value) and isinstance(value[0], int))


def _text_or_ids(value: Any) -> Any:
    if isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value)):
        return value
    raise ValueError("Each input should be a string or a list of token ids")


def _document_text(value: Any) -> Any:
    return value.get("text") if isinstance(value, dict) else value


_Input = Annotated[str | list[int], PlainValidator(_text_or_ids)]
_Document = Annotated[str, BeforeValidator(_document_text)]


class _EncoderBody(Body):
    """Input that is too long is cut only on request: by Ollama's `truncate`, or by vLLM's count of tokens."""

    lacking: ClassVar = {"truncation_side": ["right"], "add_special_tokens": [True], "instruction": [""]}
    model: str | None = None
    truncate: bool = False
    truncate_prompt_tokens: Annotated[StrictInt, Field(ge=MODEL_LIMIT)] | None = None

    @property
    def cut_at(self) -> int | None:
        return self.truncate_prompt_tokens or (MODEL_LIMIT if self.truncate else None)


class EmbedBody(_EncoderBody):
    """OpenAI's /v1/embeddings and Ollama's /api/embed. With no input, Ollama's only loads the model."""

    input: Annotated[list[_Input], Field(max_length=MOST_INPUTS, fail_fast=True), one_or_many(_is_one_input)] = Field(
        []
    )
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Count | None = None
    prompt_name: Annotated[str, Field(max_length=100)] | None = None

    @classmethod
    def translate(cls, given: Json) -> Json:
        if "input_type" in given:
            kind = str(given.pop("input_type")).removeprefix("search_")
            given.setdefault("prompt_name", "document" if kind == "passage" else kind)
        return given

    def request(self) -> EmbedRequest:
        if not self.input:
            raise ApiError(400, "input must hold a text, or a list of texts.", "input")
        return EmbedRequest(self.input, self.dimensions, self.prompt_name, self.cut_at)


class PromptBody(_EncoderBody):
    """Ollama's older /api/embeddings, for one text."""

    prompt: str = ""


class RerankBody(_EncoderBody):
    """/v1/rerank. A `top_n` of 0 asks for every document."""

    query: str
    documents: Annotated[list[_Document], Field(min_length=1, max_length=MOST_INPUTS, fail_fast=True)]
    top_n: Annotated[StrictInt, Field(ge=0)] = 0
    return_documents: bool = True

    def request(self) -> RerankRequest:
        return RerankRequest(self.query, self.documents, self.cut_at)
