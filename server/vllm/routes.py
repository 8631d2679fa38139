"""Tokenizing, in the shapes that vLLM's clients use."""

import asyncio
from typing import ClassVar

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from llama_wizard import generation
from llama_wizard.providers.protocol import Tokenizing
from llama_wizard.server.failures import ApiError, json_response
from llama_wizard.server.openai.chat import MOST_TOOLS, ChatMessage, FunctionTool
from llama_wizard.server.openai.completions import TokenIds
from llama_wizard.server.reading import Body, read_body
from llama_wizard.server.service import Service


class TokenizeBody(Body):
    harmless: ClassVar = {"add_generation_prompt": [True]}
    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] = Field([], fail_fast=True)
    tools: list[FunctionTool] = Field([], max_length=MOST_TOOLS)
    chat_template_kwargs: generation.Json = Field({})
    add_special_tokens: bool = True

    def request(self) -> generation.Request:
        if (self.prompt is not None) == bool(self.messages):
            raise ApiError(400, "Give either prompt or messages.", "prompt")
        return generation.Request(
            [message.message() for message in self.messages] if self.prompt is None else self.prompt,
            tools=[tool.tool() for tool in self.tools],
            template_options=self.chat_template_kwargs,
        )


class DetokenizeBody(Body):
    model: str | None = None
    tokens: TokenIds


def token_routes(service: Service) -> APIRouter:
    router = APIRouter()

    def tokenizer(model: str | None) -> Tokenizing:
        service.served_name(model)
        if not isinstance(service.provider, Tokenizing):
            raise ApiError(404, "This server's provider has no tokenizer. Ask the server that runs the model.")
        return service.provider

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await read_body(request, TokenizeBody)
        tokens = await asyncio.to_thread(tokenizer(body.model).tokenize, body.request(), body.add_special_tokens)
        return json_response(
            {"count": len(tokens), "max_model_len": service.provider.info.max_seq_len, "tokens": tokens}
        )

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await read_body(request, DetokenizeBody)
        return json_response({"prompt": await asyncio.to_thread(tokenizer(body.model).detokenize, body.tokens)})

    return router
