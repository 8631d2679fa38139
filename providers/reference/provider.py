"""The reference engine behind the provider protocol."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import cast

from llama_wizard.errors import BadInputError, ContextLengthError
from llama_wizard.generation import Message, Request
from llama_wizard.providers.protocol import ProviderInfo, Reporter, Sink
from llama_wizard.providers.reference.answer import Answer
from llama_wizard.providers.reference.assembly import assemble
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.drafts import DraftModel
from llama_wizard.providers.reference.engine import Engine
from llama_wizard.providers.reference.speculation import Speculator
from llama_wizard.providers.reference.worker import Job, Worker


class ReferenceProvider:
    def __init__(self, config: ReferenceConfig, reporter: Reporter) -> None:
        parts = assemble(config, reporter)
        self._text, limits = parts.text, parts.limits
        self._vocab_size = parts.loaded.model.spec.vocab_size
        speculator = None
        if config.speculation == "auto":
            speculator = Speculator(DraftModel(parts.draft, limits, parts.loaded) if parts.draft else None)
        self.info = ProviderInfo(config.model, parts.summary, limits.max_seq_len, self._text.has_chat_template)
        self._worker = Worker(Engine(parts.loaded, limits, self._text.end_tokens, speculator, config.torch_seed))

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
