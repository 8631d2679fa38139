"""Short ways to load a model and get logits or tokens from it."""

import random

import torch

from llama_wizard.generation import Sampling
from llama_wizard.memory import BLOCK_TOKENS, ceil_div
from llama_wizard.providers.reference.loading import load as loading
from llama_wizard.providers.reference.loading.load import Settings, load_model
from llama_wizard.providers.reference.model.batch import Batch, Span
from llama_wizard.providers.reference.model.decision import Device
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.schemes import DEFAULT_INT4, DEFAULT_INT8, Scheme

FP8, FP32 = Scheme("e4m3"), Scheme("fp32")
QUANTIZED = [
    FP8,
    Scheme("e4m3", "tensor"),
    Scheme("e4m3", "block"),
    Scheme("e5m2"),
    DEFAULT_INT8,
    DEFAULT_INT4,
]
SIXTEEN_BIT = [Scheme("bf16"), Scheme("fp16")]
LIMITS = Limits(256, 4)


def refuse_warning(message):
    raise AssertionError(f"Unexpected warning: {message}")


def load(folder, scheme=FP8, limits=LIMITS, warn=refuse_warning, **settings):
    return load_model(
        str(folder), folder, Settings(limits=limits, scheme=scheme, **{"device": "cpu", **settings}), warn
    )


def run_on(monkeypatch, backend, gpu):
    """Makes every load decide as it would for this card, and then use this back end."""
    monkeypatch.setattr(loading, "find_device", lambda wanted: Device("cuda:0", gpu))
    monkeypatch.setattr(loading, "make_backend", lambda *arguments: backend)


def rounds_inputs(loaded):
    """Whether its products round their inputs, to bf16 or to integers."""
    scheme = loaded.decision.scheme
    kernel = loaded.backend.kernel_name(scheme)
    return kernel in ("amx", "avx512-bf16") or (scheme.is_quantized and kernel not in ("neon", "portable"))


def random_tokens(count, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(2, 258) for _ in range(count)]


def logits_of(forward, tokens, chunk=256):
    """For a model whose state is all pages, or whose windows have room for the whole text."""
    blocks = list(range(ceil_div(len(tokens), BLOCK_TOKENS)))[::-1]  # out of order, as a busy pool gives them
    parts = [(start, tokens[start : start + chunk]) for start in range(0, len(tokens), chunk)]
    return torch.cat([torch.tensor(forward(Batch([Span(part, start, blocks, len(part))]))) for start, part in parts])


def logits_alone(loaded, tokens, chunk=256, limits=LIMITS):
    """For any model."""
    capacity = limits.capacity(loaded.state)
    parts = [(start, tokens[start : start + chunk]) for start in range(0, len(tokens), chunk)]
    batches = [Batch([Span.alone(part, start, len(part), capacity)]) for start, part in parts]
    return torch.cat([torch.tensor(loaded.forward(batch)) for batch in batches])


def transformers_model(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def transformers_logits(folder, tokens):
    return transformers_model(folder)(torch.tensor([tokens])).logits[0]


def mean_kl(reference, logits):
    reference, logits = reference.log_softmax(1), logits.log_softmax(1)
    return float((reference.exp() * (reference - logits)).sum(1).mean())


def greedy(max_tokens, **settings):
    return Sampling(temperature=0, max_tokens=max_tokens, **settings)


class Drafter:
    """Drafts two tokens right and the next one wrong."""

    def __init__(self, texts):
        self.texts = texts

    def propose(self, sequences, most):
        for sequence in sequences:
            [text] = [text for text in self.texts if text[: len(sequence.tokens)] == sequence.tokens]
            ahead = text[len(sequence.tokens) : -1][: min(4, most // len(sequences))]
            sequence.draft = [token ^ (at == 2) for at, token in enumerate(ahead)]

    def observe(self, rows, seconds):
        pass

    def forget(self, sequence):
        pass


def run_to_end(engine):
    """Every step's outputs."""
    steps = []
    while engine.has_work:
        steps.append(engine.step())
    return steps


def generated(sequence):
    return sequence.tokens[sequence.prompt_length :]


def complete(engine, prompt, sampling):
    sequence = engine.add(prompt, sampling)
    run_to_end(engine)
    return generated(sequence)


def assert_matches_transformers(folder, reference=None, **settings):
    tokens = random_tokens(100)
    ours = logits_alone(load(folder, FP32, **settings), tokens, chunk=37)
    torch.testing.assert_close(ours, transformers_logits(reference or folder, tokens), atol=1e-4, rtol=1e-4)
