"""Runs the engine's batches on a model of transformers, whose cache is not paged.

The engine's blocks hold only token ids here, so every span knows its whole history. transformers'
caches are kept beside them, each with the tokens that it has seen, and one is used only for a
history that starts with those tokens. Whatever no cache covers is computed again.
"""

import copy
import inspect
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from llama_wizard.architecture import ModelSpec
from llama_wizard.memory import BLOCK_TOKENS
from llama_wizard.providers.reference.kernels.torch_backend import reporting_memory
from llama_wizard.providers.reference.model.batch import Batch, Span, shared_length
from llama_wizard.providers.reference.model.forward import Logits
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.schemes import CacheFormat

_STATE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class TokenBlocks:
    def __init__(self, blocks: int, format: CacheFormat) -> None:
        self.format = format
        self.tokens = np.zeros((blocks, BLOCK_TOKENS), dtype=np.int32)

    def copy_block(self, source: int, target: int) -> None:
        self.tokens[target] = self.tokens[source]

    def copy_window_block(self, source: int, target: int) -> None:
        raise NotImplementedError("The scheduler is told of pages only: transformers keeps any other state itself.")

    copy_slot = copy_window_block

    def history(self, span: Span) -> list[int]:
        tokens: list[int] = self.tokens[span.blocks].reshape(-1)[: span.start].tolist()
        return tokens


@dataclass(eq=False)
class _Session:
    tokens: list[int] = field(default_factory=list)
    state: Any = None


class Sessions:
    def __init__(self, model: Any, spec: ModelSpec, limits: Limits, format: CacheFormat, device: torch.device) -> None:
        self._model, self._device, self._limits = model, device, limits
        self._parameters = inspect.signature(model.forward).parameters
        self._state_name = next((name for name in _STATE_NAMES if name in self._parameters), "")
        self._idle: list[_Session] = []  # least recently used first
        self._can_rewind = False
        self.spec, self.cache = spec, TokenBlocks(limits.blocks, format)
        with torch.inference_mode():
            self._step(trial := _Session(), [0], 1)
        # Attention's cache can be cut back. A recurrent state can't.
        self._can_rewind = type(trial.state) is DynamicCache and all(
            type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in trial.state.layers
        )

    def _step(self, session: _Session, tokens: list[int], outputs: int) -> Tensor:
        if session.state is None:
            tokens, session.tokens = session.tokens + tokens, []
            # Given no config, it keeps what lies outside a window too, and so can always be cut back.
            session.state = DynamicCache() if self._can_rewind else None
        start = len(session.tokens)
        optional = {
            self._state_name: session.state,
            "use_cache": True,
            "logits_to_keep": max(outputs, 1),
            "position_ids": torch.arange(start, start + len(tokens), device=self._device)[None],
        }
        given = {name: value for name, value in optional.items() if name in self._parameters}
        result = self._model(input_ids=torch.tensor([tokens], device=self._device), **given)
        # A model that takes no state is given the whole text each time.
        session.tokens, session.state = session.tokens + tokens, getattr(result, self._state_name, None)
        logits: Tensor = result.logits[0]
        return logits[len(logits) - outputs :].float()

    def _feed(self, session: _Session, tokens: list[int], outputs: int) -> Tensor:
        if self._can_rewind or session.state is None:
            return self._step(session, tokens, outputs)
        # Many recurrent layers read their state only when given a single token.
        first = len(tokens) - outputs
        return torch.cat([self._step(session, [token], int(index >= first)) for index, token in enumerate(tokens)])

    def _usable(self, session: _Session, history: list[int]) -> int:
        if history[: len(session.tokens)] == session.tokens:
            return len(session.tokens)
        return shared_length(session.tokens, history) if self._can_rewind else 0

    def _take(self, history: list[int]) -> _Session:
        best = max(self._idle, key=lambda each: (self._usable(each, history), -len(each.tokens)), default=None)
        if best is None or not (kept := self._usable(best, history)):
            return _Session()
        self._idle.remove(best)
        if kept < len(best.tokens):
            best.state.crop(kept - len(best.tokens))
            best.tokens = best.tokens[:kept]
        return best

    def _run(self, span: Span, history: list[int], session: _Session) -> list[Tensor]:
        pending = history[len(session.tokens) :] + span.tokens
        if self._can_rewind:
            return [self._feed(session, pending, span.outputs)]
        if not span.outputs:  # left for the prompt's end, when all of it can be read at once
            return []
        if span.start == 0 or span.outputs == 1:
            return [self._feed(session, pending, span.outputs)]
        # All but one of these tokens may be draft tokens, so the state before them is kept.
        certain = len(pending) - span.outputs + 1
        first = self._feed(session, pending[:certain], 1)
        self._idle.append(copy.deepcopy(session))
        return [first, self._feed(session, pending[certain:], span.outputs - 1)]

    @torch.inference_mode()
    @reporting_memory()
    def forward(self, batch: Batch) -> Logits:
        self.cache.tokens.reshape(-1)[batch.slots] = batch.tokens
        histories = [self.cache.history(span) for span in batch.spans]
        # The longest first, so that a newcomer can't take the cache of a sequence that it shares a prefix with.
        order = sorted(range(len(histories)), key=lambda index: -len(histories[index]))
        sessions = {index: self._take(histories[index]) for index in order}
        rows = [torch.empty(0, self.spec.vocab_size, device=self._device)]
        for index, span in enumerate(batch.spans):
            rows += self._run(span, histories[index], sessions[index])
        kept = self._limits.max_batch_size * (1 if self._can_rewind else 2)
        self._idle = [*self._idle, *(session for session in sessions.values() if session.tokens)][-kept:]
        return torch.cat([part[:, : self.spec.vocab_size] for part in rows]).cpu().numpy()
