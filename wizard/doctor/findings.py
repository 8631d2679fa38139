"""What the checks found, and how it is printed."""

from dataclasses import asdict, dataclass, field
from typing import Literal

from llama_wizard.units import counted, format_bytes, format_speed
from llama_wizard.wizard import output


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warn", "fail", "skip"]  # a warning limits what can be done, and a failure stops it
    detail: str


@dataclass(frozen=True)
class Figures:
    """None stands for what can't be predicted or measured."""

    memory_bytes: int | None
    decode_tokens_per_second: float | None

    def shown(self) -> tuple[str, str]:
        memory, speed = self.memory_bytes, self.decode_tokens_per_second
        return format_bytes(memory) if memory else "-", format_speed(speed) if speed else "-"


@dataclass(frozen=True)
class Comparison:
    predicted: Figures
    measured: Figures
    kv_cache_full: bool


@dataclass(frozen=True)
class Report:
    findings: list[Finding] = field(default_factory=list)
    comparison: Comparison | None = None

    @property
    def has_failure(self) -> bool:
        return any(finding.status == "fail" for finding in self.findings)

    def show(self, as_json: bool) -> None:
        if as_json:
            compared = asdict(self.comparison) if self.comparison else {}
            output.print_json({"ok": not self.has_failure, **compared, "checks": list(map(asdict, self.findings))})
            return
        if both := self.comparison:
            rows = zip(("Peak memory", "Decoding"), both.predicted.shown(), both.measured.shown(), strict=True)
            output.print_table(rows, ("", "PREDICTED", "MEASURED"))
            output.say(to=output.results)
        output.print_table([(finding.status, finding.check, finding.detail) for finding in self.findings])
        failures = sum(finding.status == "fail" for finding in self.findings)
        verdict = f"{counted(failures, 'check')} failed." if failures else "No check failed."
        output.say(verdict, "bold red" if failures else "bold green", to=output.results)
