"""What the GPU benchmark measures of each model."""

import functools
import importlib.util
import json
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_models import card_limits
from benchmarks.gpu_traffic import GREEDY, MIXED, PROMPT_TOKENS, SHORT_ANSWER, STEPS, Traffic
from llama_wizard import gpu_kernels
from llama_wizard.architecture import spec_from
from llama_wizard.memory import BLOCK_TOKENS, round_up
from llama_wizard.providers.reference.kernels.choose import make_backend, open_card
from llama_wizard.providers.reference.kernels.machine import find_device, this_cpu
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.loading.load import LoadedModel, load_model
from llama_wizard.providers.reference.loading.synthetic import decide_for, random_model
from llama_wizard.providers.reference.model.batch import Batch, Span
from llama_wizard.providers.reference.model.decision import OffloadSetting, Settings
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.matrix import DTYPES
from llama_wizard.schemes import FloatFormat, Scheme

FP8 = Scheme("e4m3")
_SMALL = card_limits(PROMPT_TOKENS + SHORT_ANSWER, 8)
_MOST_LOGIT_ERROR = 0.2  # of the logits' own size. A wrong kernel gives about 1.4.
_SHOWN_KERNELS = 12
Config = dict[str, Any]


class Figures:
    """Prints each figure as it is measured, and saves them all so far, so that a run that is cut short loses none."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._values: dict[str, float | str] = {}

    def add(self, name: str, value: float | str) -> None:
        self._values[name] = value
        print(f"{name}: {value if isinstance(value, str) else round(value, 3)}", flush=True)
        if self._path:
            self._path.write_text(json.dumps(self._values, indent=1))


@dataclass(frozen=True)
class Speed:
    weights_bytes: int
    alone: float  # tokens a second
    batched: float


def _require_clean_start(name: str, warnings: list[str]) -> None:
    """Ends the program if anything stands in for a kernel, since the figures would then not be the kernels'."""
    if warnings:
        sys.exit("\n".join([f"error: {name} did not start cleanly.", *warnings]))


def _logits(loaded: LoadedModel, limits: Limits) -> torch.Tensor:
    """It writes to the cache, so it must come before any request."""
    return torch.tensor(loaded.forward(Batch([Span.alone(list(range(9)), 0, 9, limits.capacity(loaded.state))])))


