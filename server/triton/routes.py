"""Triton's generate extension and health routes, with the option names of its language-model back ends."""

from typing import Any

from fastapi import APIRouter, Request
from pydantic import model_validator
from starlette.responses import Response

from llama_wizard import generation
from llama_wizard.generation import Chunk, Json, Usage
from llama_wizard.server.exchange import Exchange
from llama_wizard.server.failures import ApiError
from llama_wizard.server.openai.completions import SamplingBody
from llama_wizard.server.order import Order
from llama_wizard.server.reading import parse_json, read_body
from llama_wizard.server.service import Service

MODEL_VERSION = "1"
_OUR_NAMES = {
    "request_output_len": "max_tokens",
    "min_length": "min_tokens",
    "random_seed": "seed",
    "stop_words": "stop",
    "runtime_top_k": "top_k",
    "runtime_top_p": "top_p",
    "len_penalty": "length_penalty",
    "num_return_sequences": "n",
    "is_return_log_probs": "return_log_probs",
}


class GenerateBody(SamplingBody):
    id: str | None = None
    text_input: str
    end_id: int = -1
    return_log_probs: bool = False
    exclude_input_in_output: bool = True
    pad_id: int | None = None  # nothing is padded
    stream: bool = False  # the route decides

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, data: Any) -> Any:
        """Options may stand beside the text, in `parameters`, or in `sampling_parameters` as JSON text."""
        if not isinstance(data, dict):
            return data
        data = dict(data)
        for group in ("parameters", "sampling_parameters"):
            options = data.pop(group, None) or {}
            options = parse_json(options) if isinstance(options, str) else options
            if not isinstance(options, dict):
                raise ValueError(f"{group} must be an object")
            data |= options
        # NVIDIA's examples send an empty word to mean none.
        given = {key: value for key, value in data.items() if value is not None}
        flat = {_OUR_NAMES.get(key, key): value for key, value in given.items()}
        return {key: value for key, value in flat.items() if not (key in ("stop", "bad_words") and value in ("", [""]))}

    def order(self, stream: bool) -> Order:
        sampling = self.sampling(
            0 if self.return_log_probs else None,
            max_tokens=self.completion_tokens,
            stop_token_ids=self.stop_token_ids + ([self.end_id] if self.end_id != -1 else []),
            top_p=1.0 if self.top_p == 0 and self.top_k else self.top_p,  # beside top_k, FasterTransformer's 0 is off
        )
        return Order([generation.Request(self.text_input, sampling)], stream, self.n)


class TritonWriter:
    last_event = ""

    def __init__(self, model: str, body: GenerateBody) -> None:
        self._envelope = {"model_name": model, "model_version": MODEL_VERSION} | ({"id": body.id} if body.id else {})
        self._body = body
        self._totals: dict[int, float] = {}

    def _outputs(self, index: int, chunk: Chunk) -> Json:
        start = "" if self._body.exclude_input_in_output or index in self._totals else self._body.text_input
        logprobs = [score.logprob or 0.0 for score in chunk.scores]
        self._totals[index] = self._totals.get(index, 0.0) + sum(logprobs)
        scores = {"cum_log_probs": self._totals[index], "output_log_probs": logprobs}
        return {"text_output": start + chunk.text} | (scores if self._body.return_log_probs else {})

    def whole(self, answers: list[Chunk], usage: Usage) -> Json:
        """Triton writes an output of one element as that element, and a longer one as a list."""
        first, *others = outputs = [self._outputs(index, answer) for index, answer in enumerate(answers)]
        return self._envelope | ({key: [output[key] for output in outputs] for key in first} if others else first)

    def piece(self, index: int, chunk: Chunk) -> Json:
        return self._envelope | self._outputs(index, chunk) | ({"sequence_index": index} if self._body.n > 1 else {})

    def summary(self, usage: Usage) -> None:
        return None


def triton_routes(service: Service) -> APIRouter:
    router = APIRouter()

    def served_name(model: str) -> str:
        return service.served_name(model.removesuffix(f"/versions/{MODEL_VERSION}"))

    async def exchange(request: Request, model: str, stream: bool) -> Response:
        name, body = served_name(model), await read_body(request, GenerateBody)
        return Exchange(service.dispatcher, body.order(stream), TritonWriter(name, body))

    @router.post("/models/{model:path}/generate")
    async def generate(request: Request, model: str) -> Response:
        return await exchange(request, model, stream=False)

    @router.post("/models/{model:path}/generate_stream")
    async def generate_stream(request: Request, model: str) -> Response:
        return await exchange(request, model, stream=True)

    # A dead engine never recovers, so it fails liveness too, and the server gets restarted.
    @router.get("/health/live")
    @router.get("/health/ready")
    async def health() -> Response:
        if fault := await service.fault():
            raise ApiError(503, fault)
        return Response()

    @router.get("/models/{model:path}/ready")
    async def model_health(model: str) -> Response:
        served_name(model)
        return await health()

    return router
