"""One run: load the engines, then take each measure from each of them in turn, round after round."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import accuracy, limits
from benchmarks.engines import llama_bench, ollama, ours
from benchmarks.engines.base import FULL_CONTEXT, SHORT_CONTEXT, STREAMS, Engine, Setup
from benchmarks.engines.launch import HAVE_FLASH_ATTENTION, flash_attention_is_faster, launch
from benchmarks.names import DRAFT, ENGINES, FP8, GGUF, INT8, LOOKUP, MACHINE, OLLAMA, PLAIN, SMALL_MODEL, TRANSFORMERS
from benchmarks.processes import BenchmarkError, peak_resident_bytes, say
from benchmarks.results import Results
from benchmarks.timing import Stream, decode_rate
from benchmarks.workload import EDIT, QUESTIONS, Prompts
from llama_wizard import footprint, hub
from llama_wizard.architecture import read_spec
from llama_wizard.architecture.parts import ExpertsPart
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.schemes import QUANTIZED_HEAD

_SHORT_PROMPT, _PREFILL_PROMPT, _LONG_PROMPT = 8, 256, 3000
_DECODE_TOKENS, _BATCH_TOKENS, _TRANSFORMERS_TOKENS = 32, 20, 12
_ANSWER_TOKENS, _BATCH_ANSWER_TOKENS = 100, 48
_ATTEMPTS = 5
_BATCH_REPETITIONS = 7


@dataclass(frozen=True, kw_only=True)
class Plan:
    engines: Sequence[str]
    long_engines: Sequence[str]
    measures: Sequence[str]
    rounds: int
    long_rounds: int
    draft_model: str
    flash_attention: bool | None  # None tries both
    llama_bench: Path | None


class Comparison:
    def __init__(self, setup: Setup, plan: Plan, results: Results) -> None:
        self._setup, self._plan, self._results = setup, plan, results
        self._prompts = Prompts(setup.folder)
        self._flash: dict[str, bool] = {}
        self._llama_bench_usage = ""
        self._engines: dict[str, Engine | llama_bench.LlamaBench] = {}
        self._speculators: dict[str, ours.Ours] = {}

    def run(self, save: Callable[[], None]) -> None:
        """Saves after each measure, so that a failure loses only its own."""
        self._describe()
        if self._plan.llama_bench:
            self._inspect_llama_bench(self._plan.llama_bench)
        if self._wants("accuracy"):
            self._accuracy()
            save()
        if self._wants("decode", "batch", "prefill", "long", "start", "memory"):
            self._choose_attention()
        with ExitStack() as stack:
            self._load(stack)
            for index in range(self._plan.rounds):
                for name, measure in self._round(index).items():
                    if self._wants(name):
                        say(f"Round {index + 1} of {self._plan.rounds}: {name}")
                        measure()
                        save()
        # These two start processes of their own, and want the page cache that the others were holding.
        for name, measure in {"start": self._start, "memory": self._memory}.items():
            if self._wants(name):
                say(f"Measuring {name}")
                measure()
                save()

    def _round(self, index: int) -> dict[str, Callable[[], None]]:
        measures: dict[str, Callable[[], None]] = {
            "limits": self._limits,
            "decode": lambda: self._decode("decode", 1, _DECODE_TOKENS),
            "batch": lambda: self._decode("batch", STREAMS, _BATCH_TOKENS),
            "prefill": self._prefill,
            "speculation": lambda: self._speculation(QUESTIONS[index % len(QUESTIONS)]),
        }
        return {**measures, "long": self._long} if index < self._plan.long_rounds else measures

    def _wants(self, *measures: str) -> bool:
        return any(measure in self._plan.measures for measure in measures)

    def _record(self, metric: str, engine: str, value: float) -> None:
        say(f"  {metric}, {engine}: {value:.4g}")
        self._results.add(metric, engine, value)

    def _small_setup(self) -> Setup:
        return replace(self._setup, model=SMALL_MODEL, folder=hub.fetch(SMALL_MODEL))

    def _describe(self) -> None:
        plan, spec = self._plan, read_spec(self._setup.folder, self._setup.model)
        for name in plan.engines:
            if scheme := accuracy.SCHEMES.get(ENGINES[name].weights):
                self._results.weights_bytes[name] = footprint.weights_bytes(spec, scheme, QUANTIZED_HEAD)
            elif name == GGUF and (model := accuracy.load_ours(self._setup, ENGINES[name].weights, Limits(1, 1)).model):
                self._results.weights_bytes[name] = model.weights.matrix_bytes
        self._results.reads_all_weights = not any(isinstance(part, ExpertsPart) for _, part in spec.products)
        notes = {
            "long": f"Rounds at 3,000 tokens: {min(plan.long_rounds, plan.rounds)}.",
            "speculation": f"The draft model is {plan.draft_model}. Each round asks another chat question.",
            "start": "The first token is timed from starting `llama run`, with its weights cached, "
            "and from a request to a running Ollama that has to load the model.",
            "memory": f"Peak memory is from one run, with {FULL_CONTEXT:,} tokens of context and one stream.",
            "accuracy": f"KL and perplexity are against transformers in float32, on {accuracy.TOKENS:,} tokens. "
            "llama.cpp is scored without flash attention, and the other peers run the same files.",
        }
        self._results.notes.append(f"Rounds: {plan.rounds}.")
        self._results.notes += [note for measure, note in notes.items() if self._wants(measure)]

    def _inspect_llama_bench(self, program: Path) -> None:
        self._llama_bench_usage = llama_bench.read_usage(program, self._setup.workspace.log("llama-bench"))
        name, tuning = self._results.llama_bench_name, " ".join(llama_bench.tuning(self._llama_bench_usage))
        settings = f"`{tuning}` and otherwise its defaults" if tuning else "its defaults"
        self._results.notes.append(f"{name} is timed by its own llama-bench, with {settings}.")
        if self._wants("batch"):
            self._results.notes.append(
                f"llama-bench has no streams. Its figure for {STREAMS} is for a prompt of {STREAMS} tokens, "
                "which is less work: it computes one row of logits."
            )

    def _choose_attention(self) -> None:
        for name in self._plan.engines:
            contender = ENGINES[name]
            if contender.family in HAVE_FLASH_ATTENTION and contender.family not in self._flash:
                flash, reason = self._plan.flash_attention, "as asked"
                if flash is None:
                    say(f"Trying {contender.family} with and without flash attention")
                    small = self._small_setup()
                    flash = flash_attention_is_faster(small, contender, Prompts(small.folder))
                    reason = f"the faster in a trial with {SMALL_MODEL}"
                self._flash[contender.family] = flash
                program = contender.label.split()[0]
                self._results.notes.append(f"{program} has flash attention {'on' if flash else 'off'}, {reason}.")

    def _load(self, stack: ExitStack) -> None:
        plan, setup = self._plan, self._setup
        for name in plan.engines:
            long = self._wants("long") and name in plan.long_engines
            speculates = self._wants("speculation") and name == FP8
            if long or speculates or self._wants("decode", "batch", "prefill"):
                say(f"Loading {name}")
                self._engines[name] = self._launch(stack, name, FULL_CONTEXT if long else SHORT_CONTEXT // 2)
        if self._wants("speculation") and isinstance(plain := self._engines.get(FP8), ours.Ours):
            self._speculators[PLAIN] = plain
            for way, draft_model in {LOOKUP: None, DRAFT: plan.draft_model}.items():
                say(f"Loading {FP8} with speculation by {way}")
                server = ours.serve(setup, "fp8", speculation="auto", draft_model=draft_model)
                self._speculators[way] = stack.enter_context(server)
        for engine in (*self._engines.values(), *self._speculators.values()):
            if not isinstance(engine, llama_bench.LlamaBench):
                engine.generate([self._prompts.passage(_SHORT_PROMPT)], 3)  # pages the weights in

    def _launch(self, stack: ExitStack, name: str, context: int) -> Engine | llama_bench.LlamaBench:
        setup, contender = self._setup, ENGINES[name]
        if contender.family == "llama-bench" and self._plan.llama_bench:
            gguf, log = setup.workspace.gguf(setup.model, contender.weights), setup.workspace.log(name)
            return llama_bench.LlamaBench(self._plan.llama_bench, gguf, setup.threads, log, self._llama_bench_usage)
        return stack.enter_context(launch(setup, contender, context=context, flash=self._flash_for(name)))

    def _flash_for(self, name: str) -> bool:
        return self._flash.get(ENGINES[name].family, False)

    def _limits(self) -> None:
        self._record("matrix_rate", MACHINE, limits.matrix_rate(self._setup.threads))
        self._record("bandwidth", MACHINE, limits.read_bandwidth(self._setup.workspace, self._setup.threads))

    def _decode(self, metric: str, streams: int, tokens: int) -> None:
        prompts = [self._prompts.passage(_SHORT_PROMPT) for _ in range(streams)]
        for name, engine in self._engines.items():
            if isinstance(engine, llama_bench.LlamaBench):
                rate = engine.decode(tokens) if streams == 1 else engine.prefill(streams, _BATCH_REPETITIONS)
                self._record(metric, name, rate)
                continue
            wanted = _TRANSFORMERS_TOKENS if name == TRANSFORMERS else tokens
            own = list(prompts)
            for _ in range(_ATTEMPTS):
                answers = engine.generate(own, wanted)
                # Ollama can't ignore an end token, and a stream that stops early is too short to time.
                early = [at for at, answer in enumerate(answers) if answer.tokens < wanted // 2]
                if not early:
                    break
                for at in early:
                    own[at] = self._prompts.passage(_SHORT_PROMPT)
            else:
                raise BenchmarkError(f"{name} kept ending its answers too early to be timed.")
            self._record_rate(metric, name, answers)

    def _record_rate(self, metric: str, name: str, streams: Sequence[Stream]) -> None:
        try:
            self._record(metric, name, decode_rate(streams))
        except ValueError as error:
            raise BenchmarkError(f"Can't time {metric} for {name}: {error}.") from error

    def _prefill(self) -> None:
        prompt = self._prompts.passage(_PREFILL_PROMPT)
        for name, engine in self._engines.items():
            if isinstance(engine, llama_bench.LlamaBench):
                self._record("prefill", name, engine.prefill(_PREFILL_PROMPT))
            else:
                (stream,) = engine.generate([prompt], 1)
                self._record("prefill", name, _PREFILL_PROMPT / stream.first_token_seconds)

    def _long(self) -> None:
        prompt = self._prompts.passage(_LONG_PROMPT)
        for name, engine in self._engines.items():
            if name not in self._plan.long_engines:
                continue
            if isinstance(engine, llama_bench.LlamaBench):
                self._record("long_prefill", name, engine.prefill(_LONG_PROMPT))
                self._record("long_decode", name, engine.decode(_DECODE_TOKENS, depth=_LONG_PROMPT))
            else:
                (stream,) = engine.generate([prompt], _DECODE_TOKENS)
                self._record("long_prefill", name, _LONG_PROMPT / stream.first_token_seconds)
                self._record_rate("long_decode", name, [stream])

    def _speculation(self, question: str) -> None:
        cases = (
            ("edit", (PLAIN, LOOKUP), [EDIT], _ANSWER_TOKENS),
            ("chat", (LOOKUP, PLAIN, DRAFT), [question], _ANSWER_TOKENS),
            ("batch_chat", (PLAIN, LOOKUP), QUESTIONS, _BATCH_ANSWER_TOKENS),
        )
        for metric, ways, messages, tokens in cases if self._speculators else ():
            prompts = [self._prompts.chat(message) for message in messages]
            for way in ways:
                self._record_rate(metric, way, self._speculators[way].answer(prompts, tokens))

    def _lone_ollama(self) -> AbstractContextManager[ollama.Ollama]:
        weights, flash = ENGINES[OLLAMA].weights, self._flash_for(OLLAMA)
        return ollama.serve(self._setup, weights, context=FULL_CONTEXT, streams=1, flash=flash)

    def _start(self) -> None:
        question = QUESTIONS[0]
        with ExitStack() as stack:
            timers: dict[str, Callable[[], float]] = {}
            if FP8 in self._plan.engines:
                timers[FP8] = lambda: ours.seconds_to_first_token(self._setup, question)
            if OLLAMA in self._plan.engines:
                server = stack.enter_context(self._lone_ollama())
                timers[OLLAMA] = lambda: server.seconds_to_first_token(self._prompts.chat(question))
            for timer in timers.values():
                timer()  # fills the weight cache and the page cache
            for _ in range(self._plan.rounds):
                for name, timer in timers.items():
                    self._record("start", name, timer())

    def _memory(self) -> None:
        prompt = self._prompts.passage(_PREFILL_PROMPT)
        with tempfile.TemporaryDirectory(dir=self._setup.workspace.root) as empty_home:
            servers: dict[str, AbstractContextManager[ours.Ours | ollama.Ollama]] = {
                FP8: ours.serve(self._setup, "fp8", streams=1, home=Path(empty_home)),
                OLLAMA: self._lone_ollama(),
            }
            for name, starting in servers.items():
                if name in self._plan.engines:
                    with starting as server:
                        server.generate([prompt], _DECODE_TOKENS)
                        self._record("memory", name, peak_resident_bytes(server.pid))

    def _weights_bytes(self, name: str) -> int | None:
        if ENGINES[name].family == "llama.cpp":
            return self._setup.workspace.gguf(self._setup.model, ENGINES[name].weights).stat().st_size
        return self._results.weights_bytes.get(name)

    def _accuracy(self) -> None:
        say("Measuring accuracy")
        for name in self._plan.engines:
            contender = ENGINES[name]
            if contender.family not in ("ollama", "llama-bench"):  # these give no logits
                kl, perplexity_change = accuracy.score(self._setup, contender, self._prompts.prose)
                self._record("kl", name, kl)
                self._record("perplexity_change", name, perplexity_change)
                if size := self._weights_bytes(name):
                    self._record("weights", name, size)
        if INT8 in self._plan.engines:
            small = self._small_setup()
            self._record("small_model_kl", INT8, accuracy.score(small, ENGINES[INT8], Prompts(small.folder).prose)[0])