@dataclass(frozen=True)
class Stages:
    """`batch` streams are timed at contexts of up to `longest` tokens."""

    device: torch.device
    figures: Figures
    batch: int
    longest: int

    def _load(self, name: str, config: Config, scheme: Scheme, limits: Limits) -> LoadedModel:
        spec, started = spec_from(config, name), time.perf_counter()
        decision = decide_for(spec, Settings(limits=limits, scheme=scheme), find_device(str(self.device)))
        warnings = list(decision.notes)
        loaded = random_model(spec, decision, make_backend(decision, 1, warnings.append), limits)
        for check in loaded.backend.checks if isinstance(loaded.backend, TorchBackend) else ():
            self.figures.add(f"{name}, self-check of {check.kernel}", check.detail)
        _require_clean_start(name, warnings)
        self.figures.add(f"{name}, kernels", loaded.backend.kernel_name(scheme))
        self.figures.add(f"{name}, seconds to start", time.perf_counter() - started)
        return loaded

    def _compare(self, name: str, logits: torch.Tensor, expected: torch.Tensor) -> None:
        error = float(torch.dist(logits, expected) / expected.norm())
        self.figures.add(name, error)
        if not error <= _MOST_LOGIT_ERROR:
            sys.exit(f"error: {name} is {error:.2f}, and may be {_MOST_LOGIT_ERROR}.")

    def _compare_with_plain_torch(self, name: str, loaded: LoadedModel, logits: torch.Tensor) -> None:
        backend = TorchBackend(self.device, DTYPES[loaded.decision.half])
        plain = random_model(loaded.spec, loaded.decision, backend, _SMALL)
        self._compare(f"{name}, error of the logits against plain torch", logits, _logits(plain, _SMALL))

    def _alone(self, name: str, traffic: Traffic, prompt_tokens: int) -> float:
        rate = SHORT_ANSWER / traffic.seconds(PROMPT_TOKENS, SHORT_ANSWER)
        self.figures.add(f"{name}, tokens a second at batch 1", rate)
        self.figures.add(f"{name}, ms to prefill {prompt_tokens}", 1000 * traffic.seconds(prompt_tokens, 1))
        return rate

    def _batched(self, name: str, traffic: Traffic, context: int) -> float:
        """The greedy rate. A prompt ends just after a block, so that the prefix cache has all of it but one token."""
        prompts = traffic.prompts(self.batch, round_up(context, BLOCK_TOKENS) + 1)
        for way, sampling in ("top_p and logprobs", MIXED), ("greedy", GREEDY):
            step, case = traffic.decoding_step(prompts, sampling), f"{name}, batch {self.batch} at {context}, {way}"
            self.figures.add(f"{case}, tokens a second", self.batch / step.whole)
            self.figures.add(f"{case}, ms of the host's", 1000 * (step.whole - step.waiting))
            self.figures.add(f"{case}, ms of waiting for the card", 1000 * step.waiting)
        return self.batch / step.whole

    def _where_time_and_memory_go(self, name: str, loaded: LoadedModel, traffic: Traffic) -> None:
        for streams in 1, self.batch:
            shares = traffic.time_by_kernel(traffic.prompts(streams, 1), 8)
            for kernel, share in shares[:_SHOWN_KERNELS]:
                self.figures.add(f"{name}, share of batch {streams} in {kernel[:80]}", share)
        if self.device.type != "cuda":
            return
        from llama_wizard.providers.reference.kernels.gpu.tuning import Tuner

        for product, ratio in Tuner(open_card(loaded.decision)).against_library().items():
            self.figures.add(f"{product}, our best tile's time over the library's", ratio)
        workspace = torch.cuda.max_memory_allocated() - loaded.weights_bytes - loaded.kv_cache_bytes
        planned = gpu_kernels.workspace_bytes(loaded.spec, self.batch) - gpu_kernels.CONTEXT_BYTES
        self.figures.add(f"{name}, peak workspace as a share of the plan's", workspace / planned)

    def dense(self, config: Config, scheme: Scheme) -> Speed:
        """FP8 gets every measurement, and another scheme only what it takes to compare them."""
        name, shortest = str(scheme), min(SHORT_ANSWER, self.longest)
        limits = card_limits(max(self.longest, SHORT_ANSWER) + BLOCK_TOKENS + STEPS + 1, self.batch)
        loaded = self._load(name, config, scheme, limits)
        logits, traffic = _logits(loaded, limits), Traffic(loaded, limits)
        alone = self._alone(name, traffic, min(gpu_kernels.PREFILL_TOKENS, self.longest))
        speed = Speed(loaded.weights_bytes, alone, self._batched(name, traffic, shortest))
        if scheme == FP8:
            for context in sorted({max(self.longest // 4, shortest), self.longest} - {shortest}):
                self._batched(name, traffic, context)
            self._where_time_and_memory_go(name, loaded, traffic)
            self._compare_with_plain_torch(name, loaded, logits)
        return speed

    def family(self, name: str, config: Config) -> None:
        loaded = self._load(name, config, FP8, _SMALL)
        logits, traffic = _logits(loaded, _SMALL), Traffic(loaded, _SMALL)
        self._alone(name, traffic, SHORT_ANSWER)
        step = traffic.decoding_step(traffic.prompts(_SMALL.max_batch_size, PROMPT_TOKENS + 1), GREEDY)
        self.figures.add(
            f"{name}, tokens a second at batch {_SMALL.max_batch_size}", _SMALL.max_batch_size / step.whole
        )
        self._compare_with_plain_torch(name, loaded, logits)

    def offloaded(self, config: Config) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        if this_cpu().kernel_fault or not importlib.util.find_spec("psutil"):
            self.figures.add("offloaded", "not run: it needs psutil, and the C kernels that an install builds")
            return

        def run(folder: Path, offload: OffloadSetting) -> torch.Tensor:
            name, warnings = f"offload {offload}", list[str]()
            settings = Settings(limits=_SMALL, scheme=FP8, device=str(self.device), offload=offload)
            loaded = load_model(name, folder, settings, warnings.append)
            _require_clean_start(name, warnings)
            logits = _logits(loaded, _SMALL)
            self._alone(name, Traffic(loaded, loaded.decision.limits(_SMALL)), SHORT_ANSWER)
            return logits

        with tempfile.TemporaryDirectory() as folder:
            with self.device:
                model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16)
            model.save_pretrained(folder)
            whole = run(Path(folder), "none")
            splits: tuple[OffloadSetting, ...] = "experts", 1
            for offload in splits:
                self._compare(f"offload {offload}, error against the whole", run(Path(folder), offload), whole)

    def transformers(self, config: Config, half: FloatFormat) -> Speed:
        from transformers import AutoConfig, AutoModelForCausalLM

        with self.device:
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=DTYPES[half]).eval()

        def rate(streams: int) -> float:
            prompts = torch.randint(config["vocab_size"], (streams, PROMPT_TOKENS), device=self.device)
            generate = functools.partial(model.generate, prompts, attention_mask=torch.ones_like(prompts))
            generate(max_new_tokens=2, pad_token_id=0).cpu()
            started = time.perf_counter()
            generate(min_new_tokens=SHORT_ANSWER, max_new_tokens=SHORT_ANSWER, pad_token_id=0).cpu()
            measured = streams * SHORT_ANSWER / (time.perf_counter() - started)
            self.figures.add(f"transformers {half}, tokens a second at batch {streams}", measured)
            return measured

        return Speed(sum(parameter.nbytes for parameter in model.parameters()), rate(1), rate(self.batch))
