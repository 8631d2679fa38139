"""`GGUF THREADS FLASH`: llama.cpp's C interface, since the Python class has no batches of sequences."""

import importlib
import sys
import time
from typing import Any

import numpy as np

from benchmarks.workers.protocol import answer_requests

api = importlib.import_module("llama_cpp")  # only the peers' environment has it

_CONTEXT = 4096
_BATCH = 2048  # llama.cpp's default

Row = tuple[int, int, int, bool]  # token, position, sequence, whether its logits are wanted


class LlamaCpp:
    def __init__(self, gguf: str, threads: int, flash: bool) -> None:
        api.llama_backend_init()
        self._model = api.llama_model_load_from_file(gguf.encode(), api.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp can't load {gguf}")
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self._threads, self._flash = threads, flash
        self._batch = api.llama_batch_init(_BATCH, 0, 1)
        self._contexts: dict[int, Any] = {}

    def generate(self, prompts: list[list[int]], tokens: int) -> list[float]:
        context, length = self._empty_context(len(prompts)), len(prompts[0])
        rows = [
            (token, position, sequence, position == length - 1)
            for sequence, prompt in enumerate(prompts)
            for position, token in enumerate(prompt)
        ]
        started, arrivals = time.perf_counter(), []
        for position in range(length, length + tokens):
            chosen = [int(logits.argmax()) for logits in self._decode(context, rows)]
            arrivals.append(time.perf_counter() - started)
            rows = [(token, position, sequence, True) for sequence, token in enumerate(chosen)]
        return arrivals

    def save_logits(self, tokens: list[int], file: str) -> None:
        rows = [(token, position, 0, True) for position, token in enumerate(tokens)]
        np.save(file, np.stack(self._decode(self._empty_context(1), rows)))

    def _empty_context(self, sequences: int) -> Any:
        if sequences not in self._contexts:
            parameters = api.llama_context_default_params()
            parameters.n_ctx = _CONTEXT if sequences == 1 else 256 * sequences
            parameters.n_batch, parameters.n_seq_max = _BATCH, sequences
            parameters.n_threads = parameters.n_threads_batch = self._threads
            parameters.flash_attn_type = int(self._flash)
            self._contexts[sequences] = api.llama_init_from_model(self._model, parameters)
        api.llama_memory_clear(api.llama_get_memory(self._contexts[sequences]), False)
        return self._contexts[sequences]

    def _decode(self, context: Any, rows: list[Row]) -> list[Any]:
        batch, outputs = self._batch, []
        for start in range(0, len(rows), _BATCH):
            part = rows[start : start + _BATCH]
            batch.n_tokens = len(part)
            for at, (token, position, sequence, wanted) in enumerate(part):
                batch.token[at], batch.pos[at], batch.logits[at] = token, position, wanted
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
            if status := api.llama_decode(context, batch):
                raise RuntimeError(f"llama_decode returned {status}")
            for at, (*_, wanted) in enumerate(part):
                if wanted:
                    logits = api.llama_get_logits_ith(context, at)
                    outputs.append(np.ctypeslib.as_array(logits, (self._vocabulary,)).copy())
        return outputs


if __name__ == "__main__":
    answer_requests(lambda: LlamaCpp(sys.argv[1], int(sys.argv[2]), sys.argv[3] == "1"))
