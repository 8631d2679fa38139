"""The reference engine behind the provider protocol."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import cast

from llama_wizard import hub
from llama_wizard.errors import BadInputError, ContextLengthError
from llama_wizard.generation import Message, Request
from llama_wizard.providers.protocol import ProviderInfo, Reporter, Sink
from llama_wizard.providers.reference.answer import Answer
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.drafts import DraftModel
from llama_wizard.providers.reference.engine import Engine
from llama_wizard.providers.reference.kernels.choose import choose_device
from llama_wizard.providers.reference.scheduler import Limits
from llama_wizard.providers.reference.speculation import Speculator
from llama_wizard.providers.reference.startup import LoadedModel, Settings, load_model
from llama_wizard.providers.reference.text import ModelText
from llama_wizard.providers.reference.worker import Job, Worker
from llama_wizard.units import format_bytes


def engine_settings(config: ReferenceConfig, folder: Path) -> Settings:
    return Settings(
        limits=Limits(config.context_length(folder), config.max_batch_size),
        scheme=config.quantization.scheme(),
        device=config.device,
        kv_cache_format=config.kv_cache_format(),
        threads=config.threads,
    )


def _summary(loaded: LoadedModel, draft: LoadedModel | None) -> str:
    backend, scheme = loaded.choice.backend, loaded.choice.scheme
    models = [loaded, draft] if draft else [loaded]
    threads = f" ({loaded.threads} thread{'s' * (loaded.threads > 1)})" if backend.device.type == "cpu" else ""
    cache_format = loaded.model.cache.format.replace("e4m3", "fp8")
    return (
        f"device {backend.device}{threads} | kernel {backend.kernel_name(scheme)} | quantization {scheme} | "
        f"memory {format_bytes(sum(model.weights_bytes for model in models))} weights"
        f"{' with the draft' if draft else ''} + up to "
        f"{format_bytes(sum(model.kv_cache_bytes for model in models))} {cache_format} KV cache"
    )


class ReferenceProvider:
    def __init__(self, config: ReferenceConfig, reporter: Reporter) -> None:
        choose_device(config.device, warn=lambda message: None)  # an unusable one fails before the download
        config.download(reporter)
        folder = hub.fetch(config.model, config.revision)
        settings = engine_settings(config, folder)
        self._text = ModelText(folder)
        loaded = load_model(config.model, folder, settings, reporter.warn, reporter.progress)
        self._vocab_size = loaded.model.spec.vocab_size

        draft = self._load_draft(config.draft_model, settings, reporter) if config.draft_model else None
        speculator = None
        if config.speculation == "auto":
            speculator = Speculator(DraftModel(draft, settings.limits, loaded) if draft else None)
        self.info = ProviderInfo(
            config.model, _summary(loaded, draft), settings.limits.max_seq_len, self._text.has_chat_template
        )
        self._worker = Worker(Engine(loaded, settings.limits, self._text.end_tokens, speculator, config.torch_seed))

    def _load_draft(self, name: str, settings: Settings, reporter: Reporter) -> LoadedModel:
        folder = hub.fetch(name)
        ours, theirs = (text.tokenizer.get_vocab(with_added_tokens=False) for text in (self._text, ModelText(folder)))
        if ours != theirs:
            raise BadInputError(
                f"draft_model {name} has a different vocabulary from the model.",
                "Choose a smaller model of the same family.",
            )
        return load_model(name, folder, settings, reporter.warn, reporter.progress)

    def submit(self, request: Request, sink: Sink) -> Callable[[], None]:
        prompt, sampling = request.prompt, request.sampling.over(self._text.defaults)
        is_chat = bool(prompt) and isinstance(prompt[0], Message)
        if isinstance(prompt, str):
            tokens = self._text.encode(prompt)
        elif is_chat:
            tokens = self._text.encode_chat(cast(list[Message], prompt))
        else:
            tokens = list(cast(list[int], prompt))
        self._check(tokens, sampling.max_tokens)
        if sampling.max_tokens is None:
            sampling = replace(sampling, max_tokens=self.info.max_seq_len - len(tokens))

        echo = (prompt if isinstance(prompt, str) else self._text.decode(tokens)) if request.echo else None
        continues_text = not (is_chat and self._text.has_chat_template)
        job = Job(Answer(self._text, tokens, sampling, echo, continues_text), sink)
        self._worker.submit(job)
        return job.cancel

    def _check(self, tokens: list[int], max_tokens: int | None) -> None:
        if not tokens:
            raise BadInputError("The prompt is empty.", "Give the model some text.")
        if not all(isinstance(token, Integral) for token in tokens):
            raise BadInputError("The prompt mixes kinds.", "Give a text, a list of messages or a list of token ids.")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self._vocab_size:
                raise BadInputError(
                    f"The prompt has token id {token}.",
                    f"This model's ids run from 0 to {self._vocab_size - 1}.",
                )
        answer = 1 if max_tokens is None else max_tokens
        if len(tokens) + answer > self.info.max_seq_len:
            asked = f" and max_tokens is {max_tokens}" if max_tokens else ""
            raise ContextLengthError(
                f"The prompt has {len(tokens)} tokens{asked}, but prompt and answer must fit in "
                f"{self.info.max_seq_len} (max_seq_len).",
                f"Shorten the prompt, {'lower max_tokens, ' if max_tokens else ''}or raise max_seq_len.",
            )

    def fault(self) -> str | None:
        return self._worker.fault

    def close(self) -> None:
        self._worker.close()
