"""How far a configuration's predictions are from those of the unquantized model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from llama_wizard import hub
from llama_wizard.inventory.contents import take_inventory
from llama_wizard.providers.protocol import Reporter
from llama_wizard.providers.reference.assembly import engine_settings
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.loading.load import LoadedModel, Settings
from llama_wizard.providers.reference.model.batch import Batch, Span
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.parallel.leader import Ranks
from llama_wizard.providers.reference.text.model_text import ModelText

MOST_TOKENS = 1024

Variant = tuple[str, Path, Settings]  # a model's name and folder, and how to load it


@dataclass(frozen=True)
class Quality:
    """A model's accuracy on a text, beside that of its original."""

    tokens: int
    kl: float
    perplexity: float
    reference_perplexity: float


def tokenize(config: ReferenceConfig, text: str) -> list[int]:
    return ModelText(hub.fetch(config.model, config.revision)).encode(text)


def _logprobs(loaded: LoadedModel, limits: Limits, tokens: list[int]) -> Iterator[Tensor]:
    for start in range(0, len(tokens), limits.prefill_tokens):
        part = tokens[start : start + limits.prefill_tokens]
        logits = loaded.forward(Batch([Span.alone(part, start, len(part), limits.capacity(loaded.state))]))
        yield torch.from_numpy(logits).log_softmax(1)


def measure(config: ReferenceConfig, tokens: list[int], reporter: Reporter) -> Quality:
    return next(measure_each([config], tokens, reporter))


def measure_each(configs: Sequence[ReferenceConfig], tokens: list[int], reporter: Reporter) -> Iterator[Quality]:
    """For configs that differ only in quantization. The original runs once for them all."""
    first = configs[0]
    folder = hub.fetch(first.model, first.revision)
    if take_inventory(folder, first.model, {}).quantization.method:
        reporter.warn(f"{first.model} is stored quantized, so accuracy is measured against that, not its original.")
    variants = [(config.model, folder, engine_settings(config, folder)) for config in configs]
    return _compare_each(variants[0], variants, tokens, reporter, first.tensor_parallel_size)


def compare(original: Variant, candidate: Variant, tokens: list[int], reporter: Reporter, ranks: int = 1) -> Quality:
    return next(_compare_each(original, [candidate], tokens, reporter, ranks))


def _compare_each(
    original: Variant, candidates: Sequence[Variant], tokens: list[int], reporter: Reporter, ranks: int
) -> Iterator[Quality]:
    """The original keeps its stored weights and a float32 KV cache. One model is held at a time."""
    limits = Limits(min(candidates[0][2].limits.max_seq_len, MOST_TOKENS, len(tokens)), 1)
    inputs, targets = tokens[: limits.max_seq_len - 1], torch.tensor(tokens[1 : limits.max_seq_len])

    def logprobs_of(name: str, folder: Path, settings: Settings) -> Tensor:
        with Ranks(ranks) as group:
            loaded = group.load(name, folder, replace(settings, limits=limits), reporter.warn, reporter.progress)
            return torch.cat(list(_logprobs(loaded, limits, inputs)))

    def perplexity(logprobs: Tensor) -> float:
        return math.exp(-float(logprobs.gather(1, targets[:, None]).mean()))

    reference = logprobs_of(*original[:2], replace(original[2], scheme=None, kv_cache_format="fp32"))
    for candidate in candidates:
        ours = logprobs_of(*candidate)
        kl = float((reference.exp() * (reference - ours)).sum(1).mean())
        yield Quality(len(inputs), kl, perplexity(ours), perplexity(reference))
