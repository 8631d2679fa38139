"""Triton's generate extension and health routes, with the option names of its language-model back ends."""

from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llama_wizard import generation
from llama_wizard.generation import Chunk, Json, Usage
from llama_wizard.server import foreign_options
from llama_wizard.server.bodies import unsupported
from llama_wizard.server.encoding import event
from llama_wizard.server.exchange import Exchange, Writer
from llama_wizard.server.failures import ApiError, plain_error
from llama_wizard.server.order import Order
from llama_wizard.server.reading import parse_json, read_body
from llama_wizard.server.sampling import SamplingBody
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
    """Asks for the continuation of `text_input`."""

    id: str | None = None
    text_input: str
    end_id: int = -1
    return_log_probs: bool = False
    exclude_input_in_output: bool = True
    pad_id: int | None = None  # nothing is padded
    stream: bool = False  # the route decides

    @classmethod
    def translate(cls, given: Json) -> Json:
        """Options may stand beside the text, in `parameters`, or in `sampling_parameters` as JSON text."""
        for group in ("parameters", "sampling_parameters"):
            options = given.pop(group, None) or {}
            options = parse_json(options) if isinstance(options, str) else options
            if not isinstance(options, dict):
                raise ValueError(f"{group} must be an object")
            given |= options
        return super().translate({_OUR_NAMES.get(key, key): value for key, value in given.items() if value is not None})

    @classmethod
    def take_unknown(cls, name: str, given: Json) -> None:
        """Triton's back ends have many more inputs, such as `lora_task_id`, and nearly all change the answer."""
        if name not in foreign_options.HARMLESS:
            raise unsupported(name)
        super().take_unknown(name, given)

    def order(self, stream: bool) -> Order:
        sampling = self.sampling(
            0 if self.return_log_probs else None,
            max_tokens=self.completion_tokens,
            stop_token_ids=self.stop_token_ids + ([self.end_id] if self.end_id != -1 else []),
        )
        if self.top_p == 0 and self.top_k:  # FasterTransformer's way to say that only top_k applies
            sampling = replace(sampling, top_p=1.0)
        return Order([generation.Request(self.text_input, sampling)], stream, self.n, hints=self.hints)


class TritonWriter(Writer):
    """Writes answers as Triton's named outputs."""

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

    def events(self, index: int, chunk: Chunk) -> str:
        return event(self.piece(index, chunk))

    def failure(self, error: ApiError) -> str:
        return event(plain_error(error))


def triton_routes(service: Service) -> list[Route]:
    def served_name(request: Request) -> str:
        return service.served_name(request.path_params["model"].removesuffix(f"/versions/{MODEL_VERSION}"))

    async def generate(request: Request) -> Response:
        name = served_name(request)
        body = await read_body(request, GenerateBody)
        order = body.order(stream=request.scope["path"].endswith("/generate_stream"))
        return Exchange(service.dispatcher, order, TritonWriter(name, body))

    async def health(request: Request) -> Response:
        if fault := await service.fault():
            raise ApiError(503, fault)
        return Response()

    async def model_health(request: Request) -> Response:
        served_name(request)
        return await health(request)

    return [
        Route("/v2/models/{model:path}/generate", generate, methods=["POST"]),
        Route("/v2/models/{model:path}/generate_stream", generate, methods=["POST"]),
        Route("/v2/models/{model:path}/ready", model_health),
        Route("/v2/health/ready", health),
        # A dead engine never recovers, so it fails liveness too, and the server gets restarted.
        Route("/v2/health/live", health),
    ]
