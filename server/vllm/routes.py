"""Tokenizing, in the shapes that vLLM's clients use."""

from dataclasses import replace
from typing import ClassVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llama_wizard import generation
from llama_wizard.server import threads
from llama_wizard.server.bodies import Body
from llama_wizard.server.budget import account_of
from llama_wizard.server.encoding import json_response
from llama_wizard.server.failures import ApiError
from llama_wizard.server.openai.chat import TemplateBody
from llama_wizard.server.reading import read_body, threads_for
from llama_wizard.server.sampling import TokenIds
from llama_wizard.server.service import Service

_TOKEN_BYTES = 24  # on average, as an int in a list


class TokenizeBody(TemplateBody):
    """Asks for the tokens of a text, or of a chat as the model would be given it."""

    lacking: ClassVar = {"chat_template": [""], "return_token_strs": [False]}
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True

    def request(self) -> generation.Request:
        if (self.prompt is not None) == bool(self.messages):
            raise ApiError(400, "Give either prompt or messages.", "prompt")
        return self.chat() if self.prompt is None else replace(self.chat(), prompt=self.prompt)


class DetokenizeBody(Body):
    """Asks for the text of some tokens."""

    model: str | None = None
    tokens: TokenIds


def token_routes(service: Service) -> list[Route]:
    async def tokenize(request: Request) -> Response:
        body = await read_body(request, TokenizeBody)
        tokenizer = service.tokenizer(body.model)
        tokens = await threads.run_on(
            threads_for(request.scope), lambda: tokenizer.tokenize(body.request(), body.add_special_tokens)
        )
        account_of(request.scope).charge(len(tokens) * _TOKEN_BYTES)
        length = service.provider.info.max_seq_len
        return json_response({"count": len(tokens), "max_model_len": length, "tokens": tokens})

    async def detokenize(request: Request) -> Response:
        body = await read_body(request, DetokenizeBody)
        tokenizer = service.tokenizer(body.model)
        text = await threads.run_on(threads_for(request.scope), lambda: tokenizer.detokenize(body.tokens))
        account_of(request.scope).charge(len(text))
        return json_response({"prompt": text})

    return [Route("/tokenize", tokenize, methods=["POST"]), Route("/detokenize", detokenize, methods=["POST"])]
