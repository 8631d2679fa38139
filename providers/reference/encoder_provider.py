"""An embedding or rerank model behind the provider protocol."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from llama_wizard import hardware, hub
from llama_wizard.errors import BadInputError, OptionError, UserError
from llama_wizard.generation import Request
from llama_wizard.providers.embeddings import (
    Cancellation,
    Embeddings,
    EmbedRequest,
    Relevance,
    RerankRequest,
    wrong_task,
)
from llama_wizard.providers.protocol import ProviderInfo, Reporter, Sink
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.encoders.description import BATCH_TOKENS, EncoderDescription
from llama_wizard.providers.reference.encoders.inputs import InputReader, Tokens
from llama_wizard.providers.reference.encoders.needs import weight_type
from llama_wizard.providers.reference.kernels.machine import find_device
from llama_wizard.units import format_bytes

MOST_TOKENS = 2**20  # of one request, whose tokens are all held at once

T = TypeVar("T")


def _batches(inputs: Sequence[Tokens], most_tokens: int) -> Iterator[list[int]]:
    """The inputs' indexes, grouped by length so that little of a batch is padding."""
    order = sorted(range(len(inputs)), key=lambda index: -len(inputs[index].ids))
    while order:
        count = max(most_tokens // len(inputs[order[0]].ids), 1)
        yield order[:count]
        del order[:count]


class EncoderProvider:
    """The reference provider for a model that embeds or reranks."""

    def __init__(self, config: ReferenceConfig, description: EncoderDescription, reporter: Reporter) -> None:
        device = find_device(config.device)
        for note in device.notes:
            reporter.warn(note)
        config.download(reporter)
        # The download has brought the tokenizer's settings, which may state the length.
        description = EncoderDescription(config.model, hub.fetch(config.model, config.revision), description.task)
        length = config.encoder_length(description)
        dtype = weight_type(description, config.quantization.type, device.name)
        if config.quantization.type not in ("auto", "none", dtype):
            reporter.warn(f"Embedding and rerank models are not quantized, so {config.model} runs in {dtype}.")
        from llama_wizard.providers.reference.encoders.network import Network  # slow, so it follows every check

        threads = config.threads or hardware.usable_threads()
        self._description = description
        self._network = network = Network(description, device.name, dtype, threads, config.trust_remote_code)
        self._reader = InputReader(network.tokenizer, length, network.vocab_size, description.lowercases)
        # One thread does all the work, a batch at a time, so that a small request need not wait for a large one.
        self._thread = ThreadPoolExecutor(1, "llama-wizard-encoder")
        self._is_closed = False
        work = f"embeddings of {network.width} dimensions" if description.task == "embed" else "reranking"
        place = "the CPU" if device.name == "cpu" else device.name
        memory = format_bytes(network.weights_bytes)
        self.info = ProviderInfo(
            config.model,
            f"Running in {dtype} on {place} under transformers, for {work}, with {memory} of weights.",
            length,
            has_chat_template=False,
            device=device.name,
            memory_bytes=network.weights_bytes,
            task=description.task,
        )

    def _in_turn(self, work: Callable[[], T], cancellation: Cancellation) -> T:
        cancellation.check()
        if fault := self.fault():
            raise UserError(fault, "Start the model again.")
        return self._thread.submit(work).result()

    def _run(
        self, reads: Sequence[Callable[[], Tokens]], dimensions: int | None, cancellation: Cancellation
    ) -> Embeddings:
        """Every input is read before any runs, so that a bad one is refused at once."""
        inputs: list[Tokens] = []
        total = 0
        for read in reads:
            inputs.append(self._in_turn(read, cancellation))
            total += len(inputs[-1].ids)
            if total > MOST_TOKENS:
                raise BadInputError(f"The request has more than {MOST_TOKENS:,} tokens.", "Split it.")
        rows: dict[int, array[float]] = {}
        for batch in _batches(inputs, BATCH_TOKENS if self._network.takes_batches else 1):
            run = partial(self._network.run, [inputs[index] for index in batch], dimensions)
            for index, row in zip(batch, self._in_turn(run, cancellation), strict=True):
                rows[index] = array("f", row)
        return Embeddings([rows[index] for index in range(len(inputs))], total)

    def embed(self, request: EmbedRequest, cancellation: Cancellation) -> Embeddings:
        if self.info.task != "embed":
            raise wrong_task(self.info, "embed")
        if (request.dimensions or 0) > (width := self._network.width):
            raise OptionError("dimensions", f"{self.info.model} has {width} dimensions.", "Ask for that many or fewer.")
        prompt = self._description.prompt(request.prompt_name)
        unpooled = 0
        if not self._description.pools_prompt:
            unpooled = self._in_turn(partial(self._reader.prompt_length, prompt), cancellation)
        reads = [
            partial(self._reader.read_text, f"input {index}", [prompt + each], request.cut_at, unpooled)
            if isinstance(each, str)
            else partial(self._reader.read_ids, f"input {index}", each, request.cut_at)
            for index, each in enumerate(request.inputs)
        ]
        return self._run(reads, request.dimensions or self._description.truncated_width, cancellation)

    def rerank(self, request: RerankRequest, cancellation: Cancellation) -> Relevance:
        if self.info.task != "rerank":
            raise wrong_task(self.info, "rerank")
        query = self._description.prompt(None) + request.query
        reads = [
            partial(self._reader.read_text, f"the query with document {index}", [query, document], request.cut_at)
            for index, document in enumerate(request.documents)
        ]
        rows = self._run(reads, None, cancellation)
        return Relevance([row[0] for row in rows.vectors], rows.tokens)

    def submit(self, request: Request, sink: Sink) -> Callable[[], None]:
        raise wrong_task(self.info, "generate text")

    def fault(self) -> str | None:
        return "The model has been unloaded." if self._is_closed else None

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown()
