"""The reference engine behind the provider protocol."""

from collections.abc import Callable, Sequence

from llama_wizard.generation import Request
from llama_wizard.providers.protocol import Occupancy, Provider, ProviderInfo, Reporter, Sink
from llama_wizard.providers.reference.assembly import assemble
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.engine.drafts import DraftModel
from llama_wizard.providers.reference.engine.loop import Engine
from llama_wizard.providers.reference.engine.speculation import Speculator
from llama_wizard.providers.reference.text.answer import Answer
from llama_wizard.providers.reference.text.infill import with_suffix_in_prompt
from llama_wizard.providers.reference.text.prompts import PromptReader
from llama_wizard.providers.reference.worker import Job, Worker


class ReferenceProvider:
    def __init__(self, config: ReferenceConfig, reporter: Reporter) -> None:
        parts = assemble(config, reporter)
        self._text, self._ranks, limits = parts.text, parts.ranks, parts.limits
        self._prompts = PromptReader(parts.text, limits, parts.loaded.spec.vocab_size)
        speculator = None
        if config.speculation == "auto":
            speculator = Speculator(DraftModel(parts.draft, limits, parts.loaded) if parts.draft else None)
        self.info = ProviderInfo(
            config.model,
            parts.summary,
            limits.max_seq_len,
            self._text.has_chat_template,
            device=parts.loaded.backend.device,
            memory_bytes=sum(each.weights_bytes + each.kv_cache_bytes for each in (parts.loaded, parts.draft) if each),
            max_batch_size=limits.max_batch_size,
            fills_middle=self._text.infill_marks is not None,
            thinks=self._text.thinks,
            offloaded_bytes=parts.loaded.offloaded_bytes,
        )
        self._worker = Worker(Engine(parts.loaded, limits, self._text.end_tokens, speculator, config.torch_seed))

    def submit(self, request: Request, sink: Sink) -> Callable[[], None]:
        request = with_suffix_in_prompt(request, self._text.added_tokens, self._text.infill_marks)
        job = Job(Answer(self._text, self._prompts.read(request)), sink)
        self._worker.submit(job)
        return job.cancel

    def tokenize(self, request: Request, add_special_tokens: bool = True) -> list[int]:
        request = with_suffix_in_prompt(request, self._text.added_tokens, self._text.infill_marks)
        return self._prompts.tokenize(request, add_special_tokens)

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self._prompts.detokenize(tokens)

    def occupancy(self) -> Occupancy:
        return self._worker.occupancy()

    def fault(self) -> str | None:
        return self._worker.fault or (self._ranks.fault if self._ranks else None)

    def close(self) -> None:
        self._worker.close()
        if self._ranks:
            self._ranks.close()


def start_reference(config: ReferenceConfig, reporter: Reporter) -> Provider:
    """The engine for a model that generates text, and transformers for one that embeds or reranks."""
    if description := config.encoder():
        from llama_wizard.providers.reference.encoder_provider import EncoderProvider

        return EncoderProvider(config, description, reporter)
    return ReferenceProvider(config, reporter)
