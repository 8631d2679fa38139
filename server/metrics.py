"""What the server tells Prometheus."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from llama_wizard.providers.protocol import Batching, Provider

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_RATES = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000)
OUTCOMES = ("stop", "length", "tool_calls", "cancelled", "error", "refused")


class _Preemptions(Collector):
    """The engine does the counting, and a `Counter` can't be read from a function."""

    def __init__(self, provider: Batching) -> None:
        self._provider = provider

    def collect(self) -> Iterator[CounterMetricFamily]:
        meaning = "Times that a full KV cache sent a running answer back to the queue."
        yield CounterMetricFamily("llama_wizard_preemptions", meaning, self._provider.occupancy().preemptions)


class Metrics:
    """One server's counters, histograms and gauges."""

    def __init__(self, provider: Provider, under_way: Callable[[], int]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.answers = self._counter("answers", "Answers, by how they ended.", "outcome")
        for outcome in OUTCOMES:
            self.answers.labels(outcome)
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens of finished answers.")
        self.cached_tokens = self._counter("cached_prompt_tokens", "Those of them that were reused.")
        self.generated_tokens = self._counter("generated_tokens", "Tokens generated.")
        self.first_token = self._histogram(
            "time_to_first_token_seconds", "From a request to its first token.", _SECONDS
        )
        self.token_rate = self._histogram(
            "answer_tokens_per_second", "Each answer's rate after its first token.", _RATES
        )
        self._gauge("answers_under_way", "Answers that are running or waiting.", under_way)
        if isinstance(provider, Batching):
            now = provider.occupancy
            self._gauge("requests_running", "Sequences in the batch.", lambda: now().running)
            self._gauge("requests_waiting", "Answers in the queue.", lambda: now().waiting)
            self._gauge("kv_blocks_used", "KV cache blocks that running answers hold.", lambda: now().kv_blocks_used)
            self._gauge("kv_blocks", "KV cache blocks in all.", lambda: now().kv_blocks)
            self.registry.register(_Preemptions(provider))

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, "llama_wizard", registry=self.registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(name, meaning, (), "llama_wizard", registry=self.registry, buckets=buckets)

    def _gauge(self, name: str, meaning: str, read: Callable[[], int]) -> None:
        Gauge(name, meaning, (), "llama_wizard", registry=self.registry).set_function(read)
