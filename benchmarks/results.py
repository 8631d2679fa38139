"""A run's raw samples, and the statistics that reports take from them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.names import ENGINES

Series = tuple[str, str]  # metric, engine


@dataclass
class Results:
    model: str
    processor: str
    threads: int
    notes: list[str] = field(default_factory=list)
    weights_bytes: dict[str, int] = field(default_factory=dict)
    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # metric, engine, round
    llama_bench_name: str = "llama-bench"
    reads_all_weights: bool = True  # in every step, as a mixture of experts does not

    def label(self, engine: str) -> str:
        return ENGINES[engine].label.replace("llama-bench", self.llama_bench_name)

    def add(self, metric: str, engine: str, value: float) -> None:
        self.samples.setdefault(metric, {}).setdefault(engine, []).append(value)

    def series(self, metric: str, engine: str) -> list[float]:
        return self.samples.get(metric, {}).get(engine, [])

    def median(self, metric: str, engine: str) -> float | None:
        values = self.series(metric, engine)
        return median(values) if values else None

    def ratio(self, top: Series, bottom: Series) -> float | None:
        """The median of same-round ratios, in which a machine's drift cancels."""
        ratios = [a / b for a, b in zip(self.series(*top), self.series(*bottom), strict=False)]
        return median(ratios) if ratios else None

    def save(self, file: Path) -> None:
        file.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, file: Path) -> "Results":
        return cls(**json.loads(file.read_text()))
