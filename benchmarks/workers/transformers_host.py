"""`FOLDER THREADS DTYPE`: a bare greedy loop, which spares transformers the overhead of `generate`."""

import sys
import time
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.workers.protocol import answer_requests


class Transformers:
    def __init__(self, folder: str, threads: int, dtype: str) -> None:
        torch.set_num_threads(threads)
        self._model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))

    def generate(self, prompts: list[list[int]], tokens: int) -> list[float]:
        inputs, cache = torch.tensor(prompts), None
        started, arrivals = time.perf_counter(), []
        for _ in range(tokens):
            output = self._model(inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
            inputs, cache = output.logits.argmax(-1), output.past_key_values
            arrivals.append(time.perf_counter() - started)
        return arrivals

    def save_logits(self, tokens: list[int], file: str) -> None:
        np.save(file, self._model(torch.tensor([tokens]), use_cache=False).logits[0].float().numpy())


if __name__ == "__main__":
    with torch.inference_mode():
        answer_requests(lambda: Transformers(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
